"""Split reductions: with few results and long sums, threads take parts of each sum, which are then combined."""

from collections.abc import Iterator, Sequence
from math import prod

from luthier.ir.expressions import Expr
from luthier.ir.index import Index, Indices
from luthier.ir.tensors import Bindings, Shape, Tensor, combined, compute, expand, reduce
from luthier.schedules.stages import Phase

_MOST_RESULTS, _FEWEST_TERMS, _SHORTEST_SUM = 1024, 1 << 16, 1 << 9
_MANY_TERMS, _LONG_SUM = 1 << 17, 1 << 12


def may_split(phase: Phase) -> bool:
    return _has_sums(phase, _SHORTEST_SUM, _FEWEST_TERMS)


def is_long(phase: Phase) -> bool:
    """Whether the number of parts is worth a knob."""
    return _has_sums(phase, _LONG_SUM, _MANY_TERMS)


def _has_sums(phase: Phase, shortest: int, fewest_terms: int) -> bool:
    if phase.reduction is None or not 0 < phase.result.size <= _MOST_RESULTS:
        return False
    length = prod(phase.reduction.reduction_shape)
    return length >= shortest and length * phase.result.size >= fewest_terms


def split_phases(
    phases: Sequence[Phase], usual: Sequence[Phase | None], inputs: Sequence[Tensor], parts: int
) -> tuple[Phase, ...]:
    """Return the phases with their long sums split. `usual` has each at fixed sizes, which decide where and how."""
    leaves: Bindings = {tensor: tensor.__getitem__ for tensor in (*inputs, *(phase.stored for phase in phases))}
    split: list[Phase] = []
    for phase, model in zip(phases, usual, strict=True):
        if model and model.reduction and may_split(model):
            split += _split(phase, model.reduction.reduction_shape, leaves, parts)
        else:
            split.append(phase)
    return tuple(split)


def _split(phase: Phase, usual: Shape, leaves: Bindings, wanted: int) -> Iterator[Phase]:
    whole = phase.reduction
    assert whole and whole.reducer
    reducer, extents = whole.reducer, whole.reduction_shape
    axis = next((axis for axis, extent in enumerate(usual) if extent >= 4 * wanted), usual.index(max(usual)))
    parts = min(wanted, usual[axis])
    size, rest = divmod(extents[axis], parts)

    def shortened(extent: int) -> Shape:
        return (*extents[:axis], extent, *extents[axis + 1 :])

    def term(at: Indices, over: Indices, start: Index | int) -> Expr:
        return expand(whole, at, leaves, (*over[:axis], over[axis] + start, *over[axis + 1 :]))

    partial = reduce(
        "partial", reducer, (parts, *whole.shape), shortened(size), lambda at, over: term(at[1:], over, at[0] * size)
    )
    yield Phase(partial, partial)
    remainder = reduce("rest", reducer, whole.shape, shortened(rest), lambda at, over: term(at, over, parts * size))
    if rest:
        yield Phase(remainder, remainder)
    total = reduce("total", reducer, whole.shape, (parts,), lambda at, over: partial[over + at])

    def element(at: Indices) -> Expr:
        return phase.element(at, leaves, combined(reducer, total[at], remainder[at]) if rest else total[at])

    yield Phase(compute(phase.result.name, whole.shape, element), total, stands_for=phase.result)
