"""A quantised ConvTranspose is right in every form, whether or not it reaches the integer kernels."""

from random import Random

import numpy as np
import pytest

from luthier.frontend import import_model
from luthier.graph.passes import simplify
from tests.sizes.harness import RangedNet, check_sizes


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 16))])
def test_a_quantised_transposed_convolution_matches_onnx_runtime(seed, tmp_path):
    net, pick = RangedNet(seed=seed, n=(3, 21)), Random(seed).choice
    spatial, groups, byte = max(pick((1, 2)), 3 * (seed % 5 == 4)), 1 + (seed % 4 == 3), pick((np.uint8, np.int8))
    stride, dilation = pick(((1, 1), (2, 1), (3, 1), (1, 2)))
    x, zero = net.ranged(1, 6, *(5,) * (spatial - 1), "n"), byte(pick((0, 100)))
    x = net.DequantizeLinear(net.QuantizeLinear(x, 1 / 32, zero), 1 / 32, zero)
    stored = net.random.integers(-127, 128, (6, 4, *(pick((2, 3, 4)),) * spatial)).astype(np.int8)
    scale, point = pick(((0.01, np.int8(0)), ([0.01, 0.02, 0.005, 0.03], np.int8([0, 3, -7, 0]))))
    geometry = {"strides": [stride] * spatial, "dilations": [dilation] * spatial, "pads": [pick((0, 1))] * 2 * spatial}
    weight = net.DequantizeLinear(stored, scale, point, axis=1)
    y = net.ConvTranspose(
        x, weight, net.normal(4 * groups), group=groups, output_padding=[stride - 1] * spatial, **geometry
    )
    check_sizes(net, tmp_path, y, sizes=3)
    assert bool(simplify(import_model(net.model(y), {"x0": net.inputs_at(n=7)["x0"].shape})).unfused) == (groups > 1)
