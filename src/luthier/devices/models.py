"""The requests that run or time a whole library, and their answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from luthier.devices import messages
from luthier.devices.choice import Description, find_variant
from luthier.devices.hardware import Hardware
from luthier.devices.jobs import ModelTiming
from luthier.devices.protocol import Garbled, Reader
from luthier.errors import DeviceError, RunTimeout, UsageError
from luthier.library import abi
from luthier.library.reading import library_file
from luthier.library.sizes import Shapes, inputs_and_state, plan_for, side_values, usual_shapes
from luthier.runtime.options import require_separate, weights_beside

_RUN_TIMEOUT = 100  # STATUS_RUN_TIMEOUT in runtime/c/agent/agent.h
_SEEDED_RUN_SECONDS = 10.0


@dataclass(frozen=True)
class Conditions:
    """How a library is timed. Limits are in seconds, and 0 leaves the agent's own."""

    open_limit: float = 0.0  # includes a GPU driver's compiler
    run_limit: float = 0.0
    flushes: bool = False  # the processor's caches, before each run


def seeded_run_limit(variants: Sequence[Description]) -> float:
    """Return a short time limit if the model has a loop that might never end on seeded data, and otherwise 0."""
    is_open_ended = any(plan.get("open_ended") for variant in variants for plan in variant["plans"])
    return _SEEDED_RUN_SECONDS if is_open_ended else 0.0


class ModelRequests:
    """Makes the requests for some variants of a library, and reads the answers. The library checks the inputs.

    After the inputs may come an array for each state. Runs start from those, or else from a reset, and change nothing.
    Unless the device can open the file `in_place`, it is sent, with the weights apart because they seldom change.
    A library with separate weights is always sent, as a head with no tail, which tells the agent what the weights are.
    """

    def __init__(
        self,
        library: Path,
        names: Sequence[str | None],
        inputs: Mapping[str, NDArray[Any]] | None,
        hardware: Hardware,
        threads: int,
        in_place: bool,
        weights: Path | None = None,
        gpu: int = 0,
    ) -> None:
        self.weights: bytes | None
        self._cache_sizes = hardware.target.l2_bytes, hardware.target.l3_bytes
        with library_file(library) as file:
            self._outputs = file.description["outputs"]
            self._variants = [find_variant(file.description, name, hardware, library, threads) for name in names]
            if weights is not None:
                require_separate(library, file.description)
            if source := weights or weights_beside(library, file.description):
                in_place = False
                head, self.weights, tail = file.read(0, file.status.st_size), _read_weights(source), b""
            else:
                head, self.weights, tail = (b"", None, b"") if in_place else file.parts()
        self._run_limit = seeded_run_limit(self._variants) if inputs is None else 0.0
        if inputs is None:
            plan = self._variants[0]["plans"][0]
            inputs = steered(seeded_inputs(inputs_and_state(plan), usual_shapes(plan)), side_values(plan))
        self._arrays = {name: np.asarray(value) for name, value in inputs.items()}
        path = bytes(library.absolute()) if in_place else b""
        tensors = tuple(_input_tensor(name, array) for name, array in self._arrays.items())
        self._inference = messages.Inference(path, head, tail, threads, gpu, tensors)

    def timing_request(
        self, profile: bool, conditions: Conditions, seconds: float, number: int, repeat: int
    ) -> messages.TimingRequest:
        variants = tuple(
            messages.TimedVariant(variant["name"], _kernel_count(variant, self._arrays) if profile else 0)
            for variant in self._variants
        )
        limits = conditions.open_limit, conditions.run_limit or self._run_limit
        flushed = self._cache_sizes if conditions.flushes else (0, 0)
        return messages.TimingRequest(self._inference, variants, *limits, *flushed, seconds, number, repeat)

    def read_timings(self, answer: Reader) -> list[ModelTiming]:
        _check_status(answer.read(messages.Status))
        timings = [answer.read(ModelTiming) for _ in self._variants]
        for timing in timings:
            count = len(timing.kernel_seconds)
            if len(timing.quiet_kernel_seconds) != count or len(timing.kernel_turns) not in (0, count):
                raise Garbled("its profiles are of different lengths")
        return timings

    def run_request(self, seed: int = 0) -> messages.RunRequest:
        room = sum(prod(output["shape"]) * abi.numpy_dtype(output["dtype"]).itemsize for output in self._outputs)
        signed = int(np.uint64(seed).view(np.int64))
        return messages.RunRequest(self._inference, self._variants[0]["name"], len(self._outputs), room, signed)

    def read_outputs(self, answer: Reader) -> dict[str, NDArray[Any]]:
        _check_status(answer.read(messages.Status))
        arrays = {}
        for output in self._outputs:
            tensor = answer.read(messages.OutputTensor)
            try:
                arrays[output["name"]] = (
                    np.frombuffer(tensor.data, abi.numpy_dtype(output["dtype"])).reshape(tensor.shape).copy()
                )
            except ValueError:
                raise Garbled("an output's bytes do not fit its shape") from None
        return arrays


def _check_status(answer: messages.Status) -> None:
    status, message = answer.code, answer.message
    if status and not message:
        raise Garbled(f"it gives the status {status} without a reason")
    if status == _RUN_TIMEOUT:
        raise RunTimeout(message)
    if status in (abi.NO_GPU, abi.GPU_FAILED):
        raise DeviceError(
            f"the device cannot run the library on its GPU: {message}",
            "`luthier devices` lists the GPUs and their limits; tuning on this device fits the kernels to them",
        )
    if status in (abi.UNSUPPORTED_CPU, abi.NO_RESOURCES):
        raise DeviceError(f"the device cannot open the library: {message}")
    if status == abi.BAD_WEIGHTS:
        raise UsageError(f"the device cannot open the library: {message}", abi.WEIGHTS_HINT)
    if status:
        raise UsageError(message, "pass inputs that are valid for the model with --input")


def seeded_inputs(tensors: Sequence[Description], shapes: Shapes | None = None) -> dict[str, NDArray[Any]]:
    """Return floats in [0, 1), and 0 or 1 for other types, which suits indices, masks and tokens alike."""
    random = np.random.default_rng(0)

    def draw(shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        return np.asarray(random.integers(2, size=shape) if dtype.kind in "biu" else random.random(shape), dtype)

    shapes = shapes or {tensor["name"]: tensor["shape"] for tensor in tensors}
    return {tensor["name"]: draw(shapes[tensor["name"]], abi.numpy_dtype(tensor["dtype"])) for tensor in tensors}


def steered(inputs: Mapping[str, NDArray[Any]], numbers: Mapping[str, float]) -> dict[str, NDArray[Any]]:
    """Return the inputs, with some set to the numbers that take a run to a plan, or keep it out of a branch."""
    return {
        name: np.full(array.shape, numbers[name]).astype(array.dtype) if name in numbers else array
        for name, array in inputs.items()
    }


def with_zero_integers(inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Return the inputs with all integers 0, for a model that refuses index 1 because a table has a single row."""
    return {name: np.zeros_like(array) if array.dtype.kind in "iu" else array for name, array in inputs.items()}


def _read_weights(path: Path) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"cannot read the weights in {path}: it is not a file", abi.WEIGHTS_HINT)
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the weights in {path}: {error.strerror}", abi.WEIGHTS_HINT) from None


def _kernel_count(variant: Description, arrays: Mapping[str, NDArray[Any]]) -> int:
    plan = plan_for(variant, arrays)
    return len(plan["kernels"]) if plan else 0


def _input_tensor(name: str, array: NDArray[Any]) -> messages.InputTensor:
    dtype = abi.DTYPE_NUMBERS.get(array.dtype.name) if array.dtype.isnative else None
    if dtype is None or array.ndim > abi.MOST_AXES or "\0" in name:
        raise UsageError(
            f"no model takes an input {name!r} of dtype {array.dtype} and shape {list(array.shape)}",
            "pass arrays with the names, types and shapes of the model's inputs",
        )
    return messages.InputTensor(name, dtype, array.shape, array.tobytes())
