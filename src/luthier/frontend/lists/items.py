"""Makes lists, picks from them and joins them, with slices and reshapes of their tensors."""

from collections.abc import Sequence
from dataclasses import replace

from luthier.frontend.lists.values import Cut, Listed
from luthier.frontend.node_builder import NodeBuilder
from luthier.graph.nodes import Value
from luthier.ir.extents import larger, most, smaller
from luthier.ir.tensors import Shape
from luthier.ir.types import DType


def single(call: NodeBuilder, item: Value) -> Cut:
    return Cut(call.reshape(item, (1, *item.shape)))


def list_of(call: NodeBuilder, dtype: DType, cuts: Sequence[Cut] = ()) -> Listed:
    return extended(Listed(call.name, (), dtype), cuts)


def extended(listed: Listed, cuts: Sequence[Cut]) -> Listed:
    added = [cut for cut in cuts if most(cut.count)]
    return replace(listed, dtype=added[0].tensor.dtype, own_cuts=(*listed.own_cuts, *added)) if added else listed


def common_shape(cuts: Sequence[Cut]) -> Shape | None:
    """Return the shape of the items, if there are any and all have the same in every run."""
    shapes = {cut.item_shape(cut.width) if cut.count * cut.width == cut.extent else None for cut in cuts}
    return shapes.pop() if len(shapes) == 1 else None


def between(call: NodeBuilder, cuts: Sequence[Cut], start: int, stop: int) -> list[Cut]:
    """Return the items from one position up to another."""
    kept = []
    for cut in cuts:
        first, last = (smaller(larger(end, 0) * cut.width, cut.extent) for end in (start, stop))
        kept.append(replace(cut, tensor=call.part(cut.tensor, {cut.axis: (first, larger(last - first, 0), 1)})))
        start, stop = start - cut.count, stop - cut.count
    return kept


def item_at(call: NodeBuilder, cuts: Sequence[Cut], position: int) -> Value:
    """Return an item. Raises Undecided if sizes decide which cut it is in."""
    number = 0
    while number < len(cuts) - 1 and position >= cuts[number].count:
        number, position = number + 1, position - cuts[number].count
    cut = cuts[number]
    start, is_even = position * cut.width, cut.count * cut.width == cut.extent
    width = cut.width if is_even else larger(smaller(cut.width, cut.extent - start), 0)
    return call.reshape(call.part(cut.tensor, {cut.axis: (start, width, 1)}), cut.item_shape(width))


def items_of(call: NodeBuilder, cuts: Sequence[Cut]) -> list[Value]:
    return [item_at(call, [cut], position) for cut in cuts for position in range(cut.count)]


def gathered(call: NodeBuilder, cuts: Sequence[Cut], position: Value) -> Value:
    """Return the item at a position that only a run knows. The items must have one shape."""
    tensor, axis = _counted(call, cuts[0]) if len(cuts) == 1 else (stacked(call, cuts), 0)
    return call.apply("gather", tensor, position, axis=axis)


def stacked(call: NodeBuilder, cuts: Sequence[Cut], axis: int = 0) -> Value:
    """Return the items along a new axis."""
    return _concatenated(call, [_stack(call, cut, axis) for cut in cuts], axis)


def joined(call: NodeBuilder, cuts: Sequence[Cut], axis: int) -> Value:
    """Return the items end to end, along an axis that they have."""

    def whole(cut: Cut) -> Value:
        if cut.keeps_axis and cut.axis == axis:
            return cut.tensor
        if cut.count == 1:
            return item_at(call, [cut], 0)
        shape = (stack := _stack(call, cut, axis)).shape
        return call.reshape(stack, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))

    return _concatenated(call, list(map(whole, cuts)), axis)


def _concatenated(call: NodeBuilder, parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else call.apply("concat", *parts, axis=axis)


def _counted(call: NodeBuilder, cut: Cut) -> tuple[Value, int]:
    """Return the items as a tensor with an axis that counts them, and that axis."""
    if not cut.keeps_axis:
        return cut.tensor, cut.axis
    width = cut.width if cut.count * cut.width == cut.extent else smaller(cut.width, cut.extent)
    message = f"an axis of {cut.extent} in parts of {cut.width} gives tensors of different shapes"
    call.require(message, cut.extent - cut.count * width)
    shape = cut.item_shape(width)
    return call.reshape(cut.tensor, (*shape[: cut.axis], cut.count, *shape[cut.axis :])), cut.axis


def _stack(call: NodeBuilder, cut: Cut, axis: int) -> Value:
    tensor, own = _counted(call, cut)
    order = [other for other in range(len(tensor.shape)) if other != own]
    order.insert(axis, own)
    if cut.count == 1 or axis == own:
        return call.reshape(tensor, [tensor.shape[other] for other in order])
    return call.transpose(tensor, order)
