"""The ways in which exporters write attention all become one operator, with no copy of the keys."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from luthier.compiler.pipeline import choose, read_model
from luthier.compiler.select.choice import placements_of
from luthier.compiler.select.costs import Costs
from luthier.frontend import import_model
from luthier.graph.evaluate import evaluate_graph
from luthier.graph.fusion import partition
from luthier.graph.passes import simplify
from luthier.target import parse_target
from tests.frontend.microsoft.nets import MicrosoftNet
from tests.frontend.models import Net, assert_same, check, operators

LOWEST = np.finfo(np.float32).min
VIEWS = {"reshape", "transpose", "slice"}


def only_attention(graph, *others):
    """Return the one attention node. Any other must be a view or one of these."""
    assert set(operators(graph)) <= {"attention", *VIEWS, *others}
    (node,) = (node for node in graph.nodes if node.operator == "attention")
    return node


def repeated(net, x, groups, members):
    return net.Reshape(net.Expand(net.Unsqueeze(x, [2]), [2, groups, members, 7, 4]), [2, groups * members, 7, 4])


@pytest.mark.parametrize("merges_heads", [False, True])
@pytest.mark.parametrize("groups", [1, 3])
def test_repeated_keys_are_read_in_place(groups, merges_heads):
    net, heads = Net(), 2 * groups
    key, value = (repeated(net, net.input(2, groups, 7, 4), groups, 2) for _ in range(2))
    if merges_heads:
        key = net.Reshape(net.Transpose(net.Reshape(key, [-1, 7, 4]), perm=[0, 2, 1]), [2, heads, 4, 7])
    else:
        key = net.Transpose(key, perm=[0, 1, 3, 2])
    scores = net.MatMul(net.Mul(net.input(2, heads, 5, 4), 0.7), net.Mul(key, 0.7))
    weights = net.Softmax(net.Add(scores, net.feed(np.float32(np.where(np.tri(5, 7, -1), 0, -np.inf)))))
    net.MatMul(net.Where(net.IsNaN(weights), 0.0, weights), value)
    assert [x.shape[1] for x in only_attention(check(net.case())).inputs[:3]] == [heads, groups, groups]


@pytest.mark.parametrize("form", ["tiled", "values only", "batch"])
def test_other_repetitions_stay(form):
    net = Net()

    def expanded(*shape):
        return net.Reshape(net.Expand(net.input(*shape), [2, 3, 2, 7, 4]), [2, 6, 7, 4])

    shapes = {"tiled": [(2, 1, 2, 7, 4)] * 2, "batch": [(1, 3, 1, 7, 4)] * 2}
    key, value = (expanded(*shape) for shape in shapes.get(form, [(2, 3, 2, 7, 4), (2, 3, 1, 7, 4)]))
    net.MatMul(net.Softmax(net.MatMul(net.input(2, 6, 5, 4), net.Transpose(key, perm=[0, 1, 3, 2]))), value)
    assert only_attention(check(net.case()), "expand").inputs[1].shape[1] == 6


def test_queries_keys_and_values_stay_in_the_product_that_made_them():
    net = Net()
    merged = net.Reshape(net.MatMul(net.input(2, 40, 48), net.normal(48, 144) / 7), [2, 40, 3, 3, 16])
    parts = net.Transpose(merged, perm=[2, 0, 3, 1, 4])
    query, key, value = (net.Squeeze(net.Slice(parts, [n], [n + 1], [0]), [0]) for n in range(3))
    mixed = net.MatMul(net.Softmax(net.MatMul(query, net.Transpose(key, perm=[0, 1, 3, 2]))), value)
    net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [2, 40, 48])
    check(case := net.case())
    model = read_model(case.model)
    (placement,) = placements_of(model, choose(model, Costs(parse_target("x86-64-v3", 1))).selection)
    assert [launch.task.steps[0].operator for launch in placement.all_launches] == ["matmul", "attention"]


def test_one_head_of_keys_may_broadcast():
    net = Net()
    net.MatMul(net.Softmax(net.MatMul(net.input(2, 3, 5, 4), net.input(2, 1, 4, 7))), net.input(2, 1, 7, 4))
    only_attention(check(net.case()))


@pytest.mark.parametrize("steps", ["keep", "fill", "keep add", "add fill", "cap", "cap add", "cap keep add"])
def test_choices_and_a_softcap_join_the_operator(steps):
    net = Net()
    scores = net.Div(net.MatMul(net.input(2, 3, 5, 4), net.input(2, 3, 4, 7)), 2.0)
    padding = np.float32(np.where(np.arange(7) < [[[[2]]], [[[0]]]], LOWEST, 0))
    for step in steps.split():
        scores = {
            "keep": lambda x: net.Where(np.tri(5, 7, dtype=bool), x, LOWEST),
            "fill": lambda x: net.Where(net.feed(~np.tri(5, 7, dtype=bool)), -np.inf, x),
            "add": lambda x: net.Add(x, net.feed(padding)),
            "cap": lambda x: net.Mul(net.Tanh(net.Div(x, 1.5)), 1.5),
        }[step](scores)
    net.MatMul(net.Softmax(scores), net.input(2, 3, 7, 4))
    node = only_attention(check(net.case()), "add", "where")
    assert node.attributes.get("softcap") == (1.5 if "cap" in steps else None)


def test_a_choice_that_does_not_hide_stays():
    net = Net()
    scores = net.Where(np.tri(5, 7, dtype=bool), net.MatMul(net.input(2, 5, 4), net.input(2, 4, 7)), -3.0)
    net.MatMul(net.Softmax(scores), net.input(2, 7, 4))
    assert "attention" not in operators(check(net.case()))


@pytest.mark.parametrize(("cut", "kernels"), [(4, 1), (3, 4)])
def test_a_rotation_of_halves_is_one_kernel(cut, kernels):
    net = Net()
    x = net.input(2, 3, 5, 8)
    turned = net.Concat(net.Neg(net.Slice(x, [cut], [8], [3])), net.Slice(x, [0], [cut], [3]), axis=3)
    net.Add(net.Mul(x, net.input(5, 8)), net.Mul(turned, net.input(5, 8)))
    assert len(partition(check(net.case())).groups) == kernels


def spelt_rotation(net, x, width, interleaved, tables):
    own = net.Slice(x, [0], [width], [3])
    if interleaved:
        parts = net.Neg(net.Slice(own, [1], [width], [3], [2])), net.Slice(own, [0], [width], [3], [2])
        turned = net.Reshape(net.Concat(*(net.Unsqueeze(part, [4]) for part in parts), axis=4), [0, 0, 0, width])
    else:
        turned = net.Concat(
            net.Neg(net.Slice(own, [width // 2], [width], [3])), net.Slice(own, [0], [width // 2], [3]), axis=3
        )
    result = net.Add(net.Mul(own, net.input(*tables, width)), net.Mul(net.input(*tables, width), turned))
    return result if width == 8 else net.Concat(result, net.Slice(x, [width], [8], [3]), axis=3)


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("width", [4, 8])
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("form", ["spelt", "spelt by token", "standard", "standard by token", "microsoft"])
def test_attention_rotates_its_queries(form, interleaved, width, tokens):
    net = MicrosoftNet(opset=23)
    settings = {"interleaved": interleaved, "rotary_embedding_dim": width, "num_heads": 3}
    places, tables = net.feed(np.arange(2 * tokens).reshape(2, tokens)), [net.normal(10, width // 2) for _ in range(2)]
    if form == "spelt":
        query = spelt_rotation(net, net.input(2, 3, tokens, 8), width, interleaved, [tokens])
    elif form == "spelt by token":
        query = net.Transpose(
            spelt_rotation(net, net.input(2, tokens, 3, 8), width, interleaved, [tokens, 1]), perm=[0, 2, 1, 3]
        )
    elif form == "standard":
        query = net.RotaryEmbedding(
            net.input(2, 3, tokens, 8), *(net.input(2, tokens, width // 2) for _ in range(2)), **settings
        )
    else:
        x = net.input(2, tokens, 24)
        x = (
            net.own("RotaryEmbedding", x, places, *tables, **settings)
            if form == "microsoft"
            else net.RotaryEmbedding(x, *tables, places, **settings)
        )
        query = net.Transpose(net.Reshape(x, [2, tokens, 3, 8]), perm=[0, 2, 1, 3])
    graph = check(net.case(net.Attention(query, net.input(2, 3, 7, 8), net.input(2, 3, 7, 8))))
    node = only_attention(graph, "checked", "gather", "expand")
    assert node.attributes["rotary"] == ("interleaved" if interleaved else "halves")


@pytest.mark.parametrize("past", ["none", "past", "lengths"])
@pytest.mark.parametrize(("causal", "left", "right"), [(0, -1, -1), (1, -1, -1), (1, 2, -1), (0, 0, 1), (0, -1, 2)])
def test_the_standard_operator_with_windows_and_lengths(past, causal, left, right):
    net = Net(25)
    operands = [net.input(2, 4, 5, 4), *(net.input(2, 2, 7, 4) for _ in range(2)), None]
    operands += [net.input(2, 2, 3, 4) if past == "past" else None for _ in range(2)]
    operands += [net.feed([3, 6])] * (past == "lengths")
    settings = {"is_causal": causal, "left_window_size": left, "right_window_size": right, "softcap": 2.0}
    case = net.case(net.Attention(*operands, outputs=3, **settings)[0])
    (expected,) = ReferenceEvaluator(case.model).run(None, case.inputs)
    if past == "lengths":
        for name in operands[1:3]:
            case.inputs[name][0, :, 3:] = np.nan
    graph = simplify(import_model(case.model))
    assert operators(graph).count("attention") == 1
    assert_same(evaluate_graph(graph, case.inputs), dict.fromkeys(graph.outputs, expected))
