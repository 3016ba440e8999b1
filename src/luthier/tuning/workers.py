"""Processes that stay alive and call functions, so that a build that crashes or hangs costs only itself."""

import os
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Literal, TypeVar

from luthier.errors import ToolchainError

Value = TypeVar("Value")
_START_SECONDS = 120.0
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

    def close(self) -> int:
        self._process.kill()
        self.connection.close()
        return self._process.wait()


class Workers:
    def __init__(self, count: int) -> None:
        self._workers = [_Worker() for _ in range(count)]

    def wait_until_ready(self) -> None:
        """Starting takes processor time, which a measurement would feel."""
        for worker in self._workers:
            worker.wait_until_ready()

    def map(self, function: Callable[[Any], Value], calls: Sequence[tuple[Any, float]]) -> list[Value | BuildFailure]:
        """Calls the function on each argument, with its limit in seconds. Every process is idle on return."""
        results: dict[int, Value | BuildFailure] = {}
        waiting = deque(range(len(calls)))
        busy: dict[_Worker, tuple[int, float]] = {}
        while waiting or busy:
            for worker in [worker for worker in self._workers if worker not in busy][: len(waiting)]:
                number = waiting.popleft()
                busy[self._send(worker, (function, calls[number][0]))] = (number, time.monotonic() + calls[number][1])
            soonest = min(deadline for _, deadline in busy.values())
            answered = wait([worker.connection for worker in busy], min(max(0, soonest - time.monotonic()), 60))
            for worker, (number, deadline) in list(busy.items()):
                if worker.connection in answered:
                    results[number] = self._receive(worker)
                elif time.monotonic() >= deadline:
                    self._replace(worker)
                    limit = f"the build took longer than {calls[number][1]:g} s; --build-timeout sets the limit"
                    results[number] = BuildFailure("build_timeout", limit)
                if number in results:
                    del busy[worker]
        self.wait_until_ready()
        return [results[number] for number in range(len(calls))]

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._workers = []

    def _send(self, worker: _Worker, request: object) -> _Worker:
        """Returns the worker that took the request: a new one, if this one was ended while idle."""
        worker.wait_until_ready()
        try:
            worker.connection.send(request)
        except OSError:
            worker = self._replace(worker)
            worker.wait_until_ready()
            worker.connection.send(request)
        return worker

    def _receive(self, worker: _Worker) -> Any:
        try:
            return worker.connection.recv()
        except (EOFError, OSError):
            status = worker.close()
            self._replace(worker)
            how = f"signal {-status}" if status < 0 else f"status {status}"
            return BuildFailure("build_failed", f"the builder process ended with {how}")

    def _replace(self, worker: _Worker) -> _Worker:
        worker.close()
        self._workers[self._workers.index(worker)] = fresh = _Worker()
        return fresh


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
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
