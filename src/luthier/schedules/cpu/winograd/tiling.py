"""The shape of a Winograd convolution: its tiles, when its weights are transformed, and how its products are blocked.

A stride is folded into the channels. Each of its phases is a convolution of stride 1 with fewer taps, and their
sum is taken before the output transform. A phase with one tap fewer than others has no last product.
"""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import gcd, prod

from luthier.ir.extents import larger, most, smaller
from luthier.ir.index import Index, IndexLike, greatest, least
from luthier.schedules.convolution import Axis, Convolution
from luthier.schedules.cook_toom import MOST_PRODUCTS, Algorithm, algorithm
from luthier.schedules.cpu.products import choose_unroll
from luthier.schedules.cpu.tiles import LINE, TileShape, choose_tile
from luthier.schedules.cpu.winograd.filters import depth_shape, folded_taps
from luthier.schedules.space import Choose
from luthier.schedules.splitting import ceil_divide, counts_up_to, divisors
from luthier.target.hardware import Target

# With more pixels than this for each weight, memory keeps up with weights that were transformed at open.
_MOST_LATE_PIXELS = 1024
# With more multiply-adds than this for a cache line of weights, one stream keeps up, and takes fewer prefetches.
_MOST_STREAMED, _STREAMS = 20, 4
_MOST_RAGGED_TILES = 64  # with more, too small a share is skipped to pay for the code
# Channels whose input one work item of a first phase transforms.
STAGED_CHANNELS = 64


@dataclass(frozen=True)
class Side:
    """One axis of a tile."""

    axis: Axis
    results: int
    late: bool

    @cached_property
    def algorithm(self) -> Algorithm:
        return algorithm(self.results, self.taps, light_weights=self.late or self.single_phases > 0)

    @property
    def taps(self) -> int:
        return folded_taps(self.axis)

    @property
    def products(self) -> int:
        return self.results + self.taps - 1

    @property
    def tiles(self) -> int:
        return ceil_divide(self.axis.result, self.results)

    @property
    def reach(self) -> int:
        """The number of positions of the padded source that all tiles cover."""
        return (self.tiles - 1) * self.step + self.span

    @property
    def span(self) -> int:
        """The number of positions of the padded source that one tile covers."""
        return self.products * self.axis.stride

    @property
    def step(self) -> int:
        """The distance between neighbouring tiles in the source."""
        return self.results * self.axis.stride

    def kept(self, tile: Index) -> Index:
        """Return how many of the tile's outputs lie inside the result."""
        return least(self.results, self.axis.result - tile * self.results)

    def products_in(self, phase: IndexLike) -> Index:
        """Return the nonzero products of a stride phase. The last is zero in a phase that has one tap fewer."""
        return self.products - (Index.of(phase) + (self.taps - 1) * self.axis.stride) // self.axis.taps

    def phases_at(self, product: IndexLike) -> Index:
        """Return how many stride phases, from the first, have this product nonzero."""
        short = self.taps * self.axis.stride - self.axis.taps
        return self.axis.stride - self.is_last(product) * short

    def is_last(self, product: IndexLike) -> Index:
        return (Index.of(product) + 1) // self.products

    @property
    def single_phases(self) -> int:
        """The number of stride phases that have one tap where others have two. That tap is all of their weights."""
        return (self.taps == 2) * (2 * self.axis.stride - self.axis.taps)

    @property
    def slots(self) -> int:
        """The number of distinct transformed weights, over all phases."""
        return self.single_phases + self.products * (self.axis.stride - self.single_phases)

    def slot(self, phase: Index, product: IndexLike) -> Index:
        """Return which of those a phase has at a product. The single taps come first."""
        singles, others = self.single_phases, self.axis.stride - self.single_phases
        own = singles + Index.of(product) * others + phase
        if not singles:
            return own
        is_single = (phase + singles) // self.axis.stride
        return greatest(least(least(own, phase - others + (1 - is_single) * 2 * self.slots), self.slots - 1), 0)

    @property
    def needed(self) -> float:
        return 1 - (self.taps * self.axis.stride - self.axis.taps) / self.axis.stride / self.products


def _sizes(axis: Axis) -> list[int]:
    """Return the tile sizes worth trying: the smallest for each number of tiles."""
    taps = folded_taps(axis)
    if taps == 1 or axis.result == 1:
        return [1]
    return sorted(
        {ceil_divide(axis.result, ceil_divide(axis.result, size)) for size in range(2, MOST_PRODUCTS - taps + 2)}
    )


@dataclass(frozen=True)
class WinogradTiling:
    """A matrix product for each position in a tile, cut into bands of tiles, chunks of filters and blocks of depth."""

    conv: Convolution
    down: Side
    across: Side
    bands: int  # of lines. A band's transformed input should stay in L2 while the weights pass
    tile: TileShape
    unroll: int
    block: int  # of the depth, summed in registers
    chunk: int  # panels multiplied at each position before their output is transformed
    column_groups: int  # work items that share a band, each with its own columns
    staged: bool  # a first phase transforms all of the input, so that column groups need not each do it
    prefetch: bool
    prefetch_results: bool
    by_chunks: bool  # each chunk is a work item, which costs a lone thread nothing and gives others a share
    # Transformed weights are several times larger. Where reading them would take longer than using them, the kernel
    # reads the plain ones and transforms this many rows of positions at a time. 0 if that was done at open.
    late_rows: int
    registers: int
    usual: "WinogradTiling | None" = None  # that this was resized from
    band_limit: int = 0  # once resized, the most tiles in a band of several lines

    def resized(self, conv: Convolution, target: Target) -> "WinogradTiling":
        """Return the same tiling for extents that vary. Bands keep about their size, so their number varies."""
        if conv == self.conv:
            return self
        down, across = replace(self.down, axis=conv.rows), replace(self.across, axis=conv.columns)
        # With a band for each thread, it was the work that ran out and not the cache.
        limit = self.band_tiles * 5 // (2 if self.bands <= target.threads else 4)
        resized = replace(self, conv=conv, down=down, across=across, usual=self, band_limit=limit)
        group = gcd(self.bands, target.threads)
        bands = group * ceil_divide(resized.lines, group * resized.band_lines)
        return replace(resized, bands=smaller(bands, resized.lines))

    @property
    def positions(self) -> int:
        return self.down.products * self.across.products

    @property
    def lines(self) -> int:
        """The number of rows of tiles in all images. The input is transformed a line at a time."""
        return self.conv.images * self.down.tiles

    @property
    def tiles(self) -> int:
        return self.lines * self.across.tiles

    @property
    def depth(self) -> int:
        return prod(depth_shape(self.conv))

    @property
    def band_lines(self) -> int:
        """The most lines in a band."""
        if self.usual:
            return larger(self.band_limit // larger(self.across.tiles, 1), 1)
        return ceil_divide(self.lines, self.bands)

    @property
    def band_tiles(self) -> int:
        """The most tiles in a band, at any size."""
        if self.usual:
            return min(max(self.band_limit, most(self.across.tiles)), most(self.tiles))
        return self.band_lines * self.across.tiles

    @property
    def kept_tiles(self) -> int:
        """The number of tiles whose transformed input is in memory at once."""
        return self.tiles if self.staged else self.band_tiles

    @property
    def runs(self) -> int:
        """The number of stride phases in a block of the depth."""
        return 1 if self.late_rows else self.depth // self.conv.channels

    @cached_property
    def run(self) -> int:
        """The number of channels in a block of the depth."""
        channels = self.conv.channels
        return self.block if self.late_rows else channels // gcd(channels, self.depth // self.block)

    @cached_property
    def streams(self) -> int:
        """The number of places that stored weights are read from side by side, which memory serves faster than one."""
        if self.usual:
            return self.usual.streams
        uses = self.band_tiles * prod(
            side.products * side.axis.stride / side.slots for side in (self.down, self.across)
        )
        is_hungry = not self.late_rows and uses * LINE / self.tile.lanes <= _MOST_STREAMED
        return gcd(self.run, self.unroll, _STREAMS) if is_hungry else 1

    @property
    def blocks(self) -> int:
        return self.depth // (self.runs * self.run)

    @cached_property
    def ragged(self) -> tuple[bool, bool]:
        """Whether the last line, and the last column, of tiles skip their last product.

        Only a tile's last output needs it, and that lies past the edge. It matters with few tiles, so in a lone band.
        """
        is_lone = not self.usual and self.bands == self.conv.images == 1 and self.tiles <= _MOST_RAGGED_TILES
        down, across = (
            is_lone and side.tiles > 1 and side.axis.result % side.results > 0 for side in (self.down, self.across)
        )
        return down, across

    @cached_property
    def corners(self) -> tuple[range, range]:
        """The ends of each axis, 0 for the first and 1 for the last, that meet in a 2x2 window with only one pixel.

        No tile with such a window is safe, and a transposed convolution has four. So they get plain sums of their own.
        """
        axes = (self.conv.rows, self.conv.columns)
        if self.usual or any((axis.taps, axis.stride) != (2, 1) or axis.source < 2 for axis in axes):
            return range(0), range(0)
        down, across = (range(axis.pad != 1, 1 + (axis.result - axis.pad == axis.source)) for axis in axes)
        return (down, across) if down and across else (range(0), range(0))

    def off_corners(self, y: Index, x: Index) -> Index:
        """Return a condition that is negative for an output at one of the `corners`."""
        down, across = (
            [side.axis.result - 1 - place if end else place for end in ends]
            for side, place, ends in zip((self.down, self.across), (y, x), self.corners, strict=True)
        )
        return reduce(least, down) + reduce(least, across) - 1 if down else Index.of(0)

    def place(self, line: Index, column: Index) -> Index:
        """Return a tile's row in the matrices. Those that `span` leaves out lie at the ends."""
        lines, inner = self.lines, self.across.tiles - 1
        if not any(self.ragged):
            return line * self.across.tiles + column
        is_last = (column + 1) // self.across.tiles
        inside, last = (line + 1) % lines * inner + column, lines * inner + line
        return greatest(
            least(greatest(inside - is_last * self.tiles, last - (1 - is_last) * self.tiles), self.tiles - 1), 0
        )

    def span(self, last_down: bool, last_across: bool) -> range:
        """Return the places of the tiles that need a position, by whether its product is the last on each axis."""
        short, narrow, inner = last_down and self.ragged[0], last_across and self.ragged[1], self.across.tiles - 1
        return range(short * inner, self.lines * inner if narrow else self.tiles - short)

    @property
    def chunk_width(self) -> int:
        return self.chunk * self.tile.width

    @property
    def chunks(self) -> int:
        return ceil_divide(self.conv.filters, self.chunk_width)

    @property
    def slab(self) -> int:
        """The number of channels whose input is transformed together."""
        return min(self.conv.channels, LINE)

    @property
    def name(self) -> str:
        name = f"winograd F({self.down.results}x{self.across.results}, {self.down.taps}x{self.across.taps})"
        return name + ", late weights" * bool(self.late_rows)


def choose_tiling(choose: Choose, target: Target, conv: Convolution) -> WinogradTiling:
    late_blocks = [size for size in (16, 32, 64, 128) if conv.channels % size == 0]
    few_pixels = conv.images * conv.rows.result * conv.columns.result <= _MOST_LATE_PIXELS
    late = bool(late_blocks) and few_pixels and choose("late_weights", (False, True))
    down = Side(conv.rows, choose("height", _sizes(conv.rows)), late)
    across = Side(conv.columns, choose("width", _sizes(conv.columns)), late)
    lines, depth = conv.images * down.tiles, prod(depth_shape(conv))
    counts = {*counts_up_to(lines), *(ceil_divide(lines, rows) for rows in (2, 3))}
    bands = choose("bands", sorted(count for count in counts if count == 1 or lines * across.tiles >= 6 * count))
    tile = choose_tile(choose, target, ceil_divide(lines, bands) * across.tiles, conv.filters, whole=True)
    blocks = late_blocks if late else [size for size in (128, 256) if size < depth and depth % size == 0] + [depth]
    block = choose("depth_block", blocks)
    unroll = choose_unroll(choose, target, block)
    panels = ceil_divide(conv.filters, tile.width)
    chunks = [size for size in divisors(panels) if size * tile.width <= 512]
    if target.threads == 1:  # the library may yet run on more
        chunks = [size for size in chunks if size == 1 or _shares_well(bands * panels // size)]
    chunk = 1 if late else choose("chunk", chunks)
    most_groups = 1 if target.threads == 1 else 8 * target.threads
    groups = choose("column_groups", [count for count in divisors(panels // chunk) if count <= most_groups])
    staged = groups > 1 and ((bands > 1 and groups > target.threads) or choose("staged", (False, True)))
    prefetch = choose("prefetch_weights", (True, False))
    results = choose("prefetch_results", (False, True))
    late_rows = choose("late_rows", (1, 2)) if late else 0
    blocking = bands, tile, unroll, block, chunk, groups, staged, prefetch, results, target.threads == 1
    return WinogradTiling(conv, down, across, *blocking, late_rows, target.registers)


def _shares_well(items: int) -> bool:
    return items == 4 or items >= 6
