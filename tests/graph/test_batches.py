"""Splitting a batch for the first layers, with the cache made small enough for small models."""

import pytest

from luthier.graph.passes import batches
from tests.compiler.building import check_library
from tests.frontend.models import Net, check


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(batches, "_CACHED_BYTES", 16 << 10)


def conv_batches(graph):
    return [node.output.shape[0] for node in graph.nodes if node.operator == "conv"]


def test_large_tensors_go_piece_by_piece_and_large_weights_meet_the_whole_batch(tmp_path):
    net = Net()
    x = net.Relu(net.Conv(net.input(6, 3, 15, 15), net.normal(8, 3, 3, 3), pads=[1] * 4))
    x = net.Relu(net.Add(x, net.Conv(x, net.normal(8, 8, 1, 1))))
    net.Conv(x, net.normal(96, 8, 5, 5), strides=[5, 5])
    assert conv_batches(check(net.case())) == [2] * 6 + [6]
    check_library(net.case(), tmp_path)


def test_a_small_batch_stays_whole():
    net = Net()
    net.Conv(net.input(2, 3, 9, 9), net.normal(8, 3, 3, 3))
    assert conv_batches(check(net.case())) == [2]


@pytest.mark.parametrize("seed", range(24))
def test_random_layers_some_of_which_mix_the_images(seed, tmp_path):
    net = Net(seed=seed)
    images = int(net.random.choice([4, 5, 6, 37]))
    shape = (images, 8, 17, 17)
    values = [net.Conv(net.input(images, 2, 17, 17), net.normal(8, 2, 1, 1))]
    layers = [
        lambda x: net.Conv(x, net.normal(8, 1, 3, 3), pads=[1] * 4, group=8),
        lambda x: net.Conv(net.Concat(x, values[0], axis=1), net.normal(8, 16, 1, 1)),
        lambda x: net.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4),
        lambda x: net.Add(x, values[net.random.integers(len(values))]),
        lambda x: net.Mul(x, net.input(*[shape, (images, 1, 1, 1), (1, 8, 1, 1), (17,)][net.random.integers(4)])),
        lambda x: net.Add(x, net.normal(images, 1, 1, 1)),
        lambda x: net.Softmax(x, axis=0),
    ]
    for number in net.random.integers(len(layers), size=5):
        values.append(layers[number](values[-1]))
    case = net.case(values[-1], *values[2:3] * (seed % 3 == 0))
    check(case)
    if seed % 4 == 0:
        check_library(case, tmp_path)
