"""A dilated or 3-D convolution as an ordinary one over more images.

With dilation, each image takes every d-th row and column of the true one. With three axes, each plane of the result
is an image, whose channels are those of all the planes in its window.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from luthier.graph.operands import Operand
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr, guarded
from luthier.ir.index import Index, IndexLike, Indices, unflatten
from luthier.schedules.convolution import Axis, Convolution
from luthier.schedules.epilogue import Epilogue
from luthier.schedules.splitting import ceil_divide


def can_separate(axis: Axis) -> bool:
    return axis.dilation == 1 or (axis.stride == 1 and axis.pad % axis.dilation == 0)


def separated(conv: Convolution) -> Convolution:
    def thinned(axis: Axis) -> Axis:
        source, result = (ceil_divide(extent, axis.dilation) for extent in (axis.source, axis.result))
        return replace(axis, source=source, result=result, dilation=1, pad=axis.pad // axis.dilation)

    images = conv.images * conv.rows.dilation * conv.columns.dilation
    flat = replace(conv, images=images, rows=thinned(conv.rows), columns=thinned(conv.columns), planes=None)
    if planes := conv.planes:
        return replace(flat, images=images * planes.result, channels=planes.taps * conv.channels)
    return flat


@dataclass(frozen=True)
class StackedWeights(Operand):
    """Weights over three axes, which load as those of the separated convolution."""

    whole: Operand

    def load(self, indices: Sequence[IndexLike]) -> Expr:
        (filters, stacked, y, x), channels = indices, self.view.shape[1]
        return self.whole.load((filters, Index.of(stacked) % channels, Index.of(stacked) // channels, y, x))


@dataclass(frozen=True)
class Separated:
    """Maps positions of the undilated convolution to the real tensors. Some images are a row or column shorter."""

    conv: Convolution  # the true one
    source: Operand
    epilogue: Epilogue

    @property
    def has_dense_rows(self) -> bool:
        return self.source.view.strides[-1] == self.conv.columns.dilation == 1

    def _place(self, at: Sequence[IndexLike]) -> Indices:
        down, across = self.conv.rows.dilation, self.conv.columns.dilation
        image, *plane, top, left = unflatten(at[0], (*self.conv.lines[:-1], down, across))
        return image, Index.of(at[1]), *plane, top + at[2] * down, left + at[3] * across

    def _inside(self, place: Indices, shape: Sequence[int]) -> list[Index]:
        axes = zip(place[-2:], shape[-2:], (self.conv.rows.dilation, self.conv.columns.dilation), strict=True)
        return [extent - 1 - index for index, extent, dilation in axes if extent % dilation]

    def load(self, at: Sequence[IndexLike]) -> Expr:
        place = self._place(at)
        inside = self._inside(place, self.conv.source_shape)
        if planes := self.conv.planes:
            image, stacked, plane, y, x = place
            tap, channel = unflatten(stacked, (planes.taps, self.conv.channels))
            place = image, channel, planes.at(plane, tap), y, x
            inside += planes.inside(place[2]) if any(planes.margin) else ()
        return guarded(inside, self.source.load(place), 0)

    def store(self, builder: Builder, at: Sequence[IndexLike], total: Expr) -> None:
        place = self._place(at)
        with builder.when(*self._inside(place, self.conv.result_shape)):
            self.epilogue.store(builder, place, total)

    def prefetch(self, builder: Builder, at: Sequence[IndexLike]) -> None:
        self.epilogue.prefetch(builder, self._place(at))
