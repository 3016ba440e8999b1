"""Inputs for the Kokoro speech synthesiser, and ways to compare two engines' results.

The model takes the phase of a spectrum with an Atan, which wraps at pi. The first and last frequencies have no
imaginary part, so an engine's rounding errors alone decide between pi and -pi there, and the audio follows them.
Engines are therefore compared on the tensors before the Atan, and on the audio's spectrum given the same phases.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[Any]]

# `range_length` counts frames of 600 samples. The model gives a token about three.
DIMS = {"sequence_length": "1..512@50", "range_length": "1..2048@150"}
# Each token's duration before rounding, the pitch, the energy, the decoder's result, and the Atan's spectrum.
PROBES = (
    "/encoder/predictor/ReduceSum_output_0",
    "/encoder/F0_proj/Conv_output_0",
    "/encoder/N_proj/Conv_output_0",
    "/decoder/decoder/generator/LeakyRelu_output_0",
    "/decoder/decoder/generator/STFT_output_0",
)
PHASE = "/decoder/decoder/generator/Where_1_output_0"
_WINDOW, _HOP, _BANDS = 1024, 256, 32


def inputs(tokens: int, seed: int = 0) -> dict[str, NDArray[Any]]:
    """Return seeded phonemes between two pads, with a seeded voice."""
    random = np.random.default_rng(seed)
    return {
        "input_ids": np.array([[0, *random.integers(43, 160, tokens - 2), 0]], np.int64),
        "style": random.normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }


def with_probes(path: Path) -> onnx.ModelProto:
    """Return the model with `PROBES` and `PHASE` as further outputs."""
    model = onnx.load(path)
    model.graph.output.extend(map(_floats, (*PROBES, PHASE)))
    return model


def with_given_phase(path: Path) -> onnx.ModelProto:
    """Return the model with `PHASE` as a further input, so that the reference can go on from another engine's."""
    model = onnx.load(path)
    model.graph.node.remove(next(node for node in model.graph.node if PHASE in node.output))
    model.graph.input.append(_floats(PHASE))
    return model


def error_before_atan(actual: Arrays, expected: Arrays) -> float:
    """Return the largest relative error of a probe, by norm. It is infinite if the durations differ."""
    if any(actual[name].shape != expected[name].shape for name in PROBES):
        return np.inf
    return float(np.max([_relative_error(actual[name], expected[name]) for name in PROBES]))


def spectrum_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Return the relative error, by norm, of a waveform's magnitude in each frame and band of frequencies."""
    return _relative_error(_bands(actual), _bands(expected)) if actual.shape == expected.shape else np.inf


def _floats(name: str) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)


def _relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def _bands(waveform: NDArray[Any]) -> NDArray[Any]:
    frames = np.lib.stride_tricks.sliding_window_view(waveform.ravel(), _WINDOW)[::_HOP]
    spectra = np.fft.rfft(frames * np.hanning(_WINDOW))[:, 1:]
    return np.asarray(np.linalg.norm(spectra.reshape(len(frames), _BANDS, -1), axis=-1))
