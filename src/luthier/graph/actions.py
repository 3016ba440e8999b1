"""The result of placement: kernel launches, branches and loops, with a storage and a view for every tensor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from luthier.graph.layouts import View
from luthier.graph.nodes import Value
from luthier.graph.tasks import Group, Task
from luthier.ir.extents import Requirement

StorageKind = Literal["input", "output", "constant", "generated", "arena", "size", "stream"]


@dataclass(frozen=True, eq=False)
class Storage:
    """A piece of memory: an input, an output, a constant, a part of the arena, a size or the random stream."""

    kind: StorageKind
    value: Value  # the one that fills it
    size: int  # bytes; it may vary
    number: int = 0  # of the model's input, output or size


@dataclass(frozen=True)
class Place:
    """Where a tensor lies: a view of a storage."""

    storage: Storage
    view: View


@dataclass(frozen=True, eq=False)
class Launch:
    """A kernel to run: a group's, or a copy from one place to another."""

    name: str
    task: Task  # as in a `Group`
    ranged: Task
    places: tuple[Place, ...]  # inputs, then the result
    group: Group | None = None

    @property
    def is_at_open(self) -> bool:
        """Whether it generates a constant, and so runs once at open and not in each inference."""
        return self.places[-1].storage.kind == "generated"


@dataclass(frozen=True, eq=False)
class Branching:
    condition: Place
    then: Sequence["Action"]
    otherwise: Sequence["Action"]


@dataclass(frozen=True, eq=False)
class Looping:
    """A loop. `carried` and `stacked` pair a dense result of the body with where it is copied after each iteration."""

    counter: Place
    limit: Place
    condition: Place | None
    body: Sequence["Action"]
    carried: Sequence[tuple[Place, Place]]
    stacked: Sequence[tuple[Place, Place]]
    is_counted: bool  # constants and sizes alone decide how often it runs


Action = Launch | Branching | Looping | Requirement


@dataclass(frozen=True)
class Placement:
    actions: Sequence[Action]
    swaps: tuple[bool, ...] = ()  # for each state, whether its output goes to a second buffer, and not in place

    @property
    def launches(self) -> list[Launch]:
        """The launches that run in each inference."""
        return [launch for launch in _launches(self.actions) if not launch.is_at_open]

    @property
    def launches_at_open(self) -> list[Launch]:
        return [launch for launch in _launches(self.actions) if launch.is_at_open]

    @property
    def all_launches(self) -> list[Launch]:
        return self.launches + self.launches_at_open


def _launches(actions: Sequence[Action]) -> Iterator[Launch]:
    for action in actions:
        if isinstance(action, Launch):
            yield action
        elif not isinstance(action, Requirement):
            yield from _launches(action.body if isinstance(action, Looping) else (*action.then, *action.otherwise))
