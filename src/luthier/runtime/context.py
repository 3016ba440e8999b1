"""An open context of a library: its life, its lock, its signals and its errors."""

import ctypes
import os
import threading
import weakref
from typing import Any

from luthier.errors import DeviceError, LuthierError, UsageError
from luthier.library import abi
from luthier.runtime.library import Library
from luthier.runtime.options import Weights, require_separate, set_weights, weights_beside
from luthier.runtime.signals import SignalWatch

_FALLBACK = "a library that is also built with --target host falls back to the processor"


_contexts: "weakref.WeakSet[Context]" = weakref.WeakSet()


class Context:
    """Owns the library, which `release` unloads. `error` points to where the library's functions explain a failure."""

    def __init__(self, library: Library) -> None:
        self._library, self.table = library, library.table
        self.handle, self._error = ctypes.c_void_p(), abi.CError()
        self.error = ctypes.c_void_p(ctypes.addressof(self._error))
        self.release = weakref.finalize(self, _release, library, self.handle)
        self.release.atexit = False  # a daemon thread may still be in a run
        self.signals = SignalWatch()
        self.forget_threads()
        _contexts.add(self)

    def open(
        self, options: abi.COptions, variant: str | None, weights: Weights | None, description: dict[str, Any]
    ) -> None:
        path = self._library.path
        if self._library.inherits_driver(variant):
            raise DeviceError(
                f"cannot open {path}: the GPU driver was started before this process was forked, and cannot work here",
                'start processes by the "spawn" method, or name a variant for the processor',
            )
        if weights is None:
            weights = weights_beside(path, description)
        else:
            require_separate(path, description)
        borrowed = set_weights(options, weights)
        status = self.table.open(options, self.handle, self._error)
        del borrowed
        if status:
            raise _open_error(status, f"cannot open {path}: {self.message()}")

    def message(self) -> str:
        return str(self._error.message.decode(errors="replace"))

    def forget_threads(self) -> None:
        self.turn = threading.Lock()
        self.thread = 0  # that the context is ready to run on. None is, once it is closed

    def close(self) -> None:
        with self.turn:
            self.thread = 0
            self.release()

    def require_open(self) -> None:
        if not self.handle:
            raise UsageError("the model is closed", "load it again")

    def execute(self, function: Any, arguments: tuple[Any, ...]) -> None:
        """Call `run` or `profile`. `arguments` begin with the handle and end with `error`."""
        if self.thread != threading.get_ident():
            self.require_open()
            self._change_thread()
        try:
            status = function(*arguments)
        finally:  # a second Ctrl-C must not leave the first to stop the next run
            if self.signals.raised:
                raise self.signals.raised.pop()
        if status:
            raise self.run_error(status)

    def run_error(self, status: int) -> LuthierError:
        if status in (abi.NO_RESOURCES, abi.NO_GPU, abi.GPU_FAILED):
            return DeviceError(self.message(), "load the model again, or run a variant for the processor")
        if status == abi.BAD_ARGUMENT:
            return UsageError(self.message())
        return UsageError(self.message(), "check the values of the inputs")

    def shape_error(self) -> UsageError:
        """Return the error for a failure of `output_shapes`."""
        has_state = self.table.state_count and self.table.state_count()
        remedies = "call reset(), change the arrays," if has_state else "change the arrays,"
        return UsageError(self.message(), f"{remedies} or build the library for their sizes with --dim")

    def _change_thread(self) -> None:
        """Watch for signals if this is the main thread. No other runs their handlers."""
        if self.table.watch:
            is_main = threading.current_thread() is threading.main_thread()
            self.table.watch(self.handle, self.signals.callback if is_main else None)
        self.thread = threading.get_ident()


def _after_fork() -> None:
    """The holder of a lock may have been left behind, and the thread that forked is now the main one."""
    for context in _contexts:
        context.forget_threads()


os.register_at_fork(after_in_child=_after_fork)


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
