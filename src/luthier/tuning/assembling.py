"""Assembles whole models from the builder's kernels: in parallel, and without building a measured one again."""

from collections.abc import Mapping, Sequence
from typing import Any

from luthier.compiler.assembly import Assembler, Choice, kernel_views, scheduled_launches
from luthier.graph.fusion import Partition
from luthier.runtime.program import Program
from luthier.tuning.builder import Builder, Built, Order


class PooledAssembler(Assembler):
    def __init__(self, partition: Partition, builder: Builder) -> None:
        super().__init__(partition)
        self._builder = builder

    def program(self, choices: Sequence[Choice], notes: Mapping[str, Any] | None = None) -> Program:
        for order, built in self._builder.build(self._missing(choices), needed=True).items():
            # One that failed is built once more in this process, where it raises its own error.
            if isinstance(built, Built) and order.candidate:
                self._kernels[order.target, order.task, order.candidate, order.views] = built.outline
                self._objects[built.outline] = built.code
                self._symbols |= built.symbols
        return super().program(choices, notes)

    def unbuilt(self, choice: Choice) -> int:
        """How many kernels this plan has yet to have built."""
        return sum(not self._builder.has(order) for order in self._missing([choice]))

    def _missing(self, choices: Sequence[Choice]) -> list[Order]:
        """The kernels that no earlier program had."""
        keys = dict.fromkeys(
            (launch.task, choice.selection.target, instance.candidate, kernel_views(launch))
            for choice in choices
            for launch, instance in scheduled_launches(self._partition, choice.selection, choice.costs)
        )
        return [
            Order(task, target, candidate, views)
            for task, target, candidate, views in keys
            if (target, task, candidate, views) not in self._kernels
        ]
