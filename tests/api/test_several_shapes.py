import numpy as np
import pytest

import luthier
from tests.frontend.models import Net, assert_same, run_reference


def network():
    net = Net()
    x = net.Conv(net.input(1, 64, 8, 8), net.normal(64, 64, 3, 3) / 24, pads=[1] * 4)
    x = net.BatchNormalization(x, net.normal(64), net.normal(64), net.normal(64), 1 + net.normal(64) ** 2)
    net.Add(net.Relu(x), net.input(1, 1, 1))
    return net.case(declared={"x0": ["n", 64, "h", "w"]}).model


SHAPES = [(1, 64, 8, 8), (2, 64, 5, 7), (1, 64, 12, 3)]


def inputs(shape):
    return {"x0": np.random.default_rng(0).standard_normal(shape, np.float32), "x1": np.float32([[[2]]])}


@pytest.mark.parametrize("build", [luthier.compile, lambda *given, **named: luthier.tune(*given, **named, trials=9)])
def test_the_inputs_pick_a_plan_and_the_plans_share_their_weights(build, tmp_path):
    model = luthier.load(build(network(), tmp_path / "model.so", shapes={"x0": SHAPES}).library)
    assert model.description["weight_bytes"] == 4 * (64 * 64 * 9 + 64)
    for shape in SHAPES * 2:
        assert_same(model.run(inputs(shape)), run_reference(network(), inputs(shape)))
    with pytest.raises(luthier.LuthierError, match=r"\[1, 64, 8, 8\] or \[2, 64, 5, 7\] or \[1, 64, 12, 3\], got"):
        model.run(inputs((1, 64, 9, 9)))


def test_shapes_that_cannot_be_paired_are_refused(tmp_path):
    with pytest.raises(luthier.LuthierError, match='3 for "x0", 2 for "x1"'):
        luthier.compile(network(), tmp_path / "model.so", shapes={"x0": SHAPES, "x1": [(1, 1, 1), (64, 1, 1)]})


def test_constants_that_follow_from_a_shape_are_not_shared(tmp_path):
    net = Net()
    x = net.input(3)
    net.Mul(x, net.Cast(net.Size(x), to=1))
    built = luthier.compile(net.case(declared={x: ["n"]}).model, tmp_path / "model.so", shapes=[(3,), (5,)])
    for size in (3, 5):
        (result,) = luthier.load(built.library).run({x: np.ones(size, np.float32)}).values()
        assert result.tolist() == [size] * size
