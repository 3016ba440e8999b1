"""Sequences and optionals, alone and through branches and loops."""

from random import Random

import numpy as np
import pytest
from onnx import TensorProto, helper

from luthier.errors import ModelError
from luthier.frontend import import_model
from tests.frontend.lists.cases import FLAG, FLOATS, TURN, mapped
from tests.frontend.models import Net, check, operators
from tests.sizes.harness import RangedNet, check_sizes


def test_the_halves_of_a_split_are_views():
    net = Net()
    halves = net.SplitToSequence(net.input(1, 8), 4, axis=1)
    assert operators(check(net.case(net.SequenceAt(halves, 0), net.SequenceAt(halves, 1)))) == ["slice", "slice"]


@pytest.mark.parametrize("seed", range(40))
def test_random_edits_of_a_list_match_onnx_runtime(seed):
    net, random = Net(seed=seed), Random(seed)
    dtype, axis, width = random.choice((np.float32, np.float16)), random.randrange(3), random.choice((None, 1, 2, 3, 9))
    keeps = int(width not in (None, 1) or random.random() < 0.5)
    listed = net.SplitToSequence(net.input(5, 6, 7, dtype=dtype), width, axis=axis - 3, keepdims=keeps)
    count = -(-(5 + axis) // (width or 1))
    for _ in range(random.randrange(5)):
        if count > 1 and random.random() < 0.5:
            listed, count = net.SequenceErase(listed, random.choice((None, *range(-count, count)))), count - 1
        else:
            item = net.SequenceAt(listed, random.randrange(-count, count))
            listed, count = (
                net.SequenceInsert(listed, item, random.choice((None, *range(-count, count + 1)))),
                count + 1,
            )
    if width in (None, 1):
        new = random.randrange(2)
        whole = net.ConcatFromSequence(listed, axis=random.randrange(2 + keeps + new), new_axis=new)
        picked = net.SequenceAt(listed, net.feed(random.randrange(-count, count)))
    else:
        whole, picked = net.ConcatFromSequence(listed, axis=axis), net.SequenceAt(listed, -1)
    check(net.case(whole, picked, net.SequenceLength(listed)))


def appending(net, times, listed, make, goes_on=lambda turn: True):
    """A loop that appends what `make(turn, list)` gives."""

    def body(turn, _, items):
        return net.Identity(goes_on(turn)), net.SequenceInsert(items, make(turn, items))

    return net.Loop(times, True, listed, body=net.graph(body, TURN, FLAG, FLOATS))


def test_a_loop_that_builds_a_long_list_is_compiled_once():
    net = Net()
    x = net.input(2)
    listed = appending(net, 1100, net.SequenceConstruct(x), lambda turn, _: net.Mul(x, net.Cast(turn, to=1)))
    graph = check(net.case(net.ConcatFromSequence(listed, axis=0), net.SequenceAt(listed, -2)))
    assert operators(graph).count("loop") == 1


def test_a_loop_that_reads_its_list_or_appends_other_shapes_is_written_out():
    net = Net()
    x = net.input(4)
    chain = appending(net, 3, net.SequenceConstruct(x), lambda _, items: net.Tanh(net.SequenceAt(items, -1)))
    ragged = appending(net, 3, chain, lambda turn, _: net.Slice(x, net.Reshape(turn, [1]), [4]))
    assert "loop" not in operators(check(net.case(net.ConcatFromSequence(ragged, axis=0))))


def test_lists_follow_sizes_that_vary(tmp_path):
    net = RangedNet(n=(1, 40))
    x = net.ranged(2, "n", 3)
    rows, chunks = net.SplitToSequence(x, axis=1, keepdims=0), net.SplitToSequence(x, 4, axis=1)

    def row(turn, _):
        return net.Relu(net.SequenceAt(rows, turn))

    def chunk(turn, _):
        return net.ReduceSum(net.SequenceAt(chunks, turn), [1], keepdims=0)

    built = appending(net, net.SequenceLength(rows), net.SequenceEmpty(), row)
    built = appending(net, net.SequenceLength(chunks), built, chunk)
    outputs = (
        net.ConcatFromSequence(built, axis=1, new_axis=1),
        net.ConcatFromSequence(net.SequenceErase(built, 0), axis=0),
        net.ConcatFromSequence(mapped(net, net.Neg, rows), axis=1),
        net.SequenceAt(built, 1),
        net.SequenceAt(chunks, -1),
    )
    check_sizes(net, tmp_path, *outputs)


def test_data_may_end_a_loop_that_builds_a_list_and_loops_may_nest():
    net = Net()
    x, last = net.input(3), net.feed(2)

    def outer(turn, _, items):
        return net.Less(turn, last), appending(
            net, 2, items, lambda inner, _: net.Add(x, net.Cast(net.Mul(turn, inner), to=1))
        )

    listed = net.Loop(9, True, net.SequenceEmpty(), body=net.graph(outer, TURN, FLAG, FLOATS))
    graph = check(net.case(net.ConcatFromSequence(listed, axis=0, new_axis=1), net.SequenceAt(listed, -1)))
    assert sum("loop" in operators(body) for body, _ in graph.nested()) == 2


@pytest.mark.parametrize("taken", [False, True])
def test_lists_and_optionals_pass_through_a_branch_that_data_picks(taken):
    net = Net(18)
    x, y = net.input(2, 3), net.input(4, 3)
    one, nothing = net.SequenceConstruct(x), helper.make_tensor_type_proto(TensorProto.FLOAT, [2])

    def then():
        return net.SequenceConstruct(x, y), net.SequenceInsert(one, net.Neg(x)), net.Optional(type=nothing)

    def otherwise():
        return net.SequenceConstruct(y, net.Neg(y)), one, net.Optional(type=nothing)

    *lists, absent = net.If(net.feed(taken), then_branch=net.graph(then), else_branch=net.graph(otherwise), outputs=3)
    check(net.case(*(net.ConcatFromSequence(listed, axis=0) for listed in lists), net.OptionalHasElement(absent)))


def test_a_list_passes_through_a_function():
    net = Net()
    net.Last(net.SplitToSequence(net.input(3, 2)), -1, domain="local")
    case, body = net.case(), [helper.make_node("SequenceAt", ["items", "at"], ["item"])]
    case.model.functions.append(
        helper.make_function("local", "Last", ["items", "at"], ["item"], body, case.model.opset_import)
    )
    case.model.opset_import.append(helper.make_opsetid("local", 1))
    check(case)


def _either(net, first, second):
    return net.If(net.feed(True), then_branch=net.graph(first), else_branch=net.graph(second))


_NOTHING = helper.make_tensor_type_proto(TensorProto.FLOAT, [2])
_REFUSED = {
    "output .* is a sequence": lambda net, x: net.SequenceConstruct(x),
    "Relu.* is a sequence, and must be a tensor": lambda net, x: net.Relu(net.SequenceConstruct(x)),
    "SequenceAt.* cannot be a tensor": lambda net, x: net.SequenceAt(x, 0),
    "position 3 is out of range": lambda net, x: net.SequenceAt(net.SplitToSequence(x), 3),
    "sequence is empty": lambda net, x: net.ConcatFromSequence(net.SequenceEmpty(), axis=0),
    "different shapes": lambda net, x: net.ConcatFromSequence(net.SplitToSequence(x, 2), axis=0, new_axis=1),
    "cannot have the size 0": lambda net, x: net.SequenceLength(net.SplitToSequence(x, 0)),
    "cannot take a tensor of int64": lambda net, x: net.SequenceLength(net.SequenceInsert(net.SequenceEmpty(), [1])),
    "optional is empty": lambda net, x: net.OptionalGetElement(net.Optional(type=_NOTHING)),
    "data decides its branch, and they give a tensor and an empty optional": lambda net, x: net.OptionalHasElement(
        _either(net, lambda: net.Optional(x), lambda: net.Optional(type=_NOTHING))
    ),
    "SequenceAt.* depends on data": lambda net, x: net.SequenceAt(net.SplitToSequence(x, [1, 2]), net.feed(0)),
}


@pytest.mark.parametrize("message", _REFUSED)
def test_what_cannot_be_built_is_explained(message):
    net = Net(18)
    with pytest.raises(ModelError, match=message):
        import_model(net.case(_REFUSED[message](net, net.input(3, 2))).model)


@pytest.mark.slow
def test_lists_whose_lengths_data_decides_compile_with_ranges(tmp_path):
    net = RangedNet(n=(1, 20))
    x = net.ranged("n", 3)
    rows = net.SplitToSequence(x, keepdims=0)

    def is_low(row):
        return net.Less(net.Gather(row, 0), 1.0)

    def row(turn, _=None):
        return net.SequenceAt(rows, turn)

    taken = appending(net, net.SequenceLength(rows), net.SequenceEmpty(), row, lambda turn: is_low(row(turn)))
    longer, same = net.graph(lambda: net.SequenceInsert(taken, row(0), 0)), net.graph(lambda: taken)
    chosen = net.If(net.Less(net.Gather(row(-1), 1), 0.0), then_branch=longer, else_branch=same)
    best = net.SequenceAt(rows, net.ArgMax(net.Gather(x, 2, axis=1), keepdims=0))
    outputs = net.ConcatFromSequence(chosen, axis=0), net.SequenceAt(chosen, -1), net.SequenceLength(chosen), best
    check_sizes(net, tmp_path, *outputs, sizes=20)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_lists_follow_a_range(seed, tmp_path):
    net, random = RangedNet(n=(4, 33)), Random(seed)
    x, width = net.ranged(2, "n"), random.choice((1, 2, 3))
    parts = net.SplitToSequence(x, width, axis=1)
    parts = net.SequenceInsert(
        parts, net.Neg(net.SequenceAt(parts, random.choice((0, 1, -1)))), random.choice((None, 0, 1, -1))
    )
    parts = net.SequenceErase(parts, random.choice((None, 0, 1, -2)))
    negated = mapped(net, net.Neg, net.SplitToSequence(x, axis=1))
    outputs = net.ConcatFromSequence(parts, axis=1), net.SequenceAt(parts, random.choice((0, 1, -1, -2)))
    check_sizes(net, tmp_path, *outputs, net.ConcatFromSequence(negated, axis=0), sizes=10)
