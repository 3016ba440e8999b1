"""Assembles whole models from the builder's kernels: in parallel, and without building a measured one again."""

from collections.abc import Mapping, Sequence
from typing import Any

from luthier.compiler.emit.descriptions import kernel_spec
from luthier.compiler.emit.objects import BuiltKernel, KernelSpec
from luthier.compiler.pipeline import Assembler
from luthier.compiler.select.choice import Choice, scheduled_launches
from luthier.graph.fusion import Partition
from luthier.library.program import Program
from luthier.tuning.measure.builder import KernelBuilder


class PooledAssembler(Assembler):
    def __init__(self, partition: Partition, builder: KernelBuilder) -> None:
        super().__init__(partition)
        self._builder = builder

    def program(self, choices: Sequence[Choice], notes: Mapping[str, Any] | None = None) -> Program:
        outcomes = self._builder.build(self._missing(choices), needed=True)
        # One that failed is built once more in this process, where it raises its own error.
        self.built |= {spec: built for spec, built in outcomes.items() if isinstance(built, BuiltKernel)}
        return super().program(choices, notes)

    def unbuilt(self, choice: Choice) -> int:
        """Return how many of this plan's kernels are not built yet."""
        return sum(not self._builder.has(spec) for spec in self._missing([choice]))

    def _missing(self, choices: Sequence[Choice]) -> list[KernelSpec]:
        """Return the kernels that no earlier program had."""
        specs = (
            kernel_spec(choice, launch, instance)
            for choice in choices
            for launch, instance in scheduled_launches(self.model, choice.selection, choice.costs)
        )
        return [spec for spec in dict.fromkeys(specs) if spec not in self.built]
