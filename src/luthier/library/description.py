"""The JSON that a library gives of itself: its schema, and how it is written and read. Other keys may be added."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from luthier.errors import ModelError, quoted
from luthier.library import abi
from luthier.library.program import (
    Branch,
    KernelFormulas,
    KernelResult,
    Loop,
    Plan,
    Program,
    SideInfo,
    SizeInfo,
    StateInfo,
    Step,
    TensorInfo,
)

_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_Threads = Annotated[int, Meta(ge=1, le=2**63 - 1)]


class _Tensor(Struct, omit_defaults=True):
    name: str
    dtype: str
    shape: Annotated[list[_Count], Meta(max_length=abi.MOST_AXES)]
    varying: tuple[Annotated[int, Meta(ge=0, lt=abi.MOST_AXES)], ...] = ()
    extents: tuple[_Count | str, ...] = ()  # if any varies: each as a number or a formula over the dims


class _Dim(Struct, omit_defaults=True):
    name: str
    min: int  # data may decide one that is negative, such as the start of a slice
    max: int
    usual: tuple[int, ...]  # one for each size class
    from_data: bool = False
    sum_of: tuple[int, ...] = ()  # in a plan: the code of the formula that it must equal


class _State(Struct):
    input: str
    output: str
    dtype: str
    shape: Annotated[list[_Count], Meta(max_length=abi.MOST_AXES)]
    growing: tuple[Annotated[int, Meta(ge=0, lt=abi.MOST_AXES)], ...]


class _PlanState(_Tensor, omit_defaults=True):
    """A state as a plan's input."""

    growing: tuple[int, ...] = ()
    in_place: bool = False


class _Kernel(Struct, omit_defaults=True):
    name: str
    summary: str
    algorithm: str
    layouts: tuple[str, ...]
    flops: _Count
    task: Annotated[int, Meta(ge=-1, le=2**63 - 1)]
    on_host: bool
    formulas: KernelFormulas | None = None
    streamed_bytes: _Count = 0
    result: KernelResult | None = None


class _PlanSummary(Struct, omit_defaults=True):
    inputs: list[_Tensor]
    outputs: list[_Tensor]
    arena_size: _Count
    scratch_size: _Count
    gpu_memory_size: _Count
    kernels: list[_Kernel]
    open_ended: bool = False
    dims: tuple[_Dim, ...] = ()
    class_limit: _Count | UnsetType = UNSET  # the greatest product of the inputs' dims that it runs
    class_dims: tuple[str, ...] = ()  # those in that product, if some are left out
    side: SideInfo | None = None
    state: tuple[_PlanState, ...] = ()


class _Core(Struct):
    brand: str
    design: _Count
    megahertz: _Count


class _Gpu(Struct, omit_defaults=True):
    api: str
    family: str
    most_threads: _Count
    shared_bytes: _Count
    image_extent: _Count
    architecture: _Count
    half: _Count = 0


class _Variant(Struct):
    name: str
    features: list[str]
    threads: _Threads
    device: str
    cores: list[_Core]
    gpu: _Gpu | None
    plans: Annotated[list[_PlanSummary], Meta(min_length=1)]


class _FleetDevice(Struct):
    device: str
    target: str
    threads: _Threads
    plan: _Count | None


class _FleetPlan(Struct):
    name: str
    target: str
    threads: _Threads
    slowdowns: list[str | float]  # for each device
    for_unknown: bool


class _Fleet(Struct):
    devices: list[_FleetDevice]
    plans: list[_FleetPlan]
    portable: _Count | None


class _Range(Struct):
    low: _Count
    high: _Count
    usual: tuple[_Count, ...]


class _GivenSizes(Struct):
    shapes: list[list[_Count | str]]
    dims: dict[str, _Range]


class _Notes(Struct):
    """The notes that Luthier reads back."""

    fleet: _Fleet | UnsetType = UNSET
    steering: dict[str, Annotated[float, Meta(gt=-(2**53), lt=2**53)]] = {}
    ranges: list[_GivenSizes] = []


class _Structure(Struct):
    operations: tuple[tuple[str, str], ...]
    uses: tuple[_Count, ...]


class _Description(Struct, omit_defaults=True):
    format: int
    platform: str
    prefix: str
    inputs: list[_Tensor]
    outputs: list[_Tensor]
    folded_inputs: tuple[str, ...]
    weight_bytes: _Count
    variants: Annotated[list[_Variant], Meta(min_length=1)]
    notes: _Notes
    # A library without weights also says what `luthier weights` needs to know.
    weights_file: str | UnsetType = UNSET
    structure: _Structure | UnsetType = UNSET
    dims: tuple[_Dim, ...] = ()
    state: tuple[_State, ...] = ()


def describe_program(program: Program, prefix: str, params_name: str | None = None) -> str:
    """Return the description as a library stores it."""
    return json.dumps(description_of(program, prefix, params_name), separators=(",", ":"), allow_nan=False)


def description_of(program: Program, prefix: str, params_name: str | None = None) -> dict[str, Any]:
    """Return the description. `params_name` is the file that holds the weights, if the library does not."""
    inputs, outputs = largest_tensors(program)
    variants = [
        _Variant(
            variant.name,
            sorted(variant.features),
            variant.threads,
            variant.device,
            [_Core(**asdict(core)) for core in variant.cores],
            _Gpu(**asdict(variant.gpu)) if variant.gpu else None,
            [_plan(plan, program.states) for plan in variant.plans],
        )
        for variant in program.variants
    ]
    description = _Description(
        abi.FORMAT_VERSION,
        program.platform,
        prefix,
        _tensors(inputs[: len(inputs) - len(program.states)]),
        _tensors(outputs[: len(outputs) - len(program.states)]),
        program.folded_inputs,
        sum(weight.nbytes for weight in program.weights),
        variants,
        _Notes(),
        params_name or UNSET,
        _Structure(program.structure.operations, program.structure.uses) if params_name else UNSET,
        state=tuple(
            _State(state.input, state.output, dtype_name(tensor), list(state.shape), state.growing)
            for state, tensor in zip(program.states, inputs[len(inputs) - len(program.states) :], strict=True)
        ),
    )
    sizes = [size for plan in program.variants[0].plans for size in plan.sizes]
    dims = describe_dims(sizes, program.notes.get("ranges", ()))
    return {**msgspec.to_builtins(description), "notes": dict(program.notes), **({"dims": dims} if dims else {})}


def read_description(stored: bytes) -> dict[str, Any]:
    """Return all its keys, known or not. Raises ValueError unless Luthier could have written it."""
    try:
        # Unlike msgspec, json takes the halves of surrogate pairs that stand for odd bytes in a file's name.
        fields: dict[str, Any] = json.loads(stored, parse_float=_finite, parse_constant=_finite)
        description = msgspec.convert(fields, _Description)
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(error) from None
    if not (_has_possible_values(description) and _is_consistent(description)):
        raise ValueError("its fields contradict each other")
    return fields


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError("a number is not finite")
    return value


def _has_possible_values(description: _Description) -> bool:
    plans = [plan for variant in description.variants for plan in variant.plans]
    for tensor in (tensor for plan in plans for tensor in (*plan.inputs, *plan.outputs, *plan.state)):
        if tensor.dtype not in abi.DTYPE_NAMES.values() or math.prod(filter(None, tensor.shape)) >= 2**31:
            return False
    name = description.weights_file
    is_file_name = name is UNSET or (name not in ("", ".") and "/" not in name and "\0" not in name)
    return is_file_name and (description.platform + description.prefix).isprintable()


def _is_consistent(description: _Description) -> bool:
    """Return whether all plans have the library's inputs and outputs, and a fleet's table a cell for each device."""
    plans = [plan for variant in description.variants for plan in variant.plans]
    for role in ("inputs", "outputs"):
        largest, by_plan = getattr(description, role), [getattr(plan, role) for plan in plans]
        if any([tensor.name for tensor in tensors] != [tensor.name for tensor in largest] for tensors in by_plan):
            return False
        if any(tensor not in forms for tensor, *forms in zip(largest, *by_plan, strict=True)):
            return False
    states = [(state.input, state.dtype, len(state.shape)) for state in description.state]
    if any([(tensor.name, tensor.dtype, len(tensor.shape)) for tensor in plan.state] != states for plan in plans):
        return False
    if any(axis >= len(state.shape) for state in description.state for axis in state.growing):
        return False
    if not all(map(_has_consistent_dims, plans)):
        return False
    singles = {tensor.name for tensor in description.inputs if math.prod(tensor.shape) == 1}
    switches = {plan.side.switch if plan.side else None for plan in plans}
    if len(switches) > 1 or not switches <= {None, *singles}:
        return False
    for given in description.notes.ranges:
        names = {extent for shape in given.shapes for extent in shape if isinstance(extent, str)}
        is_ordered = all(dim.low <= dim.high < 2**31 for dim in given.dims.values())
        if len(given.shapes) != len(description.inputs) + len(states) or names - given.dims.keys() or not is_ordered:
            return False
    fleet = description.notes.fleet
    return fleet is UNSET or all(len(plan.slowdowns) == len(fleet.devices) for plan in fleet.plans)


def _has_consistent_dims(plan: _PlanSummary) -> bool:
    """Return whether usual sizes lie in their ranges, and each of the inputs' extents is bounded by its shape."""
    bounds: dict[int | str, int] = {dim.name: dim.max for dim in plan.dims}
    return (
        all(len(dim.usual) == 1 and dim.min <= dim.usual[0] <= dim.max for dim in plan.dims)
        and all(len(tensor.extents) in (0, len(tensor.shape)) for tensor in plan.outputs)
        and all(
            [bounds.get(extent, extent) for extent in tensor.extents] in ([], tensor.shape)
            for tensor in (*plan.inputs, *plan.state)
        )
    )


def largest_tensors(program: Program) -> tuple[list[TensorInfo], list[TensorInfo]]:
    """Return each input and each output, as it is in the plan where it has the most elements."""
    plans = [plan for variant in program.variants for plan in variant.plans]

    def largest(by_plan: Iterable[tuple[TensorInfo, ...]]) -> list[TensorInfo]:
        return [max(forms, key=lambda tensor: math.prod(tensor.shape)) for forms in zip(*by_plan, strict=True)]

    return largest(plan.inputs for plan in plans), largest(plan.outputs for plan in plans)


def dtype_name(tensor: TensorInfo) -> str:
    if tensor.dtype not in abi.DTYPE_NAMES:
        raise ModelError(
            f"{quoted(tensor.name)} has ONNX type {tensor.dtype}, which an input or output of a library cannot have",
            f"cast it in the model to one of {', '.join(abi.DTYPE_NAMES.values())}",
        )
    return abi.DTYPE_NAMES[tensor.dtype]


def describe_dims(sizes: Sequence[SizeInfo], ranges: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return each dimension's whole range. Plans may share one out, or know two that must be equal by one name."""
    spans = [(name, x["low"], x["high"]) for given in ranges for name, x in given["dims"].items()]
    spans += [(size.name, size.low, size.high) for size in sizes]
    dims = (
        _Dim(
            name,
            min(low for other, low, _ in spans if other == name),
            max(high for other, _, high in spans if other == name),
            tuple(dict.fromkeys(size.usual for size in sizes if size.name == name)),
            any(size.from_data for size in sizes if size.name == name),
        )
        for name in dict.fromkeys(name for name, _, _ in spans)
    )
    return list(map(msgspec.to_builtins, dims))


def _plan(plan: Plan, states: Sequence[StateInfo]) -> _PlanSummary:
    inputs, fed = _tensors(plan.inputs), len(plan.inputs) - len(states)
    counts_all = set(plan.class_sizes) in (set(), {size.name for size in plan.sizes if not size.from_data})
    return _PlanSummary(
        inputs[:fed],
        _tensors(plan.outputs[: len(plan.outputs) - len(states)]),
        int(plan.arena_size),
        int(plan.scratch_size),
        int(plan.gpu_arena_size + sum(image.size for image in plan.images)),
        [_Kernel(**vars(kernel)) for kernel in plan.kernels],
        any(map(_is_open_ended, plan.steps)),
        tuple(
            _Dim(size.name, size.low, size.high, (size.usual,), size.from_data, size.sum_of.code if size.sum_of else ())
            for size in plan.sizes
        ),
        plan.class_limit.code[1] if plan.class_limit else UNSET,  # the constant from which it subtracts that product
        () if counts_all else plan.class_sizes,
        plan.side,
        tuple(
            _PlanState(**msgspec.structs.asdict(tensor), growing=state.growing, in_place=not swaps)
            for tensor, state, swaps in zip(inputs[fed:], states, plan.swaps, strict=True)
        ),
    )


def _is_open_ended(step: Step) -> bool:
    """Return whether the step is or holds a loop that data ends."""
    if isinstance(step, Loop):
        return not step.is_counted or any(map(_is_open_ended, step.body))
    return isinstance(step, Branch) and any(map(_is_open_ended, (*step.then, *step.otherwise)))


def _extents(tensor: TensorInfo) -> tuple[int | str, ...]:
    texts = {axis: formula.text for axis, formula in tensor.formulas.items()}
    return tuple(texts.get(axis, int(extent)) for axis, extent in enumerate(tensor.shape)) if texts else ()


def _tensors(tensors: Iterable[TensorInfo]) -> list[_Tensor]:
    return [
        _Tensor(tensor.name, dtype_name(tensor), list(map(int, tensor.shape)), tensor.varying, _extents(tensor))
        for tensor in tensors
    ]
