"""Gives every tensor a view of some storage, so that as little as possible is copied."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from luthier.graph.aliasing import view_through
from luthier.graph.layouts import PLAIN, Halo, Layout, View
from luthier.graph.nodes import Graph, Value
from luthier.graph.tasks import Group, Task, conversion_task

# A value in one layout.
Form = tuple[Value, Layout]


@dataclass(frozen=True, eq=False)
class Storage:
    kind: Literal["input", "output", "constant", "arena"]
    value: Value  # the one that fills it
    size: int  # bytes
    number: int = 0  # of the model's input or output


@dataclass(frozen=True)
class Place:
    storage: Storage
    view: View


@dataclass(frozen=True, eq=False)
class Request:
    """A group with the layouts and halos that its schedule wants."""

    group: Group
    layouts: tuple[Layout, ...]
    halos: Mapping[int, Halo] = field(default_factory=dict)
    free: bool = False  # a view or a concatenation


@dataclass(frozen=True)
class Launch:
    """A kernel to run: a group's, or a copy from one place to another."""

    name: str
    task: Task
    places: tuple[Place, ...]  # inputs, then the result
    group: Group | None = None


@dataclass(frozen=True, eq=False)
class _Step:
    inputs: tuple[Form, ...]
    output: Form
    request: Request | None  # None for a conversion

    @property
    def kind(self) -> str:
        return self.request.group.nodes[0].kind if self.request and self.request.free else "kernel"


def place(graph: Graph, requests: Sequence[Request]) -> list[Launch]:
    steps = _with_conversions(graph, requests)
    places: dict[Form, Place] = {}
    for number, value in enumerate(graph.inputs):
        places[value, PLAIN] = _alone("input", (value, PLAIN), number=number)
    for value in (*(value for step in steps for value, _ in step.inputs), *graph.outputs.values()):
        if value.constant is not None and (value, PLAIN) not in places:
            places[value, PLAIN] = _alone("constant", (value, PLAIN))
    results = [_alone("output", (value, PLAIN), number=number) for number, value in enumerate(graph.outputs.values())]
    for result in results:
        places.setdefault((result.storage.value, PLAIN), result)
    _place_within_consumers(steps, places)
    halos = _halos(steps)
    launches = []
    for step in steps:
        launches += _launches(step, places, halos.get(step.output, ()))
    for result in results:
        launches += _copy(result.storage.value, places[result.storage.value, PLAIN], result)
    return launches


def _alone(
    kind: Literal["input", "output", "constant", "arena"], form: Form, halo: Halo = (), number: int = 0
) -> Place:
    value, layout = form
    view = View.dense(value.shape, layout, halo)
    return Place(Storage(kind, value, view.span * value.dtype.bytes, number), view)


def _with_conversions(graph: Graph, requests: Sequence[Request]) -> list[_Step]:
    made: dict[Value, list[Layout]] = {}
    steps = []

    def need(value: Value, layout: Layout) -> Form:
        layouts = made.setdefault(value, [PLAIN])
        if layout not in layouts:
            steps.append(_Step(((value, layouts[0]),), (value, layout), None))
            layouts.append(layout)
        return value, layout

    for request in requests:
        inputs = tuple(
            need(value, layout) for value, layout in zip(request.group.inputs, request.layouts, strict=False)
        )
        steps.append(_Step(inputs, (request.group.output, request.layouts[-1]), request))
        made[request.group.output] = [request.layouts[-1]]
    for value in graph.outputs.values():
        need(value, PLAIN)
    return steps


def _parts(step: _Step, whole: Place) -> list[tuple[Form, Place]]:
    """Where each input of a concatenation belongs."""
    assert step.request
    (definition,) = step.request.group.task.steps
    axis, starts, parts = definition.attributes["axis"], [0] * len(whole.view.shape), []
    for number in definition.inputs:
        form = step.inputs[number]
        parts.append((form, Place(whole.storage, whole.view.part(tuple(starts), form[0].shape))))
        starts[axis] += form[0].shape[axis]
    return parts


def _place_within_consumers(steps: Sequence[_Step], places: dict[Form, Place]) -> None:
    """Backwards: a producer writes straight into the concatenation or the model's output that its result ends in."""
    for step in reversed(steps):
        if step.kind == "concat":
            for form, part in _parts(step, places.setdefault(step.output, _alone("arena", step.output))):
                places.setdefault(form, part)
        elif step.kind == "view" and step.output in places and step.request:
            ((value, layout),), result = step.inputs, places[step.output]
            if value.size == step.output[0].size and result.view.is_dense:
                source = replace(View.dense(value.shape, layout), offset=result.view.offset)
                if _is_viewed(step, Place(result.storage, source), result):
                    places.setdefault((value, layout), Place(result.storage, source))


def _is_viewed(step: _Step, source: Place, result: Place) -> bool:
    """Whether the result of a view is where it belongs already."""
    assert step.request
    seen = view_through(step.request.group.task, source.view, result.view.layout)
    at = [axis.index for axis in step.request.group.task.output.axes]
    return source.storage is result.storage and seen is not None and seen.address(at) == result.view.address(at)


def _halos(steps: Sequence[_Step]) -> dict[Form, Halo]:
    """The widest halo that any consumer wants. A halo would keep a reshape from being free."""
    halos: dict[Form, Halo] = {}
    for step in steps:
        for number, halo in step.request.halos.items() if step.request else ():
            so_far = halos.get(step.inputs[number], halo)
            halos[step.inputs[number]] = tuple(
                (max(a, c), max(b, d)) for (a, b), (c, d) in zip(halo, so_far, strict=True)
            )
    viewed = {step.inputs[0] for step in steps if step.kind == "view"}
    return {form: halo for form, halo in halos.items() if form not in viewed}


def _launches(step: _Step, places: dict[Form, Place], halo: Halo) -> list[Launch]:
    sources = [places[form] for form in step.inputs]
    if step.kind == "concat":
        parts = _parts(step, places[step.output])
        return [launch for form, part in parts for launch in _copy(form[0], places[form], part)]
    if step.kind == "view" and step.request:
        if step.output in places:
            if _is_viewed(step, sources[0], places[step.output]):
                return []
        elif view := view_through(step.request.group.task, sources[0].view, step.output[1]):
            places[step.output] = Place(sources[0].storage, view)
            return []
    result = places.setdefault(step.output, _alone("arena", step.output, halo))
    if step.request is None:
        return _copy(step.output[0], sources[0], result)
    group = step.request.group
    return [Launch(group.name, group.task, (*sources, result), group)]


def _copy(value: Value, source: Place, destination: Place) -> list[Launch]:
    if source == destination or value.size == 0:
        return []
    return [Launch(value.name, conversion_task(value.shape, value.dtype), (source, destination))]
