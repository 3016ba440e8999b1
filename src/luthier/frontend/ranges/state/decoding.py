"""Finds what a decoder's sizes measure: the new tokens, the caches, and the masks over both."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from luthier.frontend.importing import ParsedModel
from luthier.frontend.ranges.dimensions import declared_axes
from luthier.frontend.ranges.state.axes import NamedShapes, changed_axes, has_cache_length, is_mask_length, lone_size
from luthier.frontend.ranges.state.pairs import named_caches
from luthier.graph.nodes import Graph
from luthier.ir.extents import sizes_in
from luthier.ir.index import Index, Size

Sum = tuple[int | str, ...]  # of numbers and of dimensions


@dataclass(frozen=True)
class Decoding:
    """Dimensions, by name. All are empty in a model without caches."""

    tokens: str | None = None  # that counts the new ones
    has_steps: bool = False  # whether runs of one token deserve a plan of their own
    lengths: frozenset[str] = frozenset()  # of caches and masks, which say nothing of a product's rows
    growing: frozenset[str] = frozenset()
    sums: Mapping[str, Sum] = field(default_factory=dict)  # what each mask's length usually is
    required: frozenset[str] = frozenset()  # those of `sums` that it must be


def find_decoding(graph: Graph, model: ParsedModel, consts: Collection[str], shapes: NamedShapes) -> Decoding:
    """Return what the sizes measure. Without state, caches are known by their names."""
    named = named_caches(model, consts)
    pairs = named | dict(model.state)
    grown = list(changed_axes(graph, pairs, shapes))
    if not grown and not named:
        return Decoding()
    caches, fed = ([value for value in graph.inputs if (value.name in pairs) == side] for side in (True, False))
    batches = sizes_in(tuple(value.shape[0] for value in fed if len(value.shape) > 1))
    kept = sizes_in(tuple(value.shape for value in caches))
    sums, required, masks = {}, set(), set[Size]()
    for size, is_declared in _mask_lengths(graph, model, consts, pairs):
        masks.add(size)
        for _, _, after in grown:
            is_free = size in sizes_in(after)  # the model reads from the mask how much of the cache counts
            totals = _upper_bounds(graph, size) if is_free else [Index.of(after)]
            if total := next(filter(None, map(_as_sum, totals)), None):
                sums[size.name] = total
                required |= {size.name} if model.state or (is_declared and not is_free) else set()
                break
    lengths = (kept | masks) - batches
    tokens = sizes_in(tuple(value.shape for value in fed)) - lengths - batches
    tokens = tokens & sizes_in(tuple(after for _, _, after in grown)) if len(tokens) > 1 else tokens
    count = tokens.pop() if len(tokens) == 1 else None
    is_read = not {value for node in graph.nodes for value in node.inputs}.isdisjoint(caches)
    return Decoding(
        count.name if count else None,
        count is not None and count.low == 1 and is_read,
        frozenset(size.name for size in lengths),
        frozenset(name for name, _, _ in grown),
        sums,
        frozenset(required),
    )


def _mask_lengths(
    graph: Graph, model: ParsedModel, consts: Collection[str], pairs: Mapping[str, str]
) -> Iterator[tuple[Size, bool]]:
    """Yield the sizes that only masks over the caches have, and whether the file says that they are the caches'."""
    declared = declared_axes(model, consts)
    axes = [
        (size, axis)
        for value in graph.inputs
        for axis, extent in zip(declared[value.name] or (), value.shape, strict=False)
        if (size := lone_size(extent))
    ]
    for size in dict.fromkeys(size for size, _ in axes):
        own = [axis for other, axis in axes if other == size]
        if all(is_mask_length(axis, model, pairs) for axis in own):
            yield size, has_cache_length(own[0], model, pairs)


def _upper_bounds(graph: Graph, size: Size) -> list[Index]:
    return [check.condition + Index.of(size) for check in graph.requirements if check.condition.terms.get(size) == -1]


def _as_sum(index: Index) -> Sum | None:
    sizes = [atom for atom, weight in index.terms.items() if isinstance(atom, Size) and weight == 1]
    is_plain = len(sizes) == len(index.terms) > 0 and not any(size.from_data for size in sizes)
    return (*(size.name for size in sizes), index.constant) if is_plain else None
