"""A device whose agent this process starts, and starts again when it is lost."""

import hashlib
import threading
import time
from collections.abc import Callable, Sequence

from luthier.devices.agent import Agent, Lost, Refused
from luthier.devices.hardware import Hardware, read_hardware
from luthier.devices.jobs import Batch, Outcome
from luthier.devices.link import DEFAULT_WAIT, Answer, Link, Resting
from luthier.devices.messages import FAILURES, BatchRequest, HelloAnswer, HelloRequest, JobAnswer, ReadRequest
from luthier.devices.protocol import Garbled, Kind, Reader, encode
from luthier.devices.thermostat import Thermostat
from luthier.devices.transports.transport import Transport
from luthier.errors import DeviceError, DeviceLost
from luthier.library.abi import CORE_CLASSES

ATTEMPTS = 3
_RETRY_SECONDS = 0.5


class AttachedLink(Link):
    """A link to an agent of our own. `cores` and `threads` choose the cores, and a lost device gets `wait` seconds."""

    def __init__(
        self,
        transport: Transport,
        note: Callable[[str], None] = lambda text: None,
        cores: str | None = None,
        threads: int | None = None,
        wait: float = DEFAULT_WAIT,
    ) -> None:
        super().__init__(note)
        self.name, self.is_local = transport.name, transport.is_local
        self._transport, self._wait = transport, wait
        self._hello = HelloRequest(CORE_CLASSES.index(cores), threads or 0)
        self._agent: Agent | None = None
        self._kept: bytes | None = None  # the digest of the weights that the agent holds
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._gone: DeviceLost | None = None
        self._thermostat = Thermostat(
            self._read, self._pause, self._say_hot, self._yield_turn, transport.thermal_report
        )
        try:
            self.hardware = self._with_retries(self._start)
            self._is_here = not transport.restore or self.hardware.is_here
        except BaseException:
            self.close()
            raise

    @property
    def capacity(self) -> int:
        return 1 if self._is_here else 2

    def measure(self, batch: Batch) -> list[Outcome]:
        def attempt() -> list[Outcome]:
            if not self._is_here:
                return self._thermostat.measure(batch, self._measure)
            # On this machine, other work slows the incumbent too, and no pause would help.
            self._cool()
            return self._measure(batch)

        return self._with_retries(attempt)

    def ask(self, kind: Kind, payload: bytes, weights: bytes | None = None) -> bytes:
        def attempt() -> bytes:
            if kind == Kind.MODEL:
                self._cool()
            if weights is not None and (digest := hashlib.sha256(weights).digest()) != self._kept:
                self._exchange(Kind.KEEP, encode(weights))
                self._kept = digest
            return self._exchange(kind, payload)

        return self._with_retries(attempt)

    def close(self) -> None:
        self._closed.set()
        if agent := self._agent:
            agent.kill()
        with self._lock:
            self._drop()

    def _measure(self, batch: Batch) -> list[Outcome]:
        payload = self._exchange(Kind.BATCH, encode(BatchRequest.of(batch, self.hardware.target)))
        answers = Reader(payload).read(tuple[JobAnswer, ...])
        if len(answers) != len(batch.jobs):
            raise Garbled("its answer does not have an outcome for each job")
        return [Outcome(answer.samples, FAILURES[answer.failure], answer.message) for answer in answers]

    def _read(self, paths: Sequence[str]) -> list[str]:
        answer = Reader(self._exchange(Kind.READ, encode(ReadRequest(tuple(paths)))))
        return [answer.read(str) for _ in paths]

    def _cool(self) -> None:
        """Let the device cool, unless this process's own builds are what heats it."""
        if self.is_shared or not self._is_here:
            self._thermostat.cool()

    def _yield_turn(self) -> None:
        if self.is_shared:
            raise Resting(f"device {self.name!r} is pausing until it cools")

    def _say_hot(self, text: str) -> None:
        self.note(f"device {self.name!r} {text}")

    def _pause(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise Lost("it was closed")
        self.waited += seconds

    def _with_retries(self, attempt: Callable[[], Answer]) -> Answer:
        """Return the result of `attempt`, retried if the agent is lost: that is no fault of what was measured."""
        with self._lock:
            for losses in range(1, ATTEMPTS + 1):
                if self._gone or self._closed.is_set():
                    raise self._gone or DeviceLost(f"device {self.name!r} is closed")
                try:
                    return attempt()
                except Lost as error:
                    cause = error
                except Refused as error:
                    raise DeviceError(f"device {self.name!r} could not measure: {error}") from None
                except Garbled as error:
                    self._drop()
                    raise DeviceError(
                        f"device {self.name!r} does not answer as Luthier's agent: {error}",
                        "check that the command that starts the agent prints nothing of its own",
                    ) from None
                if self._transport.restore and losses < ATTEMPTS and not self._closed.is_set():
                    self._await_return(self._transport.restore)
        raise DeviceLost(
            f"the agent on device {self.name!r} was lost {ATTEMPTS} times in a row; the last time, {cause}",
            "check that the device has free memory, and that nothing there ends processes or forbids starting them",
        )

    def _await_return(self, restore: Callable[[], object]) -> None:
        self.note(f"device {self.name!r} went away; waiting up to {self._wait:g} s to try its work again")
        start = time.monotonic()
        while not self._closed.is_set():
            try:
                restore()
            except DeviceError as error:
                if time.monotonic() - start >= self._wait:
                    message = f"device {self.name!r} went away, and was not back after {self._wait:g} s: "
                    self._gone = DeviceLost(message + error.message, error.hint)
                    break
                self._closed.wait(_RETRY_SECONDS)
            else:
                self.note(f"device {self.name!r} is back")
                break
        self.waited += time.monotonic() - start

    def _start(self) -> Hardware:
        self._drop()
        self._agent = Agent(self._transport.command, self._transport.patience, self._transport.greeting)
        hello = Reader(self._exchange(Kind.HELLO, encode(self._hello))).read(HelloAnswer)
        return read_hardware(self._transport, hello, self._read)

    def _restart(self) -> None:
        """Start a new agent, and refuse it if its address now leads to other hardware."""
        found = self._start()
        if not {*found.processors.kinds} & {*self.hardware.processors.kinds}:
            self._gone = DeviceLost(
                f"device {self.name!r} was {self.hardware.identity}, and came back as {found.identity}",
                "connect the first device again, or start another run for this one",
            )
            raise self._gone

    def _exchange(self, kind: Kind, payload: bytes) -> bytes:
        try:
            if self._agent is None:
                self._restart()
            assert self._agent
            return self._agent.ask(kind, payload)
        except Refused:
            raise
        except BaseException:
            # Ctrl-C too: the agent would go on with a request whose answer nobody reads.
            self._drop()
            raise

    def _drop(self) -> None:
        agent, self._agent, self._kept = self._agent, None, None
        if agent is not None:
            agent.close()
