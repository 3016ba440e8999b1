"""Reads stored tensors as constants, from the model's file or from external data."""

from math import prod
from pathlib import Path

import numpy as np
import onnx

from luthier.errors import ModelError, quoted
from luthier.frontend.files import EXPORT_AGAIN
from luthier.frontend.lifting import Lifted
from luthier.frontend.sub_bytes import SUB_BYTE_TYPES, SubByte, unpacked
from luthier.frontend.wording import as_text, plain
from luthier.graph.builder import check_size, constant
from luthier.graph.nodes import Value
from luthier.graph.pool import ArrayPool
from luthier.ir.evaluate import Array
from luthier.ir.types import BY_ONNX_NUMBER, DType


def element_type(number: int, owner: str) -> DType:
    dtype = BY_ONNX_NUMBER.get(number)
    if dtype is None:
        known = number in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(number).lower() if known else f"number {number}"
        raise ModelError(
            f"{owner} has the element type {name}, which is not supported",
            "export the model in float32; float16, bfloat16, float64, integers and bool work too",
        )
    return dtype


def side_file(model_path: Path, location: str, stored: str) -> Path:
    """Return a file of external data, which must lie in the model's folder. `stored` starts an error's message."""
    # A cache may keep both files as links into one store, so the folder of the link's target counts too.
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    path = (folders[0] / location).resolve()
    if not any(path.is_relative_to(folder) for folder in folders):
        raise ModelError(
            f"{stored}, which is outside the model's folder", "save the model with its data file beside it"
        )
    if not path.is_file():
        raise ModelError(f"{stored}, which is missing", f"copy that file into {plain(str(folders[0]))}")
    return path


class TensorReader:
    """Reads one model's tensors. Each read gives a new value, and all that come from one tensor share its array."""

    def __init__(self, model_path: Path | None = None, lifted: Lifted | None = None) -> None:
        self.pool, self._path, self._lifted = ArrayPool(), model_path, lifted
        self._versions: dict[Path, tuple[int, int]] = {}  # of the files of external data, when each was first read
        self._seen: dict[int, onnx.TensorProto] = {}  # kept, so that no other message gets one's id

    def read(self, tensor: onnx.TensorProto, name: str) -> Value:
        name = as_text(name)
        self._seen[id(tensor)] = tensor
        array = self.pool.get(id(tensor), lambda: self._array(tensor, name))
        if tensor.data_type in SUB_BYTE_TYPES:
            bits, dtype = SUB_BYTE_TYPES[tensor.data_type]
            return SubByte(name, array.shape, dtype, array, bits=bits)
        return constant(name, array)

    def _array(self, tensor: onnx.TensorProto, name: str) -> Array:
        owner = f"tensor {quoted(name)}"
        bits, dtype = SUB_BYTE_TYPES.get(tensor.data_type) or (0, element_type(tensor.data_type, owner))
        try:
            check_size(shape := tuple(tensor.dims))
            size = -(-prod(shape) * (bits or 8 * dtype.bytes) // 8)
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                # A graph may keep only a reshape of the tensor, which keeps these bytes alive and not its array.
                data = self.pool.get(("bytes", id(tensor)), lambda: self._external(tensor, size, owner))
            elif self._lifted and tensor.raw_data in self._lifted:
                data = self._lifted[tensor.raw_data]
            else:
                array = onnx.numpy_helper.to_array(tensor)
                return array.astype(dtype.numpy) if bits else array
            if data.size < size:
                raise ValueError(f"it has {data.size:,} bytes, and needs {size:,}")
            return (unpacked(data, bits, prod(shape), dtype) if bits else data.view(dtype.numpy)).reshape(shape)
        except ValueError as error:
            raise ModelError(f"{owner} of shape {list(tensor.dims)} is damaged: {error}", EXPORT_AGAIN) from None

    def _external(self, tensor: onnx.TensorProto, size: int, owner: str) -> Array:
        """Read a tensor's bytes. They are not mapped, so that a file that changes later cannot disturb a long tune."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = str(entries.get("location", ""))
        stored = f"{owner} is stored in {quoted(location)}"
        if self._path is None:
            raise ModelError(f"{stored}, and a model in memory has no folder", "pass the model's path instead")
        offset = int(entries.get("offset") or 0)
        if offset < 0 or int(entries.get("length") or size) != size:
            raise ValueError(f"its offset and length in {quoted(location)} do not fit {size:,} bytes")
        try:
            path = side_file(self._path, location, stored)
            if (actual := path.stat().st_size) < offset + size:
                raise ModelError(
                    f"{stored}, which is too short: it has {actual:,} bytes, and the tensor ends at {offset + size:,}",
                    "download or copy that file again",
                )
            data, status = np.fromfile(path, np.uint8, size, offset=offset), path.stat()
            version = (status.st_size, status.st_mtime_ns)
            if self._versions.setdefault(path, version) != version:
                raise ModelError(f"{stored}, which changed while it was read", "try again when the export has ended")
            return data
        except (OSError, RuntimeError) as error:
            raise ModelError(
                f"{stored}, which cannot be read: {error}", "check that file and its permissions"
            ) from None
