"""A scale is moved only where that changes nothing but rounding."""

from itertools import product

import numpy as np
import pytest

import luthier
from luthier.errors import ModelError
from luthier.frontend import import_model
from luthier.graph.evaluate import evaluate_graph
from luthier.graph.passes import simplify
from tests.frontend.models import Fed, Net, operators, run_reference
from tests.values.engines import on_every_engine, outputs


def scaled_product(operator, amount):
    net = Net(13)
    net.node(operator, net.MatMul(Fed(np.float32([[1, 1]])), [[2.0], [-1.0]]), amount)
    return net.case()


@on_every_engine
def test_a_product_over_zero_is_infinite(engine, tmp_path):
    (found,) = outputs(scaled_product("Div", 0.0), engine, tmp_path).values()
    assert found == np.inf


def test_new_weights_may_divide_by_zero(tmp_path):
    library = luthier.compile(scaled_product("Div", 2.0).model, tmp_path / "model.so", weights="separate").library
    case = scaled_product("Div", 0.0)
    with luthier.load(library, weights=luthier.weights(case.model, library, tmp_path / "new.params").output) as model:
        assert list(model.run(case.inputs).values()) == [np.inf]


def test_new_weights_that_cannot_be_folded_are_refused(tmp_path):
    library = luthier.compile(scaled_product("Mul", 2.0).model, tmp_path / "model.so", weights="separate").library
    with pytest.raises(ModelError, match="multiply"):
        luthier.weights(scaled_product("Mul", np.inf).model, library, tmp_path / "new.params")


def assert_simplified_agrees(case):
    ((name, expected),) = run_reference(case.model, case.inputs).items()
    graph = simplify(import_model(case.model))
    np.testing.assert_allclose(evaluate_graph(graph, case.inputs)[name], expected, rtol=1e-4, atol=1e-37)
    return operators(graph)


EXTREMES = [0, np.inf, -np.inf, 3e38, 1e30, 1e-30, 1e-42, -2]


# Gemm's factor is an attribute, and one that holds NaN is refused.
@pytest.mark.parametrize(
    ("operator", "amount"),
    [*product(["Mul", "Div", "BatchNormalization"], [*EXTREMES, np.nan]), *product(["Gemm"], EXTREMES)],
)
def test_extreme_scales_give_what_onnx_runtime_gives(operator, amount):
    for seed, size in enumerate((1, 1e-25, 1e25)):
        net = Net(seed=seed)
        # Sums lie near 1 and do not cancel, though their terms differ in sign.
        x = np.float32(net.random.uniform(0.9, 1, (2, 3)) / size)
        weight = np.float32(net.random.uniform(0.9, 1, (3, 3)) * [[2], [-1], [-0.25]] * [1, -1, 1] * size)
        amounts, ones = np.float32([amount, amount, 1]), np.ones(3, "f")
        if operator == "Gemm":
            net.Gemm(Fed(x), weight, alpha=float(amount))
        elif operator == "BatchNormalization":
            sums = net.Conv(Fed(x[..., None, None]), weight.T[..., None, None])
            net.BatchNormalization(sums, amounts, 0 * ones, 0 * ones, ones, epsilon=0.0)
        else:
            net.node(operator, net.Add(net.MatMul(Fed(x), weight), ones / 8), amounts)
        assert_simplified_agrees(net.case())


def test_dead_channels_are_folded_like_any_others():
    net = Net()
    weight = np.float32(net.random.uniform(1, 2, (3, 4)) * [1, 1e-40, 1e-7, 1])
    net.Mul(net.MatMul(Fed(np.ones((2, 3), "f")), weight), [0, 0.01, 1e-9, 300])
    assert assert_simplified_agrees(net.case()) == ["matmul"]


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_attention_leaves_extreme_scales_where_they_are(scale):
    net = Net()
    query, key = (net.Mul(Fed(net.normal(2, 4, 4) / np.float32(scale)), scale) for _ in range(2))
    net.MatMul(net.Softmax(net.MatMul(query, key)), Fed(np.abs(net.normal(2, 4, 4))))
    assert "attention" in assert_simplified_agrees(net.case())
