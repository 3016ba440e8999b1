"""Each operator means what it means in ONNX Runtime."""

import json
import math
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from luthier.frontend import import_model
from luthier.frontend.declarations import MICROSOFT, declared_in
from luthier.frontend.operators import CONVERTERS
from luthier.frontend.support import is_supported
from luthier.graph.evaluate import define, evaluate_graph
from luthier.graph.passes.quantisation import fuse_quantised
from luthier.graph.tasks import Group, Task
from luthier.ir.tensors import reads
from tests.frontend.cases import data, fed
from tests.frontend.catalogue import CASES, FAMILIES
from tests.frontend.models import assert_same, check, evaluated, operators, run_reference, single


@pytest.mark.parametrize("name", CASES)
def test_case_matches_onnx_runtime(name):
    graph = check(CASES[name])
    for node in graph.nodes:
        task = Group.of([node], usual=graph.usual).task
        json.dumps(dict(task.steps[0].attributes), allow_nan=False)
        assert Task.from_signature(task.signature).steps == task.steps


@pytest.mark.parametrize("seed", range(10, 70))
@pytest.mark.parametrize("family", FAMILIES)
def test_random_case_matches_onnx_runtime(family, seed):
    check(FAMILIES[family](seed))


@pytest.mark.parametrize("name", CASES)
def test_case_folds_when_its_inputs_are_constants(name):
    case = CASES[name]
    graph = fuse_quantised(import_model(case.model, consts=case.inputs))
    assert not graph.nodes
    assert_same(evaluate_graph(graph, {}), run_reference(case.model, case.inputs))


def test_every_operator_has_a_case():
    newer_than_onnx_runtime = {"DequantizePacked", "Expm1", "Log1p"}
    covered = {node.op_type for case in CASES.values() for node in case.model.graph.node}
    # These have no reference: see tests/values/test_random.py.
    covered |= {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
    assert covered | newer_than_onnx_runtime >= set(CONVERTERS)


def test_the_documentation_lists_exactly_what_is_imported():
    text = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
    table, microsoft = text.split("## Operators")[1].split("\n## ")[0].split("`com.microsoft`")
    assert re.findall(r"`(\w+)`", microsoft) == declared_in(MICROSOFT)
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    assert sorted(re.findall(r"`(\w+)`", table)) == sorted(filter(is_supported, standard))


@pytest.mark.parametrize(("opset", "share"), [(11, 1 / 12), (13, 1 / 4)])
def test_softmax_without_an_axis_follows_the_opset(opset, share):
    np.testing.assert_allclose(evaluated(single("Softmax", fed(np.zeros((2, 3, 4)), "f"), opset=opset)), share, 1e-6)


def row(*numbers):
    return np.float32([[numbers]])


@pytest.mark.parametrize(
    ("auto_pad", "convolved", "transposed"),
    [("SAME_UPPER", [3, 7, 5], [1, 1, 3, 2, 5, 3]), ("SAME_LOWER", [1, 5, 9], [1, 3, 2, 5, 3, 3])],
)
def test_auto_pad_puts_the_odd_element_on_its_side(auto_pad, convolved, transposed):
    case = single("Conv", fed(row(1, 2, 3, 4, 5)), row(1, 1), strides=[2], auto_pad=auto_pad)
    assert evaluated(case).ravel().tolist() == convolved
    case = single("ConvTranspose", fed(row(1, 2, 3)), row(1, 1, 1), strides=[2], auto_pad=auto_pad)
    assert evaluated(case).ravel().tolist() == transposed


def test_ceil_mode_neither_counts_the_overhang_nor_starts_in_the_padding():
    x, window = fed(row(1, 2, 3, 4, 5)), {"kernel_shape": [2], "strides": [2], "ceil_mode": 1}
    assert evaluated(single("AveragePool", x, count_include_pad=1, opset=19, **window)).tolist() == [[[1.5, 3.5, 5]]]
    assert evaluated(single("MaxPool", x, pads=[1, 1], opset=22, **window)).tolist() == [[[1, 3, 5]]]


@pytest.mark.parametrize(
    ("mode", "wanted", "expected"),
    [
        ("nearest", [[2.5]], [0, 0, 0, 1, 1, 2, 2]),
        ("linear", [[2.5]], [0, 0.1, 0.5, 0.9, 1.3, 1.7, 2]),
        ("linear", [None, [7]], [0, 1 / 7, 4 / 7, 1, 10 / 7, 13 / 7, 2]),
    ],
)
def test_resize_tells_a_scale_from_a_size(mode, wanted, expected):
    case = single("Resize", fed([0.0, 1.0, 2.0]), None, *wanted, mode=mode)
    np.testing.assert_allclose(evaluated(case), expected, atol=1e-6)


@pytest.mark.parametrize("factor", [2, 3, 7])
@pytest.mark.parametrize(("mapping", "rounding"), [("asymmetric", "floor"), ("half_pixel", "round_prefer_floor")])
def test_nearest_resize_by_a_whole_factor_is_a_division(factor, mapping, rounding):
    case = single(
        "Resize", data(40), None, [float(factor)], coordinate_transformation_mode=mapping, nearest_mode=rounding
    )
    (node,) = check(case).nodes
    result, _ = define(node.operator, node.inputs, node.attributes)
    assert reads(result)[0].indices == (result.axes[0].index // factor,)


def test_a_small_constant_exponent_needs_no_power():
    assert operators(check(CASES["Pow-2.0"])) == ["multiply"]
    assert operators(check(CASES["Pow-0.5"])) == ["sqrt"]


@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_gather_checks_an_index_from_data(index):
    with pytest.raises(IndexError, match="out of range for an axis of 5"):
        evaluated(single("Gather", data(5, 2), fed([0, index])))


def _logistic(x):
    return np.exp(-np.logaddexp(0, -x))


# Each with its limits at minus and plus infinity.
_FUNCTIONS = {
    "Relu": (lambda x: np.maximum(x, 0), 0, np.inf),
    "Sigmoid": (_logistic, 0, 1),
    "Swish": (lambda x: x * _logistic(x), 0, np.inf),
    "Softplus": (lambda x: np.logaddexp(0, x), 0, np.inf),
    "Softsign": (lambda x: x / (1 + abs(x)), -1, 1),
    "Elu": (lambda x: np.where(x < 0, np.expm1(x), x), -1, np.inf),
    "Mish": (lambda x: x * np.tanh(np.logaddexp(0, x)), 0, np.inf),
    "HardSwish": (lambda x: x * np.clip(x / 6 + 0.5, 0, 1), 0, np.inf),
    "HardSigmoid": (lambda x: np.clip(x * 0.2 + 0.5, 0, 1), 0, 1),
    "Gelu": (lambda x: x * 0.5 * np.vectorize(math.erfc)(-x / math.sqrt(2)), 0, np.inf),
    "Sinh": (np.sinh, -np.inf, np.inf),
    "Cosh": (np.cosh, np.inf, np.inf),
    "Asinh": (np.arcsinh, -np.inf, np.inf),
    "Acosh": (np.arccosh, np.nan, np.inf),
    "Atanh": (np.arctanh, np.nan, np.nan),
    "Expm1": (np.expm1, -1, np.inf),
    "Log1p": (np.log1p, np.nan, np.inf),
}


@pytest.mark.parametrize("operator", _FUNCTIONS)
def test_function_is_right_at_every_magnitude(operator):
    function, lowest, highest = _FUNCTIONS[operator]
    sizes = np.float32([0, 1e-30, 1e-8, 1e-3, 0.5, 1, 3, 17, 30, 89, 1e4, 1e20, 3e38])
    x = np.concatenate([sizes, -sizes])
    with np.errstate(all="ignore"):
        expected = np.float32([*function(x.astype(np.float64)), lowest, highest, np.nan])
    actual = evaluated(single(operator, fed([*x, -np.inf, np.inf, np.nan], "f"), opset=29))
    np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=2e-7 if operator == "Gelu" else 1e-36)


def test_gemm_takes_a_batch_in_the_newest_opset():
    x, weight = data(2, 3, 5), data(7, 5)
    np.testing.assert_allclose(
        evaluated(single("Gemm", x, weight, transB=1, opset=29)), x.array @ weight.array.T, atol=1e-5
    )
