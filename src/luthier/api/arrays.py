"""Arrays in NumPy's files, and the inputs of whole-model runs."""

import io
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.lib import format as npy
from numpy.typing import NDArray

from luthier.errors import UsageError, listed, quoted
from luthier.options.paths import replacing

Arrays = dict[str, NDArray[Any]]

_SAVE = 'save the inputs by name, as in numpy.savez("in.npz", x=array), or a single one with numpy.save'
_LONGEST_MEMBER = 0xFFFF  # bytes, of a name in a zip archive
# What NumPy's reader and zipfile raise on a damaged file.
_DAMAGE = (ValueError, EOFError, OverflowError, MemoryError, SyntaxError, TypeError, RuntimeError, TokenError)


def read_arrays(path: Path) -> Arrays:
    """Return an .npz file's arrays by name, or an .npy file's under "". The contents decide, not the suffix."""
    try:
        content = path.read_bytes()  # whole, so that a pipe works too
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", "give the path of an .npz or .npy file") from None
    try:
        if content.startswith(npy.MAGIC_PREFIX):
            return {"": _read_array(io.BytesIO(content), path)}
        if content.startswith(b"PK"):
            return _read_archive(io.BytesIO(content), path)
    except (*_DAMAGE, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"{path} is truncated or damaged: {error}", "copy it again, or save it again") from None
    if content.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer", "run `git lfs pull` in its repository to fetch the real file")
    raise UsageError(f"{path} is {'not an .npz or .npy file' if content else 'empty'}", _SAVE)


def _read_archive(file: IO[bytes], path: Path) -> Arrays:
    with zipfile.ZipFile(file) as archive:
        # macOS adds a shadow of each file to the archives that it makes.
        members = [name for name in archive.namelist() if name.endswith(".npy") and not name.startswith("__MACOSX/")]
        if archive.namelist() and not members:
            raise UsageError(f"{path} is a zip archive without NumPy arrays, such as torch.save writes", _SAVE)
        return {name.removesuffix(".npy"): _read_array(io.BytesIO(archive.read(name)), path) for name in members}


def _read_array(file: IO[bytes], path: Path) -> NDArray[Any]:
    try:
        array = npy.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise UsageError(f"{path} holds pickled Python objects, which are not safe to read", _SAVE) from None
    if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
        raise UsageError(f"{path} holds several arrays without names", _SAVE)
    if array.dtype == "V2":  # the format has no name for bfloat16, so NumPy saves it as two raw bytes
        return np.asarray(array.view(bfloat16))
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def read_inputs(path: Path, names: Sequence[str]) -> Arrays:
    """Return a file's arrays for a model with these inputs. One saved without a name feeds the only input."""
    arrays = read_arrays(path)
    unnamed = [name for name in arrays if re.fullmatch(r"(arr_\d+)?", name) and name not in names]
    if not unnamed:
        return arrays
    if len(arrays) == len(names) == 1:
        return {names[0]: arrays[unnamed[0]]}
    what = "an array without a name" if len(unnamed) == 1 else f"{len(unnamed)} arrays without names"
    raise UsageError(
        f"{path} holds {what}, and the model's inputs are {listed(names)}",
        'save them by name, as in numpy.savez("in.npz", **{"name": array})',
    )


def check_arrays_path(path: Path, names: Sequence[str]) -> None:
    if path.suffix not in (".npz", ".npy"):
        raise UsageError(f"cannot write arrays at {path}", "give a name that ends in .npz, or .npy for one output")
    if path.suffix == ".npy" and len(names) != 1:
        raise UsageError(f"the model has {len(names)} outputs, and {path} can hold one", "end the name in .npz")
    for name in names if path.suffix == ".npz" else ():
        # zipfile would cut the name short at a NUL, without a word.
        if "\0" in name or len(f"{name}.npy".encode()) > _LONGEST_MEMBER:
            raise UsageError(
                f"{path} cannot hold an array named {quoted(name)}, which is too long or has a NUL",
                "rename that output in the model; a single one can go to an .npy file",
            )


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Write an .npz or .npy file. numpy.savez would take an array named "file" for its own argument."""
    check_arrays_path(path, list(arrays))
    # The format has no name for bfloat16, and float32 holds it exactly.
    arrays = {name: array.astype(np.float32) if array.dtype == bfloat16 else array for name, array in arrays.items()}
    with replacing(path) as file:
        if path.suffix == ".npy":
            npy.write_array(file, next(iter(arrays.values())))
            return
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, array)
