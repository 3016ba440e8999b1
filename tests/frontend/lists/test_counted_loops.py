"""Loops whose count follows from their condition."""

from random import Random

import numpy as np
import pytest
from onnx import TensorProto

from tests.frontend.lists.cases import FLAG, TURN
from tests.frontend.models import Net, check, operators
from tests.sizes.harness import RangedNet, check_sizes


def counting(net, first, advance, goes_on, limit=None, enters=True):
    """A loop with a counter in its state, and a scan output. `goes_on` is given the next count and the turn."""
    x = net.input(2)

    def body(turn, _, count):
        following = advance(count)
        return goes_on(following, turn), following, net.Mul(x, net.Cast(count, to=TensorProto.FLOAT))

    return net.Loop(limit, enters, first, body=net.graph(body, TURN, FLAG, np.asarray(first)), outputs=2)


def test_a_condition_on_constants_gives_four_turns():
    net = Net()
    _, stack = counting(net, np.int32(0), lambda i: net.Add(i, np.int32(1)), lambda i, _: net.Less(i, np.int32(4)))
    graph = check(net.case(stack))
    assert graph.outputs[stack].shape == (4, 2)
    assert "loop" in operators(graph)


@pytest.mark.parametrize("seed", range(60))
def test_a_random_count_is_known_when_compiling(seed):
    net, random = Net(), Random(seed)
    number, rises = random.choice((np.int32, np.int64, np.float32)), random.random() < 0.5
    first, stride, end = (number(random.randrange(*span)) for span in ((-5, 6), (1, 4), (-9, 10)))

    def goes_on(count, turn):
        pair = (count, end) if rises else (end, count)
        flag = random.choice((
            lambda: net.Less(*pair), lambda: net.LessOrEqual(*pair),
            lambda: net.Not(net.Greater(*pair)), lambda: net.Not(net.GreaterOrEqual(*pair)),
            lambda: net.Not(net.Equal(count, first + (3 if rises else -3) * stride)),
        ))()  # fmt: skip
        return net.And(flag, net.Less(net.Add(1, turn), 5)) if seed % 3 == 0 else flag

    limit = random.choice((None, 4, 2**31 - 1))
    outputs = counting(net, first, lambda i: net.Add(i, stride) if rises else net.Sub(i, stride), goes_on, limit)
    graph = check(net.case(*outputs))
    assert "loop" in operators(graph)
    assert not graph.usual


def test_a_counter_that_doubles_or_wraps_is_followed_turn_by_turn():
    net = Net()
    doubling = counting(net, np.int64(1), lambda i: net.Mul(i, 2), lambda i, _: net.Less(i, 20))
    start, stride = np.int32(2**31 - 9), np.int32(5)
    wrapping = counting(
        net,
        start,
        lambda i: net.Add(i, stride),
        lambda i, turn: net.And(net.Less(i, start + np.int32(7)), net.Less(turn, 4)),
    )
    check(net.case(*doubling, *wrapping))


def test_a_count_bounds_a_loop_that_data_may_end():
    net = Net()
    end = net.feed(3)
    check(
        net.case(*counting(net, TURN, lambda i: net.Add(i, 1), lambda i, _: net.And(net.Less(i, 9), net.Less(i, end))))
    )


def test_the_count_may_be_a_size(tmp_path):
    net = RangedNet(n=(1, 50))
    x = net.ranged("n", 3)
    steps, one = net.Cast(net.Gather(net.Shape(x), 0), to=TensorProto.INT32), np.int32(1)

    def body(turn, _, time, end, total):  # tf2onnx carries the end along too
        time, total = net.Add(time, one), net.Add(total, net.Gather(x, time))
        return net.Less(time, end), time, end, total, total

    graph = net.graph(body, TURN, FLAG, one, one, np.zeros(3, "f"))
    start = np.int32(0)
    *_, sums = net.Loop(None, net.Less(start, steps), start, steps, np.zeros(3, "f"), body=graph, outputs=4)
    check_sizes(net, tmp_path, sums)
