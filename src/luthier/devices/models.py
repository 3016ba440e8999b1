"""The request that times a whole library, and its answer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from luthier.devices.jobs import ModelTiming
from luthier.devices.protocol import Reader, integers, listed, string
from luthier.errors import DeviceError, UsageError
from luthier.runtime import abi, describe

Description = Mapping[str, Any]


def encode_model(
    library: Path,
    names: Sequence[str | None],
    inputs: Mapping[str, NDArray[Any]] | None,
    profile: bool,
    features: frozenset[str],
) -> bytes:
    """The library, its variants and the inputs. The library itself judges the inputs' names, types and shapes."""
    description = describe(library)
    variants = [_find_variant(description, name, features, library) for name in names]
    if inputs is None:
        inputs = seeded_inputs(variants[0]["plans"][0]["inputs"])
    arrays = {name: np.asarray(value) for name, value in inputs.items()}

    def encode_variant(variant: Description) -> bytes:
        return string(variant["name"]) + integers(_kernel_count(variant, arrays) if profile else 0)

    return b"".join(
        (string(bytes(library.absolute())), listed(variants, encode_variant), listed([*arrays.items()], _encode_tensor))
    )


def decode_timings(answer: Reader, count: int) -> list[ModelTiming]:
    status, message = answer.integer(), answer.text()
    if status in (abi.UNSUPPORTED_CPU, abi.NO_RESOURCES):
        raise DeviceError(f"the device cannot open the library: {message}")
    if status:
        raise UsageError(message, "pass inputs that are valid for the model with --input")
    return [ModelTiming(answer.reals(), answer.reals(), answer.reals(), answer.real()) for _ in range(count)]


def seeded_inputs(tensors: Sequence[Description]) -> dict[str, NDArray[Any]]:
    """Floats in [0, 1), and 0 or 1 for other types, which suits indices, masks and tokens alike."""
    random = np.random.default_rng(0)

    def draw(shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        return np.asarray(random.random(shape) if dtype.kind == "f" else random.integers(2, size=shape), dtype)

    return {tensor["name"]: draw(tensor["shape"], np.dtype(tensor["dtype"])) for tensor in tensors}


def _find_variant(description: Description, name: str | None, features: frozenset[str], library: Path) -> Description:
    variants: list[Description] = description["variants"]
    # The library's own choice comes first, but it knows nothing of a limit on the device's instruction set.
    named = [variant for variant in variants if name in (None, variant["name"])]
    named.sort(key=lambda variant: variant["name"] != description["selected"])
    if not named:
        known = ", ".join(variant["name"] for variant in variants)
        raise UsageError(f"{library} has no variant {name!r}", f"its variants are {known}")
    for variant in named:
        if features.issuperset(variant["features"]):
            return variant
    missing = ", ".join(sorted(set(named[-1]["features"]) - features))
    raise DeviceError(
        f"the device cannot run variant {named[-1]['name']} of {library}: it lacks {missing}",
        "build the library for this device's target",
    )


def _kernel_count(variant: Description, arrays: Mapping[str, NDArray[Any]]) -> int:
    shapes = {name: list(array.shape) for name, array in arrays.items()}
    for plan in variant["plans"]:
        if {tensor["name"]: tensor["shape"] for tensor in plan["inputs"]} == shapes:
            return len(plan["kernels"])
    return 0


def _encode_tensor(tensor: tuple[str, NDArray[Any]]) -> bytes:
    name, array = tensor
    dtype = next((number for number, known in abi.DTYPE_NAMES.items() if array.dtype == known), None)
    if dtype is None or array.ndim > abi.MOST_AXES or "\0" in name:
        raise UsageError(
            f"no model takes an input {name!r} of dtype {array.dtype} and shape {list(array.shape)}",
            "pass arrays with the names, types and shapes of the model's inputs",
        )
    return string(name) + integers(dtype) + listed(array.shape, integers) + string(array.tobytes())
