"""A model's inputs and outputs, and the checks of the arrays that callers give for them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from luthier.errors import UsageError, quoted
from luthier.library.abi import numpy_dtype
from luthier.library.sizes import axis_ranges
from luthier.runtime import dlpack


@dataclass(frozen=True)
class Tensor:
    """An input or an output of a model."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    varying: tuple[int, ...] = ()  # the axes of an output whose extent depends on data. There, the shape is a bound
    # Where sizes vary, `shape` is the largest, and these say more of each axis. Otherwise they are empty.
    extents: tuple[int | str, ...] = ()  # a number, a dimension's name, or a formula over the dimensions
    ranges: tuple[tuple[int, int], ...] = ()  # of an input: the least and the greatest extent


def tensors_of(entries: list[dict[str, Any]]) -> tuple[Tensor, ...]:
    return tuple(
        Tensor(
            entry["name"],
            numpy_dtype(entry["dtype"]),
            *(tuple(entry.get(key, ())) for key in ("shape", "varying", "extents")),
        )
        for entry in entries
    )


def inputs_of(description: Mapping[str, Any]) -> tuple[Tensor, ...]:
    inputs, plans = tensors_of(description["inputs"]), description["variants"][0]["plans"]
    if "dims" not in description:
        return inputs
    return tuple(replace(tensor, ranges=axis_ranges(plans, number)) for number, tensor in enumerate(inputs))


def shape_text(tensor: Tensor) -> str:
    texts = [f"{low}..{high}" if low < high else str(low) for low, high in tensor.ranges]
    return f"[{', '.join(texts or map(str, tensor.shape))}]"


def shape_of(value: Any, tensor: Tensor) -> tuple[int, ...]:
    shape = value if isinstance(value, tuple | list) else getattr(value, "shape", None)
    if shape is None or not all(isinstance(extent, int | np.integer) and 0 <= extent < 2**63 for extent in shape):
        raise UsageError(f"input {quoted(tensor.name)} is {value!r:.80}", "give an array, or a shape such as (1, 128)")
    return tuple(map(int, shape))


def _on_host(value: Any) -> NDArray[Any]:
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    try:
        if (kind := dlpack.device_of(value)[0]) not in (dlpack.CPU, dlpack.CUDA_PINNED):
            raise BufferError(f"it is on a device of DLPack's type {kind}")
        return dlpack.host_array(value)
    except (BufferError, TypeError, ValueError, RuntimeError):
        if not hasattr(value, "__array__"):
            raise
    return np.asarray(value)  # which some libraries answer with a copy


def as_array(value: ArrayLike, tensor: Tensor) -> NDArray[Any]:
    """Return `value` as an array. Its values are never converted to another type."""
    try:
        array = _on_host(value)
    except (BufferError, TypeError, ValueError, RuntimeError) as error:
        if dlpack.is_on_cuda(value):
            raise UsageError(
                f"input {quoted(tensor.name)} is on a CUDA device, and only `run` of a CUDA variant takes it there",
                "copy it to the host, as with tensor.cpu(), or build the library anew with --target cuda",
            ) from None
        raise UsageError(f"input {quoted(tensor.name)} is not an array: {error}", "pass a NumPy array") from None
    if array.dtype != tensor.dtype:
        raise UsageError(
            f"input {quoted(tensor.name)}: expected dtype {tensor.dtype}, got {array.dtype}",
            f'convert it with numpy.asarray(value, "{tensor.dtype}")',
        )
    return array
