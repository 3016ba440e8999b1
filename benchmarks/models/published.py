"""Files as people download them, or as ONNX Runtime's tools write them, with ranges and seeded inputs for each."""

import logging
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks.models import Arrays, cache_folder, kokoro, log_mel, make_inputs
from benchmarks.streams import STREAMS

Write = Callable[[Path], object]
PIPER_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@dataclass(frozen=True)
class Published:
    title: str
    path: Callable[[], Path]  # fetches or makes the file on first use
    dims: Mapping[str, str | tuple[int, int]]
    inputs: Callable[[], list[Arrays]]
    tolerance: float = 1e-4  # of the relative error by norm
    original: Callable[[], Path] | None = None  # if given, the error is how much further from this we are than the peer
    in_stages: bool = False  # whether engines part ways, and can only be compared a stage at a time


def from_hub(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def _cached(name: str, write: Write) -> Path:
    path = cache_folder() / f"published-{name}.onnx"
    if not path.is_file():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            write(unfinished := Path(folder) / path.name)
            unfinished.replace(path)
    return path


def _plain_minilm() -> Path:
    return from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def _optimise(path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(_plain_minilm()), "bert", 12, 384, opt_level=0).save_model_to_file(str(path))


def _halve(path: Path) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(_plain_minilm()), keep_io_types=True), path)


def _quantise(path: Path) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(FILES["minilm-optimised"].path(), path, weight_type=QuantType.QInt8, extra_options=options)


def _four_bits(accuracy_level: int | None, path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.getLogger(MatMulNBitsQuantizer.__module__).setLevel(logging.WARNING)
    model = onnx.load(_plain_minilm())
    quantiser = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=accuracy_level)
    quantiser.process()
    quantiser.model.save_model_to_file(str(path))


def _sentences() -> list[Arrays]:
    stream = STREAMS["minilm"]
    return [make_inputs("minilm", seed, stream.shapes("minilm", sizes)) for seed, sizes in enumerate(stream.sizes())]


def _minilm(title: str, name: str, write: Write | None = None, tolerance: float = 1e-4) -> Published:
    path = partial(_cached, name, write) if write else _plain_minilm
    return Published(title, path, {"batch_size": (1, 32), "sequence_length": (1, 512)}, _sentences, tolerance)


def _minilm_in_bytes(title: str, name: str, write: Write) -> Published:
    """One activation that rounds the other way spreads through the later layers, so engines do not agree closely."""
    return replace(_minilm(title, name, write, 0.05), original=_plain_minilm)


def _phonemes() -> list[Arrays]:
    """Piper's phonemes alternate with pads. The noise scales are zero, so that engines can be compared."""
    random, feeds = np.random.default_rng(0), []
    for count in (31, 81, 201):
        ids = random.integers(3, 120, (1, count)) * (np.arange(count) % 2)
        feeds.append({"input": ids, "input_lengths": np.array([count]), "scales": np.float32([0, 1, 0])})
    return feeds


def _kokoro(title: str, name: str) -> Published:
    path = partial(from_hub, "onnx-community/Kokoro-82M-v1.0-ONNX", name)
    return Published(
        title, path, kokoro.DIMS, lambda: [kokoro.inputs(tokens) for tokens in (20, 50)], 5e-3, in_stages=True
    )


def _signals() -> list[Arrays]:
    random = np.random.default_rng(0)
    return [
        {"signal": random.standard_normal((1, n, 1), np.float32)} for n in random.integers(*log_mel.DIMS["samples"], 6)
    ]


def _log_mel(points: int) -> Published:
    write = partial(onnx.save, log_mel.log_mel(points, log_mel.HOPS[points]))
    return Published(
        f"Log-mel, {points:,} points", partial(_cached, f"log-mel-{points}", write), log_mel.DIMS, _signals
    )


def _silero(path: Path) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "silero-vad", "--dest", path.parent]
    subprocess.run(command, check=True)
    with zipfile.ZipFile(next(path.parent.glob("*.whl"))) as wheel:
        path.write_bytes(wheel.read("silero_vad/data/silero_vad.onnx"))


def _chunks() -> list[Arrays]:
    random = np.random.default_rng(0)
    noise = partial(random.standard_normal, dtype=np.float32)
    rates = [(16_000, 576)] * 500 + [(8_000, 288)] * 500
    return [{"input": noise((1, n)) / 8, "state": noise((2, 1, 128)) / 8, "sr": np.array(rate)} for rate, n in rates]


FILES: Mapping[str, Published] = {
    "minilm": _minilm("MiniLM", "minilm"),
    "minilm-optimised": _minilm("MiniLM, optimised", "minilm-optimised", _optimise),
    "minilm-float16": _minilm("MiniLM, float16", "minilm-float16", _halve, 5e-3),
    "minilm-int8": _minilm_in_bytes("MiniLM, optimised and int8", "minilm-int8", _quantise),
    "minilm-4bit": _minilm("MiniLM, 4-bit", "minilm-4bit", partial(_four_bits, None)),
    "minilm-4bit-int8": _minilm_in_bytes("MiniLM, 4-bit at level 4", "minilm-4bit-int8", partial(_four_bits, 4)),
    "piper": Published(
        "Piper",
        partial(from_hub, *PIPER_VOICE),
        {"batch_size": (1, 1), "phonemes": (1, 512), "range_length": (1, 4096)},
        _phonemes,
        1e-3,
    ),
    "kokoro": _kokoro("Kokoro", "onnx/model.onnx"),
    "kokoro-int8": _kokoro("Kokoro, quantised", "onnx/model_quantized.onnx"),
    **{f"log-mel-{points}": _log_mel(points) for points in log_mel.HOPS},
    "silero": Published(
        "Silero VAD",
        partial(_cached, "silero", _silero),
        {"input[0]": (1, 8), "input[1]": (288, 576), "state[1]": (1, 8)},
        _chunks,
    ),
}
