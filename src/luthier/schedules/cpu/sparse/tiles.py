"""A tile of one row, which skips the terms whose left value is zero. Such a term changes no bit of a sum."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from luthier.graph.sparsity import DENSITY, FEWEST_TERMS
from luthier.ir.builder import Builder
from luthier.ir.expressions import ZERO, Binary, Compare, Const, Expr
from luthier.ir.index import Index, Indices, lane
from luthier.ir.loops import Across, Buffer, Function, LaneBits, Load
from luthier.ir.types import FLOAT32, UINT64
from luthier.schedules.cpu.panel_tiles import Item, Part
from luthier.schedules.cpu.panels import Panels
from luthier.schedules.cpu.streams import prefetch_share
from luthier.schedules.cpu.tiles import Tile, TileShape
from luthier.schedules.splitting import ceil_divide, vectors_of
from luthier.target.hardware import Target

_RUNS = range(FEWEST_TERMS, 65, 8)  # terms that share a mask
_FEWEST_VECTORS, _MOST_VECTORS = 4, 16
L1_FILL_BYTES = 24  # in a cycle. The first row of each run waits for its weights to come into L1


def is_proven(target: Target) -> bool:
    """Whether the estimate has been held against a processor of this kind. On others, only a trial picks the tile."""
    return target.vector_bytes == 32


def runs_of(channels: int) -> list[int]:
    """Return the lengths, in rising order, of the runs that a sum over these channels can be cut into."""
    return [run for run in _RUNS if channels % run == 0]


def sparse_tiles(target: Target, columns: int) -> dict[str, TileShape]:
    lanes = target.lanes(4)
    needed, most = ceil_divide(columns, lanes), min(target.registers - 2, _MOST_VECTORS)
    even = {ceil_divide(needed, panels) for panels in range(1, needed + 1)}
    counts = [count for count in even | {8, 12} if min(needed, _FEWEST_VECTORS) <= count <= min(needed, most)]
    return {f"1x{count}": TileShape(1, count, lanes) for count in sorted(counts, reverse=True)}


def run_cycles(target: Target, shape: TileShape, columns: int, run: int) -> float:
    """Estimate the cycles for one run of one row against all panels. Each product needs a load of its own."""
    whole, rest = divmod(ceil_divide(columns, shape.lanes), shape.vectors)
    # A panel's run must stay in L1 while the rows pass.
    slowdown = 1 + 4 * max(0.0, 4 * run * shape.width / target.l1_bytes - 0.75)

    def panel(vectors: int) -> float:
        term = max(0.57 * (vectors + 1) * (1 if target.has_fma else 1.5) * slowdown, 4.4)
        return DENSITY * run * term + 22 + 1.8 * vectors  # the loop's end is mispredicted

    return whole * panel(shape.vectors) + (rest and panel(rest)) + 2 * ceil_divide(run, shape.lanes)


@dataclass(frozen=True)
class Runs:
    """Rows of the left side in scratch, as runs of terms. Each run has a mask of the terms that are to be added."""

    panels: Panels
    run: int
    values: Buffer
    masks: Buffer
    idle: Buffer  # the left value that adds nothing: 0, or NaN if a weight is not finite, so that none is skipped

    @staticmethod
    def of(panels: Panels, run: int, rows: int) -> "Runs":
        values = Buffer("values", FLOAT32, rows * panels.depth, "scratch")
        masks = Buffer("masks", UINT64, values.size // run, "scratch")
        return Runs(panels, run, values, masks, Buffer("idle", FLOAT32, 1))

    def check_weights(self) -> Function:
        """Return the function that fills `idle`, once the panels are packed."""
        builder, lanes, packed = Builder("idle", 1), self.panels.shape.lanes, self.panels.buffer
        zeros = builder.variable(ZERO, lanes)
        with builder.loop("vector", packed.size // lanes) as vector:
            builder.assign(zeros, zeros + Load(packed, vector * lanes + lane(lanes)) * 0)
        builder.store(self.idle, Index.of(0), Across("add", zeros))
        return builder.finish()

    def fill(self, builder: Builder, slot: Index, load: Callable[[Index], Expr], inside: Indices = ()) -> None:
        """Store one run and its mask. `load` gives a vector of its terms, unless a condition is negative."""
        if inside:
            builder.store(self.masks, slot, Const(0, UINT64))
        with builder.when(*inside):
            idle, masks = builder.let(Load(self.idle, Index.of(0))), []
            for terms in vectors_of(self.run, self.panels.shape.lanes):
                value = builder.let(load(terms))
                builder.store(self.values, slot * self.run + terms, value)
                bits = LaneBits(Compare("!=", value, idle))
                masks.append(Binary("shift_left", bits, bits.like(terms.constant)))
            builder.store(self.masks, slot, reduce(lambda low, high: Binary("or", low, high), masks))

    def add(self, builder: Builder, tile: Tile, item: Item, part: Part, slot: Index) -> None:
        """Add one run's products to the tile."""
        with builder.set_bits("term", Load(self.masks, slot), self.run) as term:
            weights = self.panels.vectors(item.batch, item.panel, part.number * self.run + term, len(tile.columns))
            tile.add([Load(self.values, slot * self.run + term)], weights)

    def prefetch(self, builder: Builder, item: Item, part: Part, turn: Index, turns: int, fewest_turns: int) -> None:
        """Prefetch one row's share of the next run's weights."""
        following = self.panels.offset(item.batch, item.panel, (part.number + 1) * self.run)
        size = self.run * self.panels.shape.width
        prefetch_share(builder, self.panels.buffer, following, size, turn, turns, fewest_turns)
