"""Seeded values for quantised tasks: bytes over their whole range, and scales that keep results off their limits."""

from math import hypot, prod, sqrt

from luthier.compiler.select.narrow import is_byte_product, multiplies_bytes
from luthier.graph.tasks import Task
from luthier.ir.tensors import Tensor, stages
from luthier.ir.types import INT8, UINT8, DType
from luthier.schedules.weights import narrow_steps

Range = tuple[float, float]

_QUANTISED = ("dequantise", "quantise", "saturate", "scale_shift", "scaled_sum")
_NBIT = ("nbit_matmul", "nbit_gather")
_SPREAD = 30.0  # in steps, of a result that is rounded to bytes: its limits are four times as far
# Weights must have no mean, or a long sum would have one.
_WHOLE_RANGE: dict[DType, Range] = {UINT8: (0, 256), INT8: (-127, 128)}
_ROOT_MEAN_SQUARE = {UINT8: 147.0, INT8: 74.0}


def byte_ranges(task: Task) -> dict[Tensor, Range]:
    """Return ranges for those inputs of a quantised task that need them, by following magnitudes through it."""
    widening = [step for step in narrow_steps(task) if task.tensors[step.inputs[1]].dtype in _WHOLE_RANGE]
    unpacks = any(step.operator in _NBIT for step in task.steps)
    if not (widening or unpacks or multiplies_bytes(task) or any(step.operator in _QUANTISED for step in task.steps)):
        return {}
    inputs = task.input_tensors
    ranges = {operand: _WHOLE_RANGE[operand.dtype] for operand in inputs if operand.dtype in _WHOLE_RANGE}
    sizes = [_ROOT_MEAN_SQUARE.get(operand.dtype, 1.0) for operand in inputs]
    unscaled = set[Tensor]()  # sums with weights that are bytes
    for step, result in zip(task.steps, task.tensors[len(inputs) :], strict=True):
        operands, given = [task.tensors[source] for source in step.inputs], [sizes[source] for source in step.inputs]
        size = max(given, default=1.0)
        if step.operator in _NBIT:
            # Scales of either sign, so that a long sum has no mean whatever the zero points are.
            largest = 6 / 2 ** step.attributes["bits"] / sqrt(prod(result.reduction_shape))
            ranges[operands[2]], size = (-largest, largest), 1.0
        elif is_byte_product(task, step):
            size = prod(given) * sqrt(_terms(result, operands))
        elif step in widening:
            size = given[0] * _ROOT_MEAN_SQUARE[INT8] * sqrt(_terms(result, operands))
            ranges |= {zero: _near(_middle(zero.dtype)) for zero in operands[2:]}
            unscaled.add(result)
        elif step.operator == "multiply" and operands[0] in unscaled:
            ranges[operands[1]], size = (0.5 / given[0], 1 / given[0]), 1.0
        elif step.operator in ("scale_shift", "scaled_sum") and result.dtype.is_float:
            rounded = _rounded_to(task, len(sizes))
            size, middle = (_SPREAD, _middle(rounded)) if rounded else (1.0, 0.0)
            share = size / sqrt(len(operands) // 2)
            for scale, own in zip(operands[1::2], given[::2], strict=False):
                ranges[scale] = (0.5 * share / own, share / own)
            ranges[operands[-1]] = (middle - size / 3, middle + size / 3)
        elif step.operator == "dequantise":
            ranges[operands[1]] = _near(_middle(operands[0].dtype))
            if len(operands) > 2:
                ranges[operands[2]], size = (0.5 / given[0], 1 / given[0]), 1.0
        elif step.operator == "quantise":
            ranges[operands[1]] = _near(_middle(result.dtype))
            ranges[operands[2]] = (given[0] / _SPREAD, 2 * given[0] / _SPREAD)
        elif step.operator == "at_least":
            ranges[operands[1]] = _near(_middle(_rounded_to(task, len(sizes)) or result.dtype) - _SPREAD)
        elif step.operator in ("add", "subtract"):
            size = hypot(*given)
        elif step.operator == "multiply":
            size = prod(given)
        elif step.operator == "reduce_sum":
            size *= _terms(result, operands)
        sizes.append(_ROOT_MEAN_SQUARE.get(result.dtype, size))
    return {tensor: span for tensor, span in ranges.items() if tensor in inputs}


def _terms(result: Tensor, operands: list[Tensor]) -> int:
    earlier = {stage for operand in operands for stage in stages(operand)}
    return max(
        (1, *(prod(stage.reduction_shape) for stage in stages(result) if stage.reducer and stage not in earlier))
    )


def _rounded_to(task: Task, number: int) -> DType | None:
    """Return the type that this tensor is saturated to, if it is."""
    for result, step in enumerate(task.steps, len(task.inputs)):
        if step.operator == "saturate" and step.inputs[0] == number:
            return task.tensors[result].dtype
        if step.operator == "at_least" and step.inputs[0] == number:
            number = result
    return None


def _middle(dtype: DType) -> float:
    return 128.0 if dtype == UINT8 else 0.0


def _near(value: float) -> Range:
    return value - 8, value + 8
