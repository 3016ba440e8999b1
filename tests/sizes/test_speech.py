"""The blocks that speech synthesisers repeat, over signals of any length."""

import numpy as np
import pytest

import luthier
from tests.frontend.models import Net
from tests.sizes.harness import RangedNet, check_sizes

CHANNELS = 32


def styled_snake(net, x, style):
    """An instance normalisation spelt out, with its scale and bias from an input, and then x + sin(ax)^2 / a."""
    centred = net.Sub(x, net.ReduceMean(x, axes=[2]))
    variance = net.ReduceMean(net.Mul(centred, centred), axes=[2])
    scale, bias = net.Split(style, axis=1, outputs=2)
    x = net.Add(net.Mul(net.Add(scale, 1.0), net.Div(centred, net.Sqrt(net.Add(variance, 1e-5)))), bias)
    rate = np.abs(net.normal(1, CHANNELS, 1)) + np.float32(0.5)
    return net.Add(x, net.Mul(1 / rate, net.Pow(net.Sin(net.Mul(rate, x)), 2.0)))


def convolution(net, x, quantised=False):
    if not quantised:
        return net.Conv(x, net.normal(CHANNELS, CHANNELS, 5) / np.float32(12), pads=[2, 2])
    whole, scale, zero = net.DynamicQuantizeLinear(x, outputs=3)
    weights = net.random.integers(0, 128, (CHANNELS, CHANNELS, 5), dtype=np.uint8)
    sums = net.ConvInteger(whole, weights, zero, np.uint8(60), pads=[2, 2])
    return net.Mul(net.Cast(sums, to=1), net.Mul(scale, 0.002))


@pytest.mark.parametrize("quantised", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_styled_normalisation_is_one_kernel_in_its_convolutions_layout(tmp_path, quantised):
    net = RangedNet(t=(8, 3000))
    x, style = net.Transpose(net.ranged(1, "t", CHANNELS), perm=[0, 2, 1]), net.input(1, 2 * CHANNELS, 1)
    y = net.Transpose(convolution(net, styled_snake(net, convolution(net, x, quantised), style)), perm=[0, 2, 1])
    sizes, net.dims = net.some_sizes(3), {"t": "8..3000@1500"}
    description = check_sizes(net, tmp_path, y, sizes=sizes, tolerance=1e-4)
    summaries = [kernel["summary"] for kernel in description["variants"][0]["plans"][0]["kernels"]]
    assert sum("layer_norm" in summary and "sin" in summary for summary in summaries) == 1
    assert not any(summary.startswith("copy") for summary in summaries)


def test_a_phase_that_sums_to_any_size_has_the_right_sine(tmp_path):
    net = RangedNet(t=(1, 2000))
    steps = net.ranged(1, "t", 3, make=lambda random, shape: np.float32(random.integers(0, 200, shape)))
    phase = net.CumSum(steps, np.int64(1))
    check_sizes(net, tmp_path, net.Sin(phase), net.Cos(phase), sizes=2, tolerance=1e-6)


@pytest.mark.parametrize("points", [20, 120, 131])
def test_an_exported_atan2_of_a_spectrum_has_the_phases_of_pytorch(tmp_path, points):
    net = Net()
    frames = net.normal(80, points, 1)
    # Steady frames, bare and under a window, whose higher bins are 0 + 0i but for rounding. Silence has no rounding.
    frames[:40] = frames[:40, :1]
    frames[:20] *= np.float32(np.hanning(points + 1)[:-1, None])
    frames[0] = 0
    spectrum = net.DFT(net.feed(frames), axis=1, onesided=1)
    real, imaginary = (net.Gather(spectrum, np.int64(part), axis=2) for part in (0, 1))
    angle = net.Atan(net.Div(imaginary, real))
    turned = net.Where(net.Greater(imaginary, 0.0), net.Add(angle, np.pi), net.Sub(angle, np.pi))
    phase = net.Where(net.Less(real, 0.0), turned, angle)
    luthier.compile(net.case(phase).model, tmp_path / "phase.so")
    with luthier.load(tmp_path / "phase.so") as library:
        actual = library.run(net.inputs)[phase]
    assert np.isfinite(actual).all()
    expected = np.angle(np.fft.rfft(np.float64(frames[40:, :, 0])) + 0j)
    # Bluestein's method rounds the first bin's imaginary part, so its phase is either pi or -pi.
    kept = slice(points == 131, None)
    np.testing.assert_allclose(actual[40:, kept], expected[:, kept], atol=1e-3)


@pytest.mark.parametrize(
    ("sides", "window", "geometry"),
    [
        (["t"], [5], {"pads": [6, 6], "dilations": [3]}),
        pytest.param(["t", "u"], [3, 2], {"pads": [1, 0, 2, 1], "strides": [2, 3]}, marks=pytest.mark.slow),
    ],
)
def test_an_integer_convolution_with_asymmetric_weights_is_exact(tmp_path, sides, window, geometry):
    net = RangedNet(n=(1, 2), **dict.fromkeys(sides, (3, 90)))
    x = net.ranged("n", 19, *sides, make=lambda random, shape: random.integers(0, 256, shape, dtype=np.uint8))
    weights = net.random.integers(0, 128, (5, 19, *window), dtype=np.uint8)
    y = net.ConvInteger(x, weights, np.uint8(9), np.uint8(60), **geometry)
    sizes, net.dims = net.some_sizes(6), {"n": (1, 2), **dict.fromkeys(sides, "3..90@40")}
    check_sizes(net, tmp_path, y, sizes=sizes, tolerance=0)


@pytest.mark.parametrize(
    ("channels", "filters", "attributes"),
    [
        (24, 40, {"pads": [9, 4], "dilations": [3]}),
        pytest.param(3, 17, {"strides": [2]}, marks=pytest.mark.slow),
        pytest.param(512, 32, {"pads": [3, 3], "group": 2}, marks=pytest.mark.slow),
    ],
)
def test_the_last_tile_of_a_long_signal_steps_back(tmp_path, channels, filters, attributes):
    net = RangedNet()
    weights = net.normal(filters, channels // attributes.get("group", 1), 7) / np.float32(channels)
    y = net.Conv(net.ranged(1, channels, "t"), weights, **attributes)
    sizes, net.dims = [{"t": length} for length in (*range(70, 100), 2999, 5000)], {"t": "70..5000@4000"}
    check_sizes(net, tmp_path, y, sizes=sizes, threads=2, no_winograd=True)
