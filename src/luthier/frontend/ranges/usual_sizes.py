"""Chooses the sizes that each size class is scheduled for, and where one class gives way to the next."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import isqrt, log, prod
from typing import Any

import numpy as np

from luthier.frontend.ranges.domains import Domain
from luthier.frontend.ranges.state.decoding import Decoding
from luthier.frontend.refusals import Unbuildable
from luthier.graph.nodes import Graph
from luthier.ir.extents import Dim, extent_of, varies
from luthier.ir.index import Index, Size

_MOST_TRIED = 4096  # values on each side of a usual size at which the model is invalid
# Where the usual sizes lie on a logarithmic scale from the least to the most, for one to three classes.
_SPREADS = ((0.6,), (0.1, 0.7), (0.25, 0.5, 0.8))
_CLASS_RATIO = 12  # of the largest input that a class serves to the smallest
_LONG = 0.75  # where a decoder's prompts and the caches of its steps usually lie on that scale


def _volume(sizes: Mapping[Size, int], domain: Domain) -> int:
    """Return the product of the sizes that pick a class."""
    lengths = domain.decoding.lengths if domain.decoding else ()
    return prod(number for size, number in sizes.items() if not size.from_data and size.name not in lengths)


def as_class(
    domain: Domain, graph: Graph, usual: Mapping[Size, int], following: Mapping[Size, int] | None = None
) -> Graph:
    """Return the graph with its usual sizes. It serves inputs up to halfway, by ratio, to those of the next class."""
    if not usual:
        return graph
    nodes = (replace(node, bodies=tuple(as_class(domain, body, usual) for body in node.bodies)) for node in graph.nodes)
    limit = None
    if following:
        own = _volume({size: extent_of(size) for size in usual}, domain)
        limit = Index.of(isqrt(_volume(usual, domain) * _volume(following, domain)) - own)
    return replace(graph, nodes=tuple(nodes), usual=usual, class_limit=limit)


def usual_sizes(graph: Graph, dims: Mapping[str, Dim], domain: Domain) -> Iterator[dict[Size, int]]:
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
