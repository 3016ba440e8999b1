"""Old opsets, and operators that ONNX Runtime does not run or Luthier refuses."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import luthier
from luthier.errors import ModelError
from luthier.frontend import import_model
from luthier.frontend.operators.extensions.packed import FORMATS
from luthier.frontend.operators.extensions.training import TRAINING
from luthier.graph.evaluate import evaluate_graph
from tests.frontend.lists.cases import ML
from tests.frontend.models import Fed, Net, assert_same, check, evaluated, run_reference, single
from tests.sizes.harness import RangedNet


def classifier(opset):
    """A small network as Caffe2 wrote it, or in today's form."""
    net, old = RangedNet(opset, n=(1, 5)), opset < 7
    x, per_channel = net.ranged("n", 3, 5, 5), (3,) if old else (3, 1, 1)
    test, spread = ({"is_test": 1}, {"broadcast": 1}) if old else ({}, {})
    consumed = {"consumed_inputs": [0, 0, 0, 1, 1]} if opset < 6 else {}
    x = net.Conv(net.ImageScaler(x, scale=0.5, bias=[1.0, 2.0, 3.0]), net.normal(3, 3, 3, 3))
    x = net.BatchNormalization(x, *np.abs(net.normal(4, 3)), **test, **consumed)
    x = net.Mul(x, net.normal(*per_channel), **spread, **({"axis": 1} if old else {}))
    x = net.Dropout(net.PRelu(x, net.normal(*per_channel)), **test)
    x = net.AveragePool(net.Concat(x, net.Relu(x), axis=1), kernel_shape=[2, 2])
    x = net.Reshape(x, shape=[0, 24]) if opset < 5 else net.Reshape(x, [0, 24])
    return net, net.model(net.Softmax(net.Gemm(x, net.normal(4, 24), net.normal(4), transB=1, **spread)))


@pytest.mark.parametrize("opset", range(1, 7))
def test_an_old_opset_means_what_the_new_form_does(opset):
    (net, new), (_, old) = classifier(8), classifier(opset)
    inputs = net.inputs_at(n=2)

    assert_same(evaluate_graph(import_model(old, {"x0": (2, 3, 5, 5)}), inputs), run_reference(new, inputs))


def test_an_old_opset_takes_ranges(tmp_path):
    (net, new), (_, old) = classifier(8), classifier(3)
    luthier.compile(old, tmp_path / "old.so", dims=net.dims)
    with luthier.load(tmp_path / "old.so") as library:
        for inputs in (net.inputs_at(n=n) for n in (5, 1, 3)):
            assert_same(library.run(inputs), run_reference(new, inputs))


def test_an_old_node_in_training_mode_is_named():
    with pytest.raises(ModelError, match=r'"Dropout0".*from opset 6'):
        import_model(single("Dropout", Fed(np.ones(2, "f")), is_test=0, opset=6).model)


@pytest.mark.parametrize("name", FORMATS)
def test_packed_blocks_decode_as_in_the_reference(name):
    elements, size, _ = FORMATS[name]
    content = np.random.default_rng(size).integers(256, size=6 * size, dtype=np.uint8)
    case = single("DequantizePacked", Fed(content), format=name, shape=[3, 2 * elements], opset=29)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(case.model).run(None, case.inputs)
        np.testing.assert_allclose(evaluated(case), expected, rtol=1e-6)


def test_trees_strings_and_maps_are_refused_with_a_remedy():
    net = Net()
    net.ZipMap(net.TreeEnsembleRegressor(net.input(2, 2), domain=ML), domain=ML)
    with pytest.raises(ModelError, match=r"ai.onnx.ml.TreeEnsembleRegressor: 1 node") as caught:
        import_model(net.case().model)
    assert "'zipmap': False" in caught.value.hint
    words = single(
        "LinearClassifier", Fed(np.ones((1, 1), "f")), coefficients=[1.0], classlabels_strings=["a"], domain=ML
    )
    with pytest.raises(ModelError, match="labels are strings"):
        import_model(words.model)


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        *(("Momentum", {"alpha": 0.9, "beta": 0.3, "mode": mode}) for mode in ("standard", "nesterov")),
        ("Adagrad", {"decay_factor": 0.2, "epsilon": 0.1}),
        ("Adam", {"alpha": 0.8, "beta": 0.6, "epsilon": 0.1, "norm_coefficient_post": 0.2}),
    ],
)
def test_an_optimiser_steps_as_in_the_reference(operator, attributes, steps):
    net, states = Net(), 1 + (operator == "Adam")
    tensors = [Fed(np.abs(net.normal(*shape))) for _ in range(2 + states) for shape in ((2, 3), (4,))]
    settings = {"domain": TRAINING, "norm_coefficient": 0.1, **attributes}
    net.node(operator, net.feed(0.5), net.feed(steps), *tensors, outputs=2 + 2 * states, **settings)
    case = net.case()
    case.model.opset_import.add(domain=TRAINING, version=1)
    actual = evaluate_graph(import_model(case.model), case.inputs)
    for result, expected in zip(actual.values(), ReferenceEvaluator(case.model).run(None, case.inputs), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-6)
    del case.model.graph.node[0].input[-1]
    with pytest.raises(ModelError, match=f"{operator}0.*each tensor needs"):
        import_model(case.model)


def test_pads_may_be_one_row_as_in_onnx_runtime():
    net = Net()
    net.Pad(net.input(2, 3), net.Reshape([1, 0, 0, 2], [1, 4]))
    check(net.case())
