"""The seeded inputs that a task is checked on, and how close to the reference its result must be."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod, sqrt

from luthier.compiler.select.narrow import is_byte_product, multiplies_bytes, rounds_to_bytes
from luthier.devices import Input
from luthier.graph.sparsity import DENSITY
from luthier.graph.tasks import Task
from luthier.ir.expressions import Binary, Cast, Const, Expr, Unary, data_indices, walk
from luthier.ir.tensors import Read, Tensor, reads, stages
from luthier.schedules.weights import narrow_steps
from luthier.tuning.measure.byte_inputs import Range, byte_ranges

# About twice what rounding the operands and the result can do.
_HALF_TOLERANCES = {"bf16": 1e-2, "f16": 4e-3}
_ONE_STEP = 2e-2  # of a result that has been bytes, which seeded values spread over 50 steps each way or more
_DIVISORS = (2, 4, 16, 256)  # by which the inputs that indices depend on are narrowed
_FEW_RESULTS = 16  # which may all be small beside the terms that were rounded


def tolerance(task: Task, half: str = "") -> float:
    """Return the error allowed, over the result's largest magnitude. Winograd's large tiles need half the base.

    `half` is the 16-bit type that kernels may use. For a result that is rounded to bytes, it is a number of steps.
    """
    if rounds_to_bytes(task) and task.output.dtype.bytes == 1:
        return 1.0
    if rounds_to_bytes(task) and task.output.dtype.is_float and _sums_floats(task):
        return _ONE_STEP  # floats that are summed in another order may round to the next one
    widened = {task.tensors[step.inputs[1]] for step in narrow_steps(task)}  # which is exact
    widened |= {task.tensors[n] for step in task.steps if step.operator == "nbit_matmul" for n in step.inputs[1:]}
    narrowest = min((x.dtype.bytes for x in task.tensors if x.dtype.is_float and x not in widened), default=0)
    base = {0: 0.0, 2: 4e-3, 4: 1e-4, 8: 1e-11}[narrowest]
    growth = 1 + sqrt(task.reduction_length) / 100
    if not half or not 0 < narrowest <= 4:
        return base * growth
    # Sums of bfloat16s are float32, so their length does not matter.
    rounding = _HALF_TOLERANCES[half] * (1 if half == "bf16" else growth)
    return max(base * growth, rounding * (4 if task.output.size < _FEW_RESULTS else 1))


def _sums_floats(task: Task) -> bool:
    """Whether not all of its sums are exact ones of bytes. A block may have both kinds."""
    has_others = any(step.kind == "anchor" and not is_byte_product(task, step) for step in task.steps)
    return has_others or not multiplies_bytes(task)


def seeded_inputs(task: Task) -> tuple[Input, ...]:
    """Return inputs for which the result is finite, of about unit size, and mostly within an activation's limits."""
    tensors = task.input_tensors
    constants = {tensor for tensor, operand in zip(tensors, task.inputs, strict=True) if operand.constant}
    rectified = {x for x, operand in zip(tensors, task.inputs, strict=True) if operand.rectified and x.dtype.is_float}
    ranges = {tensor: (1 - 1 / DENSITY, 1.0) if tensor in rectified else _usual_range(tensor) for tensor in tensors}
    every = stages(task.output)
    parts = [part for stage in every if stage.body is not None for part in walk(stage.body)]
    # Later rules override earlier ones.
    for stage in every:
        if stage.reducer == "add" and (terms := prod(stage.reduction_shape)):
            for weights in {read.tensor for read in reads(stage)} & constants:
                if weights.dtype.is_float:
                    ranges[weights] = (-3 / sqrt(terms), 3 / sqrt(terms))
    for part in parts:
        if isinstance(part, Binary) and part.operation in ("max", "min"):
            for limit in filter(None, map(_source, part.operands)):
                if limit.size == 1 and limit.dtype.is_float:
                    ranges[limit] = (-2.0, -1.5) if part.operation == "max" else (3.0, 4.0)
    for operand in (found for found in map(_must_be_positive, parts) if found is not None):
        for tensor in _deciding_sign(operand, set()):
            ranges[tensor] = (0.5, 1.5) if tensor.dtype.is_float else (1, 2 if tensor.dtype.kind == "bool" else 4)
    for part in parts:
        if isinstance(part, Binary) and part.operation == "power" and (exponent := _source(part.operands[1])):
            ranges[exponent] = (2, 2)  # any base will do for a square
    ranges |= byte_ranges(task)
    for tensor, extent in _index_limits(task).items():
        if not tensor.dtype.is_float:
            ranges[tensor] = (0, min(extent, tensor.dtype.limits[1]))
    return tuple(Input(tensor.dtype.onnx, tensor.size, *ranges[tensor], tensor in rectified) for tensor in tensors)


def narrowings(task: Task) -> list[tuple[Input, ...]]:
    """Return the seeded inputs, then ever smaller values for those that indices depend on, then zeros, then ones.

    A task may compute indices from its inputs, and a sum of valid indices need not be valid.
    """
    usual, sources = seeded_inputs(task), _index_limits(task)

    def narrowed(tensor: Tensor, seed: Input) -> list[Input]:
        low = max(seed.low, 0)
        ranges = [(low / divisor, seed.high / divisor) for divisor in _DIVISORS]
        if not tensor.dtype.is_float:
            ranges = [(low, max(high, low + 2)) for _, high in ranges]
        return [replace(seed, low=low, high=high) for low, high in (*ranges, (0, 0), (1, 1))]

    columns = [
        narrowed(tensor, seed) if tensor in sources else [seed] * (len(_DIVISORS) + 2)
        for tensor, seed in zip(task.input_tensors, usual, strict=True)
    ]
    return list(dict.fromkeys((usual, *zip(*columns, strict=True))))


def _usual_range(tensor: Tensor) -> Range:
    return {"float": (-1.0, 1.0), "int": (-8, 8), "uint": (0, 8), "bool": (0, 2)}[tensor.dtype.kind]


def _source(value: Expr) -> Tensor | None:
    """Return the input that a value is merely a copy of."""
    if isinstance(value, Cast):
        return _source(value.operands[0])
    if not isinstance(value, Read) or value.tensor.reducer:
        return None
    return value.tensor if value.tensor.body is None else _source(value.tensor.body)


def _must_be_positive(part: Expr) -> Expr | None:
    if isinstance(part, Unary) and part.operation in ("sqrt", "log"):
        return part.operands[0]
    if isinstance(part, Binary) and part.operation in ("divide", "remainder"):
        return part.operands[1]
    if isinstance(part, Binary) and part.operation == "power":
        base, exponent = part.operands
        is_whole = (isinstance(exponent, Const) and exponent.value >= 0 and exponent.value % 1 == 0) or _source(
            exponent
        )
        return None if is_whole else base
    return None


def _deciding_sign(value: Expr, seen: set[Expr]) -> Iterator[Tensor]:
    """Yield the inputs that must be positive for the value to be."""
    if value in seen or _is_never_negative(value):
        return
    seen.add(value)
    operands = value.operands
    if isinstance(value, Read):
        if value.tensor.body is None:
            yield value.tensor
        else:
            operands = (value.tensor.body,)
    elif isinstance(value, Binary) and value.operation == "subtract":
        operands = operands[:1]
    for operand in operands:
        yield from _deciding_sign(operand, seen)


def _is_never_negative(value: Expr) -> bool:
    if isinstance(value, Unary):
        return value.operation in ("exp", "abs")
    if not isinstance(value, Binary):
        return False
    first, second = value.operands
    if value.operation == "power":
        return second.value == 2 if isinstance(second, Const) else _source(second) is not None
    same = isinstance(first, Read) and isinstance(second, Read) and first.tensor is second.tensor
    return value.operation == "multiply" and (first is second or same)


def _index_limits(task: Task) -> dict[Tensor, int]:
    """Return the least extent that each input indexes, for the inputs that indices are computed from."""
    limits: dict[Tensor, int] = {}
    parts = walk(*(stage.body for stage in stages(task.output) if stage.body is not None))
    for atom in (atom for part in parts for index in part.indices for atom in data_indices(index)):
        direct = [read.tensor for read in walk(atom.value) if isinstance(read, Read)]
        indirect = [read.tensor for tensor in direct for stage in stages(tensor) for read in reads(stage)]
        for tensor in direct + indirect:
            if tensor.body is None:
                limits[tensor] = min(atom.extent, limits.get(tensor, atom.extent))
    return limits
