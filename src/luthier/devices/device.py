"""A machine that measures: the client's side of the agent."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from numpy.typing import NDArray

from luthier.devices import models, protocol
from luthier.devices.agent import Agent, Lost, Refused
from luthier.devices.jobs import Batch, ModelTiming, Outcome
from luthier.devices.local import local_transport
from luthier.devices.protocol import Garbled, Kind, Reader
from luthier.devices.transport import Transport
from luthier.errors import DeviceError, UsageError
from luthier.runtime.abi import MOST_THREADS
from luthier.target import Target, default_threads, usable_cores

ATTEMPTS = 3
MOST_REPEATS = 1_000_000

_TRANSPORTS: Mapping[str, Callable[[str], Transport]] = {"local": local_transport}
_UNSUPPORTED = ("adb", "key", "qemu", "ssh")
_CHOICES = "use local, or with limits, local:threads=1,isa=v3"

Answer = TypeVar("Answer")


class Device:
    """One agent and the hardware under it. One thread uses it at a time.

    An agent that is lost, or interrupted in mid-request, is replaced at the next request.
    """

    def __init__(self, transport: Transport) -> None:
        self.features = transport.features  # under LLVM's names
        self.cores = transport.target.threads  # that may be used
        self.identity = f"{transport.cpu} x{self.cores}"  # the hardware alone, as records name it
        self._transport = transport
        self._agent: Agent | None = None
        self._ask(Kind.HELLO, b"", lambda answer: None)

    def target(self, threads: int | None = None) -> Target:
        """The best target that the device runs, for `threads`. A device's own limit outranks the environment."""
        if threads is None:
            threads = self.cores if self.cores < usable_cores() else default_threads()
        _require("the number of threads", threads, 1, MOST_THREADS)
        return replace(self._transport.target, threads=threads)

    def measure(self, batch: Batch) -> list[Outcome]:
        """Checks and times the jobs: an outcome for each, in order. A dropped job has fewer samples.

        If the library does not load or the reference fails, every job fails, with that cause as its message.
        """
        timing = batch.timing
        _require("the number of threads", timing.threads, 1, MOST_THREADS)
        _require("--number", timing.number, 0, MOST_REPEATS)
        _require("--repeat", timing.repeat, 1, MOST_REPEATS)
        _require("--min-repeat-ms", timing.min_repeat_seconds * 1e3, 0)
        _require("--timeout", timing.timeout, 0)
        payload = protocol.encode_batch(batch, self.target())
        return self._ask(Kind.BATCH, payload, lambda answer: protocol.decode_outcomes(answer, len(batch.jobs)))

    def time_model(
        self,
        library: Path | str,
        variants: Sequence[str | None] = (None,),
        threads: int | None = None,
        inputs: Mapping[str, NDArray[Any]] | None = None,
        seconds: float = 1.0,
        profile: bool = False,
        *,
        number: int = 0,
        repeat: int = 0,
    ) -> list[ModelTiming]:
        """Times whole inferences of the named variants, interleaved. None is the variant that `open` picks.

        All get the same number of samples: `repeat`, or as many as fit in `seconds` and three at least.
        A sample is the mean of `number` runs; with 0 that is one run, or more for a model of microseconds.
        """
        _require("the time to measure for", seconds, 0)
        _require("--number", number, 0, MOST_REPEATS)
        _require("--repeat", repeat, 0, MOST_REPEATS)
        if not variants:
            return []
        payload = models.encode_model(Path(library), variants, inputs, profile, self.features)
        payload += protocol.integers(self.target(threads).threads) + protocol.reals(seconds)
        payload += protocol.integers(number, repeat)
        return self._ask(Kind.MODEL, payload, lambda answer: models.decode_timings(answer, len(variants)))

    def peak(self, threads: int | None = None) -> tuple[float, float]:
        """FLOP/s of float32 multiply-adds, and bytes/s read from memory."""
        target = self.target(threads)
        payload = protocol.integers(target.threads, target.vector_bytes, target.l3_bytes)
        return self._ask(Kind.PEAK, payload, lambda answer: (answer.real(), answer.real()))

    def close(self) -> None:
        agent, self._agent = self._agent, None
        if agent is not None:
            agent.close()

    def __enter__(self) -> Device:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ask(self, kind: Kind, payload: bytes, decode: Callable[[Reader], Answer]) -> Answer:
        name = self._transport.name
        for _ in range(ATTEMPTS):
            try:
                return decode(self._exchange(kind, payload))
            except Lost as error:
                cause = error
            except Refused as error:
                raise DeviceError(f"device {name!r} could not measure: {error}") from None
            except Garbled as error:
                self.close()
                raise DeviceError(
                    f"device {name!r} does not answer as Luthier's agent: {error}",
                    "check that the command that starts the agent prints nothing of its own",
                ) from None
        raise DeviceError(
            f"the agent on device {name!r} was lost {ATTEMPTS} times in a row; the last time, {cause}",
            "check that the device has free memory, and that nothing there ends processes or forbids starting them",
        )

    def _exchange(self, kind: Kind, payload: bytes) -> Reader:
        try:
            if self._agent is None:
                self._agent = Agent(self._transport.command, self._transport.patience)
            return self._agent.ask(kind, payload)
        except Refused:
            raise
        except BaseException:
            # Ctrl-C too: the agent would go on with a request whose answer nobody reads.
            self.close()
            raise


def open_device(spec: str = "local") -> Device:
    """Starts the agent on the device that `spec` names: `local`, or with limits, `local:threads=1,isa=v3`."""
    kind = spec.partition(":")[0]
    if kind in _UNSUPPORTED:
        raise UsageError(f"{kind} devices are not supported: {spec!r}", _CHOICES)
    if kind not in _TRANSPORTS:
        raise UsageError(f"unknown device {spec!r}", _CHOICES)
    return Device(_TRANSPORTS[kind](spec))


def _require(name: str, value: float, lowest: float, highest: float = math.inf) -> None:
    if not (lowest <= value <= highest and math.isfinite(value)):
        choices = f"of {lowest} or more" if highest == math.inf else f"from {lowest} to {highest}"
        raise UsageError(f"{name} cannot be {value}", f"give a number {choices}")
