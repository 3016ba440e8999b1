"""The loop nest of a tiling: blocks of rows, panels of columns, and a tile of results in registers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr, guarded, rewrite
from luthier.ir.extents import most, varies
from luthier.ir.index import Index, Indices, Var, flatten, lane, size_of, spread
from luthier.ir.loops import SIZES, Function, Load, Narrow
from luthier.ir.tensors import Read, Tensor, identity, reads_of
from luthier.schedules.automatic.contractions import inside
from luthier.schedules.automatic.nests import accumulated, copy_function
from luthier.schedules.automatic.tilings import Operands, Tiling, with_margins
from luthier.schedules.cpu.panel_tiles import Item
from luthier.schedules.cpu.panels import Panels
from luthier.schedules.cpu.products import Product
from luthier.schedules.cpu.streams import prefetch_share
from luthier.schedules.cpu.tiles import LINE, Step, Tile
from luthier.schedules.epilogue import MOST_UNROLLED, instruction_count
from luthier.schedules.halo import clear_halo, has_halo
from luthier.schedules.splitting import ceil_divide, depth_steps, even_tiles, pieces
from luthier.schedules.stages import Phase, loaded, loads_of

Values = Mapping[Var, Index]


def tiled_functions(
    tiling: Tiling, product: Product, phase: Phase, operands: Operands, constants: Sequence[Tensor], items: int
) -> tuple[list[Function], list[Function]]:
    """Return the functions that run once at open, and those that run in each inference. Copies get `items` items."""
    prepare: list[Function] = []
    running: list[Function] = []
    panels = {}
    for leaf in tiling.packed:
        panels[leaf], pack = _pack(tiling, product, leaf, operands)
        is_fixed = all(read.tensor in constants for read in reads_of(leaf)) and SIZES not in pack.parameters
        (prepare if is_fixed and not varies(pack.items) else running).append(pack)
    padded = dict(operands)
    for tensor, halo in tiling.margins.items():
        if not has_halo(operands[tensor].view, halo):
            padded[tensor] = with_margins(operands[tensor], halo)
            copy = copy_function(operands[tensor], padded[tensor], product.tile.lanes, items)
            if tensor in constants:
                prepare.append(copy)
            else:
                running += [*clear_halo(padded[tensor]), copy]
    return prepare, [*running, _TiledNest(tiling, product, phase, padded, panels).function()]


def _pack(tiling: Tiling, product: Product, leaf: Expr, operands: Operands) -> tuple[Panels, Function]:
    batch, over = tiling.used_by(leaf, tiling.batch), tiling.used_by(leaf, tiling.over)
    # Panels also hold the positions that guards exclude and those in margins.
    safe = rewrite(leaf, lambda part: guarded(inside(part), part, 0) if isinstance(part, Read) else part)

    def element(number: Index, position: Indices, columns: Index) -> Expr:
        values = {**spread(number, batch), **dict(zip(over, position, strict=True)), tiling.column: columns}
        return loaded(safe, operands, values)

    panels = Panels.of(size_of(batch), size_of(over), tiling.column.extent, product.tile)
    return panels, panels.pack([variable.extent for variable in over], element)


def _position(variables: Sequence[Var], values: Values) -> Index:
    return flatten([values[variable] for variable in variables], [variable.extent for variable in variables])


@dataclass(frozen=True)
class _TiledNest:
    tiling: Tiling
    product: Product
    phase: Phase
    operands: Operands
    panels: Mapping[Expr, Panels]

    def function(self) -> Function:
        tiling, product, builder = self.tiling, self.product, self.product.builder("tiled")
        length, most_rows = tiling.extents.length, product.tile.rows
        for item in self._items(builder):
            batch = spread(item.batch, tiling.batch)
            if not tiling.lines:
                for number, start, rows in even_tiles(builder, length, most_rows, item.begin, item.end):
                    self._tile(builder, item, batch, number - item.begin, start, rows)
                continue
            with builder.loop("line", item.end, item.begin) as line:
                for number, start, rows in even_tiles(builder, length, most_rows):
                    turn = (line - item.begin) * product.tiles_per_line + number
                    self._tile(builder, item, batch | spread(line, tiling.lines), turn, start, rows)
        return builder.finish()

    @property
    def _has_whole_vectors(self) -> bool:
        """Whether all that columns read is in panels, which have zeros past the last."""
        tiling = self.tiling
        return all(leaf in self.panels for leaf in tiling.leaves if tiling.column in tiling.uses[leaf])

    def _items(self, builder: Builder) -> Iterator[Item]:
        """Yield the work item. A last panel whose width varies goes in pieces, if it must not read past its end."""
        for item in self.product.item(builder):
            if self._has_whole_vectors or not varies(item.columns):
                yield item
                continue
            for start, count in pieces(builder, item.columns, self.product.tile.lanes):
                yield replace(item, first_column=item.first_column + start, columns=count)

    def _tile(self, builder: Builder, item: Item, outer: Values, turn: Index, start: Index, count: int) -> None:
        tiling, contraction, result = self.tiling, self.tiling.contraction, self.operands[self.phase.result]
        bindings = loads_of(self.operands)

        def place(row: Index, columns: Index) -> tuple[Indices, Indices]:
            values = {**outer, **spread(start + row, tiling.rows), tiling.column: item.first_column + columns}
            at = tuple(index.substitute(values) for index in contraction.at)
            return at, tuple(index.substitute(values) for index in contraction.exists)

        def store(row: Index, columns: Index, total: Expr) -> None:
            at, exists = place(row, columns)
            with builder.when(*exists):
                result.store(builder, at, self.phase.element(at, bindings, total))

        for row in range(count) if self.product.prefetch_results else ():
            for column in range(0, most(item.columns), LINE):
                builder.prefetch(result.buffer, result.address(place(Index.of(row), Index.of(column))[0]), level=1)
        shape = self.product.tile
        tile = Tile(builder, count, most(item.columns), shape.lanes, self._has_whole_vectors, shape.dot)
        assert contraction.reduction.reducer
        if (initial := identity(contraction.reduction.reducer, contraction.reduction.dtype)).value:
            for total in (total for totals in tile.totals for total in totals):
                builder.assign(total, initial)
        rows = [spread(start + row, tiling.rows) for row in range(count)]
        for steps in self._steps(builder, item, turn, outer):
            self._add(builder, item, tile, steps, rows)
        if varies(item.columns):
            tile.finish_part(store, item.columns)
            return
        first = place(Index.of(0), tile.columns[0])[0]
        address = result.address(first)
        is_scattered = address.lane is not None and address.stride(address.lane) != 1
        is_long = instruction_count(self.phase.element(first, bindings, initial)) > MOST_UNROLLED
        tile.finish(store, is_scattered or is_long or bool(contraction.exists), shape.by_lane)

    def _steps(self, builder: Builder, item: Item, turn: Index, outer: Values) -> Iterator[list[Values]]:
        """Open the reduction's loops and yield the steps that run together. Each guard is tested at the earliest."""
        tiling, unroll = self.tiling, self.product.unroll
        taps, length = tiling.taps, size_of(tiling.run)

        def settled(values: Values, latest: Var | None) -> Indices:
            ready = (test for test in tiling.tests if test.variables <= values.keys())
            return tuple(test.substitute(values) for test in ready if latest is None or latest in test.variables)

        def enter(values: Values, waiting: Sequence[Var]) -> Iterator[Values]:
            if not waiting:
                yield values
                return
            with builder.loop("tap", waiting[0].extent) as index:
                inner = {**values, waiting[0]: index}
                with builder.when(*settled(inner, waiting[0])):
                    yield from enter(inner, waiting[1:])

        # A short loop with a rest would take more code and more time than no loop.
        unroll = length if not varies(length) and length < 2 * unroll else unroll
        iterations = ceil_divide(length, unroll)
        with builder.when(*settled(outer, None)):
            for values in enter(outer, taps):
                for iteration, steps in depth_steps(builder, length, unroll):
                    for leaf, panels in self.panels.items() if self.product.prefetch_weights else ():
                        following = panels.offset(self._panel_batch(leaf, values), item.panel + 1, 0)
                        step = (turn * size_of(taps) + _position(taps, values)) * iterations + iteration
                        count = (self.product.usual or self.product).tiles_per_block * size_of(taps) * iterations
                        prefetch_share(builder, panels.buffer, following, panels.panel_size, step, count)
                    unrolled = ({**values, **spread(step, tiling.run)} for step in steps)
                    for tests, together in groupby(unrolled, lambda inner: settled(inner, tiling.run[-1])):
                        with builder.when(*tests):
                            yield list(together)

    def _panel_batch(self, leaf: Expr, values: Values) -> Index:
        return _position(self.tiling.used_by(leaf, self.tiling.batch), values)

    def _load(self, leaf: Expr, item: Item, values: Values, vector: int = 0, width: int = 1) -> Expr:
        """Return a leaf's value for one step and row, in one of the tile's vectors of columns."""
        tiling, lanes = self.tiling, self.product.tile.lanes
        if leaf not in self.panels:
            columns = item.first_column + lane(width) + vector * lanes
            return loaded(leaf, self.operands, {**values, tiling.column: columns})
        position = _position(tiling.used_by(leaf, tiling.over), values)
        panels, batch = self.panels[leaf], self._panel_batch(leaf, values)
        if (within := item.first_column % panels.shape.width) != Index.of(0):  # a piece of the last panel
            start = panels.offset(batch, item.panel, position) + within + vector * lanes
            return Load(panels.buffer, start + lane(width))
        whole = panels.vectors(batch, item.panel, position, vector + 1)[-1]
        return whole if width == lanes else Narrow(whole, width)

    def _add(self, builder: Builder, item: Item, tile: Tile, steps: Sequence[Values], rows: Sequence[Values]) -> None:
        """Add some steps. Where the target multiplies by lane, a plain product takes them all at once."""
        if not (self.product.tile.by_lane and self.tiling.factors):
            for values in steps:
                self._add_term(builder, item, tile, values, rows)
            return
        (left, right), products = self.tiling.factors, list[Step]()
        for values in steps:
            lefts = [self._load(left, item, {**values, **row}) for row in rows]
            rights = [self._load(right, item, values, n, total.lanes) for n, total in enumerate(tile.totals[0])]
            products.append((lefts, rights))
        tile.add_steps(self.product.tile, products)

    def _add_term(self, builder: Builder, item: Item, tile: Tile, values: Values, rows: Sequence[Values]) -> None:
        """Add one term to every accumulator. What rows or columns share is computed once."""
        tiling, reducer = self.tiling, self.tiling.contraction.reduction.reducer
        assert reducer
        known: dict[tuple[Expr, int, int], Expr] = {}

        def value(part: Expr, row: int, vector: int) -> Expr:
            used = tiling.uses[part]
            key = (part, 0 if used.isdisjoint(tiling.rows) else row, vector if tiling.column in used else 0)
            if key not in known:
                if part in tiling.leaves:
                    width = tile.totals[row][vector].lanes
                    known[key] = builder.let(self._load(part, item, {**values, **rows[row]}, vector, width))
                else:
                    known[key] = part.rebuild([value(operand, row, vector) for operand in part.operands], ())
            return known[key]

        # The shorter side stays in registers while the longer one passes.
        cells = [(row, vector) for row in range(len(rows)) for vector in range(len(tile.columns))]
        for row, vector in cells if len(tile.columns) <= len(rows) else sorted(cells, key=lambda cell: cell[1]):
            total = tile.totals[row][vector]
            builder.assign(total, accumulated(reducer, total, value(tiling.contraction.term, row, vector)))
