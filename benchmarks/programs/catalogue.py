"""The programs: their pinned packages, how a user calls each, and how far their results may differ."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.models.published import PIPER_VOICE, from_hub
from benchmarks.programs import inputs

# What must be equal, such as text, and then numbers that rounding may move.
Results = tuple[list[Any], list[Any]]
Job = Callable[[], Results]


@dataclass(frozen=True)
class Program:
    title: str
    packages: tuple[str, ...]  # with those dependencies that it imports and the `benchmark` extra lacks
    prepare: Callable[[Path], object]  # writes its input into a folder
    start: Callable[[Path], Job]  # imports and opens it
    tolerance: float  # of the numbers' relative error by norm
    download: Callable[[Path], object] = lambda _: None  # into that folder, before the network is refused
    threads: int | None = None  # if it sets its own


def _write_page(folder: Path) -> None:
    inputs.page().save(folder / "page.png")


def _rapidocr(folder: Path) -> Job:
    from rapidocr import RapidOCR

    reader = RapidOCR(params={"Global.log_level": "warning"})

    def read() -> Results:
        page = reader(folder / "page.png")
        return list(zip(page.txts, page.boxes.tolist(), strict=True)), [page.scores]

    return read


def _magika(folder: Path) -> Job:
    from magika import Magika

    magika, paths = Magika(), sorted(folder.rglob("*.*"))

    def identify() -> Results:
        found = magika.identify_paths(paths)
        return [(file.path.name, str(file.output.label)) for file in found], [[file.score for file in found]]

    return identify


def _download_voice(folder: Path) -> None:
    repository, name = PIPER_VOICE
    for suffix in ("", ".json"):
        (folder / f"voice.onnx{suffix}").symlink_to(from_hub(repository, name + suffix))


def _piper(folder: Path) -> Job:
    from piper import PiperVoice, SynthesisConfig

    voice, without_noise = PiperVoice.load(folder / "voice.onnx"), SynthesisConfig(noise_scale=0, noise_w_scale=0)

    def speak() -> Results:
        chunks = list(voice.synthesize(inputs.PARAGRAPH, without_noise))
        audio = [chunk.audio_float_array for chunk in chunks]
        return [(chunk.sample_rate, len(chunk.audio_float_array)) for chunk in chunks], audio

    return speak


def _write_recordings(folder: Path) -> None:
    ((rate, _), *_), sentences = _piper(folder)()
    np.savez(folder / "recordings.npz", *inputs.recordings(sentences, rate))


def _voice_detector(folder: Path) -> Job:
    # The package's __init__ imports the transcriber and FFmpeg, which are large and which the detector does not use.
    sys.modules["faster_whisper"] = module_from_spec(find_spec("faster_whisper"))
    from faster_whisper.vad import get_speech_timestamps

    recordings = list(np.load(folder / "recordings.npz").values())
    return lambda: ([get_speech_timestamps(recording) for recording in recordings], [])


_RAPIDOCR = ("rapidocr==3.10.0", "opencv-python-headless==5.1.0.95", "shapely==2.2.0", "pyclipper==1.4.0")
_RAPIDOCR += ("omegaconf==2.4.0", "colorlog==6.12.0")
_PIPER = "piper-tts==1.8.0"
PROGRAMS: Mapping[str, Program] = {
    "rapidocr": Program("RapidOCR", _RAPIDOCR, _write_page, _rapidocr, 1e-4),
    "magika": Program("Magika", ("magika==1.0.3",), inputs.write_files, _magika, 1e-4),
    "faster-whisper": Program(
        "faster-whisper's voice detector",
        ("faster-whisper==1.2.1", _PIPER),
        _write_recordings,
        _voice_detector,
        0,
        _download_voice,
        threads=1,
    ),
    "piper": Program("Piper", (_PIPER,), lambda _: None, _piper, 1e-3, _download_voice),
}
