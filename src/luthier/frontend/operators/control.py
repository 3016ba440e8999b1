"""If, Loop and Scan. What shapes and constants decide is folded, and what data decides is compiled."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from luthier.frontend.builder import ImportBuilder
from luthier.frontend.calls import NodeCall, checked_axis, converts
from luthier.frontend.lists.branches import Rebuild, Unlike, as_tensors
from luthier.frontend.lists.values import require_tensors
from luthier.frontend.operators.iteration import Iteration, backwards, failing, iterate, pick, repeat
from luthier.frontend.refusals import NotKnown, Refusal, Unbuildable, Unsupported
from luthier.graph.control import Body, branch
from luthier.graph.nodes import Value
from luthier.ir.extents import Undecided, extent_of, fewest, most, sizes_in
from luthier.ir.index import Index, Size
from luthier.ir.types import BOOL, INT64

_NO_LIMIT = 2**63 - 1
_SIDES = ("then", "else")


@converts("If")
def if_(call: NodeCall) -> Sequence[Value]:
    condition, graphs = call.reshape(call.inputs[0], ()), [call.attributes[f"{key}_branch"] for key in _SIDES]
    if {len(graph.outputs) for graph in graphs} != {call.outputs}:
        raise ValueError(f"its branches do not both have {call.outputs} outputs")
    if condition.constant is not None:
        return list(graphs[not condition.constant](call.builder, []))
    arms = [replace(call, builder=ImportBuilder(call.builder)) for _ in graphs]
    results, rebuilds = _convert_arms(call, arms, graphs, condition)
    count = len(results[0])
    sizes = [size for number in range(count) for size in _agree(call, arms, results, number, condition)]
    then, otherwise = (Body(arm.builder, values) for arm, values in zip(arms, results, strict=True))
    merged = branch(call.builder, call.name, condition, then, otherwise) if count else []
    for size, scalar in zip(sizes, merged[count:], strict=True):
        call.builder.set_size(size, scalar, call.name)  # again, so that what is required of it is checked from here on
    tensors = iter(merged)
    return [rebuild(tensors) for rebuild in rebuilds]


def _convert_arms(
    call: NodeCall, arms: Sequence[NodeCall], graphs: Sequence[Any], condition: Value
) -> tuple[list[list[Value]], list[Rebuild]]:
    """Return both branches' tensors, and how to make each result from those.

    A branch that cannot be built gets a `fail` for each tensor of the other.
    """
    results: dict[int, list[Value]] = {}
    errors: dict[int, Unbuildable] = {}
    outer = set(arms[0].builder.table.sizes)
    for side, (arm, graph) in enumerate(zip(arms, graphs, strict=True)):
        try:
            results[side] = graph(arm.builder, [])
        except Unbuildable as error:
            errors[side] = error
    if not results:
        causes = "; ".join(dict.fromkeys(error.message for error in errors.values()))
        raise Refusal(f"neither branch can be built: {causes}", str(errors[0].hint))
    try:
        forms = [as_tensors(call, arms, {side: results[side][n] for side in results}) for n in range(call.outputs)]
    except Unlike as error:
        raise _undecided(call, condition, str(error)) from None
    results = {side: [tensor for tensors, _ in forms for tensor in tensors[side]] for side in results}
    for side, cause in errors.items():
        if not results[1 - side]:  # then nothing could carry the failure
            raise cause
        shapes = (tuple(x if sizes_in(x) <= outer else most(x) for x in value.shape) for value in results[1 - side])
        models = [Value(value.name, shape, value.dtype) for value, shape in zip(results[1 - side], shapes, strict=True)]
        results[side] = failing(arms[side], condition, models, f"{_SIDES[side]} branch", cause)
    return [results[0], results[1]], [rebuild for _, rebuild in forms]


def _undecided(call: NodeCall, condition: Value, results: str) -> ValueError:
    """Return the error for branches whose results cannot be merged."""
    if (decided := call.builder.numbers(condition)) is not None:
        return Undecided(Index.of(decided.item()), Index.of(decided.item() - 1))
    return NotKnown(f"data decides its branch, and they give {results}", condition)


def _agree(
    call: NodeCall, arms: Sequence[NodeCall], results: Sequence[list[Value]], number: int, condition: Value
) -> list[Size]:
    """Give one result the same shape in both branches. Return the sizes that this takes, and append them as results."""
    first, second = (values[number] for values in results)
    if first.dtype != second.dtype:
        raise ValueError(f"its branches give the types {first.dtype} and {second.dtype}")
    decided = call.builder.numbers(condition)
    if len(first.shape) != len(second.shape):
        raise _undecided(call, condition, f"the shapes {list(first.shape)} and {list(second.shape)}")
    sizes, shape = [], list(first.shape)
    for axis, pair in enumerate(zip(first.shape, second.shape, strict=True)):
        if pair[0] == pair[1]:
            continue
        if decided is not None and not any(size.from_data for size in sizes_in(pair)):
            shape[axis] = pair[1] + decided.item() * (pair[0] - pair[1])
            continue
        low, high = max(min(map(fewest, pair)), 0), max(map(most, pair))
        sizes.append(call.builder.table.add(call.size_name(f"result{number}_axis", axis), low, high))
        shape[axis] = extent_of(sizes[-1])
        for arm, values, extent in zip(arms, results, pair, strict=True):
            values.append(arm.constant(extent, INT64))
            arm.builder.set_size(sizes[-1], values[-1], call.name)
    for arm, values in zip(arms, results, strict=True):
        value = values[number] if values[number].size else arm.filled(shape, 0, first.dtype)
        for axis, extent in enumerate(shape):
            # Nothing is stretched in a run. Unlike a slice, this is also valid at the other branch's sizes.
            value = value if value.shape[axis] == extent else arm.apply("stretch", value, axis=axis, extent=extent)
        values[number] = value
    return sizes


@converts("Loop")
def loop(call: NodeCall) -> Sequence[Value]:
    graph, state = call.attributes["body"], list(filter(None, call.operands[2:]))
    if len(graph.outputs) != call.outputs + 1 or call.outputs < len(state):
        raise ValueError(f"its body has {len(graph.outputs)} outputs, which do not fit its own {call.outputs}")
    limit = call.reshape(call.optional(0) or call.constant(_NO_LIMIT, INT64), ())
    condition = call.reshape(call.optional(1) or call.constant(True, BOOL), ())

    def step(inner: NodeCall, number: Value, values: Sequence[Value]) -> Iteration:
        goes_on, *results = graph(inner.builder, [number, inner.constant(True, BOOL), *values])
        require_tensors([goes_on, *results[len(state) :]], "its condition or a scan output")
        return Iteration(results[: len(state)], results[len(state) :], inner.reshape(inner.cast(goes_on, BOOL), ()))

    done = iterate(call, limit, condition, state, step)
    return [*done.state, *done.pieces]


@converts("Scan")
def scan(call: NodeCall) -> Sequence[Value]:
    if call.opset >= 9:
        return _scan(call, call.inputs)
    if call.optional(0):
        raise Unsupported("sequence_lens")
    # Until then every tensor had a batch axis in front.
    one = replace(call, attributes={**call.attributes, "scan_input_directions": call.attributes.get("directions")})

    def step(inner: NodeCall, number: Value, _: Sequence[Value]) -> Iteration:
        inputs = [pick(inner, value, number, 0) for value in call.inputs]
        return Iteration([], _scan(replace(one, builder=inner.builder), inputs))

    return repeat(call, _length(call, call.inputs, [0] * len(call.inputs)), [], step).pieces


def _length(call: NodeCall, values: Sequence[Value], axes: Sequence[int]) -> int:
    first, *others = (value.shape[checked_axis(a, len(value.shape))] for value, a in zip(values, axes, strict=True))
    for other in others:
        call.require_equal(first, other, f"the inputs that it scans have the lengths {[first, other]}")
    return first


def _scan(call: NodeCall, inputs: Sequence[Value]) -> list[Value]:
    graph, carried = call.attributes["body"], len(inputs) - call.attributes["num_scan_inputs"]
    if not 0 <= carried < len(inputs) or len(graph.outputs) != call.outputs or call.outputs < carried:
        raise ValueError("its inputs, its outputs and those of its body do not fit each other")

    def arranged(side: str, values: Sequence[Value]) -> list[tuple[Value, int, int]]:
        axes, directions = (
            call.attributes.get(f"scan_{side}_{key}") or [0] * len(values) for key in ("axes", "directions")
        )
        if {len(axes), len(directions)} != {len(values)}:
            raise ValueError(f"it needs an axis and a direction for each of {len(values)} scanned {side}s")
        return [(x, checked_axis(a, len(x.shape)), d) for x, a, d in zip(values, axes, directions, strict=True)]

    sources = [(backwards(call, x, axis) if back else x, axis) for x, axis, back in arranged("input", inputs[carried:])]

    def step(inner: NodeCall, number: Value, state: Sequence[Value]) -> Iteration:
        results = graph(inner.builder, [*state, *(pick(inner, x, number, axis) for x, axis in sources)])
        require_tensors(results, "a result of its body")
        return Iteration(results[:carried], results[carried:])

    done = repeat(call, _length(call, [x for x, _ in sources], [axis for _, axis in sources]), inputs[:carried], step)
    stacks = [
        call.transpose(backwards(call, x, 0) if back else x, (*range(1, axis + 1), 0, *range(axis + 1, len(x.shape))))
        for x, axis, back in arranged("output", done.pieces)
    ]
    return [*done.state, *stacks]
