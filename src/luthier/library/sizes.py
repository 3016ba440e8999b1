"""What a library's description says of the sizes that it takes."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any

from numpy.typing import NDArray

from luthier.library.program import Operation

Entry = Mapping[str, Any]
Shapes = Mapping[str, Sequence[int]]
_BINARY: dict[int, Callable[[int, int], int]] = {
    Operation.MULTIPLY: operator.mul,
    Operation.DIVIDE: lambda dividend, divisor: dividend // divisor if divisor else 0,
    Operation.MODULO: lambda dividend, divisor: dividend % divisor if divisor else 0,
    Operation.LEAST: min,
    Operation.GREATEST: max,
}


def extents_of(tensor: Entry) -> Sequence[int | str]:
    """Return a tensor's shape, with a formula over the dimensions in place of each extent that varies."""
    return tensor.get("extents") or tensor["shape"]  # type: ignore[no-any-return]


def inputs_and_state(plan: Entry) -> list[Entry]:
    return [*plan["inputs"], *plan.get("state", ())]


def usual_shapes(plan: Entry) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the inputs and the state that a plan was scheduled for."""
    usual = {dim["name"]: dim["usual"][0] for dim in plan.get("dims", ())}
    return {tensor["name"]: tuple(usual.get(x, x) for x in extents_of(tensor)) for tensor in inputs_and_state(plan)}


def axis_ranges(plans: Sequence[Entry], number: int) -> tuple[tuple[int, int], ...]:
    """Return the least and the greatest extent that any plan takes on each axis of an input."""
    spans = []
    for plan in plans:
        ranges = {dim["name"]: (dim["min"], dim["max"]) for dim in plan.get("dims", ())}
        spans.append([ranges.get(extent, (extent, extent)) for extent in extents_of(inputs_and_state(plan)[number])])
    return tuple((min(low for low, _ in axis), max(high for _, high in axis)) for axis in zip(*spans, strict=False))


def switch_of(variant: Entry) -> str | None:
    """Return the name of the input whose value chooses among the plans, if one does."""
    return next(iter(side_values(variant["plans"][0])), None)


def side_values(plan: Entry) -> dict[str, bool]:
    """Return the value that the switch has in this plan's runs, if there is a switch."""
    return {plan["side"]["switch"]: plan["side"]["value"]} if "side" in plan else {}


def ignored_by(plan: Entry) -> Sequence[str]:
    """Return the inputs that may have any shape, because only the other side reads them."""
    return plan["side"]["ignored"] if "side" in plan else ()


def plan_for(variant: Entry, arrays: Mapping[str, NDArray[Any]]) -> Entry | None:
    """Return the plan that runs these inputs. runtime/c/core/sizes.c chooses in the same way."""
    shapes = {name: array.shape for name, array in arrays.items()}

    def is_on_side(plan: Entry) -> bool:
        return all(name in arrays and arrays[name].any() == value for name, value in side_values(plan).items())

    return next((plan for plan in variant["plans"] if is_on_side(plan) and _takes(plan, shapes)), None)


def with_fresh_state(plan: Entry, shapes: Shapes) -> Shapes:
    """Return the shapes with those that the state has in a first run, unless they are there."""
    sizes = {dim["name"]: dim["max"] for dim in plan.get("dims", ())} | _given(plan["inputs"], shapes)
    fresh = {
        state["name"]: [
            0 if n in state.get("growing", ()) else sizes.get(x, x) for n, x in enumerate(extents_of(state))
        ]
        for state in plan.get("state", ())
    }
    return {**fresh, **shapes}


def summed_sizes(plan: Entry, shapes: Shapes) -> dict[str, int]:
    """Return the sizes that follow from the others, as a mask's length does."""
    given = _given(inputs_and_state(plan), shapes)
    sizes = [given.get(dim["name"]) for dim in plan.get("dims", ())]
    return {dim["name"]: _evaluate(iter(dim["sum_of"]), sizes) or 0 for dim in plan.get("dims", ()) if "sum_of" in dim}


def class_dims(plan: Entry) -> Sequence[str]:
    """Return the dimensions whose product picks the size class."""
    return plan.get("class_dims") or [dim["name"] for dim in plan["dims"] if not dim.get("from_data")]


def _given(tensors: Sequence[Entry], shapes: Shapes) -> dict[str, int]:
    axes = (axis for x in tensors for axis in zip(extents_of(x), shapes.get(x["name"], ()), strict=False))
    return {extent: size for extent, size in axes if isinstance(extent, str)}


def _takes(plan: Entry, shapes: Shapes) -> bool:
    dims, sizes = {dim["name"]: dim for dim in plan.get("dims", ())}, dict[str, int]()
    shapes = with_fresh_state(plan, shapes)
    for tensor in inputs_and_state(plan):
        if tensor["name"] in ignored_by(plan):
            continue
        shape = shapes.get(tensor["name"])
        if shape is None or len(shape) != len(tensor["shape"]):
            return False
        for extent, given in zip(extents_of(tensor), shape, strict=True):
            if given != (sizes.setdefault(extent, given) if isinstance(extent, str) else extent):
                return False
    is_in_range = all(dims[name]["min"] <= size <= dims[name]["max"] for name, size in sizes.items())
    if not is_in_range or "class_limit" not in plan:
        return is_in_range
    return bool(prod(sizes.get(name, 1) for name in class_dims(plan)) <= plan["class_limit"])


def kernels_at(plan: Entry, shapes: Shapes) -> list[Entry]:
    """Return the plan's kernels with the summaries and operation counts that they have for inputs of these shapes.

    Where data decides, an extent is "?" and the count is 0.
    """
    given = _given(inputs_and_state(plan), with_fresh_state(plan, shapes))
    sizes = [given.get(dim["name"]) for dim in plan.get("dims", ())]

    def text(shape: Sequence[Sequence[int]]) -> str:
        extents = (_evaluate(iter(code), sizes) for code in shape)
        return "x".join("?" if extent is None else str(extent) for extent in extents) or "scalar"

    kernels: list[Entry] = []
    for kernel in map(dict, plan["kernels"]):
        kernel.pop("result", None)
        if formulas := kernel.pop("formulas", None):
            operators = kernel["summary"].rsplit(" ", 3)[0]
            kernel["summary"] = f"{operators} {text(formulas['source'])} -> {text(formulas['result'])}"
            kernel["flops"] = _evaluate(iter(formulas["flops"]), sizes) or 0
        kernels.append(kernel)
    return kernels


def worked_out(amount: int | Sequence[int], sizes: Sequence[int]) -> int:
    """Return a number, or the value of a formula's code."""
    return amount if isinstance(amount, int) else _evaluate(iter(amount), sizes) or 0


def _evaluate(code: Iterator[int], sizes: Sequence[int | None]) -> int | None:
    """Consume one formula, and return its value, or None if it needs a size that is not known."""
    operation = next(code)
    if operation == Operation.SIZE:
        return sizes[next(code)]
    if operation == Operation.SUM:
        constant, count = next(code), next(code)
        terms = [(next(code), _evaluate(code, sizes)) for _ in range(count)]
        known = [weight * value for weight, value in terms if value is not None]
        return constant + sum(known) if len(known) == count else None
    first, second = _evaluate(code, sizes), _evaluate(code, sizes)
    return None if first is None or second is None else _BINARY[operation](first, second)
