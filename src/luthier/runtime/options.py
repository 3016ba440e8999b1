"""The options of `open`, from Python's values."""

import ctypes
import math
import mmap
import os
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from luthier.errors import UsageError
from luthier.library import abi

PathLike = str | os.PathLike[str]
Weights = PathLike | bytes | bytearray | memoryview | mmap.mmap

_LONGEST_CALIBRATION = 2**31 - 1


def open_options(threads: int | None, variant: str | None, cores: str | None, pin: bool) -> abi.COptions:
    if cores not in abi.CORE_CLASSES:
        raise UsageError(f"--cores is {cores!r}", "use one of fast, all, slow")
    if threads is not None and not (isinstance(threads, int | np.integer) and 1 <= threads <= abi.MOST_THREADS):
        raise UsageError(f"cannot run on {threads!r} threads", f"give a count from 1 to {abi.MOST_THREADS}")
    name = None if variant is None else str(variant).encode(errors="replace")
    return abi.COptions(ctypes.sizeof(abi.COptions), int(threads or 0), name, abi.CORE_CLASSES.index(cores), bool(pin))


def gpu_number(gpu: object) -> int:
    if gpu is None:
        return 0
    if isinstance(gpu, bool) or not isinstance(gpu, int | np.integer) or not 0 <= gpu < 2**31:
        raise UsageError(f"--gpu is {gpu!r}", "give a device's number, from 0, as `luthier devices` lists them")
    return int(gpu)


def random_seed(seed: object) -> int:
    if seed is None:
        return 0
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= int(seed) < 2**64:
        raise UsageError(f"--seed is {seed!r:.80}", "give a whole number from 0 to 2^64 - 1")
    return int(seed)


def calibration_budget(milliseconds: object) -> int:
    if milliseconds is None:
        return 0
    if isinstance(milliseconds, bool) or not isinstance(milliseconds, Real) or not 0 <= float(milliseconds) < math.inf:
        raise UsageError(f"--calibrate is {milliseconds!r}", "give the milliseconds to spend, such as 500")
    return min(math.ceil(float(milliseconds)), _LONGEST_CALIBRATION)


def set_weights(options: abi.COptions, weights: Weights | None) -> object:
    """Put the weights in the options, and return what must be kept alive while those are in use."""
    if isinstance(weights, str | os.PathLike):
        options.weights_path = encoded_path(weights, "the weights' path")
    elif weights is not None:
        try:
            data = np.frombuffer(weights, np.uint8)
        except (TypeError, ValueError, BufferError):
            raise UsageError(
                f"weights is a {type(weights).__name__}", "give a .params file's path, or its bytes in one piece"
            ) from None
        options.weights_data, options.weights_size = data.ctypes.data, data.size
        return data
    return None


def require_separate(library: PathLike, description: Mapping[str, Any]) -> None:
    if "weights_file" not in description:
        raise UsageError(
            f"{os.fspath(library)} holds its own weights, and takes no others", "build it with --weights separate"
        )


def weights_beside(library: PathLike, description: Mapping[str, Any]) -> Path | None:
    """Return the library's weights file, or None if it holds its own. One beside a link to it comes first."""
    if (name := description.get("weights_file")) is None:
        return None
    paths = (Path(library).absolute(), Path(os.path.realpath(library)))
    places = [place for path in paths for place in (path.with_suffix(".params"), path.with_name(name))]
    return next((place for place in places if os.path.exists(place)), places[1])


def encoded_path(path: PathLike | None, what: str) -> bytes | None:
    if path is None:
        return None
    encoded = os.fsencode(path) if isinstance(path, str | os.PathLike) else b""
    if not encoded or b"\0" in encoded:
        raise UsageError(f"{what} is not a path: {path!r:.80}", "give a path")
    return os.path.expanduser(encoded)
