"""Lets a look-up read its table from the packing that a product has of it, so that the table is in memory once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from luthier.compiler.emit.objects import KernelSpec, PackedTable
from luthier.graph.actions import Launch
from luthier.graph.nodes import Value
from luthier.graph.operands import Operand
from luthier.graph.passes.tables import LOOKUPS
from luthier.ir.expressions import Expr
from luthier.ir.index import Index, IndexLike, Indices
from luthier.schedules.kernel import Kernel
from luthier.schedules.lowering import lower
from luthier.schedules.space import Instance


def tie_lookups(specs: Mapping[Launch, KernelSpec]) -> dict[Launch, KernelSpec]:
    """Return the specs, with a `table` for each look-up on a processor whose constants a product reads too."""
    products = [launch for launch in specs if launch.task.steps[0].kind == "anchor"]
    tied = dict(specs)
    for lookup, spec in specs.items():
        if spec.target.gpu or not (table := _table(lookup)):
            continue
        for product in products:
            weights = {value: number for number, value in _constants(product).items()}
            if all(value in weights for value in table.values()):
                pairs = tuple((number, weights[value]) for number, value in table.items())
                tied[lookup] = replace(spec, table=PackedTable(specs[product], pairs))
                break
    return tied


def _constants(launch: Launch) -> dict[int, Value]:
    """Return the stored constants that the launch reads whole, by the operand's number."""
    whole = {number: launch.places[number].storage for number, x in enumerate(launch.task.inputs) if x.constant}
    return {number: storage.value for number, storage in whole.items() if storage.kind == "constant"}


def _table(launch: Launch) -> dict[int, Value]:
    """Return the constants that the launch's first look-up reads, by the operand's number."""
    step = next((step for step in launch.task.steps if step.operator in LOOKUPS), None)
    numbers = step.inputs[LOOKUPS[step.operator]] if step else ()
    return {number: value for number, value in _constants(launch).items() if number in numbers}


@dataclass(frozen=True)
class _Unpacked(Operand):
    """Weights that load from their packing. The view is of them or of their transpose."""

    unpack: Callable[[Indices], Expr]
    is_transposed: bool

    def load(self, indices: Sequence[IndexLike]) -> Expr:
        return self.unpack(tuple(map(Index.of, indices[::-1] if self.is_transposed else indices)))


def lower_spec(spec: KernelSpec, instances: Mapping[KernelSpec, Instance]) -> Kernel:
    """Return a spec's kernel. A look-up reads its table as it is stored, if the product cannot give it back."""
    if spec.table:
        product = lower_spec(spec.table.product, instances)
        if product.unpackers.keys() == {number for _, number in spec.table.operands}:
            table = {}
            for own, number in spec.table.operands:
                view, weights = spec.views[own], product.operands[number]
                table[own] = _Unpacked(weights.buffer, view, product.unpackers[number], view != weights.view)
            kernel = lower(instances[spec], spec.views, spec.task, table)
            # With the product's own functions and sources, the two kernels get one packing.
            return replace(kernel, prepare=(*product.prepare, *kernel.prepare))
    return lower(instances[spec], spec.views, spec.task)
