"""Compares each state's input with its output, axis by axis: what is fixed, what is shared, and what grows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from luthier.errors import ModelError, flag_name, quoted
from luthier.frontend.importing import ParsedModel
from luthier.frontend.ranges.dimensions import Axis, declared_axes
from luthier.frontend.ranges.state.pairs import state_and_caches
from luthier.graph.builder import check_size
from luthier.graph.nodes import Graph, State
from luthier.ir.extents import Dim, Requirement, require, sizes_in, varies
from luthier.ir.index import Index, Size

NamedShapes = Mapping[str, Sequence[int | str]]  # a string names a dimension
_TRIED = Dim(1, 512)  # for an axis that the model is expected to fix, such as the size of a head


def lone_size(extent: int) -> Size | None:
    atom = Index.of(extent).lone_atom()
    return atom if isinstance(atom, Size) and not atom.from_data else None


def has_cache_length(axis: Axis, model: ParsedModel, pairs: Mapping[str, str]) -> bool:
    """Whether the file gives the axis the name that it gives a cache's length after a run."""
    shapes = (info.type.tensor_type.shape for info in model.graph.output if info.name in pairs.values())
    labels = {dim.dim_param.replace(" ", "") for shape in shapes for dim in shape.dim}
    return axis.name != axis.place and axis.label.replace(" ", "") in labels


def is_mask_length(axis: Axis, model: ParsedModel, pairs: Mapping[str, str]) -> bool:
    is_last = axis.number == axis.rank - 1 and axis.input not in pairs and "mask" in axis.input.lower()
    is_usual = axis.input in ("attention_mask", "decoder_attention_mask")
    return is_last and (is_usual or has_cache_length(axis, model, pairs))


def inferable(model: ParsedModel, consts: Collection[str], missing: Sequence[Axis], longest: int) -> dict[str, Dim]:
    """Return a range to try for each dimension without a flag that the outputs of state and caches may settle."""
    axes = [axis for declared in declared_axes(model, consts).values() for axis in declared or ()]
    found, pairs = {}, state_and_caches(model, consts)
    for name in dict.fromkeys(axis.name for axis in missing if pairs):
        alike = [axis for axis in axes if axis.name == name]
        if all(axis.input in pairs for axis in alike) and "past" not in alike[0].label.lower():
            found[name] = _TRIED
        elif all(is_mask_length(axis, model, pairs) for axis in alike):
            found[name] = Dim(1, 2 * longest)
    return found


def changed_axes(graph: Graph, pairs: Mapping[str, str], shapes: NamedShapes) -> Iterator[tuple[str, int, int]]:
    """Yield the name, and the extents before and after a run, of each named axis on which those are written apart."""
    for old in graph.inputs:
        if old.name in pairs and len(new := graph.outputs[pairs[old.name]].shape) == len(old.shape):
            for name, before, after in zip(shapes.get(old.name, ()), old.shape, new, strict=False):
                if isinstance(name, str) and before != after:
                    yield name, before, after


def implied_axes(
    graph: Graph, pairs: Mapping[str, str], shapes: NamedShapes, inferred: Collection[str]
) -> dict[str, int | str]:
    """Return the number, or the dimension of a real input, that some of the state's dimensions have to be."""
    conditions = {check.condition for body, _ in graph.nested() for check in body.requirements}
    fed = sizes_in(tuple(value.shape for value in graph.inputs if value.name not in pairs))
    implied: dict[str, int | str] = {}
    for name, before, after in changed_axes(graph, pairs, shapes):
        own, other = lone_size(before), lone_size(after)
        if own is None or own in fed:
            continue
        if name in inferred or {Index.of(before - after), Index.of(after - before)} <= conditions:
            if not varies(after):
                implied[name] = after
            elif other in fed and other:
                implied[name] = other.name
    return implied


def keeping_state(graph: Graph, pairs: Mapping[str, str], shapes: NamedShapes, dims: Mapping[str, Dim]) -> Graph:
    """Return the graph with its states last, and with the checks that each output fits. `dims` has the whole ranges."""
    inputs = {value.name: value for value in graph.inputs}
    states, checks = [], list[Requirement]()
    for source, result in pairs.items():
        old, new = inputs[source], graph.outputs[result]
        pair = f"output {quoted(result)} cannot be kept as input {quoted(source)}"
        if old.dtype != new.dtype:
            raise ModelError(f"{pair}: it is {new.dtype}, and the input is {old.dtype}", "pair tensors of one type")
        misfit = f"{pair}: its shape is {list(new.shape)}, and the input's is {list(old.shape)}"
        if len(old.shape) != len(new.shape):
            raise ModelError(misfit, "pair tensors with the same number of axes")
        names = shapes.get(source, old.shape)
        capacity = tuple(dims[name].high if isinstance(name, str) else name for name in names)
        changed = [axis for axis, extent in enumerate(old.shape) if extent != new.shape[axis]]
        for axis in changed:
            name, spare = names[axis], capacity[axis] - new.shape[axis]
            label = f" ({name})" * isinstance(name, str)
            full = f"state {quoted(source)} holds at most {capacity[axis]} on axis {axis}{label}, and would pass that"
            try:
                checks += require(full, spare) + (() if isinstance(name, str) else require(misfit, -spare))
            except ValueError:
                flag = f"--dim '{name if isinstance(name, str) else flag_name(f'{source}[{axis}]')}=0..MOST'"
                raise ModelError(misfit, f"check the pair; if that axis grows, give it room with {flag}") from None
        # A side that ignores the state sets all its axes, but only the batch's is known before then.
        growing = tuple(
            axis for axis in changed if isinstance(names[axis], str) and (axis or source not in graph.ignored)
        )
        states.append(State(source, result, capacity, growing))
    firsts = {check.condition: check for check in reversed(checks)}
    outputs = {name: value for name, value in graph.outputs.items() if name not in pairs.values()}
    return replace(
        graph,
        inputs=(*(value for value in graph.inputs if value.name not in pairs), *(inputs[name] for name in pairs)),
        outputs=outputs | {name: graph.outputs[name] for name in pairs.values()},
        requirements=(*firsts.values(), *graph.requirements),
        states=tuple(states),
    )


def with_common_states(graphs: Sequence[Graph]) -> list[Graph]:
    """Return the graphs with one form of each state: room for any of them, and every axis that grows in any."""
    states = []
    for forms in zip(*(graph.states for graph in graphs), strict=True):
        capacity = tuple(map(max, zip(*(form.capacity for form in forms), strict=True)))
        growing = tuple(sorted({axis for form in forms for axis in form.growing}))
        try:
            check_size(capacity)
        except ValueError as error:
            raise ModelError(f"state {quoted(forms[0].input)}: {error}", "give smaller ranges with --dim") from None
        states.append(replace(forms[0], capacity=capacity, growing=growing))
    return [replace(graph, states=tuple(states)) for graph in graphs]
