"""A model with a node that ONNX does not define: the cost volume of a stereo network.

python examples/custom_onnx_node.py [SECONDS]
"""

import sys

import numpy as np
from onnx import TensorProto, helper

import luthier
from luthier import te


@te.register("CostVolume", domain="com.example")
def cost_volume(left, right, *, disparities):
    """How well each pixel on the left matches the pixel that lies d further left in the right image."""
    images, channels, height, width = left.shape
    c = te.reduce_axis(channels, name="c")

    def match(n, d, y, x):
        return te.sum(left[n, c, y, x] * right[n, c, y, x - d], axis=c, where=x >= d) / channels

    return te.compute((images, disparities, height, width), match)


shape = (1, 32, 48, 64)
graph = helper.make_graph(
    [
        helper.make_node("CostVolume", ["left", "right"], ["volume"], domain="com.example", disparities=12),
        helper.make_node("Relu", ["volume"], ["scores"]),
    ],
    "stereo",
    [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in ("left", "right")],
    [helper.make_tensor_value_info("scores", TensorProto.FLOAT, None)],
)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("com.example", 1)])

result = luthier.tune(model, "stereo.so", time=float(sys.argv[1]) if len(sys.argv) > 1 else 10)
print(f"untuned {result.untuned_ms:.3f} ms, tuned {result.tuned_ms:.3f} ms")

# The library holds the operator's code, so whatever loads it needs no registration.
left, right = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
scores = luthier.load("stereo.so").run({"left": left, "right": right})["scores"]

expected = np.zeros_like(scores)
for d in range(12):
    expected[:, d, :, d:] = (left[..., d:] * right[..., : 64 - d]).mean(axis=1)
np.testing.assert_allclose(scores, np.maximum(expected, 0), atol=1e-5)
print("the result matches NumPy")
