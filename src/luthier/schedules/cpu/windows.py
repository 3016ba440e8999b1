"""Groups the terms of a convolution's window into the words that a dot-product instruction takes."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from luthier.graph.layouts import CHANNELS_LAST, PLAIN, Halo, Layout, View, arrangement_of, canonical
from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.expressions import Expr, guarded
from luthier.ir.extents import varies
from luthier.ir.index import Index, Indices
from luthier.schedules.convolution import Convolution, accepted_convolution
from luthier.schedules.dots import Dot, choose_matrix, dot_of
from luthier.schedules.halo import has_halo
from luthier.schedules.space import Choose, Halos
from luthier.target.hardware import Target


@dataclass(frozen=True)
class Windows:
    """A word holds adjacent channels or, with `along_rows`, adjacent pixels of a padded source with few channels."""

    whole: Convolution
    dot: Dot
    along_rows: bool = False

    @cached_property
    def conv(self) -> Convolution:
        """The convolution as tiles see it, in which each tap is one word."""
        across, group = self.whole.columns, self.dot.group
        if not self.along_rows:
            return self.whole
        return replace(self.whole, columns=replace(across, taps=self.dot.steps(across.taps), dilation=group))

    @cached_property
    def halo(self) -> Halo:
        across = self.whole.columns
        # A word shorter than the row of taps is read whole.
        more = self.dot.group * self.conv.columns.taps - across.taps if self.along_rows else 0
        reach = replace(across, taps=across.taps + more, end_pad=across.end_pad + more)
        return replace(self.whole, columns=reach).halo

    def halos(self, task: Task) -> Halos:
        """Return the halo that serves all of a task's sizes, where this is the task's first step at its usual ones."""
        if varies(*task.tensors[self.whole.weight].shape):
            return {}
        halo = replace(self, whole=accepted_convolution(task)).halo
        return {self.whole.source: halo} if halo else {}

    @property
    def steps(self) -> int:
        """The number of reduction steps for each tap."""
        channels = self.whole.group_channels
        return channels if self.along_rows else self.dot.steps(channels)

    @property
    def row_terms(self) -> int:
        """The pixels that a row's words take. Only bytes may overrun the window, as 0 times a float may be NaN."""
        taps = self.whole.columns.taps
        return self.dot.group * self.dot.steps(taps) if self.dot.size == 1 else taps

    def left(self, source: Operand, image: Index, group: Index, step: Index, y: Indices, tap: Index, x: Index) -> Expr:
        channels, dot = self.whole.group_channels, self.dot
        if self.along_rows:
            line = image, group * channels + step, *y
            if self.row_terms % dot.group == 0:
                return dot.left(source, lambda more: (*line, x + more), Index.of(0), dot.group)
            return dot.left(source, lambda more: (*line, x - tap * dot.group + more), tap, self.row_terms)
        return dot.left(source, lambda channel: (image, group * channels + channel, *y, x), step, channels)

    def right(self, weight: Operand, filters: Index, step: Index, y: Indices, x: Index) -> Expr:
        taps, dot = self.whole.columns.taps, self.dot
        if not self.along_rows:
            return dot.right(lambda channel: weight.load((filters, channel, *y, x)), step, weight.view.shape[1])
        terms = self.row_terms
        return dot.right(lambda tap: guarded((taps - 1 - tap,), weight.load((filters, step, *y, tap)), 0), x, terms)

    def fitted(self, view: View) -> "Windows":
        return replace(self, along_rows=self.along_rows and has_halo(view, self.halo))

    @staticmethod
    def of(choose: Choose, task: Task, target: Target, conv: Convolution, layout: Layout) -> "Windows":
        dot = choose_matrix(choose, target, dot_of(task, conv.weight, target, layout), conv.columns.result)
        return Windows._with(conv, dot, layout)

    @staticmethod
    @lru_cache(maxsize=256)  # every candidate of a task asks, and its halo is slow to work out
    def _with(conv: Convolution, dot: Dot, layout: Layout) -> "Windows":
        is_planar = arrangement_of(layout) == PLAIN != canonical(CHANNELS_LAST, conv.source_shape) or conv.channels == 1
        return Windows(conv, dot, dot.group > 1 and is_planar and conv.columns.dilation == 1 < conv.columns.taps)
