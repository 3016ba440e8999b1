"""What a model declares, in ONNX Runtime's terms, and the checks of a run's inputs against it."""

import sys
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from luthier.errors import UsageError, listed, quoted
from luthier.library.abi import numpy_dtype
from luthier.runtime.tensors import Tensor, as_array

Feed = dict[str, NDArray[Any]]

MARK = np.array([173], np.uint8)


class NodeArg(Struct):
    """An input or an output. An open dimension is its name, or None if it has none."""

    name: str
    type: str  # such as "tensor(float)"
    shape: list[int | str | None]
    dtype: str  # NumPy's name
    has_rank: bool  # otherwise `shape` is empty, as a scalar's is

    def copy(self) -> "NodeArg":
        return structs.replace(self, shape=list(self.shape))

    def is_open(self, axis: int) -> bool:
        # Some exporters write 0 for an open dimension.
        return not (self.has_rank and isinstance(self.shape[axis], int) and self.shape[axis])

    def check(self, shape: tuple[int, ...]) -> None:
        if self.has_rank and (
            len(shape) != len(self.shape)
            or any(extent != self.shape[axis] and not self.is_open(axis) for axis, extent in enumerate(shape))
        ):
            declared = ", ".join("?" if extent is None else str(extent) for extent in self.shape)
            raise UsageError(
                f"input {quoted(self.name)}: expected shape [{declared}], got {list(shape)}",
                "change the array, or export the model with that axis open",
            )


class ModelMetadata(Struct):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Interface(Struct, dict=True):
    """All that a session needs of a model in order to run its cached libraries."""

    file_name: str
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    overridable: list[NodeArg]  # inputs that have an initializer
    metadata: ModelMetadata
    marks: bytes  # a model without operators, whose outputs are `MARK` under the initializers' names, if any
    side_files: list[str]  # of external data, from the model's folder
    operators: list[tuple[str, str]]  # the domain and the name of each

    @property
    def has_registered_operators(self) -> bool:
        """Whether this process has its own definition for any. Without that module, it has registered none."""
        custom = sys.modules.get("luthier.frontend.custom")
        return any(operator in getattr(custom, "CUSTOM_CONVERTERS", ()) for operator in self.operators)

    @cached_property
    def by_name(self) -> dict[str, NodeArg]:
        return {tensor.name: tensor for tensor in (*self.inputs, *self.overridable)}

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return {name: Tensor(name, numpy_dtype(tensor.dtype), ()) for name, tensor in self.by_name.items()}

    @cached_property
    def _scalars(self) -> list[str]:
        return [name for name, tensor in self.by_name.items() if tensor.has_rank and not tensor.shape]

    def arrays(self, given: Mapping[str, Any]) -> Feed:
        """Return the inputs as arrays, in the model's order. Their shapes are not checked."""
        if type(given) is not dict and not isinstance(given, Mapping):
            raise UsageError(f"the inputs are a {type(given).__name__}", "give a dict of arrays by name")
        feed = {}
        for name, tensor in self._tensors.items():
            if (value := given.get(name)) is not None:
                is_ready = type(value) is np.ndarray and value.dtype is tensor.dtype
                feed[name] = value if is_ready else _converted(value, tensor)
        for name in self._scalars:  # ONNX Runtime does not check their rank, so programs pass [16000] for 16000
            if name in feed and feed[name].ndim and feed[name].size == 1:
                feed[name] = feed[name].reshape(())
        if not len(feed) == len(given) == len(self._tensors):
            problems = [
                f"unknown input {quoted(name)}" for name in given if name not in feed and given[name] is not None
            ]
            problems += [f"missing input {quoted(x.name)}" for x in self.inputs if x.name not in feed]
            if problems:
                raise UsageError("; ".join(problems), f"the model's inputs are {listed(x.name for x in self.inputs)}")
        return feed


def _converted(value: Any, tensor: Tensor) -> NDArray[Any]:
    """Python's own lists and numbers take the input's type. An array must have it already."""
    if type(value) in (list, tuple, int, float, bool):
        try:
            return np.asarray(value, tensor.dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise UsageError(
                f"input {quoted(tensor.name)} is no array of {tensor.dtype}: {error}", "pass a NumPy array"
            ) from None
    return as_array(value.numpy() if hasattr(value, "has_value") else value, tensor)  # that is an OrtValue
