"""Rows in int8 and bf16: which engines run them, how errors are judged, and what the processor lacks."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.engines import AVX2, ENGINES
from luthier.checking.comparing.differences import relative_error

Runs = Sequence[Sequence[NDArray[Any]]]  # the outputs for each input


@dataclass(frozen=True)
class Goal:
    peer: str  # whose error against the float32 original is the measure
    ratio: float  # the most that Luthier's may be of it


GOALS = {"int8": Goal("onnxruntime", 1.2), "bf16": Goal("openvino", 1.5)}
BF16_MODELS = ("resnet18", "resnet50", "mobilenetv2", "minilm")


def relative_rms(runs: Runs, expected: Runs) -> float:
    """Return the worst output's root-mean-square error over its root mean square, all inputs taken together."""
    if [[output.size for output in run] for run in runs] != [[output.size for output in run] for run in expected]:
        return math.inf
    errors = []
    for pair in zip(zip(*runs, strict=True), zip(*expected, strict=True), strict=True):
        ours, theirs = (np.concatenate([output.ravel() for output in side]).astype(np.float64) for side in pair)
        errors.append(relative_error(ours, theirs, order=2, strict=True))
    return max(errors)


def engines_for(precision: str, wanted: Sequence[str], has_amx: bool) -> list[str]:
    """Return the wanted engines that have this precision, each with the other settings that it is timed in."""
    if precision == "f32":
        return list(wanted)
    peers = ("onnxruntime", "openvino") if precision == "int8" else ("openvino",)
    names = [name for name in wanted if name in peers or not ENGINES[name].peer]
    if "openvino" in names:
        names += ["openvino-default"] * (precision == "int8") + ["openvino-amx"] * has_amx
    return names


def processor_flags() -> set[str]:
    """Return the processor's features, as Linux names them."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return {flag for line in lines if line.startswith(("flags", "Features")) for flag in line.split()}


def has_bf16(features: Collection[str], target: str) -> bool:
    return "avx512_bf16" in features and target != AVX2


def processor_notes(precision: str, features: Collection[str], target: str) -> Iterator[str]:
    if precision == "bf16" and not has_bf16(features, target):
        yield "This processor or target lacks AVX-512 BF16, so the bf16 rows were measured in float32."
    if precision == "int8" and not {"avx_vnni", "asimddp", *["avx512_vnni"] * (target != AVX2)} & set(features):
        yield "This processor or target lacks VNNI, so the int8 rows were measured with widening products."
    if precision != "f32" and target != AVX2:
        yield (
            "This processor has AMX. OpenVINO is held to AVX-512, and shown unrestricted too."
            if "amx_tile" in features
            else "This processor lacks AMX, so the peers run unrestricted."
        )
