"""An engine in a process of its own, frozen whenever it is not being timed: idle workers spin."""

import ctypes
import multiprocessing
import os
import re
import signal
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.engines import Session, Setup
from benchmarks.models import Arrays, Unavailable
from luthier.checking.comparing.timing import time_calls

PR_SET_PDEATHSIG = 1
ONE_PASS = -1.0  # in place of a time


def peak_bytes(pid: int) -> int:
    """Return the most memory that a process has had resident, or 0 if it has ended."""
    return 1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())))


class Worker:
    """Opens the engine and runs it on the first input: that gives `outputs`. Raises `Unavailable` if it fails."""

    def __init__(self, open_engine: Callable[[Setup], Session], setup: Setup, inputs: Sequence[Arrays]) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, open_engine, setup, inputs))
        self._process.start()
        theirs.close()
        try:
            self.version, self.outputs = self._receive_and_freeze()
        except BaseException:
            self.close()
            raise

    @property
    def pid(self) -> int:
        assert self._process.pid is not None
        return self._process.pid

    def time(self, seconds: float) -> list[float]:
        """Return the seconds of each call, for calls that last about `seconds` together."""
        return list(self._ask(seconds))

    def time_all(self) -> float:
        """Return the seconds of one call on each input, together."""
        return float(self._ask(ONE_PASS))

    def run_all(self) -> list[list[NDArray[Any]]]:
        """Return the outputs for each input."""
        return list(self._ask(None))

    def apply(self, function: Callable[[Any], Any]) -> Any:
        """Return what the function gives for the session, in the engine's process."""
        return self._ask(function)

    def _ask(self, request: float | Callable[[Any], Any] | None) -> Any:
        try:
            os.kill(self.pid, signal.SIGCONT)
            self._connection.send(request)
        except OSError as error:
            raise Unavailable("its process has ended") from error
        return self._receive_and_freeze()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()

    def _receive_and_freeze(self) -> Any:
        try:
            answer = self._connection.recv()
        except (EOFError, OSError):
            self._process.join()
            raise Unavailable(f"its process ended with status {self._process.exitcode}") from None
        if isinstance(answer, Unavailable):
            raise answer
        os.kill(self.pid, signal.SIGSTOP)
        return answer


def _serve(
    connection: Connection, open_engine: Callable[[Setup], Session], setup: Setup, inputs: Sequence[Arrays]
) -> None:
    # A frozen process cannot notice that its pipe has closed.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        session = open_engine(setup)
        connection.send((session.version, [np.array(output) for output in session.run(inputs[0])]))
        while True:
            if (request := connection.recv()) is None:
                connection.send([[np.array(output) for output in session.run(feed)] for feed in inputs])
            elif callable(request):
                connection.send(request(session))
            elif request == ONE_PASS:
                start = time.perf_counter()
                for feed in inputs:
                    session.run(feed)
                connection.send(time.perf_counter() - start)
            else:
                connection.send(time_calls(session.run, inputs, request))
    except Unavailable as error:
        connection.send(error)
    except Exception as error:
        connection.send(Unavailable(f"{type(error).__name__}: {error}"))
