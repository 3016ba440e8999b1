"""The shape of a 1-D Winograd convolution, and its estimated cost.

A dilation of d makes d ordinary convolutions, each over every d-th pixel. A long filter is cut into groups of as many
taps as a tile has results. Group g of tile t then reads the pixels of tile t + g, so all groups share one transform.
"""

from dataclasses import dataclass
from math import gcd

from luthier.schedules.convolution import Convolution
from luthier.schedules.cook_toom import MOST_PRODUCTS, Algorithm, algorithm
from luthier.schedules.cpu.products import choose_unroll
from luthier.schedules.cpu.tiles import TileShape, choose_tile
from luthier.schedules.epilogue import Tail
from luthier.schedules.estimate import Work, product_cycles
from luthier.schedules.space import Choose
from luthier.schedules.splitting import ceil_divide, counts_up_to, divisors
from luthier.target.hardware import Target

_MOST_BAND_TILES = 96
_PIXEL_CYCLES = 8  # that the guard spends on each


@dataclass(frozen=True)
class RowTiling:
    conv: Convolution
    results: int  # of a tile
    taps: int  # of a group
    tile: TileShape  # its rows are Winograd's tiles
    band: int  # the most register tiles in a work item
    block: int  # of the channels, summed in registers
    unroll: int
    column_groups: int  # work items that share a band. Each transforms it for itself

    @property
    def algorithm(self) -> Algorithm:
        return algorithm(self.results, self.taps)

    @property
    def positions(self) -> int:
        return self.results + self.taps - 1

    @property
    def groups(self) -> int:
        return ceil_divide(self.conv.columns.taps, self.taps)

    @property
    def missing(self) -> int:
        """1 if the last group lacks a tap, and else 0. Only the last position would use that, so it skips the group."""
        return self.groups * self.taps - self.conv.columns.taps

    @property
    def overlap(self) -> int:
        """The number of further tiles whose pixels a tile's windows reach."""
        return ceil_divide(self.conv.columns.taps - 1, self.results)

    @property
    def turns(self) -> int:
        """The number of register tiles along a phase. The last may reach past the row."""
        return ceil_divide(self.conv.columns.result, self.conv.columns.dilation * self.results * self.tile.rows)

    @property
    def bands(self) -> int:
        return ceil_divide(self.turns, self.band)

    @property
    def panels(self) -> int:
        return ceil_divide(self.conv.filters, self.tile.width)

    @property
    def name(self) -> str:
        return f"winograd F({self.results}, {self.taps})" + f" x {self.groups}" * (self.groups > 1)

    def work(self, target: Target, tail: Tail) -> Work:
        conv, shape, lines = self.conv, self.tile, self.conv.images * self.conv.columns.dilation
        work = Work(lines * self.bands * self.column_groups, prefetched=True, notes=shape.notes)
        turns, products = lines * self.turns, self.positions * self.groups - self.missing
        tiles, band_tiles = turns * shape.rows, ceil_divide(self.turns, self.bands) * shape.rows
        blocks = turns * self.panels * products * (conv.channels // self.block)
        work.cycles += blocks * product_cycles(
            target, shape.rows, shape.rows, shape.vectors, self.block, self.unroll, 1
        )
        entering = (self.algorithm.input_instructions + 3 * self.results + self.positions) / 2
        entering = entering * ceil_divide(conv.channels, shape.lanes) + _PIXEL_CYCLES * self.results
        work.cycles += (tiles + lines * self.bands * self.overlap) * self.column_groups * entering
        leaving = self.algorithm.output_instructions / 2 + self.results * tail.cycles
        work.cycles += tiles * ceil_divide(conv.filters, shape.lanes) * leaving

        weight_bytes, slice_bytes = (
            4 * products * conv.channels * self.panels * shape.width,
            4 * self.block * shape.width,
        )
        band_bytes = 4 * band_tiles * (self.positions * (conv.channels + shape.width))
        # This band's pixels and the next one's. Those of one phase fall into few of the cache's sets.
        pixels = 2 * band_tiles * self.results * gcd(conv.columns.dilation, 8)
        passing = band_bytes + 4 * pixels * (conv.channels + conv.filters)
        streamed = conv.source_bytes * self.column_groups + conv.result_bytes * (1 + tail.streams)
        work.read(target, streamed, conv.source_bytes + conv.result_bytes)
        work.read(target, weight_bytes * (lines * self.bands - 1), passing + weight_bytes / self.column_groups)
        work.read(target, blocks * slice_bytes, 2 * slice_bytes + 8 * shape.rows * self.block)
        work.read(target, 4 * blocks * shape.rows * (self.block + shape.width), passing + weight_bytes / self.panels)
        if self.column_groups > 1:
            work.split_by_columns(target, conv.source_bytes, conv.result_bytes)
        work.weight_bytes = weight_bytes * (1.5 if self.column_groups < target.threads else 1)
        work.notes |= {"block_in_l2": passing / target.l2_bytes, "tiles_per_block": band_tiles, "depth": self.block}
        return work


def algorithms_for(taps: int) -> dict[str, tuple[int, int]]:
    """Return each (results, taps of a group) by name, those with the fewest products for a result first."""
    whole = [(results, taps) for results in range(2, MOST_PRODUCTS - taps + 2) if taps > 1][-3:]
    grouped = [(size, size) for size in (3, 4) if size < taps and -taps % size <= 1]
    ranked = sorted(whole + grouped, key=lambda pair: (sum(pair) - 1) * ceil_divide(taps, pair[1]) / pair[0])
    return {f"{results},{size}": (results, size) for results, size in ranked}


def choose_tiling(choose: Choose, target: Target, conv: Convolution) -> RowTiling:
    algorithms = algorithms_for(conv.columns.taps)
    results, taps = algorithms[choose("algorithm", list(algorithms))]
    tiles = ceil_divide(conv.columns.result, conv.columns.dilation * results)
    tile = choose_tile(choose, target, tiles, conv.filters, whole=True)
    band = choose("band", counts_up_to(ceil_divide(min(tiles, _MOST_BAND_TILES), tile.rows)))
    blocks = [size for size in divisors(conv.channels) if size == conv.channels or (size >= 64 and size % 16 == 0)]
    block = choose("depth_block", blocks)
    unroll = choose_unroll(choose, target, block)
    shares = divisors(ceil_divide(conv.filters, tile.width))
    groups = choose("column_groups", [count for count in shares if count <= target.threads])
    return RowTiling(conv, results, taps, tile, band, block, unroll, groups)
