"""The models that are deployed, and files that tell a C program what they should answer."""

import struct

import numpy as np
from onnx import helper

from tests.frontend.models import Case, Net, run_reference

# Both batch sizes are built. The other inputs keep their shapes.
SHAPES = {"input.1": [(1, 8, 12, 12), (3, 8, 12, 12)]}


def _image(net, *shape):
    """An input with the name that PyTorch's exporter gives, which is no C name."""
    net.inputs["input.1"] = net.normal(*shape)
    return "input.1"


def detector(seed=0):
    """Packed and unpacked weights, a loop, a branch, an index that may be refused, and an output of varying size."""
    net = Net(seed=seed)
    image, index, count = _image(net, 1, 8, 12, 12), net.feed([0, 3, 0, 9]), net.feed(2)
    x = net.Relu(net.Conv(image, net.normal(16, 8, 3, 3) / 8, net.normal(16), pads=[1] * 4))
    weight = net.constant(net.normal(16, 16, 3, 3) / 12)

    def body(_, condition, value):
        return condition, net.Tanh(net.Conv(value, weight, pads=[1] * 4))

    formals = np.int64(0), np.True_, np.zeros((1, 16, 12, 12), np.float32)
    x = net.Loop(count, None, x, body=net.graph(body, *formals, open_shapes=True))
    arms = {"then_branch": net.graph(lambda: net.Neg(x)), "else_branch": net.graph(lambda: net.Mul(x, 2.0))}
    pooled = net.Flatten(net.GlobalAveragePool(net.If(net.Greater(count, 1), **arms)))
    scores = net.Gather(net.Gemm(pooled, net.normal(16, 10), net.normal(10)), index, axis=1)
    return net.case(scores, net.NonZero(index), declared={"input.1": ("batch", 8, 12, 12)})


def detector_inputs(count):
    """Both shapes, both branches, and loops of several lengths."""
    random = np.random.default_rng(1)
    return [
        {
            "input.1": random.standard_normal(SHAPES["input.1"][number % 2], np.float32),
            "x1": random.integers(1, 10, 4) * (np.arange(4) < number % 5),
            "x2": np.array(number % 3),
        }
        for number in range(count)
    ]


def classifier(seed=0):
    """One input and one output."""
    net = Net(seed=seed)
    x = net.Relu(net.Conv(_image(net, 1, 3, 8, 8), net.normal(8, 3, 3, 3) / 5, pads=[1] * 4))
    net.Gemm(net.Flatten(x), net.normal(512, 10) / 20, net.normal(10))
    return net.case()


def c1(weight) -> Case:
    net = Net(13)
    net.Relu(net.Conv(net.input(1, 64, 56, 56), np.full((64, 64, 3, 3), weight, np.float32), pads=[1] * 4))
    return net.case()


def write_cases(path, model, feeds):
    """Each run's inputs and then ONNX Runtime's outputs, as c/cases.h reads them."""
    with open(path, "wb") as file:
        for feed in feeds:
            for array in (*feed.values(), *run_reference(model, feed).values()):
                shape = (*array.shape, *[0] * (8 - array.ndim))
                dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
                file.write(struct.pack("11q", dtype, array.ndim, *shape, array.nbytes) + array.tobytes())
