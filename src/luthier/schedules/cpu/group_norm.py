"""Group, instance and global normalisation with channels across the lanes, which reads its input twice.

The first pass takes each channel's mean and squared deviations over chunks of pixels that stay in cache. Merging those
is as accurate as a pass of its own for the variance. The second pass normalises.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from math import prod

from luthier.graph.layouts import PLAIN, View, block_width, common_layouts
from luthier.graph.operands import Operand
from luthier.graph.operators.broadcasting import broadcast_indices
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Const, Expr, IndexValue, MultiplyAdd, Unary, cast
from luthier.ir.extents import Undecided, varies
from luthier.ir.index import Index, Indices, least, unflatten
from luthier.ir.loops import Buffer, Function, Load
from luthier.schedules.epilogue import Epilogue, tail_of
from luthier.schedules.estimate import Work, cpu_schedule, is_worth_sharing
from luthier.schedules.kernel import Kernel
from luthier.schedules.layouts import choose_like_layouts
from luthier.schedules.space import Choose, Schedule, Space
from luthier.schedules.splitting import ceil_divide, pieces, share, vector_loop, vectors_of
from luthier.schedules.stages import combine
from luthier.target.hardware import Target

_CHUNK = 64  # pixels
_VECTORS = 4  # that are summed side by side, to hide the latency of an addition


def _groups(task: Task) -> int | None:
    """Return how many groups of channels the first step normalises, or None if it does something else."""
    first, shape = task.steps[0], task.output.shape
    if first.operator == "group_norm":
        return int(first.attributes["groups"])
    if first.operator == "layer_norm" and first.attributes.get("centres", True) and len(shape) > 2:
        return {1: 1, 2: shape[1]}.get(first.attributes["axis"])
    return None


def _applies(task: Task) -> bool:
    shape = task.output.shape
    if not _groups(task) or common_layouts(shape) == [PLAIN]:
        return False
    source, *parameters = (task.inputs[number] for number in task.steps[0].inputs)
    if source.constant or source.shape != shape or any(step.kind != "elementwise" for step in task.steps[1:]):
        return False
    # A scale that differs from pixel to pixel is a transformer's, whose rows are tokens.
    return all(prod(operand.shape[2 - len(shape) :]) == 1 for operand in parameters)


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    source = task.tensors[task.steps[0].inputs[0]]
    shape, lanes, threads = source.shape, target.lanes(source.dtype.bytes), target.threads
    layouts = choose_like_layouts(choose, task, target, [name for name in common_layouts(shape) if name != PLAIN])
    items = choose("items", (1, 4 * threads, 16 * threads) if threads > 1 else [16 if is_worth_sharing(task) else 1])
    parts, size = ceil_divide(items, shape[0]), source.size * source.dtype.bytes
    vectors = source.size / shape[1] * ceil_divide(shape[1], lanes)
    measuring = Work(items, 2 * vectors)
    merging = Work(shape[0], 8 * vectors / _CHUNK + 4 * shape[0] * shape[1])
    applying = Work(items, vectors * (1.5 + tail_of(task).cycles))
    measuring.read(target, size, 2 * size / threads)
    applying.read(target, 2 * size, 2 * size / threads)

    def lower(task: Task, operands: tuple[Operand, ...]) -> Kernel:
        if varies(task.output.shape[1]):
            raise Undecided(Index.of(task.output.shape[1]))
        loops = _Loops.of(task, operands, lanes)
        return Kernel(operands, (loops.measure(parts), loops.merge(), loops.normalise(parts)))

    return cpu_schedule("group_norm", target, layouts, [measuring, merging, applying], lower)


def _pixel(view: View, number: Index) -> Indices:
    """Return indices that address the pixel of this number. If rows have no gaps, those need no division."""
    extents = view.shape[2:]
    if all(outer == inner * n for (outer, inner), n in zip(pairwise(view.strides[2:]), extents[1:], strict=True)):
        return (*[Index.of(0)] * (len(extents) - 1), number)
    return unflatten(number, extents)


@dataclass(frozen=True)
class _Loops:
    task: Task
    operands: tuple[Operand, ...]
    lanes: int
    chunk_means: Operand  # by image, chunk and channel
    chunk_squares: Operand  # of the deviations from those
    means: Operand  # by image and channel, of the channel's group
    factors: Operand  # likewise: the reciprocal of the deviation

    @staticmethod
    def of(task: Task, operands: tuple[Operand, ...], lanes: int) -> "_Loops":
        images, channels, *extents = task.output.shape
        by_chunk = View.dense((images, ceil_divide(prod(extents), _CHUNK), channels))
        by_channel = View.dense((images, channels))
        views = {"chunk_means": by_chunk, "chunk_squares": by_chunk, "means": by_channel, "factors": by_channel}
        dtype = operands[task.steps[0].inputs[0]].dtype
        return _Loops(task, operands, lanes, *(Operand.of(name, dtype, view) for name, view in views.items()))

    @property
    def source(self) -> Operand:
        return self.operands[self.task.steps[0].inputs[0]]

    @property
    def pixels(self) -> int:
        return prod(self.task.output.shape[2:])

    @property
    def zero(self) -> Expr:
        return Const(0, self.source.dtype)

    def _length(self, chunk: Index) -> Index:
        return least(Index.of(self.pixels) - chunk * _CHUNK, _CHUNK)

    def _weight(self, chunk: Index) -> Expr:
        return cast(IndexValue(self._length(chunk)), self.source.dtype)

    def measure(self, parts: int) -> Function:
        (images, chunks, channels), source = self.chunk_means.view.shape, self.source
        builder = Builder("measure", images, parts)
        image, (begin, end) = builder.item[0], share(builder.item[1], parts, chunks)

        def pixels(chunk: Index) -> Iterator[Index]:
            with builder.loop("pixel", chunk * _CHUNK + self._length(chunk), chunk * _CHUNK) as pixel:
                yield pixel

        with builder.loop("chunk", end, begin) as chunk:
            share_of_one = builder.let(1 / self._weight(chunk))
            for start, size in pieces(builder, channels, _VECTORS * self.lanes):
                vectors = [start + part for part in vectors_of(size, self.lanes)]
                sums, squares = ([builder.variable(self.zero, part.lanes) for part in vectors] for _ in range(2))
                for pixel in pixels(chunk):
                    for channel, total in zip(vectors, sums, strict=True):
                        builder.assign(total, total + source.load((image, channel, *_pixel(source.view, pixel))))
                means = [builder.let(total * share_of_one) for total in sums]
                for pixel in pixels(chunk):
                    for channel, mean, total in zip(vectors, means, squares, strict=True):
                        deviation = builder.let(source.load((image, channel, *_pixel(source.view, pixel))) - mean)
                        builder.assign(total, MultiplyAdd(deviation, deviation, total))
                for channel, mean, total in zip(vectors, means, squares, strict=True):
                    self.chunk_means.store(builder, (image, chunk, channel), mean)
                    self.chunk_squares.store(builder, (image, chunk, channel), total)
        return builder.finish()

    def merge(self) -> Function:
        """Merge chunks into channels, and those into groups. The spread of the parts' means adds to the variance."""
        (images, chunks, channels), groups = self.chunk_means.view.shape, _groups(self.task)
        assert groups
        builder, members = Builder("merge", images), channels // groups
        means, variances = (Buffer(name, self.source.dtype, channels, "scratch") for name in ("centres", "variances"))
        image = builder.item[0]
        for channel in vector_loop(builder, channels, self.lanes):
            total, squares = (builder.variable(self.zero, channel.lanes) for _ in range(2))
            # A sum of the means themselves would round the same way at each step, if they were nearly equal.
            first = builder.let(self.chunk_means.load((image, 0, channel)))
            with builder.loop("chunk", chunks) as chunk:
                shift = self.chunk_means.load((image, chunk, channel)) - first
                builder.assign(total, total + shift * self._weight(chunk))
            mean = builder.let(first + total / self.pixels)
            with builder.loop("chunk", chunks) as chunk:
                shift = self.chunk_means.load((image, chunk, channel)) - mean
                spread = self.chunk_squares.load((image, chunk, channel)) + shift * shift * self._weight(chunk)
                builder.assign(squares, squares + spread)
            builder.store(means, channel, mean)
            builder.store(variances, channel, squares / self.pixels)

        def average(group: Index, term: Callable[[Index], Expr]) -> Expr:
            total = builder.variable(self.zero, 1)
            for member in vector_loop(builder, members, self.lanes):
                builder.assign(total, total + combine("add", [term(group * members + member)]))
            return builder.let(total / members)

        def variance(channel: Index) -> Expr:
            shift = Load(means, channel) - mean
            return Load(variances, channel) + shift * shift

        with builder.loop("group", groups) as group:
            mean = average(group, lambda channel: Load(means, channel))
            factor = builder.let(1 / Unary("sqrt", average(group, variance) + self.task.steps[0].attributes["epsilon"]))
            for member in vector_loop(builder, members, self.lanes):
                self.means.store(builder, (image, group * members + member), mean)
                self.factors.store(builder, (image, group * members + member), factor)
        return builder.finish()

    def normalise(self, parts: int) -> Function:
        images, channels, *extents = self.task.output.shape
        builder, epilogue = Builder("normalise", images, parts), Epilogue.of(self.task, self.operands)
        cut = next((axis for axis, extent in enumerate(extents) if extent != 1), 0)
        image, (begin, end) = builder.item[0], share(builder.item[1], parts, extents[cut])
        width = block_width(self.operands[-1].view.layout) or channels
        parameters = [self.operands[number] for number in self.task.steps[0].inputs[1:]]
        with (
            builder.loop("block", channels // width) as block,
            builder.loop("line", end, begin) as line,
            builder.nest("pixel", extents[cut + 1 :]) as inner,
        ):
            for offset in vector_loop(builder, width, self.lanes):
                at = (image, block * width + offset, *[Index.of(0)] * cut, line, *inner)
                value = (self.source.load(at) - self.means.load(at[:2])) * self.factors.load(at[:2])
                for operand, apply in zip(parameters, (Expr.__mul__, Expr.__add__), strict=False):
                    value = apply(value, operand.load(broadcast_indices(operand.view.shape, at)))
                epilogue.store(builder, at, builder.let(value))
        return builder.finish()


SPACE = Space("group_norm", 1, _applies, _make)
