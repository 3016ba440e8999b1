"""Inputs for the Kokoro speech synthesiser, and ways to compare two engines' results.

The model takes the phase of a spectrum with an Atan, which wraps at pi, so rounding errors change the samples after
it. Engines are compared on the tensors before it, and on the audio's spectrum.

In the quantised file, one byte that rounds the other way grows to a tenth of a tensor within a few layers, and changes
the durations. There the reference must go on from our values, stage by stage: see `following`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from luthier.checking.comparing import differences

Arrays = Mapping[str, NDArray[Any]]

# `range_length` counts frames of 600 samples. The model gives a token two or three.
DIMS = {"sequence_length": "1..512@50", "range_length": "1..2048@150"}
# Each token's duration before rounding, the pitch, the energy, the decoder's result, and the Atan's spectrum.
BEFORE_ATAN = (
    "/encoder/predictor/ReduceSum_output_0",
    "/encoder/F0_proj/Conv_output_0",
    "/encoder/N_proj/Conv_output_0",
    "/decoder/decoder/generator/LeakyRelu_output_0",
    "/decoder/decoder/generator/STFT_output_0",
)
PHASE = "/decoder/decoder/generator/Where_1_output_0"
_QUANTISERS = ("DynamicQuantizeLinear", "DynamicQuantizeLSTM")
_GIVEN = "given:"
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
    """Return the model with further outputs: `BEFORE_ATAN`, `PHASE` and every tensor that it quantises."""
    model = onnx.load(path)
    quantised = (node.input[0] for node in model.graph.node if node.op_type in _QUANTISERS)
    model.graph.output.extend(map(_floats, dict.fromkeys((*BEFORE_ATAN, PHASE, *quantised))))
    return model


def following(path: Path, actual: Arrays) -> tuple[onnx.ModelProto, Arrays]:
    """Return a model in which each stage starts from the probes in `actual`, and the further inputs that it takes.

    Its outputs are those of `with_probes`, so each differs from `actual` by the errors of one stage alone.
    """
    model = with_probes(path)
    given = {}
    for node in model.graph.node:
        for number, name in enumerate(node.input):
            if name in actual:
                node.input[number] = _GIVEN + name
                given[_GIVEN + name] = actual[name]
    model.graph.input.extend(map(_floats, given))
    return model, given


def error_before_atan(actual: Arrays, expected: Arrays) -> float:
    """Return the largest relative error, by norm, among `BEFORE_ATAN`. It is infinite if the durations differ."""
    return float(np.max([relative_error(actual[name], expected[name]) for name in BEFORE_ATAN]))


def error_of_stages(actual: Arrays, expected: Arrays) -> float:
    """Return the largest relative error of any output but the phase. `expected` comes from `following`."""
    return float(np.max([relative_error(actual[name], expected[name]) for name in actual if name != PHASE]))


def spectrum_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Return the relative error, by norm, of a waveform's magnitude in each frame and band of frequencies."""
    return relative_error(_bands(actual), _bands(expected))


def relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    return differences.relative_error(actual, expected, order=2, strict=True)


def _floats(name: str) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)


def _bands(waveform: NDArray[Any]) -> NDArray[Any]:
    frames = np.lib.stride_tricks.sliding_window_view(waveform.ravel(), _WINDOW)[::_HOP]
    spectra = np.fft.rfft(frames * np.hanning(_WINDOW))[:, 1:]
    return np.asarray(np.linalg.norm(spectra.reshape(len(frames), _BANDS, -1), axis=-1))
