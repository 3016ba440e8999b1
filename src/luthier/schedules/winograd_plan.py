"""The shape of a Winograd convolution: its tiles, how the work is cut, and what that should cost.

A stride is folded into the channels. Each of its phases is a convolution of stride 1 with fewer taps, and their
sum is taken before the output transform.
"""

from dataclasses import dataclass
from functools import cached_property

from luthier.schedules.convolution import Axis, Convolution
from luthier.schedules.cook_toom import MOST_PRODUCTS, Algorithm, algorithm
from luthier.schedules.epilogue import Tail
from luthier.schedules.estimate import Work, product_cycles
from luthier.schedules.products import choose_unroll
from luthier.schedules.space import Choose
from luthier.schedules.splitting import ceil_divide, counts_up_to, divisors, even_sizes
from luthier.schedules.tiles import LINE, TileShape, choose_tile
from luthier.target.hardware import Target


def folded_taps(axis: Axis) -> int:
    return ceil_divide(axis.taps, axis.stride)


@dataclass(frozen=True)
class Side:
    """One axis of a tile."""

    axis: Axis
    results: int

    @cached_property
    def algorithm(self) -> Algorithm:
        return algorithm(self.results, folded_taps(self.axis))

    @property
    def products(self) -> int:
        return self.results + folded_taps(self.axis) - 1

    @property
    def tiles(self) -> int:
        return ceil_divide(self.axis.result, self.results)

    @property
    def reach(self) -> int:
        """How many positions of the padded source all tiles cover."""
        return ((self.tiles - 1) * self.results + self.products) * self.axis.stride


def _sizes(axis: Axis) -> list[int]:
    """Tile sizes that are the smallest for their number of tiles."""
    taps = folded_taps(axis)
    if taps == 1 or axis.result == 1:
        return [1]
    return sorted(
        {ceil_divide(axis.result, ceil_divide(axis.result, size)) for size in range(2, MOST_PRODUCTS - taps + 2)}
    )


@dataclass(frozen=True)
class Plan:
    conv: Convolution
    down: Side
    across: Side
    bands: int  # of tile rows. A band's transformed input should stay in L2 while the weights pass
    tile: TileShape
    unroll: int
    chunk: int  # panels multiplied at each position before their output is transformed
    column_groups: int  # work items that share a band, each with its own filters
    staged: bool  # a first phase transforms all of the input, so that column groups need not each do it
    prefetch: bool

    @property
    def positions(self) -> int:
        return self.down.products * self.across.products

    @property
    def depth(self) -> int:
        return self.conv.channels * self.conv.rows.stride * self.conv.columns.stride

    @property
    def lines(self) -> int:
        return self.conv.images * self.down.tiles

    @property
    def band_tiles(self) -> int:
        return ceil_divide(self.lines, self.bands) * self.across.tiles

    @property
    def chunk_width(self) -> int:
        return self.chunk * self.tile.width

    @property
    def chunks(self) -> int:
        return ceil_divide(self.conv.filters, self.chunk_width)

    @property
    def slab(self) -> int:
        """Channels whose input is transformed together."""
        return min(self.conv.channels, LINE)

    @property
    def name(self) -> str:
        sizes = "x".join(str(side.results) for side in (self.down, self.across))
        return f"winograd F({sizes}, {folded_taps(self.down.axis)}x{folded_taps(self.across.axis)})"


def choose_plan(choose: Choose, target: Target, conv: Convolution) -> Plan:
    down = Side(conv.rows, choose("height", _sizes(conv.rows)))
    across = Side(conv.columns, choose("width", _sizes(conv.columns)))
    lines = conv.images * down.tiles
    bands = choose("bands", sorted({*counts_up_to(lines), *(ceil_divide(lines, rows) for rows in (2, 3))}))
    tile = choose_tile(choose, target, ceil_divide(lines, bands) * across.tiles, conv.filters, whole=True)
    unroll = choose_unroll(choose, conv.channels * conv.rows.stride * conv.columns.stride)
    panels = ceil_divide(conv.filters, tile.width)
    chunk = choose("chunk", divisors(panels))
    groups = [count for count in divisors(panels // chunk) if count <= 2 * target.threads - 1]
    column_groups = choose("column_groups", groups)
    staged = column_groups > 1 and choose("staged", (False, True))
    prefetch = choose("prefetch_weights", (True, False))
    return Plan(conv, down, across, bands, tile, unroll, chunk, column_groups, staged, prefetch)


def _pass_cycles(loads: int, instructions: int, stores: int) -> float:
    return max(stores, (loads + instructions + stores + 3) / 3)


def plan_work(plan: Plan, target: Target, tail: Tail) -> list[Work]:
    conv, down, across, tile = plan.conv, plan.down, plan.across, plan.tile
    tiles, panels = plan.lines * across.tiles, plan.chunks * plan.chunk
    vectors = ceil_divide(conv.channels, tile.lanes) * conv.rows.stride * conv.columns.stride
    first = across.results * _pass_cycles(down.products, down.algorithm.input_instructions, down.products)
    second = down.products * _pass_cycles(across.products, across.algorithm.input_instructions, 2 * across.products)
    transformed_bytes = 4 * plan.positions * tiles * plan.depth
    band_bytes = transformed_bytes * plan.band_tiles / tiles

    main = Work(plan.bands * plan.column_groups, prefetched=plan.prefetch, notes=tile.notes)
    entering = Work(plan.lines * ceil_divide(conv.channels, plan.slab)) if plan.staged else main
    repeats = 1 if plan.staged else plan.column_groups
    entering.cycles += repeats * tiles * vectors * (first + second)
    entering.read(target, repeats * conv.source_bytes, conv.source_bytes + target.l2_bytes)
    entering.read(target, repeats * transformed_bytes, transformed_bytes if plan.staged else band_bytes)

    for lines, count in even_sizes(plan.lines, plan.bands):
        each = product_cycles(target, lines * across.tiles, tile.rows, tile.vectors, plan.depth, plan.unroll, 1)
        main.cycles += count * plan.positions * panels * each
    first = across.products * _pass_cycles(down.products, down.algorithm.output_instructions, down.results)
    second = down.results * _pass_cycles(across.products, across.algorithm.output_instructions, across.results)
    leaving = first + second + down.results * across.results * (tail.cycles - 1)
    main.cycles += tiles * ceil_divide(conv.filters, tile.lanes) * leaving

    weight_bytes = 4 * plan.positions * plan.depth * panels * tile.width
    sums_bytes = 4 * plan.positions * plan.band_tiles * plan.chunk_width
    passing = band_bytes + sums_bytes + weight_bytes / plan.chunks
    main.read(target, transformed_bytes * plan.chunks, passing)
    main.read(
        target, transformed_bytes * (panels - plan.chunks), band_bytes / plan.positions + 8 * plan.depth * tile.width
    )
    main.read(target, 2 * sums_bytes * plan.chunks * tiles / plan.band_tiles, passing)
    again = weight_bytes * (plan.bands - 1) * (1 if plan.prefetch else 2)
    main.read(target, again, band_bytes + sums_bytes + weight_bytes / plan.column_groups)
    main.read(target, conv.result_bytes * (1 + tail.streams), conv.result_bytes + passing)
    # Only the first band of each thread overlaps the weights' way from memory.
    sharing = min(plan.bands, ceil_divide(target.threads, plan.column_groups))
    main.weight_bytes = weight_bytes * (1.5 if sharing > 1 else 1)
    main.cycles += max(0.0, weight_bytes * sharing / 6 - main.cycles * sharing / plan.bands) * (plan.bands > sharing)
    if plan.bands > 1 and plan.column_groups % target.threads:
        main.evenness = (plan.band_tiles * plan.bands / tiles) ** (1 if plan.bands <= target.threads else 0.5)
    main.notes |= {"block_in_l2": passing / target.l2_bytes, "tiles_per_block": plan.band_tiles, "depth": plan.depth}
    main.notes |= {"positions": plan.positions, "sums_in_l1": sums_bytes / target.l1_bytes}
    return [entering, main] if plan.staged else [main]
