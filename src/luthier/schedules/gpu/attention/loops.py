"""The attention kernel's loops. Each row keeps its largest score so far, and its sums against that."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import inf
from operator import add

from luthier.graph.operators.attention import masked
from luthier.ir.expressions import ZERO, Expr, MultiplyAdd, Select, Unary, guarded, maximum
from luthier.ir.extents import most
from luthier.ir.index import Index, Indices, lane, least, unflatten
from luthier.ir.loops import Across, Function, Load, Pick
from luthier.schedules.attention import LEAST_PEAK
from luthier.schedules.gpu.attention.groups import WorkGroup
from luthier.schedules.gpu.attention.parts import Parts
from luthier.schedules.gpu.attention.spans import each_block
from luthier.schedules.gpu.grids import shared_out
from luthier.schedules.splitting import pieces


class Loops:
    def __init__(self, group: WorkGroup) -> None:
        self._group, self._attention = group, group.attention
        self._builder, self._blocking = builder, blocking = group.builder, group.blocking
        # Neighbouring threads take neighbouring keys, and neighbouring vectors of columns.
        self._keys = [group.member + number * blocking.across for number in range(blocking.keys)]
        self._slice, mixer = unflatten(group.member, (blocking.slices, blocking.mixers))
        self._vectors = [mixer + number * blocking.mixers for number in range(blocking.vectors)]
        self._peaks = [builder.variable(LEAST_PEAK, 1) for _ in group.rows]
        self._totals = [builder.variable(ZERO, 1) for _ in group.rows]  # of this thread's own keys
        self._sums = [[builder.variable(ZERO, blocking.width_lanes) for _ in self._vectors] for _ in group.rows]
        self._has_stale_values = self._attention.clears == "hidden" and self._attention.mask is not None

    def function(self, query: Callable[[Indices], Expr], parts: Parts | None) -> Function:
        group, builder, blocking, stages = self._group, self._builder, self._blocking, self._blocking.stages
        self._stage_queries(query)
        builder.barrier()
        with each_block(group) as first:
            if stages:
                self._stage(self._key, first, blocking.depth, blocking.depth_lanes, blocking.depth_stride)
                builder.barrier()
            scores, entries = self._mask(first, self._score(first))
            peaks = group.combine("max", [*map(_highest, scores, self._peaks)])
            if stages:
                self._stage(self._value, first, blocking.width, blocking.width_lanes, most(blocking.width))
            decays = self._weigh(scores, peaks, entries)
            builder.barrier()
            self._mix(first, decays)
            if stages:
                builder.barrier()
        self._finish(parts)
        return builder.finish()

    def _stage_queries(self, query: Callable[[Indices], Expr]) -> None:
        group, builder, attention, blocking = self._group, self._builder, self._attention, self._blocking
        lanes, scale = 1 if attention.rotary else blocking.depth_lanes, attention.scale / (attention.softcap or 1)
        shape = blocking.group_rows, attention.depth // lanes
        for row, vector in shared_out(builder, shape, builder.threads, builder.thread):
            steps = vector * lanes + lane(lanes)
            value = query((*group.place(row), steps)) * scale
            builder.store(group.shared["queries"], row * blocking.depth_stride + steps, value)

    def _key(self, key: Index, vector: Index) -> Expr:
        """Load a vector of a key. Keys beyond the last repeat it."""
        attention, lanes = self._attention, self._blocking.depth_lanes
        return attention.load_key((*self._group.head, least(key, attention.keys - 1), vector * lanes + lane(lanes)))

    def _value(self, key: Index, vector: Index) -> Expr:
        """Load a vector of a value. Beyond the last are zeros, since an infinity would outlast a weight of zero."""
        attention, lanes, last = self._attention, self._blocking.width_lanes, self._attention.keys - 1
        value = attention.load_value((*self._group.head, least(key, last), vector * lanes + lane(lanes)))
        return guarded([last - key], self._builder.let(value), 0)

    def _stage(self, load: Callable[[Index, Index], Expr], first: Index, length: int, lanes: int, stride: int) -> None:
        builder, blocking = self._builder, self._blocking
        for key, vector in shared_out(builder, (blocking.block, length // lanes), builder.threads, builder.thread):
            value = load(first + key, vector)
            builder.store(self._group.shared["tile"], key * stride + vector * lanes + lane(lanes), value)

    def _score(self, first: Index) -> list[list[Expr]]:
        """Return the products of the team's rows with this thread's keys."""
        group, builder, blocking = self._group, self._builder, self._blocking
        lanes, is_scalar = blocking.depth_lanes, blocking.gpu.family.simd == 1
        totals = [[builder.variable(ZERO, 1 if is_scalar else lanes) for _ in self._keys] for _ in group.rows]

        def staged(name: str, row: Index, vector: Index) -> Expr:
            return Load(group.shared[name], row * blocking.depth_stride + vector * lanes + lane(lanes))

        def factors(vector: Expr) -> Sequence[Expr]:
            return _lanes(builder.let(vector), lanes) if is_scalar else [builder.let(vector)]

        for start, count in pieces(builder, self._attention.depth // lanes, blocking.unroll):
            for vector in (start + number for number in range(count)):
                keys = [
                    factors(staged("tile", key, vector) if blocking.stages else self._key(first + key, vector))
                    for key in self._keys
                ]
                for row, row_totals in zip(group.rows, totals, strict=True):
                    for number, query in enumerate(factors(staged("queries", row, vector))):
                        for key_factors, total in zip(keys, row_totals, strict=True):
                            builder.assign(total, MultiplyAdd(query, key_factors[number], total))
        return [[Across("add", total) if total.lanes > 1 else total for total in row] for row in totals]

    def _mask(self, first: Index, products: list[list[Expr]]) -> tuple[list[list[Expr]], list[Expr]]:
        """Return the scores, with their cap and their mask, and each key's highest entry in the mask."""
        group, attention, last = self._group, self._attention, self._attention.keys - 1
        scores: list[list[Expr]] = [[] for _ in group.rows]
        highest = []
        for number, key in enumerate(first + key for key in self._keys):
            entries = [group.mask(row, least(key, last)) for row in group.rows if attention.mask]
            highest += [reduce(maximum, entries)] if self._has_stale_values else []
            for row, row_scores in enumerate(scores):
                score = products[row][number]
                score = Unary("tanh", score) * attention.softcap if attention.softcap else score
                score = self._builder.let(masked(score, entries[row]) if entries else score)
                row_scores.append(self._builder.let(guarded([last - key], score, -inf)))
        return scores, highest

    def _weights_at(self, row: int, key: Index) -> Index:
        """Each team's rows of weights are followed by the highest entries of their mask."""
        return (self._group.team * (self._blocking.rows + 1) + row) * self._blocking.weight_stride + key

    def _weigh(self, scores: list[list[Expr]], peaks: list[Expr], highest: list[Expr]) -> list[Expr]:
        """Put the weights in local memory. Return what each row's earlier sums shrink by, since its peak has risen."""
        builder, buffer, decays = self._builder, self._group.shared["weights"], []
        for row, (peak, earlier, total) in enumerate(zip(peaks, self._peaks, self._totals, strict=True)):
            decay, *weights = (builder.let(Unary("exp", score - peak)) for score in (earlier, *scores[row]))
            for key, weight in zip(self._keys, weights, strict=True):
                builder.store(buffer, self._weights_at(row, key), self._attention.cleared(weight))
            builder.assign(total, MultiplyAdd(total, decay, reduce(add, weights)))
            builder.assign(earlier, peak)
            decays.append(builder.let(self._attention.cleared(decay)))
        for key, entry in zip(self._keys, highest, strict=False):
            builder.store(buffer, self._weights_at(len(peaks), key), entry)
        return decays

    def _mix(self, first: Index, decays: list[Expr]) -> None:
        """Add a block of weighted values to the sums. It is summed from zero, so that long rows round less."""
        builder, blocking, shared, width = self._builder, self._blocking, self._group.shared, self._attention.width
        lanes, run = blocking.width_lanes, blocking.run
        totals = [[builder.variable(ZERO, lanes) for _ in self._vectors] for _ in decays]
        with builder.loop("run", blocking.block // blocking.slices // run) as turn:
            start = (turn * blocking.slices + self._slice) * run
            weights = [
                _lanes(builder.let(Load(shared["weights"], self._weights_at(row, start + lane(run)))), run)
                for row in range(blocking.rows + self._has_stale_values)
            ]
            for step in range(run):
                for number, vector in enumerate(least(vector, width // lanes - 1) for vector in self._vectors):
                    if blocking.stages:
                        value: Expr = Load(shared["tile"], (start + step) * most(width) + vector * lanes + lane(lanes))
                    else:
                        value = self._value(first + start + step, vector)
                    if self._has_stale_values:
                        value = Select(weights[-1][step] <= -inf, ZERO, value)
                    value = builder.let(value)
                    for row_weights, row in zip(weights, totals, strict=False):
                        builder.assign(row[number], MultiplyAdd(row_weights[step], value, row[number]))
        for decay, row_sums, row in zip(decays, self._sums, totals, strict=True):
            for earlier, total in zip(row_sums, row, strict=True):
                builder.assign(earlier, MultiplyAdd(earlier, decay, total))

    def _finish(self, parts: Parts | None) -> None:
        group, builder, attention, blocking = self._group, self._builder, self._attention, self._blocking
        lanes, width, tile = blocking.width_lanes, attention.width, group.shared["tile"]

        def posted(row: Index, member: Index) -> Index:
            return (row * blocking.across + member) * lanes + lane(lanes)

        if blocking.slices > 1:
            for row, (own,) in zip(group.rows, self._sums, strict=True):
                builder.store(tile, posted(row, group.member), own)
        totals = group.combine("add", self._totals)
        for row, peak, total, sums in zip(group.rows, self._peaks, totals, self._sums, strict=True):
            with builder.when(-self._slice, attention.rows - 1 - group.first_row - row):
                with builder.loop("slice", blocking.slices, 1) as other:
                    member = other * blocking.mixers + self._vectors[0]
                    builder.assign(sums[0], sums[0] + Load(tile, posted(row, member)))
                at, place = (group.head, group.part, group.first_row + row), group.place(row)
                if parts:
                    with builder.when(-group.member):
                        parts.keep(builder, *at, width, peak)
                        parts.keep(builder, *at, width + 1, total)
                factor = ZERO if parts else builder.let(attention.factor(place, peak, total))
                for vector, own in zip(self._vectors, sums, strict=True):
                    with builder.when(width // lanes - 1 - vector):
                        if parts:
                            parts.keep(builder, *at, vector * lanes + lane(lanes), own)
                        else:
                            attention.epilogue.store(builder, (*place, vector * lanes + lane(lanes)), own * factor)


def _lanes(vector: Expr, count: int) -> list[Expr]:
    return [Pick(vector, number) if vector.lanes > 1 else vector for number in range(count)]


def _highest(scores: Sequence[Expr], peak: Expr) -> Expr:
    """`maximum` drops a NaN that comes first, so a peak is never one."""
    return reduce(lambda highest, score: maximum(score, highest), scores, peak)
