"""Quasi-affine indices over variables with known ranges.

An index is a constant plus a weighted sum of atoms. Every operation returns a normal form, so bounds and
strides are read off the result and nothing needs simplifying later. Division rounds down, as in Python.

A size is an atom that is fixed for a whole kernel but known only at run time. An index may be multiplied and divided
by an index of sizes alone, which is how a tensor whose shape varies is dense.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, reduce
from math import gcd, prod
from operator import attrgetter
from typing import Any

import numpy as np

_reads_data, _varies = attrgetter("reads_data"), attrgetter("varies")
_MOST_ENUMERATED = 1 << 18  # combinations of sizes


class Atom:
    """A term that is not itself a sum. `low` and `high` bound it, both included."""

    low: int
    high: int
    variables: frozenset[Var]
    sizes: frozenset[Size] = frozenset()  # that it is computed from
    varies = False  # whether it or its range depends on sizes
    reads_data = False

    def rebuild(self, change: Callable[[Index], Index]) -> Index:
        """Return this atom with `change` applied to its operands."""
        return Index.of(self)

    def bound(self, upper: bool) -> Index:
        """Return the least or the most that this atom can be, in terms of sizes."""
        return Index.of(self.high if upper else self.low)

    def at(self, values: Mapping[Size, Any]) -> Any:
        """Return the value of an atom of sizes alone. `values` holds numbers or arrays."""
        raise NotImplementedError


class Symbolic:
    """What stands for an index without being one: see `Varying`."""

    index: Index


class Var(Atom):
    """A variable in [0, extent). Two variables are the same only if they are the same object."""

    def __init__(self, name: str, extent: int, is_lane: bool = False, end: Index | None = None) -> None:
        """`end` is a tighter limit than a fixed extent, which may depend on sizes and on outer variables."""
        self.name, self.extent, self.is_lane = name, extent, is_lane
        self._end = Index.of(extent) if end is None else end
        self.low, self.high = 0, max(self._end.high - 1, 0)
        self.variables, self.varies = frozenset((self,)), self._end.varies

    @property
    def index(self) -> Index:
        return Index.of(self)

    def bound(self, upper: bool) -> Index:
        return self._end.bound(True) - 1 if upper and self.varies else super().bound(upper)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Size(Atom):
    """A number that a run takes from an input's shape or from data. Kernels find it in the table of sizes."""

    number: int  # its place in that table
    name: str
    low: int
    high: int
    from_data: bool = False
    variables = frozenset()
    varies = True

    @property
    def sizes(self) -> frozenset[Size]:  # type: ignore[override]
        return frozenset((self,))

    def at(self, values: Mapping[Size, Any]) -> Any:
        return values[self]

    def __repr__(self) -> str:
        return self.name


class _Compound(Atom):
    def __init__(self, first: Index, second: Index, low: int, high: int) -> None:
        self.first, self.second, self.low, self.high = first, second, low, high
        self.variables = first.variables | second.variables
        self.reads_data = first.reads_data or second.reads_data
        self._hash = hash((type(self).__name__, first, second))
        if first.varies or second.varies:
            self.varies, self.sizes = True, first.sizes | second.sizes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.first, self.second, self.low, self.high)  # a hash holds in one process only

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.first == other.first and self.second == other.second


class Quotient(_Compound):
    """A divisor that varies counts as 1 where it is 0. It is then the extent of a tensor with no elements."""

    def rebuild(self, change: Callable[[Index], Index]) -> Index:
        return change(self.first) // change(self.second)

    def bound(self, upper: bool) -> Index:
        return self.first.bound(upper) // self.second

    def at(self, values: Mapping[Size, Any]) -> Any:
        return self.first.at(values) // np.maximum(self.second.at(values), 1)

    def __repr__(self) -> str:
        return f"({self.first.bracketed()} // {self.second.bracketed()})"


class Remainder(_Compound):
    @cached_property
    def quotient(self) -> Index:
        return self.first // self.second

    def rebuild(self, change: Callable[[Index], Index]) -> Index:
        return change(self.first) % change(self.second)

    def bound(self, upper: bool) -> Index:
        return self.second - 1 if upper and self.second.terms else super().bound(upper)

    def at(self, values: Mapping[Size, Any]) -> Any:
        return self.first.at(values) % np.maximum(self.second.at(values), 1)

    def __repr__(self) -> str:
        return f"({self.first.bracketed()} % {self.second.bracketed()})"


class Least(_Compound):
    def rebuild(self, change: Callable[[Index], Index]) -> Index:
        return least(change(self.first), change(self.second))

    def bound(self, upper: bool) -> Index:
        return least(self.first.bound(upper), self.second.bound(upper))

    def at(self, values: Mapping[Size, Any]) -> Any:
        return np.minimum(self.first.at(values), self.second.at(values))

    def __repr__(self) -> str:
        return f"min({self.first}, {self.second})"


class Greatest(_Compound):
    def rebuild(self, change: Callable[[Index], Index]) -> Index:
        return greatest(change(self.first), change(self.second))

    def bound(self, upper: bool) -> Index:
        return greatest(self.first.bound(upper), self.second.bound(upper))

    def at(self, values: Mapping[Size, Any]) -> Any:
        return np.maximum(self.first.at(values), self.second.at(values))

    def __repr__(self) -> str:
        return f"max({self.first}, {self.second})"


class Scaled(_Compound):
    """A product. `second` is of sizes alone, and `first` is one atom, or of sizes alone too. See `_product`."""

    @cached_property
    def factors(self) -> tuple[Index, ...]:
        return _factors(self.first)[1] + _factors(self.second)[1]

    def rebuild(self, change: Callable[[Index], Index]) -> Index:
        return change(self.first) * change(self.second)

    def bound(self, upper: bool) -> Index:
        return self.first.bound(upper) * self.second if self.second.low >= 0 else super().bound(upper)

    def at(self, values: Mapping[Size, Any]) -> Any:
        return self.first.at(values) * self.second.at(values)

    def __repr__(self) -> str:
        return "*".join(factor.bracketed() for factor in self.factors)


class Index:
    """An immutable weighted sum of atoms. `terms` keeps its insertion order, so that generated code is reproducible."""

    __slots__ = ("constant", "terms")

    def __init__(self, terms: Mapping[Atom, int], constant: int = 0) -> None:
        self.terms, self.constant = terms, constant

    @staticmethod
    def of(value: IndexLike | Atom) -> Index:
        if isinstance(value, Index):
            return value
        if isinstance(value, Atom):
            fixed = value.low == value.high and not value.reads_data
            return Index({}, value.low) if fixed else Index({value: 1})
        return value.index if isinstance(value, Symbolic) else Index({}, int(value))

    @property
    def low(self) -> int:
        total = self.constant
        for atom, weight in self.terms.items():
            total += weight * (atom.low if weight > 0 else atom.high)
        return total

    @property
    def high(self) -> int:
        total = self.constant
        for atom, weight in self.terms.items():
            total += weight * (atom.high if weight > 0 else atom.low)
        return total

    @property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(atom.variables for atom in self.terms))

    @property
    def sizes(self) -> frozenset[Size]:
        return frozenset().union(*(atom.sizes for atom in self.terms))

    @property
    def varies(self) -> bool:
        return any(map(_varies, self.terms))

    @property
    def is_uniform(self) -> bool:
        """Whether it is the same throughout a kernel: a constant, or of sizes alone."""
        return not any(atom.variables or atom.reads_data for atom in self.terms)

    @property
    def range(self) -> tuple[int, int]:
        """The least and the most. Unlike `low` and `high`, it allows for sizes and the variables that they limit."""
        if not self.varies:
            return self.low, self.high
        lower, upper = (self, self) if self.is_uniform else (self.bound(False), self.bound(True))
        return max(self.low, _extremes(lower)[0]), min(self.high, _extremes(upper)[1])

    def bound(self, upper: bool) -> Index:
        """Return the least or the most that this index can be, in terms of sizes."""

        def limit(atom: Atom, upper: bool) -> Index:
            if not atom.varies:
                return Atom.bound(atom, upper)
            return _bound(atom, upper) if atom.variables or atom.reads_data else Index({atom: 1})

        limits = [limit(atom, upper == (weight > 0)) for atom, weight in self.terms.items()]
        return weighted_sum(limits, list(self.terms.values()), self.constant)

    def at(self, values: Mapping[Size, Any]) -> Any:
        """Return the value of an index of sizes alone. `values` holds numbers or arrays."""
        return sum((weight * atom.at(values) for atom, weight in self.terms.items()), self.constant)

    @property
    def reads_data(self) -> bool:
        return any(map(_reads_data, self.terms))

    @property
    def lane(self) -> Var | None:
        """The lane variable, if this index differs from one lane of a vector to the next."""
        for atom in self.terms:
            for variable in atom.variables:
                if variable.is_lane:
                    return variable
        return None

    @property
    def lanes(self) -> int:
        variable = self.lane
        return variable.extent if variable else 1

    @property
    def run_start(self) -> Index | None:
        """The first lane's index if this is a vector of consecutive positions, and otherwise None."""
        variable = self.lane
        return self.substitute({variable: Index.of(0)}) if variable and self.stride(variable) == 1 else None

    def stride(self, variable: Var) -> int | None:
        """Return how far one step of the variable moves this index, or None if that varies."""
        if any(atom is not variable and variable in atom.variables for atom in self.terms):
            return None
        return self.terms.get(variable, 0)

    def slope(self, variable: Var) -> Index | None:
        """The same, where the step may depend on sizes."""
        own = Index({atom: weight for atom, weight in self.terms.items() if variable in atom.variables})
        if any(
            atom is not variable and not (type(atom) is Scaled and atom.first == variable.index) for atom in own.terms
        ):
            return None
        return own.substitute({variable: Index.of(1)})

    def map_atoms(self, change: Callable[[Atom], Index]) -> Index:
        return weighted_sum([change(atom) for atom in self.terms], list(self.terms.values()), self.constant)

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        if isinstance(variable := self.lone_atom(), Var):  # as most are, so the shortcut speeds up lowering
            return values.get(variable, self)

        def change(atom: Atom) -> Index:
            if isinstance(atom, Var):
                return values[atom] if atom in values else Index({atom: 1})
            if atom.variables.isdisjoint(values):
                return Index({atom: 1})
            return atom.rebuild(lambda operand: operand.substitute(values))

        return self.map_atoms(change) if self.terms else self

    def __add__(self, other: IndexLike) -> Index:
        if type(other) is not int:
            other = Index.of(other)
            if other.terms:
                return weighted_sum((self, other), (1, 1))
            other = other.constant
        return Index(self.terms, self.constant + other)

    __radd__ = __add__

    def __mul__(self, factor: IndexLike) -> Index:
        if type(factor) is not int:
            factor = Index.of(factor)
            if factor.terms:
                return self._scaled(factor) if factor.is_uniform else factor._scaled(self)
            factor = factor.constant
        terms = {atom: weight * factor for atom, weight in self.terms.items()} if factor else {}
        return Index(terms, self.constant * factor)

    def _scaled(self, scale: Index) -> Index:
        assert scale.is_uniform, f"{self} times {scale} is no index"
        if not self.terms or not scale.terms:
            return scale * self.constant if scale.terms else self * scale.constant
        weight, factors = _factors(scale)
        if self.is_uniform:
            own_weight, own = _factors(self)
            return _product(own + factors) * (weight * own_weight)
        parts = [_product(_factors(Index({atom: 1}))[1] + factors) for atom in self.terms]
        return weighted_sum([*parts, _product(factors)], [*self.terms.values(), self.constant]) * weight

    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: IndexLike) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, divisor: IndexLike) -> Index:
        if type(divisor) is not int:
            divisor = Index.of(divisor)
            if divisor.terms:
                weight, factors = _factors(divisor)
                return reduce(_over_sizes, factors, self) // weight
            divisor = divisor.constant
        if divisor == 1:
            return self
        whole, rest = self._split(divisor)
        if rest.low // divisor == rest.high // divisor and not rest.reads_data:
            return whole + rest.low // divisor
        if factored := rest._factor(divisor):
            factor, coarse, _ = factored
            return whole + coarse // (divisor // factor)
        if rest.is_uniform and max(rest.terms.values()) < 0:  # so that rounding up has one form
            return whole - (divisor - 1 - rest) // divisor
        # A chain of strides then gives one division of a size, whatever their padding.
        inner = (rest - rest.constant if rest.is_uniform else rest).lone_atom()
        if isinstance(inner, Quotient) and not inner.second.terms:
            return whole + (inner.first + inner.second * rest.constant) // (inner.second.constant * divisor)
        inner = rest.lone_atom()
        if isinstance(inner, Remainder) and not inner.second.terms and inner.second.constant % divisor == 0:
            return whole + inner.first // divisor % (inner.second.constant // divisor)
        return whole + Index.of(Quotient(rest, Index.of(divisor), rest.low // divisor, rest.high // divisor))

    def _over_sizes(self, factor: Index) -> Index:
        """Return the quotient by one factor of a product of sizes."""
        whole, rest = self._split_by_sizes(factor)
        if not rest.terms and rest.constant in (0, -1):
            return whole + rest.constant
        if not rest.reads_data and undecided(within(rest, 0, factor)) == ():
            return whole
        ends = [dividend // max(divisor, 1) for dividend in rest.range for divisor in factor.range]
        most = max(ends) if rest.is_uniform else min(max(ends), (rest.bound(True) // factor).high)
        return whole + Index.of(Quotient(rest, factor, min(ends), max(most, min(ends))))

    def _split_by_sizes(self, factor: Index) -> tuple[Index, Index]:
        """Return (whole, rest) such that this is whole * factor + rest."""
        whole, rest = Index.of(0), self
        for atom, weight in self.terms.items():
            if factor in (factors := list(_factors(Index({atom: 1}))[1])):
                factors.remove(factor)
                whole, rest = whole + _product(tuple(factors)) * weight, rest - Index({atom: weight})
        # A sum that is multiplied by a number alone is spread over its terms.
        first, weight = next(iter(factor.terms.items()))
        count = rest.terms.get(first, 0) // weight
        if count and all(rest.terms.get(atom) == count * weight for atom, weight in factor.terms.items()):
            return whole + count, rest - factor * count
        return whole, rest

    def __mod__(self, divisor: IndexLike) -> Index:
        if type(divisor) is not int:
            divisor = Index.of(divisor)
            if divisor.terms:
                return self._modulo_sizes(divisor)
            divisor = divisor.constant
        if divisor == 1:
            return Index({})
        _, rest = self._split(divisor)
        if rest.low // divisor == rest.high // divisor:
            return rest - rest.low // divisor * divisor
        if factored := rest._factor(divisor):
            factor, coarse, fine = factored
            return coarse % (divisor // factor) * factor + fine
        inner = rest.lone_atom()
        if isinstance(inner, Remainder) and not inner.second.terms and inner.second.constant % divisor == 0:
            return inner.first % divisor
        if rest.is_uniform and type(inner := (-rest).lone_atom()) is Remainder and inner.second == Index.of(divisor):
            return -inner.first % divisor
        step = gcd(divisor, *rest.terms.values())
        return Index.of(Remainder(rest, Index.of(divisor), 0, divisor - step + rest.constant % step))

    def _modulo_sizes(self, divisor: Index) -> Index:
        quotient = self // divisor
        known = {part for atom in self.terms for factor in _factors(Index({atom: 1}))[1] for part in factor.terms}
        whole = Index({a: w for a, w in quotient.terms.items() if a in known or type(a) is Scaled}, quotient.constant)
        rest = self - whole * divisor
        return rest if whole == quotient else Index.of(Remainder(rest, divisor, 0, max(divisor.high - 1, 0)))

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """Return (whole, rest) such that this is whole * divisor + rest."""
        if divisor <= 0:
            raise ValueError(f"an index is divided by {divisor}")
        whole = {atom: weight // divisor for atom, weight in self.terms.items() if weight % divisor == 0}
        rest = {atom: weight for atom, weight in self.terms.items() if weight % divisor}
        return Index(whole, self.constant // divisor), Index(rest, self.constant % divisor)

    def _factor(self, divisor: int) -> tuple[int, Index, Index] | None:
        """Return (factor, coarse, fine) such that this is coarse * factor + fine, with fine below the factor."""
        for factor in sorted({gcd(weight, divisor) for weight in self.terms.values()} - {1}, reverse=True):
            coarse, fine = self._split(factor)
            if fine.low >= 0 and fine.high < factor:
                return factor, coarse, fine
        return None

    def lone_atom(self) -> Atom | None:
        return next(iter(self.terms)) if self.constant == 0 and list(self.terms.values()) == [1] else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        return hash((frozenset(self.terms.items()), self.constant))

    def bracketed(self) -> str:
        return repr(self) if self.lone_atom() or (not self.terms and self.constant >= 0) else f"({self})"

    def __repr__(self) -> str:
        parts = [repr(atom) if weight == 1 else f"{weight}*{atom}" for atom, weight in self.terms.items()]
        if self.constant or not parts:
            parts.append(str(self.constant))
        return " + ".join(parts).replace("+ -", "- ")


IndexLike = Index | int
Indices = tuple[Index, ...]


def _factors(index: Index) -> tuple[int, tuple[Index, ...]]:
    """Return an index as a number times factors. Each is one atom, or a sum of sizes with no common divisor."""
    if len(index.terms) == 1 and not index.constant:
        ((atom, weight),) = index.terms.items()
        if weight > 0 or atom.low >= 0:
            return weight, atom.factors if isinstance(atom, Scaled) else (Index({atom: 1}),)
    common = gcd(index.constant, *index.terms.values()) * (1 if index.high > 0 else -1)
    return common, (Index({atom: weight // common for atom, weight in index.terms.items()}, index.constant // common),)


@lru_cache(maxsize=1 << 14)
def _product(factors: tuple[Index, ...]) -> Index:
    """Return the product, in one order for all that are equal: a factor with variables first, then the others."""
    if len(factors) < 2:
        return factors[0] if factors else Index.of(1)
    first, *others = sorted(
        factors,
        key=lambda factor: (
            (True, sorted(map(repr, factor.terms)), repr(factor)) if factor.is_uniform else (False, [], "")
        ),
    )
    second = _product(tuple(others))
    ends = [a * b for a in (first.low, first.high) for b in (second.low, second.high)]
    return Index.of(Scaled(first, second, min(ends), max(ends)))


# Every row and every vector of a tile asks the same few questions.
_over_sizes = lru_cache(maxsize=1 << 14)(Index._over_sizes)


@lru_cache(maxsize=1 << 14)
def _bound(atom: Atom, upper: bool) -> Index:
    return atom.bound(upper)


@lru_cache(maxsize=1 << 14)
def _extremes(index: Index) -> tuple[int, int]:
    """Return the least and the most of an index of sizes. Where a size occurs twice, it tries all of its values."""
    sizes = list(index.sizes)
    is_plain = all(isinstance(atom, Size) for atom in index.terms)
    if is_plain or max(-index.low, index.high) >= 1 << 62:
        return index.low, index.high
    grains = [_grain(index, size) for size in sizes]
    tried = [range(size.low // grain * grain, size.high + 1, grain) for size, grain in zip(sizes, grains, strict=True)]
    if prod(map(len, tried)) > _MOST_ENUMERATED:
        return index.low, index.high
    found = index.at(dict(zip(sizes, np.ix_(*(np.arange(r.start, r.stop, r.step) for r in tried)), strict=True)))
    return int(found.min()), int(found.max())


def _grain(index: Index, size: Size) -> int:
    """Return a number such that the index changes only where the size reaches one of its multiples."""

    def of(atom: Atom) -> int:
        if not isinstance(atom, _Compound) or size not in atom.sizes:
            return int(atom == size)
        if isinstance(atom, Quotient) and atom.first.terms == {size: 1} and not atom.second.terms:
            return gcd(atom.first.constant, atom.second.constant)
        return gcd(_grain(atom.first, size), _grain(atom.second, size))

    return gcd(*map(of, index.terms))


def weighted_sum(indices: Sequence[IndexLike], weights: Sequence[int], constant: int = 0) -> Index:
    terms: dict[Atom, int] = {}
    if isinstance(constant, Symbolic):
        indices, weights, constant = (*indices, constant), (*weights, 1), 0
    for index, weight in zip(indices, weights, strict=True):
        if not isinstance(index, Index):
            index = Index.of(index)
        if type(weight) is not int:
            index, weight = index * weight, 1
        constant += index.constant * weight
        for atom, inner in index.terms.items():
            if total := terms.get(atom, 0) + inner * weight:
                terms[atom] = total
            else:
                terms.pop(atom, None)
    return _recombine(Index(terms, constant))


def _recombine(index: Index) -> Index:
    """Turns (x // n) * n + x % n back into x. That is what makes a reshape of dense data free."""
    for atom, weight in index.terms.items():
        if type(atom) is Remainder and not atom.second.terms:
            scale = weight * atom.second.constant
            parts = atom.quotient.terms
            is_whole = parts and all(index.terms.get(part) == inner * scale for part, inner in parts.items())
            # x - x % n is (x // n) * n, which shows that a size was padded to a multiple.
            is_rounded = atom.first.is_uniform and all(
                index.terms.get(part) == -inner * weight for part, inner in atom.first.terms.items()
            )
            if is_whole or is_rounded:
                rest = Index({a: w for a, w in index.terms.items() if a is not atom}, index.constant)
                return weighted_sum((rest, atom.quotient, atom.first), (1, -scale, weight))
        elif atom.varies and (found := _recombine_by_sizes(index, atom, weight)):
            return found
    return index


def _recombine_by_sizes(index: Index, atom: Atom, weight: int) -> Index | None:
    """The same, where the remainder's divisor or its stride varies."""
    remainder, stride = (atom.first.lone_atom(), atom.second * weight) if type(atom) is Scaled else (atom, weight)
    if type(remainder) is not Remainder:
        return None
    quotient = remainder.quotient * (remainder.second * stride)
    parts = {part: inner for part, inner in quotient.terms.items() if part.variables or not remainder.variables}
    if not parts or any(index.terms.get(part) != inner for part, inner in parts.items()):
        return None
    rest = Index({a: w for a, w in index.terms.items() if a is not atom}, index.constant)
    return weighted_sum((rest, quotient, remainder.first * stride), (1, -1, 1))


def least(first: IndexLike, second: IndexLike) -> Index:
    a, b = Index.of(first), Index.of(second)
    difference = a - b
    low, high = difference.range
    if not difference.reads_data and (high <= 0 or low >= 0):
        return a if high <= 0 else b
    return Index.of(Least(a, b, min(a.low, b.low), min(a.high, b.high)))


def greatest(first: IndexLike, second: IndexLike) -> Index:
    a, b = Index.of(first), Index.of(second)
    difference = a - b
    low, high = difference.range
    if not difference.reads_data and (high <= 0 or low >= 0):
        return b if high <= 0 else a
    return Index.of(Greatest(a, b, max(a.low, b.low), max(a.high, b.high)))


@cache
def lane(width: int) -> Index:
    """Return the position within a vector of this width. An expression that uses it is such a vector."""
    return Var(f"lane{width}", width, is_lane=True).index


def within(index: IndexLike, begin: IndexLike, end: IndexLike) -> Indices:
    """Return the conditions for begin <= index < end. A condition is an index, and holds where it is not negative."""
    return Index.of(index) - begin, Index.of(end) - 1 - index


def undecided(conditions: Sequence[IndexLike]) -> Indices | None:
    """Return the conditions that the variables' ranges do not already prove, or None if one can never hold."""
    ranges = {index: index.range for index in map(Index.of, conditions)}
    if any(high < 0 for _, high in ranges.values()):
        return None
    return tuple(condition for condition, (low, _) in ranges.items() if low < 0)


def flatten(indices: Sequence[IndexLike], shape: Sequence[int]) -> Index:
    return weighted_sum(indices, [prod(shape[axis + 1 :]) for axis in range(len(shape))])


def unflatten(position: IndexLike, shape: Sequence[int]) -> Indices:
    """The inverse of `flatten`. The position must lie within the shape."""
    rest, indices = Index.of(position), []
    leading = next((axis for axis, extent in enumerate(shape) if extent != 1), len(shape))
    for axis in reversed(range(len(shape))):
        extent = shape[axis] or 1
        indices.append(Index.of(0) if extent == 1 else rest if axis == leading else rest % extent)
        if axis <= leading:
            break
        rest //= extent
    return (Index.of(0),) * (len(shape) - len(indices)) + tuple(reversed(indices))


def size_of(variables: Sequence[Var]) -> int:
    return prod(variable.extent for variable in variables)


def spread(position: Index, variables: Sequence[Var]) -> dict[Var, Index]:
    """Return the value of each variable, when their loops are merged into one that is at this position."""
    return dict(zip(variables, unflatten(position, [variable.extent for variable in variables]), strict=True))
