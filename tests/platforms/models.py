"""Small models that have a use for everything in which platforms and variants differ."""

from functools import cache

import numpy as np

from tests.frontend.models import Net
from tests.toolchain import deployed


def byte_product(net):
    left, right = net.random.integers(256, size=(3, 24), dtype=np.uint8), net.random.integers(-60, 60, (24, 17))
    return net.MatMulInteger(net.feed(left), right.astype(np.int8))


@cache
def models():
    """The first has a use for every extension. The second calls the C library and the compiler's helpers."""
    net = Net()
    features = net.Relu(net.Conv(net.input(1, 16, 6, 6), net.normal(16, 16, 3, 3), net.normal(16), pads=[1] * 4))
    scores = net.MatMul(net.Reshape(features, [4, 144]), net.normal(144, 20))
    return {"one": net.case(scores, byte_product(net)), "two": deployed.cases()["two"]}


@cache
def model_to_tune():
    net = Net()
    return net.case(net.MatMul(net.input(4, 24), net.normal(24, 44)), byte_product(net))
