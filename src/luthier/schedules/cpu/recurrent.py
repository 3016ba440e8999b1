"""A step of an LSTM or a GRU that reads about half of its weights, since reading them is what takes its time.

The units go a block at a time. The weights from the finished blocks multiply both the old outputs, for this step, and
the new ones, for the next. That step takes the blocks in the other order, and so needs only the other weights.
Threads cannot wait for each other's blocks, so each does this within its own share of the units.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from luthier.graph.layouts import PLAIN
from luthier.graph.operands import Operand
from luthier.graph.operators.procedures import below
from luthier.graph.operators.recurrent import checked_turn, next_state
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import ZERO, Compare, Expr, IndexValue, Select, guarded
from luthier.ir.index import Index, IndexLike, Indices
from luthier.ir.loops import Buffer, Load
from luthier.ir.types import FLOAT32, INT64
from luthier.schedules.cpu.panels import Panels
from luthier.schedules.cpu.tiles import LINE, Tile, TileShape, choose_tile
from luthier.schedules.estimate import Work, cpu_schedule, product_cycles
from luthier.schedules.kernel import Kernel
from luthier.schedules.space import Choose, Schedule, Space
from luthier.schedules.splitting import ceil_divide, even_tiles, piece_at, pieces, share, vector_loop
from luthier.target.hardware import Target

_BLOCK_VECTORS = 2  # of each gate: enough sums for one row to keep the multipliers busy
_UNROLL = 4
_GATE_CYCLES = 20  # for a vector
_LEAST_SHARE = 3 << 15  # multiply-adds, which repay a barrier and the exchange of outputs

Span = tuple[IndexLike, IndexLike]  # the first block and the end


@dataclass(frozen=True)
class _Blocking:
    rows: int
    size: int
    gates: int
    lanes: int

    @property
    def units(self) -> int:
        """In a block."""
        return _BLOCK_VECTORS * self.lanes

    @property
    def blocks(self) -> int:
        return ceil_divide(self.size, self.units)

    @property
    def depth(self) -> int:
        return self.blocks * self.units

    @property
    def columns(self) -> int:
        """Of a block: its units, for one gate after another."""
        return self.gates * self.units


class _Step:
    """The loops of one share. In `_outputs` and `_sums`, the rows for this step are followed by those for the next."""

    def __init__(self, blocking: _Blocking, shares: int, operands: Sequence[Operand]) -> None:
        self._blocking, self._shares, self.builder = blocking, shares, Builder("recurrent", shares)
        self._state, self._weights, self._inputs, self._bias, self._turn, self._result = operands
        rows, columns = blocking.rows, blocking.columns
        self._panels = Panels.of(blocking.blocks, blocking.depth, columns, TileShape(1, 1, blocking.lanes), True)
        self._stride = blocking.depth + LINE  # so that rows fall into different sets of the cache
        self._outputs = Buffer("outputs", FLOAT32, 2 * rows * self._stride, "scratch")
        self._sums = Buffer("sums", FLOAT32, 2 * rows * columns, "scratch")
        self._ahead = Buffer("ahead", FLOAT32, blocking.blocks * rows * columns)  # the sums begun for the next step
        self._ahead_turns = Buffer("ahead_turns", INT64, shares * LINE)  # which step that is, for each share

    def kernel(self, operands: tuple[Operand, ...], single: TileShape, paired: TileShape, backwards: bool) -> Kernel:
        builder, blocking, steps = self.builder, self._blocking, self._inputs.view.shape[0]
        turn = checked_turn(builder.let(self._turn.load(())), steps)
        first, end = share(builder.item[0], self._shares, blocking.blocks)
        number, mark = IndexValue(turn), builder.item[0] * LINE
        is_odd = builder.let(IndexValue(turn % 2) > 0)
        is_begun = builder.let(Select(number > 0, Compare("==", Load(self._ahead_turns, mark), number), number > 0))
        builder.store(self._ahead_turns, mark, number + 1)

        def either(condition: Expr, then: Index, otherwise: Index, extent: int = blocking.blocks + 1) -> Index:
            return below(builder, Select(condition, IndexValue(then), IndexValue(otherwise)), extent, "")

        self._copy_outputs()
        with builder.loop("block", end, first) as place:
            block = either(is_odd, first + end - 1 - place, place, blocking.blocks)
            finished = either(is_odd, block + 1, first), either(is_odd, end, block)
            waiting = either(is_odd, first, block), either(is_odd, block + 1, end)
            # If no step before has begun the sums, the blocks that are waiting must be read too.
            own = either(is_begun, block, waiting[0]), either(is_begun, block + 1, waiting[1])
            size = blocking.rows * blocking.columns
            for at in vector_loop(builder, size, blocking.lanes):
                builder.store(self._sums, at, Select(is_begun, Load(self._ahead, block * size + at), ZERO))
                builder.store(self._sums, size + at, ZERO)
            self._add(single, blocking.rows, block, [(0, first), own, (end, blocking.blocks)])
            self._add(paired, 2 * blocking.rows, block, [finished])
            for at in vector_loop(builder, size, blocking.lanes):
                builder.store(self._ahead, block * size + at, Load(self._sums, size + at))
            self._finish(block, steps - 1 - turn if backwards else turn)
        pack = self._panels.pack((blocking.depth,), self._weight)
        return Kernel(operands, (builder.finish(),), (pack,), streams_weights=True, keeps_workspace=True)

    def _weight(self, block: Index, term: Indices, columns: Index) -> Expr:
        size, units = self._blocking.size, self._blocking.units
        unit = block * units + columns % units
        weight = self._weights.load((columns // units * size + unit, *term))
        return guarded([size - 1 - unit, size - 1 - term[0]], weight, 0)

    def _copy_outputs(self) -> None:
        """Copy the old outputs into scratch, and put zeros after them and after the new ones."""
        builder, blocking = self.builder, self._blocking
        with builder.loop("row", 2 * blocking.rows) as row:
            for at in vector_loop(builder, blocking.depth - blocking.size, blocking.lanes):
                builder.store(self._outputs, row * self._stride + blocking.size + at, ZERO)
        with builder.loop("row", blocking.rows) as row:
            for unit in vector_loop(builder, blocking.size, blocking.lanes):
                builder.store(self._outputs, row * self._stride + unit, self._state.load((0, row, unit)))

    def _add(self, shape: TileShape, rows: int, block: Index, spans: Sequence[Span]) -> None:
        """Add to the first rows of the sums the terms that come from these spans of blocks."""
        builder, blocking, panels = self.builder, self._blocking, self._panels
        for column, width in pieces(builder, blocking.columns, shape.width):
            for _, start, count in even_tiles(builder, rows, shape.rows):
                tile, sums = Tile(builder, count, width, shape.lanes), (self._sums, start * blocking.columns + column)
                tile.load(*sums, blocking.columns)
                for first, end in spans:
                    runs = blocking.units // _UNROLL
                    with builder.loop("run", end * runs, first * runs) as run:
                        terms = [run * _UNROLL + step for step in range(_UNROLL)]
                        outputs = [(start + row) * self._stride for row in range(count)]
                        weights = [panels.place(block, 0, column + part) for part in tile.columns]
                        steps = [
                            (
                                [Load(self._outputs, row + term) for row in outputs],
                                [Load(panels.buffer, strip + term * shape.lanes) for strip in weights],
                            )
                            for term in terms
                        ]
                        tile.add_steps(shape, steps)
                tile.store(*sums, blocking.columns)

    def _finish(self, block: Index, time: Index) -> None:
        builder, blocking, gates = self.builder, self._blocking, range(self._blocking.gates)
        for start, count in piece_at(builder, block, blocking.size, blocking.units):
            with builder.loop("row", blocking.rows) as row:
                for within in vector_loop(builder, count, blocking.lanes):
                    unit = start + within
                    new = next_state(
                        [Load(self._sums, row * blocking.columns + gate * blocking.units + within) for gate in gates],
                        [self._inputs.load((time, row, gate * blocking.size + unit)) for gate in gates],
                        [self._state.load((part, row, unit)) for part in range(self._state.view.shape[0])],
                        self._bias.load((unit,)),
                    )
                    new = [builder.let(value) for value in new]
                    builder.store(self._outputs, (blocking.rows + row) * self._stride + unit, new[0])
                    for part, value in enumerate(new):
                        self._result.store(builder, (part, row, unit), value)


def _applies(task: Task) -> bool:
    step = task.steps[0]
    return step.operator == "recurrent_step" and len(task.steps) == 1 and task.inputs[step.inputs[1]].constant


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    (step,), (_, rows, size) = task.steps, task.output.shape
    blocking = _Blocking(rows, size, task.inputs[step.inputs[1]].shape[0] // size, target.lanes(FLOAT32.bytes))
    single = choose_tile(choose, target, rows, blocking.columns)
    paired = choose_tile(choose, target, 2 * rows, blocking.columns, "paired_tile")
    weights = blocking.blocks * blocking.depth * blocking.columns
    shares = max(1, min(target.threads, blocking.blocks, rows * weights // _LEAST_SHARE))
    paired_part = (1 / shares - 1 / blocking.blocks) / 2
    work = Work(shares, _GATE_CYCLES * rows * blocking.gates * blocking.depth / blocking.lanes)
    for tile, count, part in ((single, rows, 1 - 2 * paired_part), (paired, 2 * rows, paired_part)):
        for column in range(0, blocking.columns, tile.width):
            vectors = min(tile.width, blocking.columns - column) // tile.lanes
            cycles = product_cycles(target, count, tile.rows, vectors, part * blocking.depth, _UNROLL, 2)
            work.cycles += blocking.blocks * cycles
    work.read(target, FLOAT32.bytes * weights * (1 - paired_part), FLOAT32.bytes * weights / shares)

    def lower(task: Task, operands: tuple[Operand, ...]) -> Kernel:
        loops = _Step(blocking, shares, [operands[number] for number in (*step.inputs, -1)])
        return loops.kernel(operands, single, paired, step.attributes["backwards"])

    return cpu_schedule("recurrent", target, (PLAIN,) * (len(task.inputs) + 1), [work], lower)


SPACE = Space("recurrent", 1, _applies, _make)
