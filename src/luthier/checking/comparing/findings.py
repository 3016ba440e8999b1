"""What a comparison finds. The fields are the keys of `luthier compare --json`."""

from dataclasses import dataclass
from math import isfinite

import numpy as np

from luthier.checking.comparing.differences import Array, error_of, is_counted


@dataclass(frozen=True)
class Output:
    name: str
    dtype: str
    shape: tuple[int, ...]
    error: float | None  # None if it is random, or if no number says it
    agrees: bool | None  # None if it is random
    remark: str

    @staticmethod
    def judged(
        name: str, found: Array, wanted: Array, tolerance: float, integer_tolerance: float, is_quantised: bool
    ) -> "Output":
        error = error_of(found, wanted, is_quantised) if found.dtype == wanted.dtype else np.inf
        counted = is_counted(wanted, is_quantised)
        remark = remark_on(found, wanted)
        if counted and error and not remark:
            remark = f"{round(error * wanted.size):,} of {wanted.size:,} elements differ"
        if found.dtype != wanted.dtype:
            remark = f"ONNX Runtime's is {wanted.dtype.name}"
        agrees = error <= (integer_tolerance if counted else tolerance)
        return Output(name, found.dtype.name, found.shape, error if isfinite(error) else None, agrees, remark)


@dataclass(frozen=True)
class Run:
    """The comparison at one size."""

    shapes: dict[str, tuple[int, ...]]
    agrees: bool
    tolerance: float
    outputs: list[Output]
    luthier_ms: float | None = None
    onnxruntime_ms: float | None = None
    speedup: float | None = None


@dataclass(frozen=True)
class Node:
    name: str
    operator: str


@dataclass(frozen=True)
class Layer:
    """The first layer that differs."""

    name: str
    operator: str
    error: float | None
    remark: str
    kernel: str | None  # None if only its weights were seen to differ
    algorithm: str | None
    task: int | None
    others: list[Node]  # that may be the cause instead, since the library does not keep their results apart


@dataclass(frozen=True)
class Diagnosis:
    first_difference: Layer | None
    untraced: str | None  # why there is none, although the answers differ
    other_weights: list[str] | None  # the nodes that have them. None if the library's weights have other sizes


def remark_on(found: Array, wanted: Array) -> str:
    """Return what an error's size does not say."""
    if found.shape != wanted.shape:
        return f"ONNX Runtime's shape is {list(wanted.shape)}"
    own, theirs = (int(np.sum(~np.isfinite(array.astype(np.float64)))) for array in (found, wanted))
    return f"{own:,} NaN or inf, and {theirs:,} in ONNX Runtime" if own or theirs else ""
