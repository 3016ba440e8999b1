"""Runs a library on NumPy arrays."""

import ctypes
import logging
import math
import os
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from luthier.errors import DeviceError, LuthierError, UsageError, quoted
from luthier.library import abi
from luthier.library.reading import library_file
from luthier.library.sizes import switch_of
from luthier.runtime.calls import PlanCall, address_of, dense
from luthier.runtime.library import Library, is_native
from luthier.runtime.options import (
    PathLike,
    Weights,
    calibration_budget,
    encoded_path,
    gpu_number,
    open_options,
    random_seed,
    require_separate,
    set_weights,
    weights_beside,
)
from luthier.runtime.signals import SignalWatch
from luthier.runtime.tensors import as_array, inputs_of, shape_of, shape_text, tensors_of

_PlanKey = tuple[tuple[tuple[int, ...], ...], bool | None]  # the inputs' shapes, and the value of the switch
_MOST_REMEMBERED = 1024  # sets of shapes
_FALLBACK = "a library that is also built with --target host falls back to the processor"


def load(
    path: PathLike,
    threads: int | None = None,
    variant: str | None = None,
    *,
    cores: str | None = None,
    pin: bool = False,
    weights: Weights | None = None,
    calibrate: float | None = None,
    calibration_path: PathLike | None = None,
    cache_dir: PathLike | None = None,
    gpu: int | None = None,
    seed: int | None = None,
) -> "Model":
    """Open a library. By default it runs on all usable fast cores, with the variant that best fits this CPU.

    `cores` is "fast", "all" or "slow", and `pin` keeps each thread to one of them. `weights` is the path or the bytes
    of a .params file. `calibrate` spends so many milliseconds on finding the fastest variant, and remembers it in the
    file `calibration_path`, or else in the folder `cache_dir`. A GPU variant runs on the device numbered `gpu`, and
    keeps its built programs in `cache_dir`. If it cannot open and another variant runs, the logger "luthier" and
    the model's `fallback` say why. `seed` decides what the model's random operators draw, and is 0 by default.
    """
    model = Model(path, threads, variant, cores, pin, weights, calibrate, calibration_path, cache_dir, gpu, seed)
    if model.fallback:
        logging.getLogger("luthier").warning("%s", model.fallback)
    return model


def fallback_text(variant: str, reason: str) -> str:
    return f"falling back to {variant}: {reason}"


def describe(path: PathLike) -> dict[str, Any]:
    """Return a library's description, with the variant that would run here as "selected". Prepares no weights."""
    with library_file(path) as file:
        if not is_native(file):
            return {**file.description, "selected": None}
    library = Library(path)
    try:
        return library.description()
    finally:
        library.unload()


class Model:
    """An open library. Threads may share one, and then take turns; to run side by side, each loads its own."""

    def __init__(
        self,
        path: PathLike,
        threads: int | None = None,
        variant: str | None = None,
        cores: str | None = None,
        pin: bool = False,
        weights: Weights | None = None,
        calibrate: float | None = None,
        calibration_path: PathLike | None = None,
        cache_dir: PathLike | None = None,
        gpu: int | None = None,
        seed: int | None = None,
    ) -> None:
        options = open_options(threads, variant, cores, pin)
        options.calibrate_ms = calibration_budget(calibrate)
        options.calibration_path = encoded_path(calibration_path, "calibration_path")
        options.cache_dir = encoded_path(cache_dir, "cache_dir")
        options.gpu = gpu_number(gpu)
        options.seed = random_seed(seed)
        library = Library(path)
        if options.cache_dir and (library.gpu_apis or (options.calibrate_ms and calibration_path is None)):
            with suppress(OSError):  # which only costs doing the work again
                os.makedirs(options.cache_dir, exist_ok=True)
        self._table = library.table
        self._error = abi.CError()
        self._context = ctypes.c_void_p()
        self._release = weakref.finalize(self, _release, library, self._context)
        self._release.atexit = False  # a daemon thread may still be in a run
        self._lock, self._process = threading.Lock(), os.getpid()
        self._signals, self._thread = SignalWatch(), 0
        self.description: dict[str, Any] = library.description(asks_drivers=False)
        try:
            if library.inherits_driver(variant):
                raise DeviceError(
                    f"cannot open {library.path}: the GPU driver was started before this process was forked, "
                    "and cannot work here",
                    'start processes by the "spawn" method, or name a variant for the processor',
                )
            if weights is None:
                weights = weights_beside(library.path, self.description)
            else:
                require_separate(library.path, self.description)
            borrowed = set_weights(options, weights)
            status = self._table.open(options, self._context, self._error)
            del borrowed
            if status:
                raise _open_error(status, f"cannot open {library.path}: {self._message()}")
            self.variant: str = self._table.variant(self._context).decode()
            chosen = next((entry for entry in self.description["variants"] if entry["name"] == self.variant), None)
            if chosen is None:
                raise UsageError(f"{library.path} is damaged: its description does not fit its code", "build it again")
        except LuthierError:
            self._release()
            raise

        self.fallback: str | None = fallback_text(self.variant, self._message()) if self._message() else None
        self.inputs = inputs_of(self.description)
        self.dims: dict[str, tuple[int, int]] = {
            x["name"]: (x["min"], x["max"]) for x in self.description.get("dims", ())
        }
        self.outputs = tensors_of(self.description["outputs"])
        if library.gpu_apis:
            self.description["selected"] = self.variant
            library.note_driver(self.variant)
        self.threads: int = self._table.threads(self._context)
        # Of two plans for the same shapes, the library runs the first.
        self._described = chosen["plans"]
        self._switch = switch_of(chosen)
        self._has_ranges = self._switch is not None or any(
            "extents" in tensor for plan in self._described for tensor in plan["inputs"]
        )
        self.state: dict[str, str] = {pair["input"]: pair["output"] for pair in self.description.get("state", ())}
        plans = [] if self._has_ranges or self.state else [PlanCall(entry) for entry in self._described]
        self._plans: dict[_PlanKey, PlanCall] = {(plan.shapes, None): plan for plan in reversed(plans)}
        self._names = frozenset(tensor.name for tensor in self.inputs)
        self._error_address = ctypes.c_void_p(ctypes.addressof(self._error))

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """Run one inference, and return new arrays by name, in order. Ctrl-C ends it between kernels."""
        arrays, shapes = self._checked(inputs)
        with self._turn():
            plan = self._plan(shapes, inputs)
            return self._execute(self._table.run, plan, arrays, plan.arguments)

    def reset(self) -> None:
        """Empty the caches that the model keeps from run to run, and make its other state zero."""
        with self._turn():
            self._require_open()
            if self.state:
                self._table.reset(self._context)

    def output_shapes(self, inputs: Mapping[str, ArrayLike | tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """Return the outputs' shapes, without running. An input is an array, or its shape as a tuple or a list.

        Where data decides an extent, this gives its bound. So it does for a switch that is given as a shape.
        """
        self._check_names(inputs)
        shapes = tuple(shape_of(inputs[tensor.name], tensor) for tensor in self.inputs)
        with self._turn():
            plan = self._plan(shapes, inputs)
        return {tensor.name: tensor.shape for tensor in plan.outputs}

    def profile(self, inputs: Mapping[str, ArrayLike]) -> tuple[float, ...]:
        """Run one inference, and return the seconds in each of the plan's kernels, in the order of `description`."""
        arrays, shapes = self._checked(inputs)
        with self._turn():
            plan = self._plan(shapes, inputs)
            seconds = (ctypes.c_double * plan.kernel_count)()
            self._execute(self._table.profile, plan, arrays, (*plan.arguments, seconds, len(seconds)))
        return tuple(seconds)

    def close(self) -> None:
        """Stop the threads and free the memory, once any run under way has ended."""
        with self._turn():
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _turn(self) -> threading.Lock:
        # A fork may have left the lock's holder behind.
        if self._process != os.getpid():
            self._lock, self._process, self._thread = threading.Lock(), os.getpid(), 0
        return self._lock

    def _require_open(self) -> None:
        if not self._context:
            raise UsageError("the model is closed", "load it again")

    def _change_thread(self) -> None:
        """Watch for signals if this is the main thread. No other runs their handlers."""
        if self._table.watch:
            is_main = threading.current_thread() is threading.main_thread()
            self._table.watch(self._context, self._signals.callback if is_main else None)
        self._thread = threading.get_ident()

    def _execute(
        self, function: Any, plan: PlanCall, arrays: list[NDArray[Any]], arguments: tuple[Any, ...]
    ) -> dict[str, NDArray[Any]]:
        results = plan.results.copy()
        self._require_open()
        if self._thread != threading.get_ident():
            self._change_thread()
        for number, stage in plan.staged_inputs:
            stage[...] = arrays[number]
        for number, slot in plan.direct_inputs:
            arrays[number] = array = dense(arrays[number])
            slot.data = address_of(array)
        for tensor, slot in plan.direct_outputs:
            results[tensor.name] = array = np.empty(tensor.shape, tensor.dtype)
            slot.data = address_of(array)
        try:
            status = function(self._context, *arguments, self._error_address)
        finally:  # a second Ctrl-C must not leave the first to stop the next run
            if self._signals.raised:
                raise self._signals.raised.pop()
        if status:
            if status in (abi.NO_RESOURCES, abi.NO_GPU, abi.GPU_FAILED):
                raise DeviceError(self._message(), "load the model again, or run a variant for the processor")
            raise UsageError(self._message(), "check the values of the inputs")
        for name, stage in plan.staged_outputs:
            results[name] = stage.copy()
        for name, slot in plan.varying_outputs:
            shape = slot.shape[: slot.rank]
            results[name] = results[name].reshape(-1)[: math.prod(shape)].reshape(shape).copy()
        return results

    def _message(self) -> str:
        return str(self._error.message.decode(errors="replace"))

    def _check_names(self, inputs: Mapping[str, ArrayLike]) -> None:
        if type(inputs) is not dict and not isinstance(inputs, Mapping):  # which is slow to ask
            raise UsageError(f"expected a dict of arrays by name, got {type(inputs).__name__}", self._listing())
        if inputs.keys() != self._names:
            raise self._name_error(inputs)

    def _checked(self, inputs: Mapping[str, ArrayLike]) -> tuple[list[NDArray[Any]], tuple[tuple[int, ...], ...]]:
        self._check_names(inputs)
        arrays, shapes = [], []
        for tensor in self.inputs:
            array = inputs[tensor.name]
            if type(array) is not np.ndarray or array.dtype is not tensor.dtype:
                array = as_array(array, tensor)
            arrays.append(array)
            shapes.append(array.shape)
        return arrays, tuple(shapes)

    def _plan(self, shapes: tuple[tuple[int, ...], ...], inputs: Mapping[str, Any]) -> PlanCall:
        """Return the call for these shapes. The caller has the turn, so that the state stays as it is until the run."""
        side = None if self._switch is None else _side_of(inputs[self._switch])
        plan = self._plans.get((shapes, side))
        if plan is None or self.state:
            if not (self._has_ranges or self.state):
                raise self._shape_error(shapes)
            if len(self._plans) > _MOST_REMEMBERED:
                self._plans = {}
            self._plans[shapes, side] = plan = self._plan_for(shapes, side, plan)
        return plan

    def _plan_for(self, shapes: tuple[tuple[int, ...], ...], side: bool | None, earlier: PlanCall | None) -> PlanCall:
        """Ask the library which plan runs these shapes, and what its outputs' shapes then are."""
        for tensor, shape in zip(self.inputs, shapes, strict=True):
            if len(shape) > abi.MOST_AXES:
                raise UsageError(f"input {quoted(tensor.name)} has {len(shape)} axes", self._listing())
        inputs = [{**entry, "shape": shape} for entry, shape in zip(self.description["inputs"], shapes, strict=True)]
        asked, number = earlier or PlanCall({**self._described[0], "inputs": inputs}), ctypes.c_size_t()
        if self._switch is not None:
            asked.set_switch([tensor.name for tensor in self.inputs].index(self._switch), side)
        self._require_open()
        if self._table.output_shapes(self._context, *asked.arguments, ctypes.addressof(number), self._error_address):
            remedies = "call reset(), change the arrays," if self.state else "change the arrays,"
            raise UsageError(self._message(), f"{remedies} or build the library for their sizes with --dim")
        described = self._described[number.value]
        found = [tuple(slot.shape[: slot.rank]) for slot in asked.slots[len(inputs) :]]
        if earlier and (earlier.kernel_count, [x.shape for x in earlier.outputs]) == (len(described["kernels"]), found):
            return earlier
        outputs = [{**entry, "shape": shape} for entry, shape in zip(described["outputs"], found, strict=True)]
        return PlanCall({**described, "inputs": inputs, "outputs": outputs})

    def _listing(self) -> str:
        listed = ", ".join(f"{quoted(tensor.name)} ({tensor.dtype} {shape_text(tensor)})" for tensor in self.inputs)
        return f"the model's inputs are {listed}" if listed else "the model has no inputs"

    def _name_error(self, inputs: Mapping[str, ArrayLike]) -> UsageError:
        for name in self.description["folded_inputs"]:
            if name in inputs:
                return UsageError(
                    f"input {quoted(name)} became a constant when the library was built, and cannot be fed",
                    "leave it out; to change its value, build the library again",
                )
        for name in self.state:
            if name in inputs:
                return UsageError(
                    f"input {quoted(name)} is state that the model keeps, and cannot be fed",
                    "leave it out; reset() starts the state again",
                )
        problems = [f"unknown input {quoted(name)}" for name in inputs if name not in self._names]
        problems += [f"missing input {quoted(tensor.name)}" for tensor in self.inputs if tensor.name not in inputs]
        return UsageError("; ".join(problems), self._listing())

    def _shape_error(self, shapes: tuple[tuple[int, ...], ...]) -> UsageError:
        built = [known for known, _ in reversed(self._plans)]
        for index, (tensor, shape) in enumerate(zip(self.inputs, shapes, strict=True)):
            known = dict.fromkeys(plan[index] for plan in built)
            if shape not in known:
                expected = " or ".join(str(list(option)) for option in known)
                return UsageError(
                    f"input {quoted(tensor.name)}: expected shape {expected}, got {list(shape)}",
                    "reshape the array, or build the library for its shape with --shape",
                )
        expected = " or ".join(str([list(shape) for shape in plan]) for plan in built)
        return UsageError(
            f"expected the inputs' shapes to be {expected}, got {[list(shape) for shape in shapes]}",
            "build the library for these shapes with --shape",
        )


def check_inputs(model: Model, inputs: Mapping[str, ArrayLike]) -> None:
    """Raise what `run` would for their names, types and shapes."""
    model.output_shapes(dict(zip((tensor.name for tensor in model.inputs), model._checked(inputs)[0], strict=True)))


def _side_of(switch: Any) -> bool | None:
    """Return a switch's value, or None if only its shape is given. A run may be given a list of booleans."""
    array = np.asarray(switch)
    return bool(array.any()) if array.dtype == bool else None


def _open_error(status: int, message: str) -> LuthierError:
    if status == abi.UNSUPPORTED_CPU:
        return DeviceError(message, "build the library for this machine, with --target host")
    if status == abi.NO_RESOURCES:
        return DeviceError(message, "free some memory, or use fewer threads")
    if status == abi.NO_GPU:
        return DeviceError(
            message, f"`luthier devices` lists the GPUs and their limits, and --gpu picks one; {_FALLBACK}"
        )
    if status == abi.GPU_FAILED:
        return DeviceError(message, f"update the GPU's driver, or tune on this device; {_FALLBACK}")
    if status == abi.BAD_WEIGHTS:
        return UsageError(message, abi.WEIGHTS_HINT)
    return UsageError(message)


def _release(library: Library, context: ctypes.c_void_p) -> None:
    address, context.value = context.value, None
    library.table.close(address)
    library.unload()
