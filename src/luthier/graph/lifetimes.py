"""Finds the first and last step that uses each buffer of the arena."""

from collections.abc import Collection, Iterable, Sequence

from luthier.graph.actions import Action, Branching, Launch, Looping, Place, Placement, Storage
from luthier.graph.arena import Lifetime
from luthier.ir.extents import most


class Timeline:
    def __init__(self, placement: Placement, borrowed: Collection[Storage] = ()) -> None:
        """`borrowed` lists inputs and outputs that also need room: an input from the start, an output to the end."""
        self._borrowed = borrowed
        self.steps: dict[Launch, int] = {}
        self._first: dict[Storage, int] = {}
        self._last: dict[Storage, int] = {}
        self._now = -1
        self._hold(storage for storage in borrowed if storage.kind == "input")
        self._visit(placement.actions)
        self._hold(storage for storage in borrowed if storage.kind == "output")
        self.end = self._now

    @property
    def lifetimes(self) -> dict[Storage, Lifetime]:
        return {
            storage: Lifetime(most(storage.size), first, self._last[storage]) for storage, first in self._first.items()
        }

    def _use(self, places: Iterable[Place]) -> set[Storage]:
        return self._hold(place.storage for place in places)

    def _hold(self, storages: Iterable[Storage]) -> set[Storage]:
        self._now += 1
        used = [storage for storage in storages if storage.kind == "arena" or storage in self._borrowed]
        for storage in used:
            self._first.setdefault(storage, self._now)
            self._last[storage] = self._now
        return set(used)

    def _visit(self, actions: Sequence[Action]) -> set[Storage]:
        """Record the actions' uses, and return the storages that they use."""
        used: set[Storage] = set()
        for action in actions:
            if isinstance(action, Launch):
                used |= self._use(action.places)
                self.steps[action] = self._now
            elif isinstance(action, Branching):
                used |= self._use([action.condition]) | self._visit(action.then) | self._visit(action.otherwise)
            elif isinstance(action, Looping):
                used |= self._loop(action)
        return used

    def _loop(self, loop: Looping) -> set[Storage]:
        pairs = (*loop.carried, *loop.stacked)
        used = self._use([loop.counter, loop.limit, *(destination for _, destination in pairs)])
        start = self._now
        used |= self._visit(loop.body) | self._use(source for source, _ in pairs)
        # What was there before the loop must still be there for its next iteration.
        self._last |= {storage: self._now for storage in used if self._first[storage] <= start}
        return used
