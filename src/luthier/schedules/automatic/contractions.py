"""Rewrites a reduction whose terms reuse their reads into a form that can be tiled.

An axis that is divided (by a group's size, or a stride) is split, so that indices are affine in the parts. Guards
are lifted out of a product, and those that only mark the border of a tensor give way to a margin of zeros.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import gcd, lcm, prod
from operator import mul

import numpy as np

from luthier.graph.layouts import Halo
from luthier.ir.evaluate import Evaluator, at_every_position
from luthier.ir.expressions import Binary, Cast, Const, Expr, IndexValue, Reinterpret, substitute, variables_of, walk
from luthier.ir.extents import most
from luthier.ir.index import Greatest, Index, Indices, Least, Quotient, Remainder, Var, size_of, undecided, within
from luthier.ir.tensors import Read, Tensor, identity, inlined, reads_of
from luthier.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from luthier.schedules.dots import DOUBLES, FLOATS
from luthier.schedules.splitting import ceil_divide
from luthier.schedules.stages import is_guarded

DOTS = {FLOAT32: FLOATS, FLOAT64: DOUBLES}  # for the types that are tiled
_MOST_POSITIONS_TRIED = 1 << 21
_MOST_GROWTH = 16  # of a tensor by its margins


@dataclass(frozen=True, eq=False)
class Contraction:
    reduction: Tensor
    axes: Mapping[Var, int]  # the parts of the result's axes, each with the number of its axis
    at: Indices  # the result's indices, from those parts
    exists: Indices  # the conditions for `at` to lie within the result, where a split leaves a rest
    term: Expr
    conditions: Indices  # a term counts only where these hold
    borders: Indices  # a term is zero unless these hold, so they need not be tested
    margins: Mapping[Tensor, Halo]  # the zeros that the term reads around tensors

    @property
    def over(self) -> tuple[Var, ...]:
        return tuple(axis for axis in self.reduction.reduction_axes if axis.extent != 1)


def source_variables(reduction: Tensor, term: Expr) -> list[frozenset[Var]]:
    """Return the variables that each read depends on, and those of each result index that is used as a value."""
    positions = (variables_of(part) for part in walk(term) if isinstance(part, IndexValue))
    return [
        *map(variables_of, reads_of(term)),
        *(used for used in positions if used.difference(reduction.reduction_axes)),
    ]


def inside(read: Read) -> Indices:
    """Return the conditions for a read to lie within its tensor."""
    pairs = zip(read.indices, read.tensor.shape, strict=True)
    return tuple(condition for index, extent in pairs for condition in within(index, 0, extent))


def find_contraction(reduction: Tensor, stored: Sequence[Tensor], constants: Sequence[Tensor]) -> Contraction | None:
    """Return the reduction in tileable form, or None if tiling gains nothing. Stages not in `stored` are inlined."""
    assert reduction.reducer
    if reduction.dtype not in DOTS or most(reduction.size) < 2 or most(prod(reduction.reduction_shape)) < 2:
        return None
    term = inlined(reduction, stored)
    indices = [index for part in walk(term) for index in part.indices]
    reads = reads_of(term)
    if not reads or any(index.reads_data for index in indices) or any(read.tensor.size == 0 for read in reads):
        return None
    uses = [used.intersection(reduction.axes) for used in source_variables(reduction, term)]
    if len(uses) < 2 or (len(set(uses)) < 2 and not any(read.tensor in constants for read in reads)):
        return None
    return _normalised(reduction, term, padding=True) or _normalised(reduction, term, padding=False)


def _is_plain(factor: Expr) -> bool:
    """Whether the factor is a constant or a read, perhaps widened from 16 bits. Then a margin's zeros stay zeros."""
    source = factor
    while isinstance(source, Cast | Reinterpret) or (isinstance(source, Binary) and source.operation == "shift_left"):
        source = source.operands[0]
    return isinstance(source, Read | Const) and (source is factor or source.dtype in (FLOAT16, BFLOAT16))


def _normalised(reduction: Tensor, term: Expr, padding: bool) -> Contraction | None:
    if padding and not (reduction.reducer == "add" and all(map(_is_plain, _lift(reduction, term)[1]))):
        return None
    axes, at, phases = _split_axes(reduction, term, uneven=padding)
    values = dict(zip(reduction.axes, at, strict=True))
    conditions, factors = _lift(reduction, substitute(term, values))
    term, borders, margins = reduce(mul, factors), [], {}
    if padding:
        edges = [condition for read in reads_of(term) for condition in inside(read) if condition.range[0] < 0]
        moving = set(axes) - phases
        uniform = [condition for condition in conditions if moving.isdisjoint(condition.variables)]
        borders = [
            condition for condition in conditions if condition not in uniform and _is_border(condition, edges, uniform)
        ]
        conditions = [condition for condition in conditions if condition not in borders]
        margins = _margins(term, conditions)
    for tensor, halo in margins.items():
        grown = prod(extent + sum(margin) for extent, margin in zip(tensor.shape, halo, strict=True))
        if most(grown) > _MOST_GROWTH * most(tensor.size) + 4096:
            return None
    exists = undecided([extent - 1 - index for index, extent in zip(at, reduction.shape, strict=True)]) or ()
    return Contraction(reduction, axes, at, exists, term, tuple(conditions), tuple(borders), margins)


def _lift(reduction: Tensor, term: Expr) -> tuple[list[Index], list[Expr]]:
    """Split a term into the conditions that guard it and its factors. Only the term of a sum has several factors."""
    assert reduction.reducer
    if is_guarded(term, identity(reduction.reducer, term.dtype).value):
        conditions, factors = _lift(reduction, term.operands[0])
        return [*term.indices, *conditions], factors
    if reduction.reducer == "add" and isinstance(term, Binary) and term.operation == "multiply":
        left, right = (_lift(reduction, operand) for operand in term.operands)
        return left[0] + right[0], left[1] + right[1]
    return [], [term]


def regrouped(contraction: Contraction, is_second: Callable[[Expr], bool]) -> Contraction:
    """Return the contraction with its factors gathered into two groups, as `is_second` sorts them."""
    factors = _lift(contraction.reduction, contraction.term)[1]
    groups = [[factor for factor in factors if is_second(factor) == side] for side in (False, True)]
    if len(factors) < 3 or not all(groups):
        return contraction
    return replace(contraction, term=reduce(mul, groups[0]) * reduce(mul, groups[1]))


def _divisions(index: Index) -> Iterator[Quotient | Remainder]:
    for atom in index.terms:
        if isinstance(atom, Quotient | Remainder):
            yield atom
        if isinstance(atom, Quotient | Remainder | Least | Greatest):
            yield from (*_divisions(atom.first), *_divisions(atom.second))


def _split_axes(reduction: Tensor, term: Expr, uneven: bool) -> tuple[dict[Var, int], Indices, set[Var]]:
    """Split divided axes in two. Return the parts, the original indices in terms of them, and the inner parts."""
    divisions = [atom for part in walk(term) for index in part.indices for atom in _divisions(index)]
    axes: dict[Var, int] = {}
    at, phases = [], set()
    for number, axis in enumerate(reduction.axes):
        steps = ((atom.second.constant, atom.first.terms.get(axis, 0)) for atom in divisions if not atom.second.terms)
        period = lcm(*(divisor // gcd(divisor, weight) for divisor, weight in steps))
        if period > most(axis.extent) or (axis.extent % period and not uneven):
            period = 1
        outer, inner = Var("outer", ceil_divide(axis.extent, period)), Var("inner", period)
        axes |= {part: number for part in (outer, inner) if part.extent != 1}
        at.append(outer.index * period + inner.index)
        phases.add(inner)
    return axes, tuple(at), phases


def _is_border(condition: Index, edges: Sequence[Index], given: Sequence[Index]) -> bool:
    """Whether a read leaves its tensor wherever the condition fails and the given ones hold."""
    if condition in edges:
        return True
    if condition.varies or (grid := _grid(condition.variables)) is None:
        return False
    unexplained = grid.index(condition) < 0
    for other in (*edges, *given):
        if other.variables <= condition.variables and not other.varies:
            unexplained = unexplained & (grid.index(other) >= 0)
    return not np.any(unexplained)


def share_holding(conditions: Sequence[Index]) -> float:
    """Return roughly the fraction of all positions at which the conditions hold. Their extents must be fixed."""
    share = 1.0
    for used in dict.fromkeys(condition.variables for condition in conditions):
        if grid := _grid(used):
            holding = (grid.index(condition) >= 0 for condition in conditions if condition.variables == used)
            share *= float(np.mean(reduce(np.logical_and, holding)))
    return share


def _grid(variables: frozenset[Var]) -> Evaluator | None:
    """Return an evaluator of indices at every position, or None if there are too many positions."""
    return at_every_position(variables) if size_of(list(variables)) <= _MOST_POSITIONS_TRIED else None


def _margins(term: Expr, conditions: Sequence[Index]) -> dict[Tensor, Halo]:
    margins: dict[Tensor, Halo] = {}
    for read in reads_of(term):
        reach = [0 if edge in conditions else max(0, -edge.range[0]) for edge in inside(read)]
        if any(reach):
            earlier = margins.get(read.tensor, ((0, 0),) * read.tensor.rank)
            margins[read.tensor] = tuple(
                (max(before, reach[2 * axis]), max(after, reach[2 * axis + 1]))
                for axis, (before, after) in enumerate(earlier)
            )
    return margins
