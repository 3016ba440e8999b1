"""DFT and STFT against NumPy's transforms in float64."""

import numpy as np
import pytest

import luthier
from luthier.errors import ModelError
from luthier.frontend import import_model
from luthier.frontend.operators.signals import fft
from luthier.graph.evaluate import evaluate_graph
from tests.cli.commands import succeeds
from tests.emulation import CPUS, emulator
from tests.frontend.models import Net, single
from tests.sizes.harness import RangedNet, check_sizes

# Parts of the input, inverse, one-sided.
KINDS = [(1, 0, 0), (1, 0, 1), (2, 0, 0), (1, 1, 0), (2, 1, 0), (2, 1, 1)]


def transformed(x, length, inverse=False, one_sided=False):
    numbers = x.astype(np.float64) @ np.array([1, 1j])[: x.shape[-1]]
    if inverse and one_sided:
        return np.fft.irfft(numbers, length)[..., None]
    spectra = (np.fft.ifft if inverse else np.fft.fft)(numbers, length)[..., : length // 2 + 1 if one_sided else None]
    return np.stack((spectra.real, spectra.imag), -1)


def assert_close(actual, expected):
    """The root of the mean squared error is a few roundings, as in any good FFT."""
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= 4 * np.finfo(actual.dtype).eps * np.linalg.norm(expected)


def every_kind(net, points, length, dtype=np.float32):
    """Add a transform of each kind. Return their expected results by name."""
    expected = {}
    for parts, inverse, one_sided in KINDS:
        x = net.input(2, points, parts, dtype=dtype)
        name = net.DFT(x, length, axis=1, inverse=inverse, onesided=one_sided)
        expected[name] = transformed(net.inputs[x], length, inverse, one_sided)
    return expected


@pytest.mark.parametrize("most_twiddled", [0, 1 << 17])
@pytest.mark.parametrize(("points", "length"), [(1, 1), (2, 2), (9, 7), (30, 45), (74, 74), (131, 131), (1200, 1100)])
def test_every_kind_of_transform(monkeypatch, points, length, most_twiddled):
    monkeypatch.setattr(fft, "_MOST_TWIDDLED", most_twiddled)
    net = Net()
    expected = every_kind(net, points, length, np.float64)
    for name, actual in evaluate_graph(import_model(net.case(*expected).model), net.inputs).items():
        assert actual.dtype == np.float64
        np.testing.assert_allclose(actual, expected[name], atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("length", [127, 1009, 4096, 48_000])
def test_compiled_transforms_round_as_little_as_an_fft(tmp_path, length):
    net = Net()
    expected = every_kind(net, length, length)
    luthier.compile(net.case(*expected).model, tmp_path / "dft.so")
    with luthier.load(tmp_path / "dft.so") as library:
        for name, actual in library.run(net.inputs).items():
            assert_close(actual, expected[name])


@pytest.mark.parametrize(
    ("length", "step"),
    [(400, 160), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(20, 5), (257, 300), (4096, 1024)])],
)
def test_a_varying_number_of_frames(tmp_path, length, step):
    net = RangedNet(n=(1, 3), m=f"{length}..{length + 40 * step}@{length + 20 * step}")
    signal, window = net.ranged("n", "m", 1), net.input(length)
    luthier.compile(net.model(net.STFT(signal, step, window)), tmp_path / "stft.so", dims=net.dims)
    with luthier.load(tmp_path / "stft.so") as library:
        for batch, more in [(3, 40 * step), (1, 0), (2, step - 1), (1, 16 * step + 1), (3, 6 * step)]:
            inputs = net.inputs_at(n=batch, m=length + more)
            frames = np.lib.stride_tricks.sliding_window_view(inputs[signal][..., 0], length, 1)[:, ::step]
            (actual,) = library.run(inputs).values()
            assert_close(actual, transformed((frames * inputs[window])[..., None], length, one_sided=True))


@pytest.mark.slow
@pytest.mark.parametrize(("cpu", "length"), [("cortex-a53", 400), ("cortex-a7", 400), ("cortex-a76", 131)])
def test_frames_are_transformed_on_arm(tmp_path, monkeypatch, cpu, length):
    emulator(cpu)
    monkeypatch.chdir(tmp_path)
    net = RangedNet(m=(length, 4000))
    signal, window = net.ranged(1, "m", 1), net.normal(length)
    luthier.compile(net.model(net.STFT(signal, 160, window)), "stft.so", dims=net.dims, targets=CPUS[cpu])
    np.savez("signal.npz", **(inputs := net.inputs_at(m=2500)))
    succeeds("run", "stft.so", "--input", "signal.npz", "-o", "spectra.npy", "--device", f"qemu:{cpu}")
    frames = np.lib.stride_tricks.sliding_window_view(inputs[signal][..., 0], length, 1)[:, ::160]
    assert_close(np.load("spectra.npy"), transformed((frames * window)[..., None], length, one_sided=True))


def test_a_signal_of_any_length_is_cut_or_padded(tmp_path):
    net = RangedNet(m=(1, 70))
    check_sizes(net, tmp_path, net.DFT(net.ranged(2, "m", 1), 64, axis=1))


def test_the_real_bins_of_a_real_signal_have_the_least_imaginary_part():
    net = Net()
    net.DFT(net.input(3, 400, 1), axis=1, onesided=1)
    (spectra,) = evaluate_graph(import_model(net.case().model), net.inputs).values()
    assert np.all(spectra[:, [0, -1], 1] == np.finfo(np.float32).tiny)


@pytest.mark.parametrize(("step", "length"), [(0, 4), (1, 0), (1, 9)])
def test_frames_that_do_not_fit_are_refused(step, length):
    with pytest.raises(ModelError, match=f"frames of {length} in steps of {step} do not fit"):
        import_model(single("STFT", np.ones((1, 8, 1), np.float32), step, None, length).model)


def test_a_transform_whose_tables_take_gigabytes_is_refused():
    with pytest.raises(ModelError, match="over 4,194,304 points"):
        import_model(single("DFT", np.ones((1, 8, 1), np.float32), 2**30, axis=1).model)
