"""Minimal filtering in one dimension: `results` outputs of a filter of `taps` from results + taps - 1 products."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from math import prod

from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr, MultiplyAdd

Matrix = tuple[tuple[Fraction, ...], ...]

# Evaluation points besides infinity, by the number of products. Pairs of opposite points let a transform share
# its even and odd sums. Points near 1 and their reciprocals lose the least precision.
_PAIRS = {
    1: (),
    2: (),
    3: ("1",),
    4: ("1",),
    5: ("3/2", "2/3"),
    6: ("3/2", "2/3"),
    7: ("1", "2", "1/2"),
    8: ("1", "2", "1/2"),
}
MOST_PRODUCTS = max(_PAIRS)


@dataclass(frozen=True)
class Algorithm:
    """results = output @ ((weights @ filter) * (input @ values))"""

    input: Matrix
    weights: Matrix
    output: Matrix

    @property
    def products(self) -> int:
        return len(self.input)

    @cached_property
    def input_instructions(self) -> int:
        return _instructions(self.input)

    @cached_property
    def output_instructions(self) -> int:
        return _instructions(self.output)


def _polynomial(roots: Sequence[Fraction], length: int) -> tuple[Fraction, ...]:
    """Return the coefficients of the monic polynomial with these roots, lowest power first."""
    coefficients = [Fraction(1)]
    for root in roots:
        raised, kept = [Fraction(0), *coefficients], [*coefficients, Fraction(0)]
        coefficients = [low - root * high for low, high in zip(raised, kept, strict=True)]
    return (*coefficients, *[Fraction(0)] * (length - len(coefficients)))


@cache
def algorithm(results: int, taps: int, light_weights: bool = False) -> Algorithm:
    """Return the matrices of F(results, taps). `light_weights` moves the scale factors from weights to input."""
    products = results + taps - 1
    points = [Fraction(0)] * (products % 2 == 0) + [
        sign * Fraction(point) for point in _PAIRS[products] for sign in (1, -1)
    ]
    inputs, weights = [], []
    for point in points:
        others = [other for other in points if other != point]
        factor = Fraction(1) / prod((point - other for other in others), start=1)
        on_input, on_weights = (factor, Fraction(1)) if light_weights else (Fraction(1), factor)
        inputs.append(tuple(on_input * coefficient for coefficient in _polynomial(others, products)))
        weights.append(tuple(on_weights * point**tap for tap in range(taps)))
    inputs.append(_polynomial(points, products))
    weights.append(tuple(Fraction(tap == taps - 1) for tap in range(taps)))
    outputs = [(*(point**row for point in points), Fraction(row == results - 1)) for row in range(results)]
    return Algorithm(tuple(inputs), tuple(weights), tuple(outputs))


_Terms = list[tuple[float, Expr]]


def _total(terms: _Terms) -> Expr:
    """Return the weighted sum. It starts from a term of weight 1, if any, so that each other takes one instruction."""
    (weight, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if weight == 1 else total * weight
    for weight, value in rest:
        total = total + value if weight == 1 else total - value if weight == -1 else MultiplyAdd(value, weight, total)
    return total


def _mirrored(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether two rows or columns differ, and only in signs."""
    return tuple(first) != tuple(second) and all(abs(a) == abs(b) for a, b in zip(first, second, strict=True))


def transform(builder: Builder, matrix: Matrix, values: Sequence[Expr]) -> list[Expr]:
    """Emit matrix @ values, unrolled. Zeros are skipped, and rows or columns that differ only in signs share work."""
    held = [builder.let(value) for value in values]
    rows = [[weight.numerator / weight.denominator for weight in row] for row in matrix]
    for left in range(len(held) - 1):
        first, second = ([row[column] for row in rows] for column in (left, left + 1))
        if all(first) and _mirrored(first, second):
            pair = held[left], held[left + 1]
            held[left : left + 2] = builder.let(pair[0] + pair[1]), builder.let(pair[0] - pair[1])
            for row, a, b in zip(rows, first, second, strict=True):
                row[left : left + 2] = (a + b) / 2, (a - b) / 2
    results: list[Expr] = []
    while len(results) < len(rows):
        row, following = rows[len(results)], rows[len(results) + 1 : len(results) + 2]
        terms = [(weight, value) for weight, value in zip(row, held, strict=True) if weight]
        if following and _mirrored(row, following[0]):
            same = [a == b for a, b in zip(row, following[0], strict=True) if a]
            even, odd = (
                [term for term, kept in zip(terms, same, strict=True) if kept == side] for side in (True, False)
            )
            if even:
                scale = odd[-1][0]
                common = builder.let(_total(even))
                differing = builder.let(_total([(weight / scale, value) for weight, value in odd]))
                results += [_total([(1.0, common), (sign * scale, differing)]) for sign in (1, -1)]
                continue
        results.append(_total(terms))
    return results


def _instructions(matrix: Matrix) -> int:
    """Estimate the instructions of a transform. Opposite evaluation points roughly halve them."""
    return round(0.55 * sum(bool(weight) for row in matrix for weight in row))
