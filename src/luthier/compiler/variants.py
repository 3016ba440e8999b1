"""The targets that a library is built for, and the choice that the records give for each."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from luthier.compiler.lookup import STATUSES, Lookup, look_up
from luthier.compiler.select.choice import Choice
from luthier.compiler.select.costs import Costs
from luthier.compiler.select.narrow import uses_for
from luthier.compiler.select.plans import restore_plan
from luthier.graph.fusion import Partition
from luthier.records import Records, Schedules
from luthier.schedules.space import Rejected
from luthier.target import Target
from luthier.target.extensions import with_extensions
from luthier.target.levels import all_forms, best_level


@dataclass(frozen=True)
class Wanted:
    """The targets, threads and precision that the user asked for."""

    targets: Sequence[Target]  # in order of preference
    are_named: bool = True  # and not merely what a device reported
    threads: int | None = None  # if they were stated
    precision: str = "f32"

    @property
    def platform(self) -> str:
        return self.targets[0].platform

    @property
    def processors(self) -> list[Target]:
        return [target for target in self.targets if not target.gpu]


@dataclass(frozen=True)
class Variants:
    choices: Sequence[Choice]  # in order of preference
    lookups: Sequence[Lookup]  # of each target, or of each device of a fleet
    notes: tuple[str, ...] = ()
    fleet: Mapping[str, Any] | None = None  # its matrix

    @property
    def skipped(self) -> tuple[str, ...]:
        """Notes on the records that could not be used."""
        return tuple(dict.fromkeys(note for lookup in self.lookups for note in lookup.skipped))

    @property
    def untuned(self) -> tuple[str, ...]:
        """One note on all that has no exact record, and why. Empty if there is none, or there are no records."""
        summaries = [lookup.summary for lookup in self.lookups if lookup.summary]
        return ("\n".join(summaries),) if summaries else ()

    @property
    def counts(self) -> dict[str, int]:
        """How many tasks have each status, over all variants."""
        return {status: sum(lookup.counts[status] for lookup in self.lookups) for status in STATUSES}


class Chooser:
    """Looks up a model's schedules for any target. It keeps their defaults, so one serves a whole run."""

    def __init__(self, partition: Partition, wanted: Wanted) -> None:
        self.partition, self.wanted = partition, wanted
        self.defaults: Callable[[Target], Costs] = cache(Costs)
        self._restored: dict[Schedules, Choice | None] = {}
        self.gpus: dict[Target, str] = {}  # the identities of those that are attached
        self.uses = uses_for(partition, wanted.precision)
        self.levels = all_forms(wanted.platform, self.uses)

    def for_targets(self, records: Records, device: str | None) -> Variants:
        """`device` is the processor whose records are preferred."""
        lookups = [self.look_up(target, records, None if target.gpu else device) for target in self.wanted.targets]
        return Variants([lookup.choice for lookup in lookups], lookups)

    def look_up(self, target: Target, records: Records, device: str | None) -> Lookup:
        return look_up(self.partition, target, records, device or self.gpus.get(target), self.defaults(target))

    def level(self, features: frozenset[str], threads: int) -> Target:
        """Return the target with these features. It has the usual caches, which guide only estimates."""
        return replace(with_extensions(best_level(self.wanted.platform, features), features), threads=threads)

    def allows(self, features: frozenset[str]) -> bool:
        levels = self.wanted.processors if self.wanted.are_named else self.levels
        return any(level.features == features for level in levels)

    def restore(self, schedules: Schedules) -> Choice | None:
        """Return a recorded plan's choice, or None if the library may not hold it or it can no longer be built."""
        if schedules not in self._restored:
            self._restored[schedules] = None
            if self.allows(schedules.features):
                with suppress(Rejected):
                    defaults = self.defaults(self.level(schedules.features, schedules.threads))
                    self._restored[schedules] = restore_plan(schedules, self.partition, defaults)
        return self._restored[schedules]
