import numpy as np
import onnx
import pytest
from onnx import helper

from luthier.compiler.pipeline import read_model
from luthier.errors import ModelError
from luthier.frontend import growth, import_model
from luthier.frontend.support import MOST_NESTING
from luthier.graph.evaluate import evaluate_graph
from tests.frontend.models import Net, assert_same, run_reference


def test_a_chain_longer_than_pythons_stack_is_imported_and_fused():
    net = Net()
    x = net.input(4)
    for _ in range(1500):
        x = net.Tanh(x)
    assert sum(len(group.nodes) for group in read_model(net.case().model).groups) == 1500


def test_branches_nested_too_deeply_are_refused():
    net = Net()
    x, flag = net.input(4), net.feed(True)

    def nested(depth):
        arms = net.graph(lambda: nested(depth - 1) if depth else net.Neg(x)), net.graph(lambda: net.Abs(x))
        return net.If(flag, then_branch=arms[0], else_branch=arms[1])

    with pytest.raises(ModelError, match=f"too deeply: the limit is {MOST_NESTING}"):
        import_model(net.case(nested(MOST_NESTING)).model)


@pytest.mark.parametrize(
    ("callee", "message"), [(lambda n: n - 1, "the limit is 200,000"), (lambda n: n, "too deeply")]
)
def test_functions_that_multiply_or_recur_are_refused_before_they_are_written_out(callee, message):
    net = Net()
    net.node("f12", net.input(4), domain="own")
    model = net.case().model
    for level in range(1, 13):
        calls = [helper.make_node(f"f{callee(level)}", [f"v{n}"], [f"v{n + 1}"], domain="own") for n in range(10)]
        model.functions.append(helper.make_function("own", f"f{level}", ["v0"], ["v10"], calls, model.opset_import))
    with pytest.raises(ModelError, match=message):
        import_model(model)


def huge_input(net, *shape):
    return net.feed(np.broadcast_to(np.float32(0), shape))


def doubling(net):
    block = net.ConstantOfShape([1024])
    for _ in range(20):
        block = net.Concat(block, block, axis=0)
    return block


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr(growth, "FREE_BYTES", 1 << 20)


@pytest.mark.parametrize(
    "build",
    [
        doubling,
        lambda net: net.Concat(*[net.ConstantOfShape([100_000])] * 20_000, axis=0),
        lambda net: net.Sum(*(net.ConstantOfShape([10_000]) for _ in range(50))),
        lambda net: net.Sum(*(net.Range(0, 10_000, 1) for _ in range(50))),
    ],
)
def test_constants_that_grow_from_nothing_are_refused(little_room, build):
    net = Net()
    with pytest.raises(ModelError, match=r"constants .* too large: the limit is 1,048,576 bytes"):
        import_model(net.case(build(net)).model)


def test_constants_may_grow_in_step_with_the_weights(little_room):
    net = Net()
    weight = net.Cast(np.ones((1000, 1000), np.int8), to=onnx.TensorProto.FLOAT)
    net.MatMul(net.input(1, 1000), net.Neg(net.Transpose(weight)))
    assert [node.operator for node in import_model(net.case().model).nodes] == ["matmul"]


@pytest.mark.parametrize(
    "build",
    [
        lambda net: net.MelWeightMatrix(2**15, 2**16, 16000, 0.0, 8000.0),
        lambda net: net.Range(0, 2**30, 1),
        lambda net: net.ScatterElements(x := huge_input(net, 2**30, 1), net.Cast(x, to=7), x, axis=1),
        lambda net: net.DeformConv(
            huge_input(net, 1, 1, 9, 9), net.normal(1, 1, 1, 1), huge_input(net, 1, 2, 2**15, 2**14)
        ),
    ],
)
def test_a_table_of_gigabytes_is_refused_before_it_is_made(build):
    net = Net(19)
    with pytest.raises(ModelError, match="the limit is 134,217,728"):
        import_model(net.case(build(net)).model)


def test_a_long_chain_of_views_of_a_dequantised_weight_is_imported():
    net = Net()
    weight = net.DequantizeLinear(np.arange(6, dtype=np.int8).reshape(2, 3), 0.5)
    for _ in range(600):
        weight = net.Transpose(weight)
    case = net.case(net.Add(net.input(1, 3), weight))
    assert_same(evaluate_graph(import_model(case.model), case.inputs), run_reference(case.model, case.inputs))


def test_an_equation_of_too_many_operands_is_refused():
    net = Net()
    net.Einsum(*[net.input(2, 2)] * 65, equation=",".join(["ab"] * 65) + "->a")
    with pytest.raises(ModelError, match="over 64 operands"):
        import_model(net.case().model)


def test_names_that_are_not_utf8_are_refused_only_where_callers_need_them():
    net = Net()
    net.Mul(net.input(4), net.normal(4))
    stored = net.case().model.SerializeToString()
    with pytest.raises(ModelError, match="not UTF-8"):
        import_model(onnx.ModelProto.FromString(stored.replace(b"x0", b"\xff0")))
    (node,) = import_model(onnx.ModelProto.FromString(stored.replace(b"c0", b"\xff0"))).nodes
    assert node.inputs[1].name == "\\xff0"
