"""Gives every tensor a view of some storage, so that as little as possible is copied."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod

from luthier.graph.actions import Action, Branching, Launch, Looping, Place, Placement, Storage, StorageKind
from luthier.graph.aliasing import is_squeeze, squeezed, view_through
from luthier.graph.control import result_values
from luthier.graph.layouts import PLAIN, Halo, Layout, View
from luthier.graph.nodes import STREAM, Graph, Node, State, Transposed, Value
from luthier.graph.tasks import Group, conversion_task
from luthier.ir.extents import Requirement, sizes_in

# A value in one layout.
Form = tuple[Value, Layout]


@dataclass(frozen=True, eq=False)
class ScheduledGroup:
    """A group with the layouts and halos of its chosen schedule."""

    group: Group
    layouts: tuple[Layout, ...]
    halos: Mapping[int, Halo] = field(default_factory=dict)
    free: bool = False  # a view or a concatenation


@dataclass(frozen=True, eq=False)
class _Operation:
    inputs: tuple[Form, ...]
    output: Form
    scheduled: ScheduledGroup | None = None  # a step with neither this nor a node is a conversion
    control: Node | None = None

    @property
    def kind(self) -> str:
        return self.scheduled.group.nodes[0].kind if self.scheduled and self.scheduled.free else "kernel"


def place(graph: Graph, groups: Sequence[ScheduledGroup]) -> Placement:
    inputs = [_alone("input", (value, PLAIN), number=number) for number, value in enumerate(graph.inputs)]
    outputs = [_alone("output", (value, PLAIN), number=number) for number, value in enumerate(graph.outputs.values())]
    by_last_node = {scheduled.group.nodes[-1]: scheduled for scheduled in groups}
    appended, overwritten, swaps = graph.appended, graph.overwritten, []
    layouts = {scheduled.group.output: scheduled.layouts for scheduled in groups if scheduled.free}
    for number, (state, (old, new)) in enumerate(
        zip(graph.states, graph.state_values, strict=True), -len(graph.states)
    ):
        inputs[number], outputs[number] = (_at_capacity(end, state) for end in (inputs[number], outputs[number]))
        in_place = new is old or old in overwritten or (old in appended and set(layouts.get(new, ())) == {PLAIN})
        if in_place:
            outputs[number] = Place(inputs[number].storage, outputs[number].view)
        swaps.append(not in_place)
    return Placement(_actions(graph, by_last_node, inputs, outputs), tuple(swaps))


def _at_capacity(dense: Place, state: State) -> Place:
    """Return the place with the strides of the state's largest shape, so that rows never move as it grows."""
    storage = replace(dense.storage, size=prod(state.capacity) * dense.storage.value.dtype.bytes)
    return Place(storage, replace(dense.view, strides=View.dense(state.capacity).strides))


def _actions(
    graph: Graph, groups: Mapping[Node, ScheduledGroup], inputs: Sequence[Place], outputs: Sequence[Place]
) -> list[Action]:
    steps = _with_conversions(graph, groups)
    places: dict[Form, Place] = {(value, PLAIN): place for value, place in zip(graph.inputs, inputs, strict=True)}
    places[STREAM, PLAIN] = _alone("stream", (STREAM, PLAIN))
    for value in (*(value for step in steps for value, _ in step.inputs), *graph.outputs.values()):
        if value.constant is not None and (value, PLAIN) not in places:
            places[value, PLAIN] = _constant(value)
    for value in (node.output for node in graph.nodes if node.output.formula):
        places[value, PLAIN] = _alone("generated", (value, PLAIN))
    setters = {node.output: node.attributes["number"] for node in graph.nodes if node.operator == "set_size"}
    places |= {(value, PLAIN): _alone("size", (value, PLAIN), number=number) for value, number in setters.items()}
    tokens = {node.output: _in_arena(result_values(node)) for node in graph.nodes if node.bodies}
    for node in (node for node in graph.nodes if node.operator == "result"):
        places[node.output, PLAIN] = tokens[node.inputs[0]][node.attributes["number"]]
    results = list(zip(graph.outputs.values(), outputs, strict=True))
    # An output that extends its input comes first, since anywhere else the input would be copied.
    for value, result in sorted(results, key=lambda pair: pair[1].storage.kind != "input"):
        places.setdefault((value, PLAIN), result)
    _place_within_consumers(steps, places)
    halos = _halos(steps)
    checks = _checks(graph, setters.values())
    actions: list[Action] = [*checks[None]]
    for step in steps:
        if step.control:
            sources = [places[form] for form in step.inputs]
            actions += _control(step.control, groups, sources, tokens[step.control.output], graph)
        else:
            actions += _launches(step, places, halos.get(step.output, ()))
        if step.output[0] in setters:
            actions += checks[setters[step.output[0]]]
    for value, result in results:
        actions += _copy(value, places[value, PLAIN], result)
    # A copy is scheduled at the usual sizes, as groups are.
    return [replace(x, task=x.ranged.at(graph.usual)) if isinstance(x, Launch) and not x.group else x for x in actions]


def _checks(graph: Graph, set_here: Collection[int]) -> dict[int | None, list[Requirement]]:
    """Return the requirements by the number of the last size that they wait for, or None if they wait for none."""
    checks: dict[int | None, list[Requirement]] = defaultdict(list)
    for requirement in graph.requirements:
        awaited = (size.number for size in requirement.condition.sizes if size.number in set_here)
        checks[max(awaited, default=None)].append(requirement)
    return checks


def _control(
    node: Node, groups: Mapping[Node, ScheduledGroup], sources: Sequence[Place], results: Sequence[Place], graph: Graph
) -> list[Action]:
    if node.operator == "branch":
        then, otherwise = (_actions(body, groups, sources[1:], results) for body in node.bodies)
        return [Branching(sources[0], then, otherwise)]
    (body,), end = node.bodies, 1 + node.attributes["carried"]
    counter, state, stacks = results[0], results[1:end], results[end:]
    starts = zip(node.inputs[1:end], sources[1:end], state, strict=True)
    # The body may read its old state after it has written the new one, so that goes elsewhere first.
    made = _in_arena(list(body.outputs.values()))
    limit = node.inputs[0]
    is_known = limit.is_fixed or any(
        other.output is limit and other.operator == "plus_extents" for other in graph.nodes
    )
    looping = Looping(
        counter,
        sources[0],
        state[0] if node.attributes["conditional"] else None,
        _actions(body, groups, [counter, *state, *sources[end:]], made),
        list(zip(made, state, strict=False)),
        list(zip(made[len(state) :], stacks, strict=True)),
        is_known and not node.attributes["conditional"],
    )
    return [*(launch for start in starts for launch in _copy(*start)), looping]


def _alone(kind: StorageKind, form: Form, halo: Halo = (), number: int = 0) -> Place:
    value, layout = form
    view = View.dense(value.shape, layout, halo)
    return Place(Storage(kind, value, view.span * view.element(value.dtype).bytes, number), view)


def _constant(value: Value) -> Place:
    if not isinstance(value, Transposed):
        return _alone("constant", (value, PLAIN))
    return replace(_constant(value.source), view=View(value.shape, PLAIN, (1, value.shape[0])))


def _in_arena(values: Sequence[Value]) -> list[Place]:
    return [_alone("arena", (value, PLAIN)) for value in values]


def _with_conversions(graph: Graph, groups: Mapping[Node, ScheduledGroup]) -> list[_Operation]:
    made: dict[Value, list[Layout]] = {}
    steps = []

    def need(value: Value, layout: Layout) -> Form:
        layouts = made.setdefault(value, [PLAIN])
        if layout not in layouts:
            steps.append(_Operation(((value, layouts[0]),), (value, layout)))
            layouts.append(layout)
        return value, layout

    for node in graph.nodes:
        if node.bodies:
            steps.append(
                _Operation(tuple(need(value, PLAIN) for value in node.inputs), (node.output, PLAIN), control=node)
            )
        elif scheduled := groups.get(node):
            inputs = tuple(need(*form) for form in zip(scheduled.group.inputs, scheduled.layouts, strict=False))
            steps.append(_Operation(inputs, (node.output, scheduled.layouts[-1]), scheduled))
            made[node.output] = [scheduled.layouts[-1]]
    for value in graph.outputs.values():
        need(value, PLAIN)
    return steps


def _parts(step: _Operation, whole: Place) -> list[tuple[Form, Place]]:
    """Return the place of each input of a concatenation within its result."""
    assert step.scheduled
    (definition,) = step.scheduled.group.task.steps
    axis, starts, parts = definition.attributes["axis"], [0] * len(whole.view.shape), []
    for number in definition.inputs:
        form = step.inputs[number]
        parts.append((form, Place(whole.storage, whole.view.part(tuple(starts), form[0].shape))))
        starts[axis] += form[0].shape[axis]
    return parts


def _place_within_consumers(steps: Sequence[_Operation], places: dict[Form, Place]) -> None:
    """Working backwards, let producers write straight into the concatenation or model output that they feed."""
    for step in reversed(steps):
        if step.kind == "concat":
            for form, part in _parts(step, places.setdefault(step.output, _alone("arena", step.output))):
                if _is_known_in_time(part.view):
                    places.setdefault(form, part)
        elif step.kind == "view" and step.output in places and step.scheduled:
            ((value, layout),), result = step.inputs, places[step.output]
            if value.size == step.output[0].size and result.view.is_dense:
                source = replace(View.dense(value.shape, layout), offset=result.view.offset)
            elif is_squeeze(step.scheduled.group.ranged):
                source = squeezed(result.view, value.shape, layout)
            else:
                continue
            if _is_known_in_time(source) and _is_viewed(step, Place(result.storage, source), result):
                places.setdefault((value, layout), Place(result.storage, source))


def _is_known_in_time(view: View) -> bool:
    """Whether the view can be written with no size that data decides only later."""
    return not any(size.from_data for size in sizes_in((view.strides, view.offset)) - sizes_in(view.shape))


def _is_viewed(step: _Operation, source: Place, result: Place) -> bool:
    """Whether the source, seen through the view, already lies at the result's place, so that nothing is copied."""
    assert step.scheduled
    seen = view_through(step.scheduled.group.ranged, source.view, result.view.layout)
    at = [axis.index for axis in step.scheduled.group.ranged.output.axes]
    return source.storage is result.storage and seen is not None and seen.address(at) == result.view.address(at)


def _halos(steps: Sequence[_Operation]) -> dict[Form, Halo]:
    """Return the widest halo that any consumer wants. Inputs of views get none, as it would force a copy."""
    halos: dict[Form, Halo] = {}
    for step in steps:
        for number, halo in step.scheduled.halos.items() if step.scheduled else ():
            so_far = halos.get(step.inputs[number], halo)
            halos[step.inputs[number]] = tuple(
                (max(a, c), max(b, d)) for (a, b), (c, d) in zip(halo, so_far, strict=True)
            )
    viewed = {step.inputs[0] for step in steps if step.kind == "view"}
    return {form: halo for form, halo in halos.items() if form not in viewed}


def _launches(step: _Operation, places: dict[Form, Place], halo: Halo) -> list[Launch]:
    sources = [places[form] for form in step.inputs]
    if step.kind == "concat":
        parts = _parts(step, places[step.output])
        return [launch for form, part in parts for launch in _copy(form[0], places[form], part)]
    if step.kind == "view" and step.scheduled:
        if step.output in places:
            if _is_viewed(step, sources[0], places[step.output]):
                return []
        elif view := view_through(step.scheduled.group.ranged, sources[0].view, step.output[1]):
            places[step.output] = Place(sources[0].storage, view)
            return []
    result = places.setdefault(step.output, _alone("arena", step.output, halo))
    if step.scheduled is None:
        return _copy(step.output[0], sources[0], result)
    group = step.scheduled.group
    ranged = group.ranged
    if (first := ranged.steps[0]).operator == "write_rows" and _start_together(sources[0], result):
        ranged = replace(ranged, steps=(replace(first, attributes={**first.attributes, "in_place": True}),))
    return [Launch(group.name, group.task, ranged, (*sources, result), group)]


def _start_together(first: Place, second: Place) -> bool:
    """Whether both begin at one address. The parts of a concatenation share a storage, and do not."""
    return first.storage is second.storage and first.view.offset == second.view.offset


def _copy(value: Value, source: Place, destination: Place) -> list[Launch]:
    if source == destination or value.size == 0:
        return []
    task = conversion_task(value.shape, value.dtype)
    return [Launch(value.name, task, task, (source, destination))]
