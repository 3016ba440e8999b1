"""Winograd's transform of the weights: once at open, or in the kernel just before each use."""

from collections.abc import Iterator
from dataclasses import dataclass

from luthier.graph.operands import Operand
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr, guarded
from luthier.ir.index import Index, IndexLike, Indices, flatten, greatest, lane, least, unflatten, within
from luthier.ir.loops import Buffer, Function, Load
from luthier.ir.types import FLOAT32
from luthier.schedules.bilinear import Ahead, Panel, StoredWeights, Weights, odd_lines
from luthier.schedules.cook_toom import transform
from luthier.schedules.splitting import ceil_divide, piece_at
from luthier.schedules.tiles import Panels
from luthier.schedules.winograd_plan import Plan


def prepare_weights(plan: Plan, weight: Operand) -> tuple[Weights, Function]:
    if not plan.late_rows:
        stored = StoredWeights.of(plan.cut)
        return stored, _transform_at_open(plan, weight, stored)
    window = (plan.down.taps, plan.across.taps)
    packed = Panels.of(1, plan.cut.problem.depth * window[0] * window[1], plan.conv.filters, plan.cut.tile)
    pack = packed.pack(
        (*_depth_shape(plan), *window), lambda _, at, filters: _tap(plan, weight, filters, at[:3], *at[3:])
    )
    return _LateWeights(plan, packed), pack


def _depth_shape(plan: Plan) -> tuple[int, int, int]:
    return plan.conv.rows.stride, plan.conv.columns.stride, plan.conv.channels


def _tap(plan: Plan, weight: Operand, filters: Index, depth: Indices, down: IndexLike, across: IndexLike) -> Expr:
    """A weight of one phase. Phases with fewer taps end in zeros."""
    rows, columns = plan.conv.rows, plan.conv.columns
    y, x = depth[0] + down * rows.stride, depth[1] + across * columns.stride
    return guarded((rows.taps - 1 - y, columns.taps - 1 - x), weight.load((filters, depth[2], y, x)), 0)


def _transform_at_open(plan: Plan, weight: Operand, stored: StoredWeights) -> Function:
    conv, down, across, lanes = plan.conv, plan.down, plan.across, plan.cut.tile.lanes
    half = Buffer("half", FLOAT32, down.products * across.taps * lanes, "scratch")
    builder = Builder("winograd_weights", ceil_divide(conv.filters, lanes))
    for first, width in piece_at(builder, builder.item[0], conv.filters, lanes):
        with builder.nest("depth", _depth_shape(plan)) as depth:
            with builder.loop("tap", across.taps) as tap:
                values = [_tap(plan, weight, first + lane(width), depth, each, tap) for each in range(down.taps)]
                for each, value in enumerate(transform(builder, down.algorithm.weights, values)):
                    builder.store(half, (tap + each * across.taps) * lanes + lane(width), value)
            with builder.loop("row", down.products) as row:
                values = [Load(half, (row * across.taps + each) * lanes + lane(width)) for each in range(across.taps)]
                for each, value in enumerate(transform(builder, across.algorithm.weights, values)):
                    offset = stored.offset(row * across.products + each, flatten(depth, _depth_shape(plan)), first)
                    builder.store(stored.packed.buffer, offset + lane(width), value)
    return builder.finish()


@dataclass(frozen=True)
class _LateWeights:
    plan: Plan
    packed: Panels  # [panel][depth][tap][filter of the panel]

    def panels(self, builder: Builder, chunk: Index, block: Index) -> Iterator[Panel]:
        plan, cut, down, across = self.plan, self.plan.cut, self.plan.down, self.plan.across
        size = cut.block * down.taps * across.taps * cut.tile.width
        start = self.packed.offset(0, chunk, 0) + block * size
        stride = odd_lines(cut.block * cut.tile.width)
        ready = Buffer("weights", FLOAT32, plan.late_rows * across.products * stride, "scratch")
        phase = unflatten(block, (*_depth_shape(plan)[:2], plan.conv.channels // cut.block))
        rows, columns = down.products_in(phase[0]), across.products_in(phase[1])
        # The point 0 has the first row to itself, so that opposite points stay together and share their work.
        shift = (down.products + 1) % 2 * (plan.late_rows - 1)
        groups = ceil_divide(down.products + shift, plan.late_rows)
        with builder.loop("group", (rows + (shift + plan.late_rows - 1)) // plan.late_rows) as group:
            for number in range(groups):
                with builder.when(*within(group, number, number + 1)):
                    self._transform(builder, start, number * plan.late_rows - shift, ready, stride)
            top = group * plan.late_rows - shift
            with (
                builder.loop("row", least(plan.late_rows, rows - top), greatest(-top, 0)) as row,
                builder.loop("column", columns) as column,
            ):
                # What is skipped must not leave gaps in the prefetching, so each position fetches a little more.
                fewest = [side.products_in(side.axis.stride - 1).constant for side in (down, across)]
                part = ceil_divide(size, fewest[0] * fewest[1])
                ahead = Ahead(self.packed.buffer, start + size + ((top + row) * fewest[1] + column) * part, part)
                position = (top + row) * across.products + column
                yield Panel(position, Index.of(0), ready, (row * across.products + column) * stride, ahead)

    def _transform(self, builder: Builder, start: Index, top: int, ready: Buffer, stride: int) -> None:
        cut, down, across = self.plan.cut, self.plan.down, self.plan.across
        rows = range(max(top, 0), min(top + self.plan.late_rows, down.products))
        matrix = tuple(down.algorithm.weights[row] for row in rows)
        shape = (cut.block, down.taps, across.taps, cut.tile.width)
        with builder.loop("depth", cut.block) as step:
            for part in (lane(cut.tile.lanes) + vector * cut.tile.lanes for vector in range(cut.tile.vectors)):
                halves = []
                for x in range(across.taps):
                    offsets = (start + flatten((step, y, x, part), shape) for y in range(down.taps))
                    halves.append(transform(builder, matrix, [Load(self.packed.buffer, each) for each in offsets]))
                for row, values in zip(rows, zip(*halves, strict=True), strict=True):
                    for column, value in enumerate(transform(builder, across.algorithm.weights, values)):
                        position = (row - top) * across.products + column
                        builder.store(ready, step * cut.tile.width + part + position * stride, value)
