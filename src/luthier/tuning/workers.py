"""Processes that stay alive and call functions, so that a build that crashes or hangs costs only itself."""

import gc
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from queue import SimpleQueue
from threading import Lock
from typing import Any, Literal, TypeVar

from luthier.errors import ToolchainError

Value = TypeVar("Value")
_START_SECONDS = 120.0
_LONGEST_WAIT = 1e6  # what `poll` can count
# Not `multiprocessing`: forking is unsafe beside threads, and spawning runs the user's script again.
_PROGRAM = "import sys; from luthier.tuning.workers import serve; serve(int(sys.argv[1]))"


@dataclass(frozen=True)
class BuildFailure:
    kind: Literal["invalid", "build_failed", "build_timeout"]
    message: str


class _Worker:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            # In its own session, out of reach of the terminal's Ctrl-C. It ends when its connection does.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )
        self.connection = Connection(ours.detach())
        self._ready = False

    def wait_until_ready(self) -> None:
        try:
            self._ready = self._ready or (self.connection.poll(_START_SECONDS) and self.connection.recv())
        except (EOFError, OSError):
            self._ready = False
        if not self._ready:
            raise ToolchainError(
                "a builder process did not start", f"check that {sys.executable} can import luthier.tuning"
            )

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def kill(self) -> int:
        self._process.kill()
        return self._process.wait()


class Workers:
    """A thread waits on each process, so that the caller is free to choose what to build next."""

    def __init__(self, count: int) -> None:
        self._all = [_Worker() for _ in range(count)]
        self._idle: SimpleQueue[int] = SimpleQueue()
        for number in range(count):
            self._idle.put(number)
        self._threads = ThreadPoolExecutor(count, "luthier-builder")
        self._lock, self._is_closed = Lock(), False

    def submit(self, function: Callable[[Any], Value], argument: object, limit: float) -> Future[Value | BuildFailure]:
        """Calls the function in one of the processes, for at most `limit` seconds."""
        return self._threads.submit(self._call, (function, argument), limit)

    def wait_until_ready(self) -> None:
        """Starting takes processor time, which a measurement would feel. No call may be outstanding."""
        for worker in self._all:
            worker.wait_until_ready()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for worker in self._all:
                worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._all:
            worker.connection.close()

    def _call(self, request: object, limit: float) -> Any:
        number = self._idle.get()
        try:
            if self._all[number].has_ended:
                self._replace(number)
            worker = self._all[number]
            worker.wait_until_ready()
            try:
                worker.connection.send(request)
                if worker.connection.poll(min(limit, _LONGEST_WAIT)):
                    return worker.connection.recv()
            except (EOFError, OSError):
                status = self._replace(number)
                how = f"signal {-status}" if status < 0 else f"status {status}"
                return BuildFailure("build_failed", f"the builder process ended with {how}")
            self._replace(number)
            return BuildFailure(
                "build_timeout", f"the build took longer than {limit:g} s; --build-timeout sets the limit"
            )
        finally:
            self._idle.put(number)

    def _replace(self, number: int) -> int:
        """Returns the status that the old process ended with."""
        with self._lock:
            status = self._all[number].kill()
            if not self._is_closed:
                self._all[number].connection.close()
                self._all[number] = _Worker()
        return status


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    # Lowering makes many short-lived objects, and looking through the modules' for cycles each time is waste.
    gc.freeze()
    gc.set_threshold(50_000)
    connection.send(True)
    while True:
        try:
            function, argument = connection.recv()
        except EOFError:
            return
        try:
            result = function(argument)
        except Exception as error:
            result = BuildFailure("build_failed", f"{type(error).__name__}: {error}"[:500])
        connection.send(result)
