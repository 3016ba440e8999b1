"""The arithmetic that exporters do on shapes, and sizes that have to agree."""

import numpy as np
import pytest

import luthier
from tests.sizes.harness import RangedNet, check_sizes


def extent(net, x, axis):
    return net.Gather(net.Shape(x), axis)


def listed(net, *scalars):
    return net.Concat(*(net.Unsqueeze(scalar, [0]) for scalar in scalars), axis=0)


def test_shapes_become_shapes_and_data(tmp_path):
    net = RangedNet(n=(0, 6), m=(1, 20))
    x = net.ranged("n", "m", 4)
    n, m = extent(net, x, 0), extent(net, x, 1)
    outputs = (
        net.Reshape(net.Relu(x), listed(net, net.Mul(n, m), 4), allowzero=1),
        net.Range(1, net.Add(m, n), 2),
        net.Expand(net.normal(1, 3), listed(net, m, 1)),
        net.ConstantOfShape(listed(net, n, net.Div(m, 2))),
        net.Slice(net.normal(12, 5), [0], listed(net, m), [0]),
        net.Mul(x, net.Sqrt(net.Cast(m, to=1))),
        net.Shape(x),
    )
    check_sizes(net, tmp_path, *outputs)


def test_slices_pads_and_joins(tmp_path):
    net = RangedNet(n=(1, 9), m=(1, 20))
    x = net.ranged("n", "m")
    outputs = (
        net.Slice(x, [-3], [2**63 - 1], [1]),
        net.Slice(x, [-1], [-(2**63)], [1], [-2]),
        net.Neg(net.Slice(x, [1, 2], [-1, 7], [0, 1])),
        net.Gather(x, -1, axis=1),
        net.Pad(x, [1, 2, 0, 3]),
        net.Concat(net.Relu(x), net.Tanh(net.Slice(x, [1], [99], [1])), x, axis=1),
        net.Tile(x, [2, 3]),
    )
    check_sizes(net, tmp_path, *outputs)


def test_dimensions_with_different_names_are_equal_or_broadcast(tmp_path):
    net = RangedNet(a=(1, 9), b=(1, 9))
    net.Add(net.ranged("a", 4), net.ranged("b", 4))
    check_sizes(net, tmp_path, sizes=[{"a": a, "b": b} for a, b in ((9, 9), (1, 1), (1, 5), (6, 1), (3, 3))])
    with (
        luthier.load(tmp_path / "ranged.so") as library,
        pytest.raises(luthier.LuthierError, match=r"\[2, 4\].*\[3, 4\]"),
    ):
        library.run(net.inputs_at(a=2, b=3))


def test_errors_name_the_input_the_axis_and_the_range(tmp_path):
    net = RangedNet(n=(2, 9))
    net.Add(net.ranged(3, "n"), net.ranged(3, "n"))
    check_sizes(net, tmp_path, sizes=1)
    with luthier.load(tmp_path / "ranged.so") as library:
        with pytest.raises(luthier.LuthierError, match=r'input "x0": axis 1 \(n\) has the range 2..9, and is 10'):
            library.run(net.inputs_at(n=10))
        with pytest.raises(
            luthier.LuthierError, match=r'"x1": axis 1 \(n\) has the range 2..9, and is 5 here but 4 on'
        ):
            library.run({**net.inputs_at(n=4), "x1": np.zeros((3, 5), np.float32)})


def test_a_window_larger_than_its_input_is_an_error_at_that_size_alone(tmp_path):
    net = RangedNet(width=(1, 30))
    net.Conv(net.ranged(1, 2, "width"), net.normal(3, 2, 5))
    check_sizes(net, tmp_path, sizes=[{"width": n} for n in (30, 5, 6)])
    with luthier.load(tmp_path / "ranged.so") as library, pytest.raises(luthier.LuthierError, match="a window of"):
        library.run(net.inputs_at(width=4))


def test_a_rank_that_a_size_decides_gets_a_plan_for_each_part_of_the_range(tmp_path):
    net = RangedNet(n=(1, 40))
    net.ReduceSum(net.Squeeze(net.ranged("n", 3)), [0], keepdims=0)
    check_sizes(net, tmp_path)


def test_blocked_quantisation_takes_one_scale_for_each_block(tmp_path):
    net = RangedNet(opset=21, n=(1, 30), blocks=(1, 8))
    x, scale = net.ranged("n", 3), net.ranged("blocks", 3, make=lambda random, shape: 1 + random.random(shape, "f"))
    net.DequantizeLinear(net.QuantizeLinear(x, scale, axis=0, block_size=4), scale, axis=0, block_size=4)
    check_sizes(net, tmp_path, sizes=[{"n": n, "blocks": -(-n // 4)} for n in (30, 1, 4, 5, 16)])
    with luthier.load(tmp_path / "ranged.so") as library:
        for n in (8, 13):
            with pytest.raises(luthier.LuthierError, match=r"do not fit .* block_size of 4"):
                library.run(net.inputs_at(n=n, blocks=3))
