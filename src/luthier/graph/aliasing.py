"""When a reshape, transpose or slice is only another view of the same memory."""

from itertools import pairwise, permutations

from luthier.graph.layouts import (
    CHANNELS_LAST,
    PLAIN,
    Layout,
    View,
    all_layouts,
    axis_order,
    block_width,
    common_layouts,
    ordered,
)
from luthier.graph.operators.views import differ_by_unit_axes
from luthier.graph.tasks import Task
from luthier.ir.expressions import IndexValue
from luthier.ir.extents import extent_of, most
from luthier.ir.index import Index, Indices
from luthier.ir.tensors import Shape, expand


def _source_address(task: Task, source: View) -> tuple[Indices, Index]:
    """Return the indices of an element of the result, and that element's address in the source."""
    at = tuple(axis.index for axis in task.output.axes)
    return at, expand(task.output, at, {task.tensors[0]: lambda read: IndexValue(source.address(read))}).indices[0]


def _strides(task: Task, address: Index) -> tuple[int, ...] | None:
    found = [address.slope(axis) for axis in task.output.axes]
    return None if None in found else tuple(extent_of(slope or 0) for slope in found)


def is_squeeze(task: Task) -> bool:
    """Whether the task only adds or drops axes of extent 1."""
    is_reshape = all(step.operator == "reshape" for step in task.steps)
    return is_reshape and differ_by_unit_axes(task.inputs[0].shape, task.output.shape)


def squeezed(view: View, shape: Shape, layout: Layout) -> View:
    """Return a view with the same strides for a shape with other axes of extent 1. Those get a dense view's."""
    kept = (stride for stride, extent in zip(view.strides, view.shape, strict=True) if extent != 1)
    dense = View.dense(shape, layout).strides
    strides = tuple(stride if extent == 1 else next(kept) for stride, extent in zip(dense, shape, strict=True))
    return View(shape, layout, strides, view.offset)


def view_through(task: Task, source: View, layout: Layout) -> View | None:
    """Return the result of a task of views as a view of its source's memory, or None if this layout needs a copy."""
    shape = task.output.shape
    at, address = _source_address(task, source)
    dense = View.dense(shape, layout)
    if (shift := address - dense.address(at)).is_uniform:
        return View(shape, layout, dense.strides, extent_of(shift))
    if block_width(layout):
        same = View(shape, layout, squeezed(source, shape, layout).strides if is_squeeze(task) else source.strides)
        fits = source.layout == layout and len(shape) == len(same.strides)
        if fits and (shift := address - same.address(at)).is_uniform:
            return View(shape, layout, same.strides, extent_of(shift))
        return None
    strides = _strides(task, address)
    if strides is None:
        return None
    moving = [most(strides[axis]) for axis in axis_order(layout, len(shape)) if shape[axis] != 1]
    in_order = moving[-1] == 1 and all(outer > inner for outer, inner in pairwise(moving))
    start = address.substitute(dict.fromkeys(task.output.axes, Index.of(0)))
    return View(shape, layout, strides, extent_of(start)) if in_order else None


def _layout_of(strides: Shape, shape: Shape) -> Layout:
    return ordered(sorted(range(len(shape)), key=lambda axis: -strides[axis]), shape)


def _unbinds(task: Task) -> bool:
    """Whether the task starts by taking one entry of the first of five axes."""
    shape, step = task.inputs[0].shape, task.steps[0]
    return len(shape) == 5 and step.operator == "slice" and tuple(step.attributes["shape"]) == (1, *shape[1:])


def free_layouts(task: Task) -> list[tuple[Layout, Layout]]:
    """Return the (source, result) layouts under which a task of views copies nothing."""
    shape, result = task.inputs[0].shape, task.output.shape
    sources = common_layouts(shape)
    if order := task.steps[0].attributes.get("order"):
        for wanted in (PLAIN, CHANNELS_LAST):
            sources.append(ordered([order[axis] for axis in axis_order(wanted, len(shape))], shape))
    if _unbinds(task):  # as queries, keys and values are cut from one transposed product
        sources += [ordered((*outer, len(shape) - 1), shape) for outer in permutations(range(len(shape) - 1))]
    if is_squeeze(task):
        sources.append(_layout_of(squeezed(View.dense(result, CHANNELS_LAST), shape, PLAIN).strides, shape))
    pairs = []
    for source in dict.fromkeys(sources):
        view = View.dense(shape, source)
        results = common_layouts(result)
        if strides := _strides(task, _source_address(task, view)[1]):
            results.append(_layout_of(strides, result))
        pairs += [(source, layout) for layout in dict.fromkeys(results) if view_through(task, view, layout)]
    return [pair for pair in pairs if pair[0] in all_layouts(shape) and pair[1] in all_layouts(result)]
