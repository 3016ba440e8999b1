"""Ways to cut an extent. The generators open a loop for each run of equal pieces, and yield from inside it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby
from math import gcd, isqrt

from luthier.ir.builder import Builder
from luthier.ir.extents import varies
from luthier.ir.index import Index, IndexLike, greatest, lane, least, undecided

_MOST_UNSHARED = 6  # rows. Such a tile is wide, so even its smallest rest keeps the multipliers busy


def ceil_divide(count: int, size: int) -> int:
    return (count + size - 1) // size


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def counts_up_to(most: int) -> list[int]:
    """Return the piece counts worth trying: the small ones, then steps of about 1.5 times, and `most` itself."""
    counts = [count for count in (1, 2, 3, 4, 6, 8) if count < most]
    while counts and counts[-1] >= 8 and 2 * counts[-2] < most:
        counts.append(2 * counts[-2])
    return [*counts, max(most, 1)]


def even_sizes(extent: int, pieces: int) -> list[tuple[int, int]]:
    """Return (size, count) pairs that cut the extent into pieces whose sizes differ by at most one."""
    size, larger = divmod(extent, pieces)
    return [(size + 1, larger), (size, pieces - larger)] if larger else [(size, pieces)]


def tile_sizes(extent: int, most: int, band: int = 1) -> list[tuple[int, int]]:
    """Return `even_sizes` for the fewest tiles. If `most` is whole bands of rows, so is every tile but the last."""
    band = 1 if most % band else band
    sizes = [(size * band, count) for size, count in even_sizes(ceil_divide(extent, band), ceil_divide(extent, most))]
    if short := -extent % band:
        size, count = sizes.pop()
        sizes += [*[(size, count - 1)] * (count > 1), (size - short, 1)]
    return sizes


def share(piece: Index, pieces: int, extent: int) -> tuple[Index, Index]:
    """Return the begin and end of one of `pieces` even pieces of the extent."""
    return piece * extent // pieces, (piece + 1) * extent // pieces


def even_tiles(
    builder: Builder, extent: IndexLike, most: int, begin: IndexLike = 0, end: IndexLike | None = None, band: int = 1
) -> Iterator[tuple[Index, Index, int]]:
    """Loop over the tiles numbered from `begin` up to `end`, yielding (number, start, size)."""
    if isinstance(extent, Index) or varies(extent):
        yield from _tiles_then_rest(builder, Index.of(extent), most, Index.of(begin), end)
        return
    first = start = 0
    for size, count in tile_sizes(extent, most, band):
        last = first + count
        with builder.loop("tile", last if end is None else least(end, last), greatest(begin, first)) as number:
            yield number, (number - first) * size + start, size
        first, start = last, start + size * count


def overlapping_tiles(
    builder: Builder, extent: int, size: int, begin: Index, end: Index
) -> Iterator[tuple[Index, Index, int]]:
    """Like `even_tiles`, but the last tile steps back to be whole, so all share their code. One must fit."""
    with (
        builder.loop("tile", end, begin) as number,
        builder.named("start", least(number * size, extent - size), extent - size + 1) as start,
    ):
        yield number, start, size


def _tiles_then_rest(
    builder: Builder, extent: Index, most: int, begin: Index, end: IndexLike | None
) -> Iterator[tuple[Index, Index, int]]:
    """Tiles of an extent that is known only at run time. A tiny rest would be slow, so it shares with the last tile."""
    rest, count = extent % most, (extent + most - 1) // most
    small = least(least(rest, greatest(most // 2 - rest, 0)), 1) if most > _MOST_UNSHARED else Index.of(0)
    shared = least(extent // most, small)
    whole, left = extent // most - shared, rest + shared * most
    if extent.high >= most:
        with builder.loop("tile", whole if end is None else least(end, whole), begin) as number:
            yield number, number * most, most
    if not rest.high:
        return
    with builder.loop("tile", count if end is None else least(end, count), greatest(begin, whole)) as number:
        first = left - least(left // 2, shared * most)
        skipped = least(first, (number - whole) * most)
        with builder.named("rows", least(first, left - skipped), most) as size:
            for rows in range(1, min(most - 1, extent.high) + 1):
                if _may_leave(extent, most, rows):
                    start = builder.named("start", whole * most + skipped, extent - rows + 1)
                    with builder.when(size - rows, rows - size), start as row:
                        yield number, row, rows


def _may_leave(extent: Index, most: int, rows: int) -> bool:
    """Whether one of the last tiles can have so many rows. An extent of whole images leaves only a few rests."""
    step = gcd(most, *extent.terms.values())
    rests = range(extent.constant % step, most, step)
    small = [rest for rest in rests if 0 < rest < most // 2 and most > _MOST_UNSHARED]
    alone = [rest for rest in rests if rest not in small or rest >= extent.low]
    return rows in alone or any(rows in ((most + rest) // 2, (most + rest + 1) // 2) for rest in small)


def equal_runs(
    builder: Builder, count: int, key: Callable[[int], Hashable], begin: IndexLike = 0, end: IndexLike | None = None
) -> Iterator[tuple[Index, int]]:
    """Open a loop for each run of numbers with equal keys. Yield the loop's index and the run's first number."""
    for _, run in groupby(range(count), key):
        numbers = list(run)
        last = numbers[-1] + 1
        with builder.loop("step", last if end is None else least(end, last), greatest(begin, numbers[0])) as number:
            yield number, numbers[0]


def vectors_of(count: int, lanes: int) -> list[Index]:
    """Return the positions 0 to `count` as vectors. The last may be narrower."""
    return [lane(min(lanes, count - start)) + start for start in range(0, count, lanes)]


def pieces(builder: Builder, extent: IndexLike, size: int) -> Iterator[tuple[Index, int]]:
    """Loop over the whole pieces and then the remainder, yielding (start, size)."""
    if Index.of(extent).high >= size:
        with builder.loop("piece", extent // size) as number:
            yield number * size, size
    yield from remainders(builder, extent, size)


def remainder_sizes(extent: IndexLike, size: int) -> list[int]:
    """Return the sizes that `remainders` yields."""
    rest = Index.of(extent) % size
    if not rest.terms:
        return [rest.constant] * (rest.constant > 0)
    bits = (1 << bit for bit in reversed(range(rest.high.bit_length())))
    return [bit for bit in bits if undecided([rest // bit % 2 - 1]) is not None]


def remainders(builder: Builder, extent: IndexLike, size: int) -> Iterator[tuple[Index, int]]:
    """Yield (start, size) for what whole pieces leave. If that varies, it goes in powers of two, each in a branch."""
    whole, rest = Index.of(extent) // size * size, Index.of(extent) % size
    for count in remainder_sizes(extent, size):
        with builder.when(rest // count % 2 - 1):
            yield whole + rest // (2 * count) * (2 * count), count


def vector_loop(builder: Builder, count: int, lanes: int) -> Iterator[Index]:
    """Like `vectors_of`, but as a loop instead of unrolled."""
    return (start + lane(width) for start, width in pieces(builder, count, lanes))


def piece_at(builder: Builder, number: Index, extent: int, size: int) -> Iterator[tuple[Index, int]]:
    """Like `pieces`, for the one piece whose number is known only at run time. The last one's size may vary."""
    whole = extent // size
    if whole:
        with builder.when(whole - 1 - number):
            yield number * size, size
    if extent % size:
        with builder.when(number - whole):
            yield Index.of(whole * size), extent % size


def depth_steps(
    builder: Builder, depth: IndexLike, unroll: int, block: int = 0
) -> Iterator[tuple[Index, Sequence[Index]]]:
    """Loop along a reduction, yielding (iteration, positions). No iteration straddles two layout blocks of `block`."""
    if block and depth % block == 0 and block % unroll == 0:
        with builder.loop("block", depth // block) as outer, builder.loop("depth", block // unroll) as inner:
            iteration = outer * (block // unroll) + inner
            yield iteration, [iteration * unroll + step for step in range(unroll)]
        return
    for start, size in pieces(builder, depth, unroll):
        yield start // unroll, [start + step for step in range(size)]
