"""The sizes that a library was built for, and those of seeded inputs within them."""

from collections.abc import Iterator, Mapping, Sequence

from luthier.errors import UsageError, flag_name, listed, quoted
from luthier.ir.extents import Dim, GivenSizes
from luthier.library.sizes import (
    Entry,
    axis_ranges,
    extents_of,
    ignored_by,
    inputs_and_state,
    side_values,
    summed_sizes,
    switch_of,
    usual_shapes,
)

Place = tuple[str, int]  # an input's name, and one of its axes


def given_sizes(description: Entry) -> list[GivenSizes]:
    """Return the sets of shapes and ranges that the library was built for."""
    if "ranges" not in description["notes"]:
        plans = description["variants"][0]["plans"]
        return [GivenSizes(tuple(tuple(tensor["shape"]) for tensor in inputs_and_state(plan)), {}) for plan in plans]
    return [
        GivenSizes(
            tuple(map(tuple, given["shapes"])),
            {name: Dim(dim["low"], dim["high"], tuple(dim["usual"])) for name, dim in given["dims"].items()},
        )
        for given in description["notes"]["ranges"]
    ]


def usual_runs(description: Entry) -> Iterator[tuple[dict[str, Dim], dict[str, list[tuple[int, ...]]]]]:
    """Yield for each plan the --dim and --shape of a run that it takes. Caches and their masks follow from those."""
    for plan in description["variants"][0]["plans"]:
        usual, sums = usual_shapes(plan), {dim["name"] for dim in plan.get("dims", ()) if "sum_of" in dim}
        free = (tensor for tensor in plan["inputs"] if sums.isdisjoint(extents_of(tensor)))
        yield (
            {name: Dim(int(value), int(value)) for name, value in side_values(plan).items()},
            {tensor["name"]: [usual[tensor["name"]]] for tensor in free if tensor["shape"]},
        )


def asked_side(description: Entry, dims: Mapping[str, Dim], is_first_run: bool) -> dict[str, bool]:
    """Return the value of the library's switch for a seeded run, if it has one.

    Unless --dim gives it, it is false where state is still empty, and otherwise true.
    """
    if (switch := switch_of(description["variants"][0])) is None:
        return {}
    usual = int(not (is_first_run and "state" in description))
    dim = next((dim for name, dim in dims.items() if flag_name(name) == flag_name(switch)), Dim(usual, usual))
    if dim.low != dim.high or dim.high > 1:
        raise UsageError(f"--dim {flag_name(switch)} is {dim}, and that input is true or false", "give 0 or 1")
    return {switch: bool(dim.low)}


def seeded_shapes(
    description: Entry,
    dims: Mapping[str, Dim],
    shapes: Mapping[str, Sequence[Sequence[int | Dim]]],
    is_first_run: bool = False,
) -> dict[str, tuple[int, ...]]:
    """Return the shapes that --dim and --shape ask for, with the first usual sizes on the other axes.

    They include the state's, whose caches are empty in a first run.
    """
    side = asked_side(description, dims, is_first_run)
    dims = {name: dim for name, dim in dims.items() if flag_name(name) not in map(flag_name, side)}
    plans = [plan for plan in description["variants"][0]["plans"] if side_values(plan) == side]
    ignored = ignored_by(plans[0])
    inputs = [tensor["name"] for tensor in inputs_and_state(plans[0])]
    sets = [given for given in given_sizes(description) if given.dims]
    places: dict[str, set[Place]] = {}  # the axes that go by each name, in the flags or in a plan
    for forms in [*(given.shapes for given in sets), *(map(extents_of, inputs_and_state(plan)) for plan in plans)]:
        for name, form in zip(inputs, forms, strict=True):
            for axis, extent in enumerate(form):
                if isinstance(extent, str):
                    places.setdefault(extent, set()).add((name, axis))

    asked = _from_shapes(shapes, inputs, plans)
    for name, dim in dims.items():
        asked = dict.fromkeys(_places_of(flag_name(name), dim, places), dim.low) | asked
    states = [state for state in description.get("state", ()) if state["input"] not in ignored]
    growing = [(state["input"], axis) for state in states for axis in state["growing"]]
    if is_first_run:
        if filled := [name for name, axis in growing if asked.get((name, axis))]:
            raise UsageError(
                f"state {quoted(filled[0])} is empty in a first run", "leave its size out; `luthier bench` takes one"
            )
        asked |= dict.fromkeys(growing, 0)
    for _ in places:  # axes that share a name follow each other
        for group in places.values():
            asked = {place: asked[other] for other in sorted(group & asked.keys()) for place in group} | asked
    asked = {place: size for place, size in asked.items() if place[0] not in ignored}
    for (name, axis), size in asked.items():
        low, high = axis_ranges(plans, inputs.index(name))[axis]
        if not low <= size <= high:
            raise UsageError(
                f"input {quoted(name)}: axis {axis} has the range {low}..{high}, and is {size}",
                "give a size within it, or build the library for this one",
            )
    first = {
        x: dim.usual[0] for given in sets for name, dim in given.dims.items() if dim.usual for x in places.get(name, ())
    }

    def misfit(plan: Entry) -> tuple[int, ...]:
        usual = {(name, axis): size for name, shape in usual_shapes(plan).items() for axis, size in enumerate(shape)}
        ranges = {
            (name, axis): span for n, name in enumerate(inputs) for axis, span in enumerate(axis_ranges([plan], n))
        }
        outside = sum(
            place not in ranges or not ranges[place][0] <= size <= ranges[place][1] for place, size in asked.items()
        )
        is_exact = all(low == high for low, high in ranges.values())
        return outside, sum(usual.get(place) != size for place, size in first.items()), is_exact

    plan = min(plans, key=misfit)
    usual = usual_shapes(plan)

    def filled_in(sizes: Mapping[Place, int]) -> dict[str, tuple[int, ...]]:
        return {name: tuple(sizes.get((name, axis), size) for axis, size in enumerate(usual[name])) for name in inputs}

    # A plan for an empty cache is scheduled for one row, since no task may be empty.
    empty = {place for name, axis in growing if usual[name][axis] == 1 for place in _alike((name, axis), places)}
    asked = dict.fromkeys(empty, 0) | asked
    sums = summed_sizes(plan, filled_in(asked))
    return filled_in({place: size for name, size in sums.items() for place in places[name]} | asked)


def _alike(place: Place, places: Mapping[str, set[Place]]) -> set[Place]:
    return {other for group in places.values() if place in group for other in group}


def _places_of(name: str, dim: Dim, places: Mapping[str, set[Place]]) -> set[Place]:
    if dim.low != dim.high:
        raise UsageError(f"--dim {name} is {dim}, and a run has one size", f"give one number, such as {dim.high}")
    spelt = name.replace(" ", "")
    found = {
        place
        for own, group in places.items()
        if spelt in (own.replace(" ", ""), own.replace(" ", "").rstrip("'"))
        for place in group
    }
    found |= {place for group in places.values() for place in group if flag_name(f"{place[0]}[{place[1]}]") == name}
    if not found:
        raise UsageError(
            f"--dim names {name}, which does not vary in the library's inputs",
            f"those that do are {', '.join(places)}" if places else "leave it out: the library has fixed shapes",
        )
    return found


def _from_shapes(
    shapes: Mapping[str, Sequence[Sequence[int | Dim]]], inputs: Sequence[str], plans: Sequence[Entry]
) -> dict[Place, int]:
    asked: dict[Place, int] = {}
    for given, (shape, *others) in shapes.items():
        name = inputs[0] if not given and len(inputs) == 1 else given
        if name not in inputs:
            raise UsageError(f"--shape names {quoted(name)}, which is no input", f"the inputs are {listed(inputs)}")
        sizes, rank = [size for size in shape if isinstance(size, int)], len(axis_ranges(plans, inputs.index(name)))
        if others or not len(sizes) == len(shape) == rank:
            raise UsageError(
                f"a run takes one shape for input {quoted(name)}", f"give --shape once, with {rank} numbers"
            )
        asked |= {(name, axis): size for axis, size in enumerate(sizes)}
    return asked
