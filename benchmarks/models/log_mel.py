"""The front end of a speech model: an STFT, its power, a product with mel filters, and a logarithm."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

RATE = 16_000
DIMS = {"samples": (RATE, 30 * RATE)}
HOPS = {400: 160, 512: 160, 4096: 1024}  # usual ones, by the number of points


def log_mel(points: int, hop: int, bands: int = 80) -> onnx.ModelProto:
    """Return a model from "signal" [1, samples, 1] to "log_mel" [1, frames, bands]."""
    constants = {
        "hop": np.int64(hop),
        "window": np.hanning(points + 1)[:-1].astype(np.float32),
        "parts": np.array([-1], np.int64),
        "filters": mel_filters(points, bands),
        "floor": np.float32(1e-10),
    }
    nodes = [
        helper.make_node("STFT", ["signal", "hop", "window"], ["spectrum"]),
        helper.make_node("Mul", ["spectrum", "spectrum"], ["squares"]),
        helper.make_node("ReduceSum", ["squares", "parts"], ["power"], keepdims=0),
        helper.make_node("MatMul", ["power", "filters"], ["mel"]),
        helper.make_node("Max", ["mel", "floor"], ["floored"]),
        helper.make_node("Log", ["floored"], ["log_mel"]),
    ]
    graph = helper.make_graph(
        nodes,
        "log_mel",
        [helper.make_tensor_value_info("signal", TensorProto.FLOAT, [1, "samples", 1])],
        [helper.make_tensor_value_info("log_mel", TensorProto.FLOAT, [1, "frames", bands])],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def mel_filters(points: int, bands: int) -> np.ndarray:
    """Return overlapping triangles, evenly spaced in mels: [bins, bands]."""
    corners = 700 * np.expm1(np.linspace(0, np.log1p(RATE / 2 / 700), bands + 2))
    hertz = np.fft.rfftfreq(points, 1 / RATE)
    triangles = [np.interp(hertz, corners[band : band + 3], [0, 1, 0]) for band in range(bands)]
    return np.stack(triangles, 1).astype(np.float32)
