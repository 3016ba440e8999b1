"""The model that the files here were built from."""

import numpy as np

from tests.frontend.models import Net


def layer(scale=1):
    """y = relu(x @ w + b). No number is random, since a generator's stream may change."""
    net = Net()
    weight, bias = np.arange(-5, 7, dtype=np.float32).reshape(3, 4), np.float32([1, 2, 3, 4])
    net.Relu(net.Add(net.MatMul(net.feed([[1.0, 2.0, 3.0]]), scale * weight), bias))
    return net.case()
