"""Runs a library on arrays."""

import ctypes
import logging
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from threading import get_ident
from typing import Any, Self, overload

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike, NDArray

from luthier.errors import LuthierError, UsageError, quoted
from luthier.library import abi
from luthier.library.reading import library_file
from luthier.library.sizes import Entry, switch_of
from luthier.runtime.calls import Call, Staging, prepared
from luthier.runtime.context import Context
from luthier.runtime.cuda import forked_error
from luthier.runtime.device_runs import DeviceRunner, stream_handle
from luthier.runtime.dlpack import is_on_cuda
from luthier.runtime.inputs import Shapes, check_names, listing, shape_error
from luthier.runtime.library import Library, is_native
from luthier.runtime.observing import Observer
from luthier.runtime.options import (
    PathLike,
    Weights,
    calibration_budget,
    encoded_path,
    gpu_number,
    open_options,
    random_seed,
)
from luthier.runtime.tensors import as_array, inputs_of, shape_of, tensors_of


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
        self._context = context = Context(library)
        self.description: dict[str, Any] = library.description(asks_drivers=False)
        try:
            context.open(options, variant, weights, self.description)
            self.variant: str = context.table.variant(context.handle).decode()
            chosen = next((entry for entry in self.description["variants"] if entry["name"] == self.variant), None)
            if chosen is None:
                raise UsageError(f"{library.path} is damaged: its description does not fit its code", "build it again")
        except LuthierError:
            context.release()
            raise

        self.fallback: str | None = fallback_text(self.variant, context.message()) if context.message() else None
        self.inputs = inputs_of(self.description)
        self.dims: dict[str, tuple[int, int]] = {
            x["name"]: (x["min"], x["max"]) for x in self.description.get("dims", ())
        }
        self.outputs = tensors_of(self.description["outputs"])
        if library.gpu_apis:
            self.description["selected"] = self.variant
            library.note_driver(self.variant)
        self.threads: int = context.table.threads(context.handle)
        self.state: dict[str, str] = {pair["input"]: pair["output"] for pair in self.description.get("state", ())}

        self._plans, self._switch = chosen["plans"], switch_of(chosen)
        self._asks_always = bool(self.state) or self._switch is not None  # more than the shapes decides the plan
        self._fixed_plans: dict[Shapes, dict[str, Any]] = {}
        if not self._asks_always and not any("extents" in x for plan in self._plans for x in plan["inputs"]):
            for plan in self._plans:  # of two for the same shapes, the library runs the first
                self._fixed_plans.setdefault(tuple(tuple(x["shape"]) for x in plan["inputs"]), plan)
        self._names = frozenset(tensor.name for tensor in self.inputs)
        self._call = Call(self.inputs, self.outputs)
        self._arguments = (context.handle, *self._call.arguments, context.error)
        self._run, self._run_arguments = prepared(context.table.run, self._arguments)
        self._plan: Any = None  # the description of the plan that the call's outputs are shaped for, if they are
        self._varying: list[int] = []  # the outputs whose extents data decides, in that plan
        self._staging: Staging | None = None  # if the inputs' shapes alone decide that plan and its outputs' shapes
        self._takes_cuda = library.gpu_apis.get(self.variant) == "cuda" and bool(context.table.run_on_stream)
        self._gpu, self._process = int(options.gpu), os.getpid()
        self._device_runner: DeviceRunner | None = None

    @overload
    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]: ...
    @overload
    def run(self, inputs: Mapping[str, Any], stream: Any = None) -> dict[str, Any]: ...
    def run(self, inputs: Mapping[str, Any], stream: Any = None) -> dict[str, Any]:
        """Run one inference, and return new arrays by name, in order. Ctrl-C ends it between kernels.

        An input is a NumPy array, or anything with `__dlpack__`. If one is on the CUDA device, so are the outputs.
        With a CUDA `stream`, the run is only queued there, and `synchronize` raises what it finds wrong in the data.
        """
        context = self._context
        with context.turn:
            if stream is not None:
                return self._run_on_device(inputs, stream_handle(stream))
            if self._staging is None or type(inputs) is not dict or context.thread != get_ident():
                return self._bind_and_run(inputs)
            # Small arrays like the last ones need only be copied. Every call here would show in a tiny model's time.
            fed, made = self._staging
            if len(inputs) != len(fed):
                return self._bind_and_run(inputs)
            for name, dtype, shape, stage in fed:
                array = inputs.get(name)
                if type(array) is not ndarray or array.dtype is not dtype or array.shape != shape:
                    return self._bind_and_run(inputs)
                stage[:] = array.tobytes()
            try:  # as `execute` does
                status = self._run(*self._run_arguments)
            finally:
                if context.signals.raised:
                    raise context.signals.raised.pop()
            if status:
                raise context.run_error(status)
            results = {}
            for name, copy in made:
                results[name] = copy()
            return results

    def synchronize(self) -> None:
        """Wait for all runs that were queued on streams, and raise any error that they have found."""
        context = self._context
        with context.turn:
            context.require_open()
            if self._device_runner:
                context.execute(context.table.synchronize, (context.handle, context.error))
                self._device_runner.retire()

    def reset(self) -> None:
        """Empty the caches that the model keeps from run to run, and make its other state zero."""
        with self._context.turn:
            self._context.require_open()
            if self.state:
                self._context.table.reset(self._context.handle)

    def output_shapes(self, inputs: Mapping[str, ArrayLike | tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """Return the outputs' shapes, without running. An input is an array, or its shape as a tuple or a list.

        Where data decides an extent, this gives its bound. So it does for a switch that is given as a shape.
        """
        check_names(inputs, self.inputs, self.description)
        call = Call(self.inputs, self.outputs)
        for slot in call.inputs:
            slot.resize(shape_of(inputs[slot.name], slot.tensor))
            if slot.name == self._switch:
                value = np.asarray(() if is_on_cuda(inputs[slot.name]) else inputs[slot.name])
                if value.dtype == bool and slot.stage is not None:
                    slot.stage[...] = value.any()
                else:
                    slot.entry.data = None
        with self._context.turn:
            self._shape_outputs(call)
        return {slot.name: slot.shape for slot in call.outputs}

    def profile(self, inputs: Mapping[str, ArrayLike]) -> tuple[float, ...]:
        """Run one inference, and return the seconds in each of the plan's kernels, in the order of `description`."""
        context = self._context
        results: dict[str, Any] = {}
        with context.turn:
            lent = self._bind(inputs, results)
            seconds = (ctypes.c_double * len(self._plan["kernels"]))()
            context.execute(context.table.profile, (*self._arguments[:-1], seconds, len(seconds), context.error))
            del lent
        return tuple(seconds)

    def kernel_results(self, inputs: Mapping[str, ArrayLike]) -> list[tuple[Entry, NDArray[Any]]]:
        """Run one inference, and return the description and the result of each kernel that describes one."""
        context = self._context
        with context.turn:
            lent = self._bind(inputs, results := dict[str, Any]())
            observer = Observer(self._plan)
            context.table.observe(context.handle, observer.callback)
            try:
                context.execute(self._run, self._run_arguments)
            finally:
                context.table.observe(context.handle, None)
            del lent, results
        return observer.seen()

    def hold(self, state: Mapping[str, NDArray[Any]] | None = None) -> None:
        """Keep runs from advancing the state until `reset`. If arrays are given, the state first becomes those."""
        context, call, lent = self._context, Call(tensors_of(self._plans[0].get("state", ())), ()), []
        if state:
            for slot in call.inputs:
                slot.resize(state[slot.name].shape)
                lent.append(slot.lend(state[slot.name]))
        with context.turn:
            context.require_open()
            if self.state:
                context.execute(
                    context.table.hold, (context.handle, call.arguments[0] if lent else None, context.error)
                )

    def close(self) -> None:
        """Stop the threads and free the memory, once any run under way has ended."""
        self._context.close()
        with self._context.turn:
            if self._device_runner:
                self._device_runner.close()
            self._device_runner = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run_on_device(self, inputs: Mapping[str, Any], stream: int | None) -> dict[str, Any]:
        self._context.require_open()
        if not self._takes_cuda:
            raise UsageError(
                f"variant {self.variant} of this library cannot run on a CUDA stream",
                "leave the stream out, or build the library anew with --target cuda",
            )
        if self._process != os.getpid():
            raise forked_error()
        check_names(inputs, self.inputs, self.description)
        if self._device_runner is None:
            self._device_runner = DeviceRunner(self._context, self._gpu, self.inputs, self.outputs)
        return self._device_runner.run(inputs, stream)

    def _bind_and_run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Any]:
        if self._takes_cuda and isinstance(inputs, Mapping) and any(map(is_on_cuda, inputs.values())):
            return self._run_on_device(inputs, None)
        results: dict[str, Any] = {}
        lent = self._bind(inputs, results)
        self._context.execute(self._run, self._run_arguments)
        del lent
        for slot in self._call.outputs:
            if slot.stage is not None:
                results[slot.name] = slot.stage.copy()
        for number in self._varying:
            slot = self._call.outputs[number]
            shape = slot.reported_shape()
            results[slot.name] = results[slot.name].reshape(-1)[: math.prod(shape)].reshape(shape).copy()
        return results

    def _bind(self, inputs: Mapping[str, ArrayLike], results: dict[str, Any]) -> list[NDArray[Any]]:
        """Fill the call, and enter each output in `results`, as None if staged. Return the inputs that it points to.

        The caller has the turn, so that the state stays as it is until the run.
        """
        if type(inputs) is not dict or inputs.keys() != self._names:
            check_names(inputs, self.inputs, self.description)
        call, lent = self._call, []
        for slot in call.inputs:
            array = inputs[slot.name]
            if type(array) is not ndarray or array.dtype is not slot.dtype:
                array = as_array(array, slot.tensor)
            if array.shape != slot.shape:
                self._staging = self._plan = None
                slot.resize(array.shape)
            if slot.stage is None:
                lent.append(slot.lend(array))
            else:
                slot.stage[...] = array
        if self._plan is None or self._asks_always:
            plan = self._shape_outputs(call)
            self._varying = [number for number, output in enumerate(plan["outputs"]) if output.get("varying")]
            self._plan = plan
            if not (self._asks_always or self._varying):
                self._staging = call.staging()
        for slot in call.outputs:
            results[slot.name] = slot.allocate() if slot.stage is None else None
        return lent

    def _shape_outputs(self, call: Call) -> dict[str, Any]:
        """Find the plan for the call's inputs, give its outputs their shapes, and return the plan's description."""
        if self._fixed_plans:
            given = tuple(slot.shape for slot in call.inputs)
            if (plan := self._fixed_plans.get(given)) is None:
                raise shape_error(given, self.inputs, list(self._fixed_plans))
            shapes = [tuple(output["shape"]) for output in plan["outputs"]]
        else:
            plan = self._plans[self._ask_plan(call)]
            shapes = [slot.reported_shape() for slot in call.outputs]
        for slot, shape in zip(call.outputs, shapes, strict=True):
            if shape != slot.shape:
                slot.resize(shape)
        return plan

    def _ask_plan(self, call: Call) -> int:
        """Return the number of the plan that the library would run. It writes the outputs' shapes into the call."""
        for slot in call.inputs:
            if len(slot.shape) > abi.MOST_AXES:
                raise UsageError(f"input {quoted(slot.name)} has {len(slot.shape)} axes", listing(self.inputs))
        context, number = self._context, ctypes.c_size_t()
        context.require_open()
        if context.table.output_shapes(context.handle, *call.arguments, ctypes.addressof(number), context.error):
            raise context.shape_error()
        return number.value


def check_inputs(model: Model, inputs: Mapping[str, ArrayLike]) -> None:
    """Raise what `run` would for their names, types and shapes."""
    check_names(inputs, model.inputs, model.description)
    model.output_shapes({tensor.name: as_array(inputs[tensor.name], tensor) for tensor in model.inputs})
