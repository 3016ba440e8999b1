"""The ways to lay a register tile over a contraction, and what each costs on given views."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product as combinations_of

from luthier.graph.layouts import Halo, View, axis_order
from luthier.graph.operands import Operand
from luthier.ir.expressions import Binary, Const, Expr, variables_of, walk
from luthier.ir.extents import most
from luthier.ir.index import Index, Indices, Var, lane, size_of, spread
from luthier.ir.tensors import Tensor, reads_of
from luthier.schedules.automatic.contractions import DOTS, Contraction, regrouped, share_holding, source_variables
from luthier.schedules.automatic.directions import access_cycles, value_cycles
from luthier.schedules.cpu.products import Extents, Product
from luthier.schedules.cpu.tiles import LINE
from luthier.schedules.epilogue import Tail, instruction_count
from luthier.schedules.estimate import Work, product_cycles
from luthier.schedules.splitting import ceil_divide
from luthier.schedules.stages import Phase, loaded, loads_of
from luthier.target.hardware import Target

Operands = Mapping[Tensor, Operand]
_MOST_PACKED = 1 << 26  # elements


def with_margins(operand: Operand, margins: Halo) -> Operand:
    view = View.dense(operand.view.shape, operand.view.layout, margins)
    return Operand.of("padded", operand.dtype, view)


@dataclass(frozen=True, eq=False)
class Tiling:
    """Assigns each axis of a contraction to the tile's columns, its rows, the lines of tiles, or the batch."""

    traits: tuple[str, ...]  # what sets it apart from the others with this column
    contraction: Contraction
    column: Var
    rows: tuple[Var, ...]
    lines: tuple[Var, ...]
    batch: tuple[Var, ...]
    over: tuple[Var, ...]  # the reduction's loops, outermost first
    leaves: tuple[Expr, ...]  # the parts of the term that are loaded whole
    packed: tuple[Expr, ...]  # those that are copied into panels first
    constant: bool  # whether only constants are packed
    merged: int = 1  # how many of the innermost loops run as one

    @property
    def name(self) -> str:
        return " ".join((f"tile {list(self.contraction.axes).index(self.column)}", *self.traits))

    @property
    def taps(self) -> tuple[Var, ...]:
        return self.over[: -self.merged]

    @property
    def run(self) -> tuple[Var, ...]:
        return self.over[-self.merged :]

    @cached_property
    def uses(self) -> Mapping[Expr, frozenset[Var]]:
        return {part: variables_of(part) for part in walk(self.contraction.term)}

    @cached_property
    def extents(self) -> Extents:
        batches, lines, rows, over, taps = map(size_of, (self.batch, self.lines, self.rows, self.over, self.taps))
        dot = DOTS[self.contraction.reduction.dtype]
        return Extents(batches, lines, rows, size_of((self.column,)), over, taps, dot=dot, result_size=dot.size)

    @cached_property
    def margins(self) -> Mapping[Tensor, Halo]:
        """The halos needed by tensors that are read in place. Packed tensors get their zeros from the packing."""
        direct = {read.tensor for leaf in self.leaves if leaf not in self.packed for read in reads_of(leaf)}
        return {tensor: halo for tensor, halo in self.contraction.margins.items() if tensor in direct}

    @cached_property
    def tests(self) -> Indices:
        """The conditions under which a tile takes a step. They include borders that the whole tile can lie beyond."""
        inner = {self.column, *self.rows, *self.run}
        borders = (border for border in self.contraction.borders if inner.isdisjoint(border.variables))
        return (*self.contraction.conditions, *borders)

    @cached_property
    def share_taken(self) -> float:
        return share_holding(self.tests)

    @property
    def is_product(self) -> bool:
        """Whether a step is one fused multiply-add for each accumulator."""
        term = self.contraction.term
        is_sum = self.contraction.reduction.reducer == "add"
        return is_sum and isinstance(term, Binary) and term.operation == "multiply" and len(self.leaves) == 2

    @cached_property
    def factors(self) -> tuple[Expr, Expr] | None:
        """The left and right sides, if the term is a product of a value for each row and one for each column."""
        if not self.is_product or set(self.leaves) != set(self.contraction.term.operands):
            return None
        left, right = sorted(self.leaves, key=lambda leaf: self.column in self.uses[leaf])
        return None if self.column in self.uses[left] or self.used_by(right, self.rows) else (left, right)

    def used_by(self, leaf: Expr, variables: Sequence[Var]) -> tuple[Var, ...]:
        return tuple(variable for variable in variables if variable in self.uses[leaf])


@dataclass(frozen=True, eq=False)
class TilingCost:
    """The cost of a tiling beyond that of a plain matrix product with the same extents."""

    tiling: Tiling
    tail: Tail
    vector_cycles: float  # for each vector of results
    column_cycles: float  # for each vector of columns in a step, whatever the rows
    row_cycles: float  # for each row of a tile
    source_bytes: int
    copying_cycles: float  # for packing and padding in every run

    @property
    def depth(self) -> int:
        """The steps that a tile takes, on average."""
        return max(1, round(self.tiling.extents.depth * self.tiling.share_taken))

    def _extra(self, rows: int, vectors: int, lanes: int) -> float:
        extents = self.tiling.extents
        lines, needed = extents.batches * extents.lines, ceil_divide(extents.columns, lanes)
        steps = ceil_divide(extents.length, rows) * self.depth * needed
        per_row = needed * self.vector_cycles + ceil_divide(needed, vectors) * self.row_cycles
        return lines * (steps * self.column_cycles + extents.length * per_row)

    def rough_cycles(self, target: Target) -> float:
        """Estimate the cycles with a typical register tile, before the real one is chosen."""
        extents, lanes = self.tiling.extents, self.tiling.extents.dot.lanes(target)
        needed = ceil_divide(extents.columns, lanes)
        vectors = min(needed, 4)
        rows = min(extents.length, 14, target.registers * 7 // 8 // vectors)
        line = product_cycles(target, extents.length, rows, vectors, self.depth, 4, self.tail.cycles)
        summing = extents.batches * extents.lines * needed / vectors * line
        return summing + self._extra(rows, vectors, lanes) + self.copying_cycles

    def work(self, target: Target, product: Product) -> list[Work]:
        tiling, tile = self.tiling, product.tile
        taken = replace(product, extents=replace(product.extents, depth=self.depth))
        work = taken.work(target, self.tail, self.source_bytes, bool(tiling.packed) and tiling.constant)
        # Batches may share their weights.
        weights = tile.dot.size * sum(size_of(list(tiling.uses[leaf])) for leaf in tiling.packed)
        work.weight_bytes = min(work.weight_bytes, 1.5 * weights)
        work.cycles += self._extra(tile.rows, tile.vectors, tile.lanes)
        return [work, Work(4 * target.threads, self.copying_cycles)] if self.copying_cycles else [work]


def tiling_costs(
    contraction: Contraction, phase: Phase, operands: Operands, constants: Sequence[Tensor], lanes: int
) -> Iterator[TilingCost]:
    """Yield every tiling of the contraction with its cost. `operands` holds the phase's inputs and its result."""
    padded = _padded(contraction, operands)
    # Where most terms lie in the margins, a tile may do better to keep off the axes that have them.
    may_keep_inside = share_holding(contraction.borders) < 0.6
    for tiling in _tilings(contraction, padded, operands[phase.result].view, constants, may_keep_inside):
        yield _cost(tiling, phase, padded, lanes)


def similar_tiling(
    usual: Tiling, contraction: Contraction, phase: Phase, operands: Operands, constants: Sequence[Tensor]
) -> Tiling | None:
    """Return the tiling most like `usual` for the same contraction at other sizes, if one has the same columns."""

    def columns(tiling: Tiling) -> tuple[int, str]:
        return tiling.contraction.axes[tiling.column], tiling.column.name

    view, may_keep_inside = operands[phase.result].view, "inside" in usual.traits
    every = _tilings(contraction, _padded(contraction, operands), view, constants, may_keep_inside)
    alike = (tiling for tiling in every if columns(tiling) == columns(usual))
    return min(alike, key=lambda tiling: len(set(tiling.traits) ^ set(usual.traits)), default=None)


def _padded(contraction: Contraction, operands: Operands) -> Operands:
    return {
        **operands,
        **{tensor: with_margins(operands[tensor], halo) for tensor, halo in contraction.margins.items()},
    }


def _tilings(
    contraction: Contraction, operands: Operands, result: View, constants: Sequence[Tensor], may_keep_inside: bool
) -> Iterator[Tiling]:
    order = axis_order(result.layout, len(result.shape))
    axes = sorted(contraction.axes, key=lambda axis: order.index(contraction.axes[axis]))
    guarding = frozenset().union(*(condition.variables for condition in contraction.conditions))
    free = [axis for axis in axes if axis not in guarding]
    bordering = frozenset().union(*(condition.variables for condition in contraction.borders))
    reaches: dict[tuple[str, ...], list[Var]] = {(): free}
    if may_keep_inside:
        reaches["inside",] = [axis for axis in free if axis not in bordering]
    sources = source_variables(contraction.reduction, contraction.term)
    for (traits, free), column in combinations_of(reaches.items(), contraction.axes):
        along = [used for used in sources if column in used]
        if column not in free or not along or any(column in condition.variables for condition in contraction.exists):
            continue
        shared = min(along, key=lambda used: most(size_of(list(used))))
        rows = tuple(axis for axis in free if axis not in shared)
        batch = tuple(axis for axis in axes if axis is not column and axis not in rows)
        grouped = regrouped(contraction, partial(_goes_with_columns, column, rows, constants))
        leaves = tuple(dict.fromkeys(_leaves(grouped.term, column, rows)))
        direct = Tiling(traits, grouped, column, rows, (), batch, contraction.over, leaves, (), False)
        for variant in _packings(direct, constants):
            tiling = replace(variant, over=_loop_order(variant, operands))
            if _are_evenly_spaced(rows, tiling, operands):
                yield _with_long_run(tiling, operands)
            else:
                yield _with_long_run(replace(tiling, rows=rows[-1:], lines=rows[:-1]), operands)
                yield _with_long_run(replace(tiling, traits=(*tiling.traits, "spanning")), operands)


def _goes_with_columns(column: Var, rows: Sequence[Var], constants: Sequence[Tensor], factor: Expr) -> bool:
    """Whether a factor can be multiplied in while packing, at no cost to the tile."""
    used = variables_of(factor)
    return used.isdisjoint(rows) and (column in used or all(read.tensor in constants for read in reads_of(factor)))


def _leaves(value: Expr, column: Var, rows: Sequence[Var]) -> Iterator[Expr]:
    """Yield the largest subexpressions that vary along only one side of the tile, and reads that vary along both."""
    used = variables_of(value)
    if value.indices or column not in used or (rows and used.isdisjoint(rows)):
        yield value
    else:
        for operand in value.operands:
            yield from _leaves(operand, column, rows)


def _packings(tiling: Tiling, constants: Sequence[Tensor]) -> Iterator[Tiling]:
    """Yield the tiling with its constants packed, then with other columns packed too if several rows share them."""
    fitting = [
        leaf
        for leaf in tiling.leaves
        if leaf.dtype == tiling.contraction.reduction.dtype
        if tiling.column in tiling.uses[leaf] and not tiling.used_by(leaf, tiling.rows)
        if most(size_of(list(tiling.uses[leaf])))
        <= max([_MOST_PACKED, *(2 * most(read.tensor.size) for read in reads_of(leaf))])
    ]
    fixed = [leaf for leaf in fitting if all(read.tensor in constants for read in reads_of(leaf))]
    yield replace(tiling, packed=tuple(fixed), constant=True)
    if tiling.rows and len(fitting) > len(fixed):
        yield replace(tiling, traits=(*tiling.traits, "packed"), packed=tuple(fitting))


def _addresses(tiling: Tiling, operands: Operands) -> list[Index]:
    direct = (read for leaf in tiling.leaves if leaf not in tiling.packed for read in reads_of(leaf))
    return [operands[read.tensor].address(read.indices) for read in direct]


def _loop_order(tiling: Tiling, operands: Operands) -> tuple[Var, ...]:
    """Order the reduction's loops: guarded ones outermost, and the one with the smallest stride innermost."""
    addresses = _addresses(tiling, operands)

    def key(variable: Var) -> tuple[bool, float]:
        strides = [address.slope(variable) for address in addresses]
        distance = sum(float("inf") if stride is None else abs(stride.high) for stride in strides)
        return any(variable in condition.variables for condition in tiling.contraction.conditions), distance

    return tuple(sorted(tiling.over, key=key, reverse=True))


def _are_evenly_spaced(variables: Sequence[Var], tiling: Tiling, operands: Operands) -> bool:
    """Whether these loops can merge into one whose addresses need no division."""
    position = Var("position", size_of(variables))
    values = spread(position.index, variables)
    addresses = _addresses(tiling, operands)
    return len(variables) < 2 or all(address.substitute(values).slope(position) is not None for address in addresses)


def _with_long_run(tiling: Tiling, operands: Operands) -> Tiling:
    while tiling.taps:
        longer = replace(tiling, merged=tiling.merged + 1)
        is_tested = any(not test.variables.isdisjoint(longer.run) for test in tiling.tests)
        is_packed_whole = all(tiling.used_by(leaf, longer.run) in ((), longer.run) for leaf in tiling.packed)
        if is_tested or not is_packed_whole or not _are_evenly_spaced(longer.run, tiling, operands):
            break
        tiling = longer
    return tiling


def _row_penalty(tiling: Tiling, leaf: Expr, operands: Operands) -> float:
    """Return the extra cycles for each product when a row's values are not read consecutively."""
    penalty = 0.0
    for read in reads_of(leaf):
        if any({tiling.rows[-1], tiling.run[-1]} <= index.variables for index in read.indices):
            # The next step reads what this one has, and LLVM spills accumulators to keep those values.
            penalty += 0.25
        elif abs(operands[read.tensor].address(read.indices).stride(tiling.run[-1]) or 0) >= LINE:
            penalty += 0.06
    return penalty


def _cost(tiling: Tiling, phase: Phase, operands: Operands, lanes: int) -> TilingCost:
    contraction, extents = tiling.contraction, tiling.extents
    width = min(lanes, extents.columns)
    step = Var("step", extents.columns // width)
    values = {tiling.column: step.index * width + lane(width)}
    operations = instruction_count(contraction.term) - sum(map(instruction_count, tiling.leaves))
    per_vector = 0.0 if tiling.is_product else max(0.0, operations - 0.5) / 2.5
    per_column = copying = 0.0
    for leaf in tiling.leaves:
        cycles, by_row = value_cycles(loaded(leaf, operands, values), step), tiling.used_by(leaf, tiling.rows)
        if leaf in tiling.packed:
            copying += 0 if tiling.constant else size_of(list(tiling.uses[leaf])) / width * (cycles + 4)
        elif tiling.column not in tiling.uses[leaf]:
            per_vector += (max(0.0, cycles - 0.5) / 2 + _row_penalty(tiling, leaf, operands)) if by_row else 0
        elif by_row:
            per_vector += cycles
        elif tiling.factors and not (tiling.rows or tiling.packed) and cycles >= max(width, 2):
            per_column += 3 * cycles  # lanes are loaded one by one, and there are no other rows' products to hide that
        else:
            # Unpacked vectors straddle cache lines, and long strides between steps crowd into few sets.
            per_column += cycles + 0.5 * bool(tiling.rows)
    copying += sum(tensor.size / lanes * 2 for tensor in tiling.margins)

    at = tuple(index.substitute(values) for index in contraction.at)
    finished = phase.element(at, loads_of(operands), Const(0, contraction.reduction.dtype))
    storing = access_cycles(operands[phase.result].address(at), step)
    finishing = value_cycles(finished, step) - instruction_count(finished) / 2.5 + 2 * (storing - 0.5)
    sources = {read.tensor for leaf in tiling.leaves if tiling.used_by(leaf, tiling.rows) for read in reads_of(leaf)}
    # Rows at uneven distances each need a division, and a general register throughout the sum.
    row_cycles = 8 + 0.03 * extents.depth if "spanning" in tiling.traits else 0
    return TilingCost(
        tiling,
        Tail(contraction.reduction, phase.result, instruction_count(finished), 0),
        per_vector * extents.depth * tiling.share_taken + finishing,
        per_column,
        row_cycles,
        sum(tensor.size * tensor.dtype.bytes for tensor in sources),
        copying,
    )
