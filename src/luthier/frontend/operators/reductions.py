"""Reductions over whole axes, and running totals."""

from math import prod

from luthier.frontend.calls import NodeCall, checked_axis, converts
from luthier.frontend.operators.elementwise import floating
from luthier.graph.nodes import Value
from luthier.ir.types import BOOL, UINT8

# What is done to each element, how they are combined, and what is done to the result.
_STEPS = {
    "ReduceSum": (None, "reduce_sum", None),
    "ReduceMean": (None, "reduce_mean", None),
    "ReduceProd": (None, "reduce_product", None),
    "ReduceMax": (None, "reduce_max", None),
    "ReduceMin": (None, "reduce_min", None),
    "ReduceL1": ("abs", "reduce_sum", None),
    "ReduceL2": ("square", "reduce_sum", "sqrt"),
    "ReduceSumSquare": ("square", "reduce_sum", None),
    "ReduceLogSum": (None, "reduce_sum", "log"),
    "ReduceLogSumExp": (None, "log_sum_exp", None),
}


@converts(*_STEPS)
def reduce(call: NodeCall) -> Value:
    x, (before, operator, after) = call.inputs[0], _STEPS[call.operator]
    rank = len(x.shape)
    written = call.integers("axes", 1) or (() if call.attributes.get("noop_with_empty_axes") else range(rank))
    axes = tuple(sorted({checked_axis(axis, rank) for axis in written}))
    result = floating(call, x) if after or operator == "log_sum_exp" else call.cast(x, UINT8) if x.dtype == BOOL else x
    if before:
        result = call.apply("multiply", result, result) if before == "square" else call.apply(before, result)
    if axes:
        result = call.apply(operator, result, axes=axes, keep=bool(call.attributes["keepdims"]))
    return call.cast(call.apply(after, result) if after else result, x.dtype)


@converts("ArgMax", "ArgMin")
def position_of_extreme(call: NodeCall) -> Value:
    (x,) = call.inputs
    axis = checked_axis(call.attributes["axis"], len(x.shape))
    call.require(f"axis {axis} of its input is empty", x.shape[axis] - 1)
    keep, last = bool(call.attributes["keepdims"]), bool(call.attributes.get("select_last_index"))
    return call.apply("position_of_extreme", x, axis=axis, keep=keep, largest=call.operator == "ArgMax", last=last)


@converts("CumSum", "CumProd")
def cumulate(call: NodeCall) -> Value:
    x, axes = call.inputs[0], call.integers("axis", 1) or ()
    if len(axes) != 1:
        raise ValueError(f"it takes one axis, not {list(axes)}")
    axis = checked_axis(axes[0], len(x.shape))
    order = {1: (x.shape[axis] - 1, x.shape[axis], -1)} if call.attributes["reverse"] else {}
    lines = call.part(call.reshape(x, (prod(x.shape[:axis]), x.shape[axis], prod(x.shape[axis + 1 :]))), order)
    reducer = "add" if call.operator == "CumSum" else "multiply"
    totals = call.apply("cumulate", lines, reducer=reducer, exclusive=bool(call.attributes["exclusive"]))
    return call.reshape(call.part(totals, order), x.shape)
