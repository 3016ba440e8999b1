"""Only what a slice keeps is computed, wherever that changes no answer."""

import numpy as np
import pytest

from tests.frontend.models import Net, check


def encoder_layer(net, x, mask):
    def heads(order):
        return net.Transpose(net.Reshape(net.MatMul(x, net.normal(12, 12) / 4), [2, 9, 3, 4]), perm=order)

    weights = net.Softmax(net.Add(net.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), mask), axis=-1)
    mixed = net.Reshape(net.Transpose(net.MatMul(weights, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3]), [2, 9, 12])
    y = net.Add(net.Add(x, mixed), net.normal(9, 12))
    return net.Add(y, net.MatMul(net.LayerNormalization(y, net.normal(12)), net.normal(12, 12)))


def rows_of_products(graph):
    return sorted(node.output.shape[-2] for node in graph.nodes if node.operator in ("matmul", "attention"))


@pytest.mark.parametrize("mask_shape", [(9,), (2, 1, 9, 9)])
@pytest.mark.parametrize(("start", "stop", "step", "rows"), [(0, 1, 1, 1), (8, 9, 1, 1), (2, 5, 2, 3), (6, 3, -1, 3)])
def test_the_last_layer_computes_the_tokens_that_are_read(mask_shape, start, stop, step, rows):
    net = Net()
    net.Slice(encoder_layer(net, net.input(2, 9, 12), net.input(*mask_shape)), [start], [stop], [1], [step])
    assert rows_of_products(check(net.case())) == [rows] * 3 + [9, 9]


def test_a_tensor_that_is_also_read_whole_stays_whole():
    net = Net()
    y = encoder_layer(net, net.input(2, 9, 12), net.input(9))
    assert rows_of_products(check(net.case(net.Gather(y, 0, axis=1), y))) == [9] * 5


@pytest.mark.parametrize("seed", range(60))
def test_slices_of_random_chains_keep_their_values(seed):
    net = Net(seed=seed)
    steps = [
        lambda x: net.Softmax(x, axis=int(net.random.integers(3))),
        lambda x: net.LayerNormalization(x, net.normal(6), axis=-1),
        lambda x: net.Transpose(x, perm=net.random.permutation(3)),
        lambda x: net.Reshape(net.Tanh(net.Reshape(x, [[36, 6], [6, 36], [6, 2, 3, 6]][seed % 3])), [6, 6, 6]),
        lambda x: net.MatMul(x, tensors[net.random.integers(len(tensors))]),
        lambda x: net.Add(x, net.normal(*np.where(net.random.integers(2, size=3), 6, 1))),
    ]
    tensors = [net.input(6, 6, 6)]
    for number in net.random.integers(len(steps), size=4):
        tensors.append(steps[number](tensors[-1]))
    axis = int(net.random.integers(3))
    check(net.case(*(net.Gather(tensors[-1 - each], int(net.random.integers(6)), axis=axis) for each in (0, seed % 2))))
