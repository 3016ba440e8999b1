"""A program in a process of its own, with one engine's class as `onnxruntime.InferenceSession`."""

import logging
import multiprocessing
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from benchmarks.programs.catalogue import PROGRAMS, Job, Results

_SPINNING_SECONDS = 0.2  # for which an engine's idle threads may keep their cores


@dataclass(frozen=True)
class Setup:
    program: str
    engine: str  # the module whose InferenceSession it gets
    threads: int  # where the program leaves that to the engine
    packages: Path
    inputs: Path
    cache: Path  # in place of the user's


@dataclass(frozen=True)
class Pass:
    """One run of a program over all its input."""

    results: Results
    seconds: Counter[str]  # inside `run`, by the model's name
    builds: int


def refuse_network(event: str, arguments: tuple[Any, ...]) -> None:
    """RapidOCR, for one, would download a model that it missed."""
    if event in ("socket.getaddrinfo", "socket.gethostbyname") or (
        event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple)
    ):
        raise PermissionError(f"the program tried to use the network: {event}{arguments}")


class _Guest:
    """The process's own side."""

    def __init__(self, setup: Setup) -> None:
        os.environ.update(ORT_DISABLE_TELEMETRY="1", XDG_CACHE_HOME=str(setup.cache))
        sys.addaudithook(refuse_network)
        sys.path.insert(0, str(setup.packages))
        import onnxruntime

        self.setup, self.log = setup, BufferingHandler(sys.maxsize)
        logging.getLogger("luthier").addHandler(self.log)
        logging.getLogger("luthier").setLevel(logging.INFO)
        self.sessions, self.seconds = sessions, seconds = [], Counter[str]()

        class Timed(import_module(setup.engine).InferenceSession):
            def __init__(self, model: str | Path, sess_options: Any = None, **keywords: Any) -> None:
                options = sess_options or onnxruntime.SessionOptions()
                options.intra_op_num_threads = options.intra_op_num_threads or setup.threads
                super().__init__(model, options, **keywords)
                self.model_name = Path(model).stem
                sessions.append(self)

            def run(self, *arguments: Any, **keywords: Any) -> Any:
                start = time.perf_counter()
                outputs = super().run(*arguments, **keywords)
                seconds[self.model_name] += time.perf_counter() - start
                return outputs

        onnxruntime.InferenceSession = Timed

    @cached_property
    def job(self) -> Job:
        return PROGRAMS[self.setup.program].start(self.setup.inputs)

    def prepare(self) -> None:
        PROGRAMS[self.setup.program].prepare(self.setup.inputs)

    def run(self) -> Pass:
        self.seconds.clear()
        self.log.flush()
        results = self.job()
        time.sleep(_SPINNING_SECONDS)
        return Pass(results, self.seconds, sum(line.msg.startswith("compiling") for line in self.log.buffer))

    def tune(self, seconds: float) -> None:
        for session in self.sessions:
            session.tune(time=seconds)


_guest = cache(_Guest)


def _ask(setup: Setup, method: str, *arguments: object) -> Any:
    return getattr(_guest(setup), method)(*arguments)


class Host(ProcessPoolExecutor):
    def __init__(self, setup: Setup) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        self._setup = setup

    def prepare(self) -> None:
        """Write the program's input."""
        self.submit(_ask, self._setup, "prepare").result()

    def run(self) -> Pass:
        return self.submit(_ask, self._setup, "run").result()

    def tune(self, seconds: float) -> None:
        """Tune each of the program's sessions for this long."""
        self.submit(_ask, self._setup, "tune", seconds).result()
