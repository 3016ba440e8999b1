"""The rewrites that speech synthesisers need: transposed convolutions as ordinary ones, and residuals stored once."""

import numpy as np
import pytest

from tests.frontend.models import Net, check, operators
from tests.schedules.test_own_terms import seeds
from tests.schedules.test_spaces import pick
from tests.sizes.harness import RangedNet, check_sizes


def random_geometry(random, spatial, whole_phases=True):
    strides = [pick(random, 1, 2, 3) for _ in range(spatial)]
    window = [stride * pick(random, 1, 2, 3) + (not whole_phases) * pick(random, 0, 1) for stride in strides]
    return window, {
        "strides": strides,
        "dilations": [pick(random, 1, 2) if stride == 1 else 1 for stride in strides],
        "pads": [int(random.integers(taps + 1)) for taps in window * 2],
        "output_padding": [int(random.integers(stride)) for stride in strides],
    }


@pytest.mark.parametrize("seed", range(12))
def test_a_transposed_convolution_becomes_an_ordinary_one_with_its_epilogue(seed):
    net, spatial = Net(seed=seed), 1 + seed % 2
    window, geometry = random_geometry(net.random, spatial)
    y = net.ConvTranspose(net.input(2, 3, *[9] * spatial), net.normal(3, 4, *window), net.normal(4), **geometry)
    net.PRelu(y, net.normal(4, *[1] * spatial))
    found = [name for name in operators(check(net.case())) if name != "reshape"]
    assert found == ["conv", "add", "prelu", "interleave"]


def test_phases_with_fewer_taps_are_not_filled_with_float_zeros():
    net = Net()
    net.ConvTranspose(net.input(1, 2, 5), net.normal(2, 2, 3), strides=[2])
    assert operators(check(net.case())) == ["conv_transpose"]


@pytest.mark.parametrize("seed", range(8))
def test_phases_of_two_lengths_become_two_convolutions_if_the_filters_are_few(seed):
    net, rows = Net(seed=seed), [3] * (seed % 2)
    stride = int(net.random.integers(3, 9))
    taps = stride * int(net.random.integers(1, 4)) + int(net.random.integers(1, stride))
    x = net.normal(2, 3, *rows, 12)
    x[0, ..., 6] = np.inf  # which a tap of zero would turn into NaN
    weight = np.abs(net.normal(3, 2, *rows, taps))
    geometry = {
        "strides": [*[1] * len(rows), stride],
        "pads": [pad for _ in "ab" for pad in (*[1] * len(rows), int(net.random.integers(taps + 1)))],
        "output_padding": [*[0] * len(rows), int(net.random.integers(stride))],
    }
    net.ConvTranspose(net.feed(x), weight, net.normal(2), **geometry)
    assert operators(check(net.case())).count("conv") == 2


@pytest.mark.parametrize("seed", range(8))
def test_a_quantised_transposed_convolution_multiplies_bytes(seed):
    net, spatial = Net(seed=seed), 1 + seed % 2
    (window, geometry), random = random_geometry(net.random, spatial, whole_phases=False), net.random
    shape = (4,) if seed % 4 < 2 else ()
    scale, zero = np.float32(random.uniform(0.01, 0.02, shape)), np.int8(random.integers(-9, 9, shape) * (seed > 3))
    weight = net.DequantizeLinear(random.integers(-127, 127, (3, 4, *window), np.int8), scale, zero, axis=1)
    x = net.DequantizeLinear(net.feed(random.integers(0, 255, (1, 3, *[9] * spatial), np.uint8)), 0.01, np.uint8(99))
    net.ConvTranspose(x, weight, net.normal(4), **geometry)
    graph = check(net.case())
    assert {node.inputs[0].dtype.name for node in graph.nodes if node.kind == "anchor"} == {"uint8"}
    assert not graph.unfused


def residual_block(net, x, channels, taps, dilation):
    weight = net.normal(channels, channels, taps) / (channels * taps) ** 0.5
    geometry = {"dilations": [dilation], "pads": [dilation * (taps // 2)] * 2}
    return net.Add(net.Conv(net.LeakyRelu(x, alpha=0.1), weight, net.normal(channels), **geometry), x)


@pytest.mark.parametrize("is_read", [False, True])
def test_a_residual_is_recovered_unless_something_else_reads_it(is_read):
    net = Net()
    x = net.Conv(net.input(1, 3, 20), net.normal(4, 3, 1))
    y = residual_block(net, x, 4, 3, 2)
    assert ("add_leaky" in operators(check(net.case(y, *[net.Abs(x)] * is_read)))) != is_read


@pytest.mark.parametrize("seed", seeds(0, 2))
def test_a_vocoder_runs_at_every_length_without_copies_between_its_layers(seed, tmp_path):
    net = RangedNet(seed=seed, frames=(1, 140))
    x = net.ConvTranspose(
        net.ranged(1, 16, "frames"), net.normal(16, 32, 8) / 6, net.normal(32), strides=[4], pads=[2, 2]
    )
    x = residual_block(net, residual_block(net, x, 32, 7, 3), 32, 3 + 8 * seed, 1)
    net.Tanh(net.Conv(x, net.normal(1, 32, 7) / 15, pads=[3, 3]))
    for plan in check_sizes(net, tmp_path, tolerance=5e-5)["variants"][0]["plans"]:
        assert sum(not kernel["summary"].startswith("conv") for kernel in plan["kernels"]) <= 2


@pytest.mark.parametrize("dtype", [np.float16, np.int8])
def test_the_weights_of_a_transposed_convolution_stay_narrow(dtype):
    net = Net()
    stored = net.random.integers(-99, 99, (3, 4, 4)).astype(dtype)
    scales = np.float32([0.1, 0.2, 0.3, 0.4])
    weight = net.Cast(stored, to=1) if dtype == np.float16 else net.DequantizeLinear(stored, scales, axis=1)
    net.ConvTranspose(net.input(1, 3, 9), weight, net.normal(4), strides=[2])
    assert [node.inputs[1].dtype.numpy for node in check(net.case()).nodes if node.kind == "anchor"] == [dtype]
