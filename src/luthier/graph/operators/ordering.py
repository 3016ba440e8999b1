"""Picking elements in order: the top k, and non-maximum suppression. Ties go to the earlier element."""

from collections.abc import Sequence

import numpy as np

from luthier.graph.operands import Operand
from luthier.graph.operators.arithmetic import is_nan
from luthier.graph.operators.procedures import LANES, Procedure, below, holds, procedure, vectors
from luthier.ir import extents
from luthier.ir.builder import Builder
from luthier.ir.evaluate import Array
from luthier.ir.expressions import (
    Binary,
    Compare,
    Const,
    Expr,
    IndexValue,
    Reinterpret,
    Select,
    Unary,
    cast,
    maximum,
    minimum,
)
from luthier.ir.index import Index, IndexLike, lane, least
from luthier.ir.loops import Across, Buffer, Function, Load
from luthier.ir.tensors import Tensor, identity
from luthier.ir.types import BOOL, FLOAT32, INT32, INT64, DType

_NONE = Const(-1, INT64)
_MATCH_COST = 16  # in comparisons of vectors


def _all(first: Expr, *others: Expr) -> Expr:
    return Binary("and", first, _all(*others)) if others else first


def _any(first: Expr, *others: Expr) -> Expr:
    return Binary("or", first, _any(*others)) if others else first


def _key_type(dtype: DType) -> DType:
    return INT64 if dtype.bytes == 8 else INT32


def _key(value: Expr, largest: bool) -> Expr:
    """Return a signed integer that is greater for a better value. NaN counts as the largest, and -0 as 0."""
    dtype = _key_type(value.dtype)
    lowest, highest = (Const(limit, dtype) for limit in dtype.limits)
    if value.dtype.is_float:
        real = value if value.dtype.bytes == dtype.bytes else cast(value, FLOAT32)
        bits = Reinterpret(real, dtype)
        key: Expr = Select(is_nan(real), highest, Select(bits < 0, lowest - bits, bits))
    elif value.dtype.kind == "uint" and value.dtype.bytes == dtype.bytes:
        key = Binary("xor", Reinterpret(value, dtype), lowest)
    else:
        key = cast(value, dtype)
    return key if largest else Binary("xor", key, key.like(-1))


class _Tournament:
    """A tournament tree: each node holds the winner of its two children, and the last `count` nodes are the keys.

    It is used instead of a heap because its trip counts do not depend on the keys, as the loop IR requires.
    """

    def __init__(self, builder: Builder, dtype: DType, capacity: int, count: IndexLike) -> None:
        capacity = extents.most(capacity)
        self._builder, self._capacity, self._count = builder, capacity, Index.of(count)
        self._keys = Buffer("keys", _key_type(dtype), 2 * capacity, "scratch")
        self._numbers = Buffer("numbers", INT64, 2 * capacity, "scratch")

    def enter(self, number: Index, key: Expr) -> None:
        self._builder.store(self._keys, self._count + number, key)
        self._builder.store(self._numbers, self._count + number, IndexValue(number))

    def start(self) -> None:
        with self._builder.loop("match", self._count - 1) as step:
            self._play(self._count - 1 - step)

    def take(self) -> Expr:
        """Remove the best remaining key, and return its number. The tree must not be empty."""
        builder = self._builder
        winner = builder.let(Load(self._numbers, Index.of(1)))
        node = builder.variable(winner + IndexValue(self._count), 1)
        builder.store(self._numbers, below(builder, node, 2 * self._capacity), _NONE)
        with builder.loop("level", self._capacity.bit_length()):
            builder.assign(node, Binary("shift_right", node, node.like(1)))
            parent = below(builder, node, self._capacity)
            with builder.when(parent - 1):
                self._play(parent)
        return winner

    def _play(self, node: Index) -> None:
        builder = self._builder
        keys, numbers = (
            [builder.let(Load(buffer, 2 * node + side)) for side in (0, 1)] for buffer in (self._keys, self._numbers)
        )
        wins = _any(keys[1] > keys[0], _all(Compare("==", *keys), numbers[1] < numbers[0]))
        second = builder.let(_all(numbers[1] >= 0, _any(numbers[0] < 0, wins)))
        builder.store(self._keys, node, Select(second, keys[1], keys[0]))
        builder.store(self._numbers, node, Select(second, numbers[1], numbers[0]))


def _best(builder: Builder, keys: Buffer, count: IndexLike, wanted: IndexLike) -> Buffer:
    """Return a buffer that starts with the positions of the `wanted` greatest among the first `count` keys."""
    count, room = Index.of(count), Index.of(count).high
    order, levels = Buffer("order", INT32, room, "scratch"), room.bit_length()
    # Counting the keys that beat each one is quadratic, but takes whole vectors and has no chains of loads.
    most_counted = _MATCH_COST * LANES * levels // 2
    with builder.when(most_counted - count):
        ranks = Buffer("ranks", keys.dtype, room + LANES, "scratch")
        with builder.loop("vector", (count + LANES - 1) // LANES) as vector:
            first, rank = vector * LANES, builder.variable(Const(0, keys.dtype), LANES)
            own, numbers = builder.let(Load(keys, first + lane(LANES))), cast(IndexValue(lane(LANES)), keys.dtype)
            with builder.loop("earlier", first) as other:
                builder.assign(rank, rank + cast(Load(keys, other) >= own, keys.dtype))
            with builder.loop("among", least(count - first, LANES)) as other:
                key, is_earlier = Load(keys, first + other), cast(IndexValue(other), keys.dtype) < numbers
                builder.assign(rank, rank + cast(_any(key > own, _all(key >= own, is_earlier)), keys.dtype))
            with builder.loop("later", count, first + LANES) as other:
                builder.assign(rank, rank + cast(Load(keys, other) > own, keys.dtype))
            builder.store(ranks, first + lane(LANES), rank)
        with builder.loop("key", count) as number:
            builder.store(order, below(builder, Load(ranks, number), room, ""), cast(IndexValue(number), INT32))
    with builder.when(count - most_counted - 1):
        tournament = _Tournament(builder, keys.dtype, room, count)
        with builder.loop("entrant", count) as number:
            tournament.enter(number, Load(keys, number))
        tournament.start()
        with builder.loop("place", least(wanted, count)) as place:
            builder.store(order, place, cast(tournament.take(), INT32))
    return order


def _sift(builder: Builder, keys: Buffer, length: int, groups: int, wanted: int) -> tuple[Buffer, Index]:
    """Move to the front a few keys that include the `wanted` greatest. Return their old positions, and their count.

    The keys are dealt into groups. No key is needed that is less than the best of `wanted` different groups.
    """
    room, lowest = extents.most(length), identity("max", keys.dtype)
    peaks, positions = Buffer("peaks", keys.dtype, groups, "scratch"), Buffer("positions", INT32, room, "scratch")
    for at in vectors(builder, groups):
        builder.store(keys, length + at, lowest)
        builder.store(peaks, at, lowest)
    with builder.loop("round", (length + groups - 1) // groups) as turn:
        for at in vectors(builder, groups):
            builder.store(peaks, at, maximum(Load(peaks, at), Load(keys, turn * groups + at)))
    wanted = extents.larger(wanted, 1)
    last = Load(_best(builder, peaks, groups, wanted), Index.of(wanted - 1))
    bar, found = builder.let(Load(peaks, below(builder, last, groups, ""))), builder.variable(Const(0, INT64), 1)
    with builder.loop("vector", (length + LANES - 1) // LANES) as vector:
        first = vector * LANES
        has_any = holds(builder, Across("max", Load(keys, first + lane(LANES))) >= bar)
        with builder.when(has_any), builder.loop("key", least(first + LANES, length), first) as number:
            # Always stored, and overwritten if it is too small: that needs no branch.
            key, place = builder.let(Load(keys, number)), below(builder, found, room, "")
            builder.store(keys, place, key)
            builder.store(positions, place, cast(IndexValue(number), INT32))
            builder.assign(found, found + cast(key >= bar, INT64))
    return positions, below(builder, found, room + 1, "")


@procedure
def top_positions(x: Tensor, *, count: int, largest: bool) -> Procedure:
    """The positions of the `count` best in each row, which must have so many."""
    rows, length = x.shape
    room, groups = extents.most(length), -(-3 * extents.most(count) // (2 * LANES)) * LANES

    def write(inputs: Sequence[Operand], result: Operand) -> tuple[Function, ...]:
        builder = Builder("top", rows)
        (row,), keys = builder.item, Buffer("row", _key_type(x.dtype), room + groups, "scratch")
        for at in vectors(builder, length):
            builder.store(keys, at, _key(inputs[0].load((row, at)), largest))
        positions, left = _sift(builder, keys, length, groups, count) if room > 2 * groups else (None, Index.of(length))
        order = _best(builder, keys, left, count)
        with builder.loop("place", count) as place:
            best = Load(order, place)
            best = Load(positions, below(builder, best, room, "")) if positions else best
            result.store(builder, (row, place), cast(best, INT64))
        return (builder.finish(),)

    def fold(array: Array) -> Array:
        order = np.argsort(array[:, ::-1] if largest else array, kind="stable")
        best = (array.shape[1] - 1 - order[:, ::-1] if largest else order)[:, :count]
        return best.astype(np.int64)

    return Procedure((rows, count), INT64, write, fold)


def _overlaps(first: Sequence[Expr], second: Sequence[Expr], threshold: Expr) -> Expr:
    """Return whether intersection over union exceeds the threshold. A box is its two minima, then its two maxima."""
    sides = [minimum(first[a + 2], second[a + 2]) - maximum(first[a], second[a]) for a in (0, 1)]
    shared = sides[0] * sides[1]
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (first, second)]
    return _all(sides[0] > 0, sides[1] > 0, shared / (areas[0] + areas[1] - shared) > threshold)


@procedure
def suppress(
    boxes: Tensor, scores: Tensor, wanted: Tensor, limit: Tensor, threshold: Tensor, *, most: int
) -> Procedure:
    """For each image and class, the boxes that no better one overlaps, best first, and then -1.

    Only those that are `wanted` compete, and at most `limit` win. A box is any two opposite corners.
    """
    images, classes, capacity = scores.shape

    def write(inputs: Sequence[Operand], result: Operand) -> tuple[Function, ...]:
        builder = Builder("suppress", images, classes)
        image, _ = at = builder.item
        entered = Buffer("entered", INT64, extents.most(capacity), "scratch")
        kept = Buffer("kept", boxes.dtype, 4 * extents.most(most), "scratch")
        found, winners = (builder.variable(Const(0, INT64), 1) for _ in range(2))
        with builder.loop("box", capacity) as number:
            builder.store(entered, below(builder, found, capacity), IndexValue(number))
            builder.assign(found, found + cast(inputs[2].load((*at, number)), INT64))
        candidates = below(builder, found, capacity + 1)
        tournament = _Tournament(builder, scores.dtype, capacity, candidates)
        with builder.loop("entrant", candidates) as number:
            score = inputs[1].load((*at, below(builder, Load(entered, number), capacity)))
            tournament.enter(number, _key(score, largest=True))
        tournament.start()
        with builder.loop("place", most) as place:
            result.store(builder, (*at, place), _NONE)
        room = builder.let(minimum(inputs[3].load(()), IndexValue(Index.of(most))))
        with builder.loop("turn", candidates), builder.when(holds(builder, winners < room)):
            chosen = builder.let(Load(entered, below(builder, tournament.take(), capacity)))
            number, place = below(builder, chosen, capacity), below(builder, winners, most)
            corners = [inputs[0].load((image, number, part)) for part in range(4)]
            box = [builder.let(pick(corners[a], corners[a + 2])) for pick in (minimum, maximum) for a in (0, 1)]
            hidden = builder.variable(Const(False, BOOL), 1)
            with builder.loop("winner", place) as earlier:
                other = [Load(kept, 4 * earlier + part) for part in range(4)]
                builder.assign(hidden, _any(hidden, _overlaps(box, other, inputs[4].load(()))))
            with builder.when(holds(builder, Unary("not", hidden))):
                for part, value in enumerate(box):
                    builder.store(kept, 4 * place + part, value)
                result.store(builder, (*at, place), chosen)
                builder.assign(winners, winners + 1)
        return (builder.finish(),)

    return Procedure((images, classes, most), INT64, write)
