"""The kinds of record."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from luthier.target.gpus import APIS
from luthier.target.hardware import Target, architecture

# No time or rate lies outside these, and within them no sum or ratio overflows.
LEAST_MEASURE, MOST_MEASURE = 1e-15, 1e18

Choices = tuple[tuple[str, int | str | bool], ...]  # sorted by name


class Machine(NamedTuple):
    """The hardware, instructions and threads that a time was measured with."""

    platform: str
    features: frozenset[str]  # of a GPU, its tags
    threads: int
    device: str

    @staticmethod
    def of(target: Target, device: str) -> "Machine":
        return Machine(target.platform, target.tags, target.threads, device)

    @property
    def api(self) -> str | None:
        """The GPU's API, or None for a processor."""
        return next((api for api in APIS if api in self.features), None)

    def has_instructions_of(self, target: Target) -> bool:
        """Whether it ran the target's instructions, under any operating system."""
        is_alike = target.gpu is not None or architecture(self.platform) == architecture(target.platform)
        return self.features == target.tags and is_alike

    def matches(self, target: Target) -> bool:
        return self.threads == target.threads and self.has_instructions_of(target)


class Setting(NamedTuple):
    """A schedule as it is stored. A tuple, because look-up hashes one for every line."""

    space: str
    version: int
    choices: Choices


@dataclass(frozen=True, slots=True)
class Incumbent:
    """The best schedule so far, timed again beside a trial."""

    setting: Setting
    samples: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Trial:
    kind: Literal["trial", "conversion"]
    task: str  # its signature
    machine: Machine
    setting: Setting
    cache: str
    batch: str  # trials that share it were timed in turns
    date: datetime
    samples: tuple[float, ...] = ()  # seconds per call
    failure: str | None = None
    message: str = ""
    incumbent: Incumbent | None = None
    retimed: bool = False  # an earlier trial's schedule, measured once more
    default: bool = False  # what the task gets without records, in these layouts
    error: float | None = None  # relative; only where one sample sums up many measurements
    units: int = 0  # a GPU's compute units, which decide its defaults but are no part of its identity
    origin: str = field(default="", compare=False)  # file and line


class Schedules(NamedTuple):
    """All that decides a whole model's code."""

    features: frozenset[str]
    threads: int
    groups: tuple[Setting | None, ...]
    conversions: tuple[tuple[str, Setting], ...]


@dataclass(frozen=True)
class PlanRecord:
    """The schedules that won on a whole model."""

    model: str  # its signature
    machine: Machine
    winograd: bool  # whether it was allowed
    groups: tuple[Setting | None, ...]  # for each of the model's groups; None for one that does not run
    conversions: tuple[tuple[str, Setting], ...]  # by their tasks' signatures
    untuned_seconds: float
    tuned_seconds: float
    date: datetime
    # For reports alone: each group's name and task signature, and the device's FLOP/s and bytes/s.
    layers: tuple[tuple[str, str], ...] = ()
    peak: tuple[float, float] | None = None
    dims: tuple[str, ...] = ()  # also for reports: the ranges, as --dim has them
    origin: str = field(default="", compare=False)

    @property
    def schedules(self) -> Schedules:
        return Schedules(self.machine.features, self.machine.threads, self.groups, self.conversions)


class Contender(NamedTuple):
    schedules: Schedules
    seconds: float
    label: str = ""  # of one that is made of several plans' kernels


@dataclass(frozen=True)
class Comparison:
    """A fleet's plans for one model, timed side by side on one of its devices."""

    model: str
    machine: Machine
    winograd: bool
    contenders: tuple[Contender, ...]
    date: datetime
    origin: str = field(default="", compare=False)


@dataclass(frozen=True)
class Hint:
    """Somewhere to start a search. Its choices need be neither complete nor legal."""

    task: str
    setting: Setting
    date: datetime
    origin: str = field(default="", compare=False)


Entry = Trial | PlanRecord | Comparison | Hint


def now() -> datetime:
    return datetime.now(UTC)
