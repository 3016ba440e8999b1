"""The scores of a block of rows against a block of keys, in scratch as [key][row]."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from math import inf

from luthier.graph.operators.attention import masked
from luthier.graph.operators.broadcasting import broadcast_indices
from luthier.ir.builder import Builder
from luthier.ir.expressions import ZERO, Binary, Expr, MultiplyAdd, Select, Unary, maximum
from luthier.ir.extents import most, varies
from luthier.ir.index import Index, Indices, lane, least, undecided
from luthier.ir.loops import Across, Buffer, Load
from luthier.ir.types import FLOAT32
from luthier.schedules.attention import Attention
from luthier.schedules.cpu.attention.blocks import Keys, Rows
from luthier.schedules.cpu.attention.prefetching import Prefetcher, prefetch_row
from luthier.schedules.cpu.attention.queries import Queries, read_queries
from luthier.schedules.cpu.attention.spans import Span, as_index, integer
from luthier.schedules.cpu.tiles import Step, Tile, TileShape
from luthier.schedules.splitting import ceil_divide, depth_steps, pieces, vector_loop, vectors_of

_STRIP = 4  # the longest stride at which a vector is loaded by shuffles
_BUSY_SUMS = 8  # that keep the multipliers busy
DOTTED_KEYS = 4  # at a time, so that their sums do not wait for each other


def dot_cycles(depth: int, lanes: int) -> float:
    """Estimate the cycles for one dot product along the lanes, with the sum of its lanes."""
    return ceil_divide(depth, lanes) * 0.6 + lanes.bit_length() - 1


def most_dotted_rows(depth: int, lanes: int) -> int:
    """Return how many rows are scored sooner by dot products than by a tile that leaves its other lanes idle."""
    return 0 if varies(depth) else min(int(depth / 2 / dot_cycles(depth, lanes)), lanes - 1)


@dataclass(frozen=True)
class Scorer:
    attention: Attention
    tile: TileShape
    unroll: int
    block: int  # the most keys
    streams: bool

    @property
    def stride(self) -> int:
        """From one key's scores to the next's."""
        return 1 if most(self.attention.rows) == 1 <= self._few else self.tile.width

    @cached_property
    def scores(self) -> Buffer:
        # The last key repeats to fill its tile, and a sole row's scores are padded to whole vectors.
        spare = max(self._keys_in_tile(1), DOTTED_KEYS, self.tile.lanes // self.stride)
        return Buffer("scores", FLOAT32, (self.block + spare) * self.stride, "scratch")

    @cached_property
    def _queries(self) -> Buffer:
        """Scaled, as [depth][row] for tiles and as [row][depth] for dot products."""
        return Buffer("queries", FLOAT32, self.attention.depth * self.tile.width, "scratch")

    @cached_property
    def _rotated(self) -> Buffer:
        return Buffer("rotated", FLOAT32, self._queries.size, "scratch")

    @cached_property
    def _widened(self) -> Buffer:
        return Buffer("widened", FLOAT32, self._keys_in_tile(1) * most(self.attention.depth), "scratch")

    @property
    def _few(self) -> int:
        return most_dotted_rows(self.attention.depth, self.tile.lanes)

    def _keys_in_tile(self, vectors: int) -> int:
        """A tile of few vectors takes more keys, or each of its sums would wait for its own last product."""
        tile = self.tile
        return tile.rows if tile.by_lane else max(tile.rows, min(tile.rows * tile.vectors, _BUSY_SUMS) // vectors)

    def load_queries(self, builder: Builder, rows: Rows) -> None:
        attention, stride, lanes = self.attention, self.stride, self.tile.lanes
        depth, scale = attention.depth, attention.scale / (attention.softcap or 1)
        with builder.loop("row", rows.count) as row:
            prefetch_row(builder, attention.query, rows.place(attention, row), 0, depth, level=2)
        queries = read_queries(builder, attention, rows, self._rotated, lanes)
        for _ in _if_between(builder, rows.count, 1, self._few):
            with builder.when(stride - 2), builder.loop("key", self.block) as key:  # the lanes that no row has
                builder.store(self.scores, key * stride + lane(rows.lanes), ZERO)
            with builder.loop("row", rows.count) as row:
                for steps in vector_loop(builder, depth, lanes):
                    builder.store(self._queries, row * depth + steps, queries(row, steps) * scale)
        for _ in _if_between(builder, rows.count, self._few + 1, stride):
            self._turn_queries(builder, rows, queries, scale)

    def _turn_queries(self, builder: Builder, rows: Rows, queries: Queries, scale: float) -> None:
        """Transpose the queries by way of narrow strips, so that no element is moved on its own."""
        attention, lanes = self.attention, rows.lanes
        strips = Buffer("strips", FLOAT32, ceil_divide(attention.depth, _STRIP) * _STRIP * lanes, "scratch")

        def in_strips(row: Index, step: Index) -> Index:
            return (step // _STRIP * lanes + row) * _STRIP + step % _STRIP

        with builder.loop("vector", rows.vectors) as vector:
            with builder.loop("row", lanes) as row:
                for first, count in pieces(builder, attention.depth, 4 * _STRIP):
                    for steps in (first + part for part in vectors_of(count, _STRIP)):
                        builder.store(strips, in_strips(row, steps), queries(vector * lanes + row, steps))
            for _, turn in depth_steps(builder, attention.depth, _STRIP):
                for step in turn:
                    turned = Load(strips, in_strips(lane(lanes), step)) * scale
                    builder.store(self._queries, step * self.tile.width + vector * lanes + lane(lanes), turned)

    def score(self, builder: Builder, rows: Rows, keys: Keys, span: Span | None) -> None:
        """Compute the scores, with their cap and their mask."""
        for _ in _if_between(builder, rows.count, 1, self._few):
            self._dot(builder, rows, keys)
        for vectors in range(1, self.tile.vectors + 1):
            fewest = max((vectors - 1) * rows.lanes, self._few) + 1
            for _ in _if_between(builder, rows.count, fewest, vectors * rows.lanes):
                self._multiply(builder, rows, keys, vectors)
        if cap := self.attention.softcap:
            for _, _, offset in self._each_vector(builder, rows, keys):
                builder.store(self.scores, offset, Unary("tanh", Load(self.scores, offset)) * cap)
        if span is None:
            self._add_mask(builder, rows, keys)
            return
        with as_index(builder, "irregular", span.irregular, 1) as irregular:
            with builder.when(irregular - 1):
                self._add_mask(builder, rows, keys)
            with builder.when(-irregular):
                self._hide_outside(builder, rows, keys, span)

    @contextmanager
    def _key_tiles(self, builder: Builder, rows: Rows, keys: Keys, size: int) -> Iterator[tuple[Index, list[Indices]]]:
        """Loop over tiles of keys, and yield the first's number in the block and the places of all."""
        with builder.loop("tile", (keys.count + size - 1) // size) as tile:
            places = [(*rows.head, keys.first + least(tile * size + key, keys.count - 1)) for key in range(size)]
            yield tile * size, places

    def _multiply(self, builder: Builder, rows: Rows, keys: Keys, vectors: int) -> None:
        attention, stride = self.attention, self.tile.width
        prefetcher = Prefetcher(builder, attention, rows.head, keys, self.streams)
        with self._key_tiles(builder, rows, keys, self._keys_in_tile(vectors)) as (start, places):
            elements = self._key_elements(builder, places)
            tile = Tile(builder, len(places), vectors * rows.lanes, rows.lanes)
            for turn, steps in depth_steps(builder, attention.depth, self.unroll):
                prefetcher.while_scoring(start, len(places), turn, ceil_divide(most(attention.depth), self.unroll))
                products: list[Step] = [
                    (elements(step), self.tile.load(self._queries, step * stride, vectors)) for step in steps
                ]
                tile.add_steps(self.tile, products)
            tile.store(self.scores, start * stride, stride)

    def _key_elements(self, builder: Builder, places: list[Indices]) -> Callable[[Index], list[Expr]]:
        """Return what loads one element of each of these keys. 16-bit ones are first widened, a vector at a time."""
        attention, depth = self.attention, most(self.attention.depth)
        if attention.key.dtype == FLOAT32:
            return lambda step: [attention.load_key((*place, step)) for place in places]
        for steps in vector_loop(builder, attention.depth, self.tile.lanes):
            for key, place in enumerate(places):
                builder.store(self._widened, key * depth + steps, attention.load_key((*place, steps)))
        return lambda step: [Load(self._widened, key * depth + step) for key in range(len(places))]

    def _dot(self, builder: Builder, rows: Rows, keys: Keys) -> None:
        """Score a few rows, with their depth across the lanes."""
        prefetcher = Prefetcher(builder, self.attention, rows.head, keys, self.streams)
        with self._key_tiles(builder, rows, keys, DOTTED_KEYS) as (start, places):
            prefetcher.while_scoring(start, len(places), 0, 1)
            with builder.loop("row", rows.count) as row:
                for key, score in enumerate(self._dot_products(builder, row, places)):
                    builder.store(self.scores, (start + key) * self.stride + row, score)

    def _dot_products(self, builder: Builder, row: Index, places: list[Indices]) -> list[Expr]:
        attention, lanes = self.attention, self.tile.lanes
        whole, rest = divmod(attention.depth, lanes)

        def factors(steps: Index) -> list[tuple[Expr, Expr]]:
            query = builder.let(Load(self._queries, row * attention.depth + steps))
            return [(query, attention.load_key((*place, steps))) for place in places]

        totals = [builder.variable(ZERO, lanes) for _ in places]
        for first, count in pieces(builder, whole, 4):
            for vector in range(count):
                for total, pair in zip(totals, factors((first + vector) * lanes + lane(lanes)), strict=True):
                    builder.assign(total, MultiplyAdd(*pair, total))
        sums: list[Expr] = [Across("add", total) for total in totals]
        for key, (query, element) in enumerate(factors(lane(rest) + whole * lanes) if rest else ()):
            sums[key] += Across("add", query * element)
        return sums

    def _each_vector(self, builder: Builder, rows: Rows, keys: Keys) -> Iterator[tuple[Index, Index, Index]]:
        """Loop over the scores, yielding a vector of rows, a key's position in its head and their offset."""
        for vector in rows.vector_loop(builder):
            with builder.loop("key", keys.count) as key:
                yield vector, keys.first + key, key * self.stride + vector

    def _add_mask(self, builder: Builder, rows: Rows, keys: Keys) -> None:
        if mask := self.attention.mask:
            for vector, key, offset in self._each_vector(builder, rows, keys):
                entries = mask.load(broadcast_indices(mask.view.shape, (*rows.place(self.attention, vector), key)))
                # Rows may share an entry. Compared as a scalar, its result would pass through a general register.
                spread = builder.variable(entries, rows.lanes)
                builder.store(self.scores, offset, masked(Load(self.scores, offset), spread))

    def _hide_outside(self, builder: Builder, rows: Rows, keys: Keys, span: Span) -> None:
        """Apply the mask of regular rows, unless they all see all of these keys."""
        if span.bounds is None:
            return
        beyond = maximum(span.common_begin - integer(keys.first), integer(keys.first + keys.count) - span.common_end)
        with as_index(builder, "crosses", beyond > 0, 1) as crosses, builder.when(crosses - 1):
            for vector, key, offset in self._each_vector(builder, rows, keys):
                begin, end = Load(span.bounds, vector), Load(span.bounds, vector + self.stride)
                is_seen = Binary("and", begin <= integer(key), integer(key) < end)
                builder.store(self.scores, offset, Select(is_seen, Load(self.scores, offset), ZERO.like(-inf)))


def _if_between(builder: Builder, count: Index, fewest: int, highest: int) -> Iterator[None]:
    """Open a branch for these counts, both included. Unlike `Builder.when`, it skips a block that can never run."""
    if fewest <= highest and undecided((count - fewest, highest - count)) is not None:
        with builder.when(count - fewest, highest - count):
            yield
