"""Weights apart from their library: the .params file, read by runtime/c/core/weights.c, and its JSON listing."""

import hashlib
import json
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from luthier.library.description import description_of
from luthier.library.program import Program, Structure

SEPARATE_SUFFIXES = (".json", ".params")
ALIGNMENT = 64

MAGIC, VERSION = b"LUTHIERW", 1
_HEADER = struct.Struct("<8sI4xQQ32s")
HEADER_BYTES = _HEADER.size
_SPARE = 256  # zeros at the end, for vector loads that run past the last weight

_STEP = 0x9E3779B97F4A7C15
_CHUNK = 256 << 10  # bytes, so that the checksum's passes stay in cache

Weights = Sequence[NDArray[Any]]


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def write_separate(program: Program, prefix: str, folder: Path) -> dict[str, Path]:
    """Write a file for each of SEPARATE_SUFFIXES into `folder`."""
    files = {suffix: folder / f"separate{suffix}" for suffix in SEPARATE_SUFFIXES}
    with files[".params"].open("wb") as file:
        write_params(file, program.weights, program.structure)
    listed, offset = [], HEADER_BYTES
    for number, weight in enumerate(program.weights):
        name = program.structure.names[number] if program.structure.names else str(number)
        listed.append({"name": name, "dtype": weight.dtype.name, "shape": list(weight.shape), "offset": offset})
        offset += aligned(weight.nbytes)
    facts = {"fingerprint": fingerprint(program.weights, program.structure).hex(), "weights": listed}
    files[".json"].write_text(json.dumps(description_of(program, prefix) | facts, indent=1, allow_nan=False) + "\n")
    return files


def write_params(file: BinaryIO, weights: Weights, structure: Structure) -> int:
    """Write a .params file, and return its checksum."""
    size = sum(aligned(weight.nbytes) for weight in weights)
    checksum = _checksum(chain(stored_pieces(weights), [np.zeros(_SPARE, np.uint8)]))
    file.write(_HEADER.pack(MAGIC, VERSION, size, checksum, fingerprint(weights, structure)))
    for piece in stored_pieces(weights):
        file.write(piece.data)
    file.write(bytes(_SPARE))
    return checksum


def fingerprint(weights: Weights, structure: Structure) -> bytes:
    """Return a digest of what a library and its weights must agree on: no name, value, schedule or platform."""
    forms = [(weight.dtype.name, weight.shape) for weight in weights]
    return hashlib.sha256(json.dumps([structure.operations, structure.uses, forms]).encode()).digest()


def stored_pieces(weights: Weights) -> Iterator[NDArray[np.uint8]]:
    """Yield the weights' bytes, each padded with zeros to ALIGNMENT, in pieces that are multiples of it."""
    for weight in weights:
        data = np.ascontiguousarray(weight).reshape(-1).view(np.uint8)
        for start in range(0, data.size, _CHUNK):
            piece = data[start : start + _CHUNK]
            yield np.pad(piece, (0, padding)) if (padding := -piece.size % ALIGNMENT) else piece


def _checksum(pieces: Iterable[NDArray[np.uint8]]) -> int:
    """Return the checksum that runtime/c/include/checksum.h computes."""
    places = np.arange(1, _CHUNK // 8 + 1, dtype=np.uint64) * np.uint64(_STEP)
    total = count = 0
    for piece in pieces:
        words = piece.view("<u8") + places[: piece.size // 8]
        words += np.uint64(count * _STEP % 2**64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            words ^= words >> np.uint64(shift)
            words *= np.uint64(factor)
        words ^= words >> np.uint64(31)
        total, count = total + int(words.sum()), count + words.size
    return total % 2**64
