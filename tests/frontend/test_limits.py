import pytest
from onnx import helper

from luthier.compiler.pipeline import read_model
from luthier.errors import ModelError
from luthier.frontend import import_model
from luthier.frontend.support import MOST_NESTING
from tests.frontend.models import Net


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
