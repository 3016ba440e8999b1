"""What carries requests to a device: an agent that this process started, or a tracker."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from luthier.devices.hardware import Hardware
from luthier.devices.jobs import Batch, Outcome
from luthier.devices.protocol import Kind

DEFAULT_WAIT = 60.0  # seconds, for a device that has gone


class Link(ABC):
    """Several threads may use one at a time."""

    name: str
    hardware: Hardware
    is_local = False  # this machine itself, whose files the agent can open
    is_here = False  # on this machine's cores, so builds must not run while it times
    waited = 0.0  # seconds spent in queues, cooling and waiting for the device to come back

    def __init__(self, note: Callable[[str], None]) -> None:
        self.note = note  # tells the user, from any thread

    @property
    @abstractmethod
    def capacity(self) -> int:
        """How many batches are worth having under way at once."""

    @abstractmethod
    def measure(self, batch: Batch) -> list[Outcome]: ...

    @abstractmethod
    def ask(self, kind: Kind, payload: bytes, weights: bytes | None = None) -> bytes:
        """The answer's payload. The agent gets the `weights` first, unless it holds them already."""

    @abstractmethod
    def close(self) -> None:
        """Ends the requests of other threads too."""
