"""Sequences, whose lengths are constants or sizes."""

from collections.abc import Sequence
from itertools import accumulate

from luthier.frontend.calls import NodeCall, checked_axis, converts
from luthier.frontend.data_sizes import extents_from
from luthier.frontend.lists.items import (
    between,
    common_shape,
    extended,
    gathered,
    item_at,
    joined,
    list_of,
    single,
    stacked,
)
from luthier.frontend.lists.values import Cut, Listed, require_tensors
from luthier.frontend.operators.iteration import Iteration, repeat
from luthier.graph.nodes import Value
from luthier.ir.extents import Undecided, larger, most, smaller
from luthier.ir.types import FLOAT32, INT64


def _listed(value: Value) -> Listed:
    assert isinstance(value, Listed), "the schema asks for a sequence"
    return value


def _position(call: NodeCall, written: Value, count: int, beyond: int = 0) -> int:
    """Return a position as counted from the start. It may lie so far `beyond` the last item."""
    if (numbers := call.builder.numbers(written := call.reshape(written, ()))) is not None:
        position: int = numbers.item()
    else:
        (position,) = extents_from(call, written, "position", (-most(count), most(count) - 1 + beyond), None)
    message = f"the position {position} is out of range for a sequence of {count} tensors"
    call.require(message, position + count, count - 1 + beyond - position)
    return position + count * smaller(larger(-position, 0), 1)


def _item(call: NodeCall, listed: Listed, written: Value) -> Value:
    if not listed.cuts:
        raise ValueError("its sequence is empty")
    can_gather = common_shape(listed.cuts) is not None
    if not can_gather or call.builder.numbers(written) is not None:
        try:
            return item_at(call, listed.cuts, _position(call, written, listed.count))
        except Undecided:
            if not can_gather:
                raise
    call.require("its sequence is empty", listed.count - 1)
    return gathered(call, listed.cuts, call.reshape(written, ()))


@converts("SequenceEmpty")
def empty(call: NodeCall) -> Value:
    return list_of(call, call.result_type(call.attributes.get("dtype", FLOAT32.onnx)))


@converts("SequenceConstruct")
def construct(call: NodeCall) -> Value:
    return list_of(call, call.inputs[0].dtype, [single(call, item) for item in call.inputs])


@converts("SequenceLength")
def length(call: NodeCall) -> Value:
    return call.constant(_listed(call.inputs[0]).count, INT64)


@converts("SequenceAt")
def at(call: NodeCall) -> Value:
    return _item(call, _listed(call.inputs[0]), call.inputs[1])


@converts("SequenceInsert")
def insert(call: NodeCall) -> Value:
    listed, item, written = _listed(call.inputs[0]), call.inputs[1], call.optional(2)
    if item.dtype != listed.dtype:
        raise ValueError(f"a sequence of {listed.dtype} cannot take a tensor of {item.dtype}")
    if written is None:
        return extended(listed, [single(call, item)])
    position = _position(call, written, listed.count, beyond=1)
    before, after = between(call, listed.cuts, 0, position), between(call, listed.cuts, position, listed.count)
    return list_of(call, listed.dtype, [*before, single(call, item), *after])


@converts("SequenceErase")
def erase(call: NodeCall) -> Value:
    listed = _listed(call.inputs[0])
    position = _position(call, call.optional(1) or call.constant(-1, INT64), listed.count)
    before, after = between(call, listed.cuts, 0, position), between(call, listed.cuts, position + 1, listed.count)
    return list_of(call, listed.dtype, [*before, *after])


@converts("SplitToSequence")
def split(call: NodeCall) -> Value:
    x, written = call.inputs[0], call.optional(1)
    axis = checked_axis(call.attributes["axis"], len(x.shape))
    extent = x.shape[axis]
    if written is None or not written.shape:
        (width,) = call.integers("split", 1, reach=most(extent) + 1) or (1,)
        call.require(f"its parts cannot have the size {width}", width - 1)
        # ONNX ignores `keepdims` where there is a size. PyTorch writes unbind with a size of 1, and ONNX Runtime obeys.
        keeps_axis = bool(call.attributes["keepdims"]) or width != 1
        return list_of(call, x.dtype, [Cut(x, axis, width, keeps_axis)])
    sizes = call.integers("split", 1, valid=(0, most(extent))) or ()
    message = f"an axis of {extent} cannot be split into parts of sizes {list(sizes)}"
    if len(written.shape) > 1:
        raise ValueError(f"its sizes have the shape {list(written.shape)}, and must be a scalar or a list")
    call.require(message, extent - sum(sizes), sum(sizes) - extent, *sizes)
    parts = (call.part(x, {axis: (end - size, size, 1)}) for size, end in zip(sizes, accumulate(sizes), strict=True))
    return list_of(call, x.dtype, [single(call, part) for part in parts])


@converts("ConcatFromSequence")
def concat(call: NodeCall) -> Value:
    listed, is_new = _listed(call.inputs[0]), bool(call.attributes["new_axis"])
    call.require("its sequence is empty", listed.count - 1)
    if len(ranks := {len(cut.item_shape(1)) for cut in listed.cuts}) > 1:
        raise ValueError(f"its tensors have {' and '.join(map(str, sorted(ranks)))} axes")
    axis = checked_axis(call.attributes["axis"], ranks.pop() + is_new)
    return (stacked if is_new else joined)(call, listed.cuts, axis)


@converts("SequenceMap")
def map_(call: NodeCall) -> Sequence[Value]:
    graph, count = call.attributes["body"], _listed(call.inputs[0]).count
    if len(graph.outputs) != call.outputs:
        raise ValueError(f"its body has {len(graph.outputs)} outputs, and it has {call.outputs}")
    for other in (value.count for value in call.inputs if isinstance(value, Listed)):
        call.require_equal(count, other, f"its sequences have {count} and {other} tensors")

    def step(inner: NodeCall, number: Value, lists: Sequence[Value]) -> Iteration:
        results = graph(inner.builder, [_item(inner, x, number) if isinstance(x, Listed) else x for x in call.inputs])
        require_tensors(results, "a result of its body")
        pairs = zip(lists, results, strict=True)
        return Iteration([extended(_listed(listed), [single(inner, result)]) for listed, result in pairs], [])

    lists = [list_of(call, call.inputs[0].dtype) for _ in graph.outputs]
    return repeat(call, count, lists, step).state if count else lists
