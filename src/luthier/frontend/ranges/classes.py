"""Imports a model for ranges of sizes: a graph for each size class, and for each part of a range that needs one."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, pairwise
from math import isqrt, log, prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from luthier.errors import ModelError
from luthier.frontend.importing import ParsedModel, import_model
from luthier.frontend.inputs import MOST_SHAPES
from luthier.frontend.ranges.dimensions import declared_axes, resolve_set
from luthier.frontend.ranges.state.axes import changed_axes, implied_axes, keeping_state
from luthier.frontend.ranges.state.decoding import Decoding, find_decoding
from luthier.frontend.ranges.state.pairs import state_and_caches
from luthier.frontend.refusals import OpenSize, Unbuildable
from luthier.frontend.sizes.sizing import SameSize, SizeTable
from luthier.graph.nodes import Graph
from luthier.ir.extents import Dim, Undecided, extent_of, varies
from luthier.ir.index import Index, Size

_MOST_EXACT = 16  # a range of so many sizes gets a graph for each, if an operator needs the number itself
_MOST_PARTS = 3  # that one question may cut a range into
_MOST_TRIED = 4096  # values on each side of a usual size at which the model is invalid
# Where the usual sizes lie on a logarithmic scale from the least to the most, for one to three classes.
_SPREADS = ((0.6,), (0.1, 0.7), (0.25, 0.5, 0.8))
_CLASS_RATIO = 12  # of the largest input that a class serves to the smallest
_LONG = 0.75  # where a decoder's prompts and the caches of its steps usually lie on that scale


@dataclass(frozen=True)
class _Domain:
    """The sizes that one graph serves."""

    shapes: Mapping[str, tuple[int | str, ...]]  # a string names one of `dims`
    dims: Mapping[str, Dim]
    merges_broadcasts: bool = True
    decoding: Decoding | None = None  # until a first import has shown it

    @property
    def sizes(self) -> dict[str, Size]:
        names = [name for name, dim in self.dims.items() if dim.low < dim.high]
        return {name: Size(n, name, self.dims[name].low, self.dims[name].high) for n, name in enumerate(names)}

    @property
    def extents(self) -> dict[str, int]:
        sizes = self.sizes
        return {name: extent_of(sizes.get(name, dim.low)) for name, dim in self.dims.items()}

    @property
    def sums(self) -> dict[Size, int]:
        """What the masks' lengths usually are."""
        sizes, extents, sums = self.sizes, self.extents, self.decoding.sums if self.decoding else {}
        return {sizes[name]: sum(_renamed(terms, extents)) for name, terms in sums.items() if name in sizes}

    def load(self, model: ParsedModel, consts: Mapping[str, ArrayLike] | None, given: Mapping[str, Dim]) -> Graph:
        extents, required = self.extents, self.decoding.required if self.decoding else ()
        shapes = {name: _renamed(shape, extents) for name, shape in self.shapes.items()}
        sums = {size: total for size, total in self.sums.items() if size.name in required}
        table = SizeTable(list(self.sizes.values()), self.merges_broadcasts, dims=given, sums=sums)
        return replace(import_model(model, shapes, consts, table), sums=sums)

    def replaced(self, names: Mapping[str, int | str]) -> "_Domain":
        """Return the domain with numbers or other dimensions in place of these."""
        shapes = {name: _renamed(shape, names) for name, shape in self.shapes.items()}
        return replace(self, shapes=shapes, dims={name: dim for name, dim in self.dims.items() if name not in names})

    def from_zero(self, names: Collection[str]) -> "_Domain":
        return replace(
            self, dims={name: replace(dim, low=0) if name in names else dim for name, dim in self.dims.items()}
        )

    def ignoring(self, model: ParsedModel, consts: Collection[str]) -> "_Domain":
        """Return the domain in which the inputs that the model's side does not read are empty."""
        if not model.side:
            return self
        declared, shapes = declared_axes(model, consts), dict(self.shapes)
        read = {extent for name, shape in shapes.items() if name not in model.side.ignored for extent in shape}
        for name in model.side.ignored:
            axes = zip(declared[name] or (), shapes[name], strict=True)
            shapes[name] = tuple(x if isinstance(x, str) and x not in read else axis.extent or 0 for axis, x in axes)
        # A cache's length keeps its name, since the output grows from it.
        return replace(self, shapes=shapes, dims={x: dim if x in read else Dim(0, 0) for x, dim in self.dims.items()})

    def steps_apart(self, tokens: str) -> list["_Domain"]:
        """Return the part for single tokens and the part for more, each with the usual sizes that go with it."""
        count = self.dims[tokens]
        parts = []
        for low, high in ((1, 1), (2, count.high)):
            places = [place for place, usual in enumerate(count.usual) if low <= usual <= high]
            dims = {
                name: replace(dim, usual=tuple(dim.usual[min(place, len(dim.usual) - 1)] for place in places))
                if dim.usual and places
                else dim
                for name, dim in self.dims.items()
            }
            parts.append(replace(self, dims=dims | {tokens: Dim(low, high, dims[tokens].usual if places else ())}))
        return parts

    def merged(self, first: Size, second: Size) -> "_Domain":
        kept, other = (size.name for size in sorted((first, second), key=lambda size: size.number))
        dim = Dim(
            max(first.low, second.low), min(first.high, second.high), self.dims[kept].usual or self.dims[other].usual
        )
        domain = self.replaced({other: kept})
        return replace(domain, dims={**domain.dims, kept: dim}, decoding=None)

    def namesakes(self, model: ParsedModel, consts: Collection[str]) -> tuple[Size, Size] | None:
        """Return two sizes of different inputs that have one range, and one name in the file."""
        sizes = self.sizes
        axes = [
            (axis, sizes[extent])
            for name, declared in declared_axes(model, consts).items()
            for axis, extent in zip(declared or (), self.shapes.get(name, ()), strict=False)
            if isinstance(extent, str) and extent in sizes
        ]
        names = [(axis.input, axis.name) for axis, _ in axes]
        unique = [(axis.name, size) for axis, size in axes if names.count((axis.input, axis.name)) == 1]
        for (name, first), (other, second) in combinations(unique, 2):
            if first != second and (name, first.low, first.high) == (other, second.low, second.high):
                return first, second
        return None

    def split(self, undecided: Undecided) -> list["_Domain"]:
        """Return parts of the domain, in each of which the question has one answer, or none if there are too many."""
        sizes = (undecided.condition or undecided.extent).sizes
        for size in sorted((size for size in sizes if not size.from_data), key=lambda size: size.high - size.low):
            starts = list(range(size.low + 1, size.high + 1)) if size.high - size.low < _MOST_EXACT else []
            if undecided.condition and len(sizes) == 1:
                changes = np.flatnonzero(
                    np.diff(undecided.condition.at({size: np.arange(size.low, size.high + 1)}) >= 0)
                )
                starts = [size.low + 1 + int(n) for n in changes] if 0 < len(changes) < _MOST_PARTS else starts
            if starts:
                dim, ends = self.dims[size.name], pairwise([size.low, *starts, size.high + 1])
                return [replace(self, dims={**self.dims, size.name: replace(dim, low=a, high=b - 1)}) for a, b in ends]
        return []


def _renamed(shape: Any, names: Mapping[str, int | str]) -> Any:
    if not isinstance(shape, tuple | list) or not any(isinstance(x, str) and x in names for x in shape):
        return shape
    return tuple(names.get(x, x) if isinstance(x, str) else x for x in shape)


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
    pending = [_Domain(given.shapes, given.dims).from_zero(lengths).ignoring(model, consts or {})]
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
            usuals = list(_usual_sizes(first, {**dims, **domain.dims}, domain))
            classes = [first, *(keeping(domain.load(model, consts, dims)) for _ in usuals[1:])]
            graphs += map(partial(_as_class, domain), classes, usuals, [*usuals[1:], None])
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
    domain: _Domain,
    graph: Graph,
    model: ParsedModel,
    consts: Collection[str],
    whole: Mapping[str, Dim],
    inferred: Collection[str],
) -> list[_Domain]:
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
    domain: _Domain, model: ParsedModel, consts: Mapping[str, ArrayLike] | None, dims: Mapping[str, Dim]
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


def _volume(sizes: Mapping[Size, int], domain: _Domain) -> int:
    """Return the product of the sizes that pick a class."""
    lengths = domain.decoding.lengths if domain.decoding else ()
    return prod(number for size, number in sizes.items() if not size.from_data and size.name not in lengths)


def _as_class(
    domain: _Domain, graph: Graph, usual: Mapping[Size, int], following: Mapping[Size, int] | None = None
) -> Graph:
    """Return the graph with its usual sizes. It serves inputs up to halfway, by ratio, to those of the next class."""
    if not usual:
        return graph
    nodes = (
        replace(node, bodies=tuple(_as_class(domain, body, usual) for body in node.bodies)) for node in graph.nodes
    )
    limit = None
    if following:
        own = _volume({size: extent_of(size) for size in usual}, domain)
        limit = Index.of(isqrt(_volume(usual, domain) * _volume(following, domain)) - own)
    return replace(graph, nodes=tuple(nodes), usual=usual, class_limit=limit)


def _usual_sizes(graph: Graph, dims: Mapping[str, Dim], domain: _Domain) -> Iterator[dict[Size, int]]:
    """Yield the sizes that each class is scheduled for, smallest first: those named, or some across the range."""
    sizes = list(graph.usual)
    named = {size: dims[size.name].usual for size in sizes if size.name in dims and dims[size.name].usual}
    decoding = domain.decoding or Decoding()
    is_decoder = decoding.has_steps or (bool(decoding.lengths) and decoding.tokens is None)
    ratios = {size: size.high / max(size.low, 1) for size in sizes if not (is_decoder and size.name == decoding.tokens)}
    ratio = prod(own for size, own in ratios.items() if not size.from_data and size.name not in decoding.lengths)
    count = max(map(len, named.values()), default=min(len(_SPREADS), int(log(ratio, _CLASS_RATIO)) + 1))
    count = count if domain.merges_broadcasts else 1
    spread = _SPREADS[count - 1] if count <= len(_SPREADS) else np.linspace(0.2, 0.8, count)
    found: dict[int, dict[Size, int]] = {}
    for number, place in enumerate(spread):
        wanted = {size: _size_at(size, place) for size in sizes}
        if is_decoder:
            wanted |= _decoder_sizes(sizes, decoding, place if number else 0.0)
        # Nothing ties a size that the user bounds to the inputs. With one value, the classes share its kernels.
        wanted |= {size: _size_at(size, *_SPREADS[0]) for size in sizes if size.from_data and size.name in dims}
        wanted |= {size: usual[min(number, len(usual) - 1)] for size, usual in named.items()}
        wanted = {size: min(max(n, size.low), size.high) for size, n in wanted.items()}
        try:
            valid = _nearest_valid(graph, dict(wanted), domain.sums)
        except Unbuildable:  # counts that are tied together cannot move one at a time, but they agree at their bounds
            valid = _nearest_valid(graph, wanted | {size: size.high for size in sizes if size.from_data}, {})
        found.setdefault(_volume(valid, domain), valid)
    yield from (found[volume] for volume in sorted(found))


def _decoder_sizes(sizes: Sequence[Size], decoding: Decoding, place: float) -> dict[Size, int]:
    """Return a decoder's usual sizes: a prompt meets an empty cache, and a step a long one. `place` is the batch's."""
    is_prompt = any(size.name == decoding.tokens for size in sizes)
    places = dict.fromkeys(decoding.lengths, 1.0) | dict.fromkeys(decoding.growing, 0.0 if is_prompt else _LONG)
    return {
        size: _size_at(size, _LONG if size.name == decoding.tokens else places.get(size.name, place))
        for size in sizes
        if not size.from_data
    }


def _size_at(size: Size, place: float) -> int:
    return round(float(max(size.low, 1) ** (1 - place) * max(size.high, 1) ** place))


def _nearest_valid(whole: Graph, sizes: dict[Size, int], sums: Mapping[Size, int]) -> dict[Size, int]:
    """Return sizes near these at which the model is valid and, if it can be, has no empty tensor."""
    if not sizes:
        return sizes

    def summed(values: Mapping[Size, Any]) -> dict[Size, Any]:
        return {**values, **{x: np.clip(Index.of(total).at(values), x.low, x.high) for x, total in sums.items()}}

    graphs = [graph for graph, _ in whole.nested()]
    shapes = {value.shape for graph in graphs for value in (*graph.inputs, *(node.output for node in graph.nodes))}
    weights = {Index.of(extent) - 1: 1 for shape in shapes for extent in shape if varies(extent)}
    weights |= {requirement.condition: 1 << 20 for graph in graphs for requirement in graph.requirements}
    free = [size for size in sizes if size not in sums]
    for size in sorted(free, key=lambda size: not size.from_data) * 2:  # a count gives way to the inputs' sizes
        tried = np.arange(max(size.low, sizes[size] - _MOST_TRIED), min(size.high, sizes[size] + _MOST_TRIED) + 1)
        tried = np.concatenate([tried, np.linspace(size.low, size.high, _MOST_TRIED).astype(np.int64)])
        own = [(condition, weight) for condition, weight in weights.items() if condition.sizes & {size, *sums}]
        values = summed(sizes | {size: tried})
        faults = sum((weight * (condition.at(values) < 0) for condition, weight in own), 0 * tried)
        sizes[size] = int(tried[np.lexsort((abs(tried - sizes[size]), faults))[0]])
    sizes = {size: int(number) for size, number in summed(sizes).items()}
    for requirement in whole.requirements:
        if requirement.condition.at(sizes) < 0:
            hint = "give ranges within which it is valid, and name a size at which it is, as in --dim NAME=1..512@128"
            raise Unbuildable(f"the model is invalid at the sizes tried: {requirement.message}", hint)
    return sizes
