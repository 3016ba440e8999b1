"""Imports a model for ranges of sizes: a graph for each size class, and for each part of a range that needs one."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from numpy.typing import ArrayLike

from luthier.errors import ModelError
from luthier.frontend.importing import ParsedModel
from luthier.frontend.inputs import MOST_SHAPES
from luthier.frontend.ranges.dimensions import resolve_set
from luthier.frontend.ranges.domains import Domain
from luthier.frontend.ranges.state.axes import changed_axes, implied_axes, keeping_state
from luthier.frontend.ranges.state.decoding import find_decoding
from luthier.frontend.ranges.state.pairs import state_and_caches
from luthier.frontend.ranges.usual_sizes import as_class, usual_sizes
from luthier.frontend.refusals import OpenSize, Unbuildable
from luthier.frontend.sizes.sizing import SameSize
from luthier.graph.nodes import Graph
from luthier.ir.extents import Dim
from luthier.ir.index import Index


def import_ranges(
    model: ParsedModel,
    shapes: Mapping[str, Sequence[int | Dim | str]],
    consts: Mapping[str, ArrayLike] | None,
    dims: Mapping[str, Dim],
    inferred: Collection[str] = (),
) -> list[Graph]:
    """Return the graphs that serve one set of shapes, in the order in which a run tries them.

    The `inferred` dimensions have their ranges only until the state's outputs show what they are.
    """
    given = resolve_set(model, shapes, consts or {}, dims)
    kept, fed = (
        {extent for name, shape in given.shapes.items() if (name in model.state) == side for extent in shape}
        for side in (True, False)
    )
    # Most such ranges are those of caches, and starting them at 0 now saves an import.
    lengths = [name for name, dim in given.dims.items() if name in kept - fed - {*inferred} and dim.low < dim.high]
    pending = [Domain(given.shapes, given.dims).from_zero(lengths).ignoring(model, consts or {})]
    graphs: list[Graph] = []
    errors: list[ModelError] = []
    while pending:
        domain = pending.pop(0)
        try:
            first = _load_or_merge(domain, model, consts, dims)
            if domain.decoding is None:
                parts = _settled(domain, first, model, consts or {}, given.dims, inferred)
                if [replace(part, decoding=None) for part in parts] != [domain] or parts[0].sums:
                    pending[:0] = parts
                    continue
                (domain,) = parts
            named = {**domain.shapes, **{name: given.shapes[name] for name in first.ignored}}
            keeping = partial(keeping_state, pairs=model.state, shapes=named, dims=given.dims)
            first = keeping(first)
            usuals = list(usual_sizes(first, {**dims, **domain.dims}, domain))
            classes = [first, *(keeping(domain.load(model, consts, dims)) for _ in usuals[1:])]
            graphs += map(partial(as_class, domain), classes, usuals, [*usuals[1:], None])
        except SameSize as same:
            pending.insert(0, domain.merged(same.first, same.second))
            is_kept = same.first.name in kept - fed or same.second.name in kept - fed
            if same.may_broadcast and not is_kept and all(other.merges_broadcasts for other in pending):
                pending.append(replace(domain, merges_broadcasts=False))  # for the rare run in which one is 1
        except OpenSize as error:
            parts = domain.split(error.undecided)
            if domain.merges_broadcasts and (not parts or len(graphs) + len(pending) + len(parts) > MOST_SHAPES):
                raise
            pending[:0] = parts if domain.merges_broadcasts else []
        except Unbuildable as error:  # the model is invalid at these sizes, and may be valid at others
            errors.append(error)
    if not graphs:
        raise errors[0]
    return graphs


def _settled(
    domain: Domain,
    graph: Graph,
    model: ParsedModel,
    consts: Collection[str],
    whole: Mapping[str, Dim],
    inferred: Collection[str],
) -> list[Domain]:
    """Return what the domain becomes, now that its graph shows what a run does to the caches and the state."""
    implied = implied_axes(graph, state_and_caches(model, consts) if inferred else model.state, domain.shapes, inferred)
    domain = domain.replaced(implied)
    growing = [name for name, _, _ in changed_axes(graph, model.state, domain.shapes)]
    widened = domain.from_zero([name for name in growing if domain.dims[name] == whole[name]])
    if widened != domain or any(isinstance(extent, str) for extent in implied.values()):
        return [widened]
    decoding = find_decoding(graph, model, consts, domain.shapes)
    domain = replace(domain, decoding=decoding)
    # With state, or with no range of its own, a mask's length is limited by the cache alone.
    sums = {size.name: total for size, total in domain.sums.items() if model.state or size.name in inferred}
    domain = replace(
        domain, dims={**domain.dims, **{name: Dim(*Index.of(total).range) for name, total in sums.items()}}
    )
    if decoding.tokens and decoding.has_steps and domain.merges_broadcasts:
        return domain.steps_apart(decoding.tokens)
    return [domain]


def _load_or_merge(
    domain: Domain, model: ParsedModel, consts: Mapping[str, ArrayLike] | None, dims: Mapping[str, Dim]
) -> Graph:
    """Return the domain's graph. Sizes that the file names alike are merged if keeping them apart has a price."""
    pair = domain.namesakes(model, consts or {}) if domain.merges_broadcasts else None
    try:
        graph = domain.load(model, consts, dims)
    except OpenSize as error:
        if pair and len((error.undecided.condition or error.undecided.extent).sizes) > 1:
            raise SameSize(*pair, may_broadcast=False) from None
        raise
    if pair and any(node.operator == "stretch" for node in graph.nodes):  # it keeps attention from being recognised
        raise SameSize(*pair, may_broadcast=True)
    return graph
