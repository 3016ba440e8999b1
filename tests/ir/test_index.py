"""The index algebra against Python's integers, at every point of small domains."""

import operator
from itertools import product
from math import prod
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from luthier.ir.index import (
    Greatest,
    Index,
    Least,
    Quotient,
    Remainder,
    Var,
    flatten,
    greatest,
    lane,
    least,
    undecided,
    unflatten,
    weighted_sum,
    within,
)

ATOMS = {Quotient: operator.floordiv, Remainder: operator.mod, Least: np.minimum, Greatest: np.maximum}
# Many share a factor, since that is when rules apply.
NUMBERS = (1, 2, 2, 3, 3, 4, 4, 5, 6, 6, 7, 8, 9, 10, 12, 12, 15, 16, 18, 24, 30, 36)
seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)
shapes = st.lists(st.integers(1, 6), max_size=4)


def domain(*extents):
    """Variables, and their values at every point."""
    grid = np.indices(extents).astype(object)
    return {Var(f"v{axis}", extent): grid[axis] for axis, extent in enumerate(extents)}


def value_of(index, points):
    total = 0 * next(iter(points.values())) + index.constant
    for atom, weight in index.terms.items():
        if isinstance(atom, Var):
            values = points[atom]
        else:
            values = ATOMS[type(atom)](value_of(atom.first, points), value_of(atom.second, points))
        total = total + weight * values
    return total


def check(index, expected, points):
    assert np.array_equal(value_of(index, points), expected), index
    assert index.low <= expected.min() and expected.max() <= index.high, index
    assert 0 not in index.terms.values()


def random_index(random, points, depth):
    """An index and the same arithmetic on integers, checked at each step."""
    if depth == 0:
        weights = [random.choice((0, 1, 1, 1, -1)) * random.choice(NUMBERS) for _ in points]
        constant = random.choice((0, random.randint(-20, 20)))
        values = sum(weight * each for weight, each in zip(weights, points.values(), strict=True)) + constant
        return weighted_sum([variable.index for variable in points], weights, constant), values
    (a, x), n = random_index(random, points, depth - 1), random.choice(NUMBERS)
    k = random.randint(-6, 6)
    if random.random() < 0.3:
        b, y = random_index(random, points, random.randrange(depth))
        on_indices, on_integers = random.choice(
            [(operator.add,) * 2, (operator.sub,) * 2, (least, np.minimum), (greatest, np.maximum)]
        )
        index, expected = on_indices(a, b), on_integers(x, y)
    else:
        operation = random.choice(
            [lambda v: v // n, lambda v: v % n] * 4
            + [lambda v: v * k, lambda v: k - v, lambda v: v + k, lambda v: -v, lambda v: v // n * n * k + v % n * k]
            + [lambda v: v // n * (n + k) + v % n, lambda v: v // n % 3 * n + v % n]
        )
        index, expected = operation(a), operation(x)
    check(index, expected, points)
    return index, expected


def random_cases(seed, count):
    random = Random(seed)
    for _ in range(count):
        points = domain(*(random.choice((1, 2, 3, 4, 6, 7, 13)) for _ in range(random.randint(1, 3))))
        yield random, points, *random_index(random, points, random.randint(1, 5))


@pytest.mark.parametrize("seed", range(4))
def test_operations_bounds_and_strides(seed):
    for _, points, index, expected in random_cases(seed, 800):
        for axis, variable in enumerate(points):
            steps = np.diff(expected, axis=axis)
            if (stride := index.stride(variable)) is not None:
                assert np.all(steps == stride), index
            if variable not in index.variables:
                assert stride == 0


@pytest.mark.parametrize("seed", range(2))
def test_substitution(seed):
    for random, points, index, _ in random_cases(100 + seed, 400):
        replacements, moved = {}, dict(points)
        for variable in random.sample(list(points), random.randint(1, len(points))):
            other, values = random_index(random, points, random.randint(0, 2))
            last = variable.extent - 1
            if random.random() < 0.7:
                replacements[variable], moved[variable] = other % variable.extent, values % variable.extent
            else:
                replacements[variable], moved[variable] = greatest(0, least(other, last)), values.clip(0, last)
        check(index.substitute(replacements), value_of(index, moved), points)


def test_conditions():
    for random, points, index, values in random_cases(200, 600):
        begin, end = random.randint(-30, 10), random.randint(-10, 40)
        remaining = undecided(within(index, begin, end))
        holds = np.full(values.shape, remaining is not None)
        for condition in remaining or ():
            holds &= value_of(condition, points) >= 0
        assert np.array_equal(holds, (begin <= values) & (values < end))


def test_a_remainder_keeps_the_constant_that_its_steps_skip():
    points = domain(5, 5)
    (a, x), (b, y) = points.items()
    check((4 * a.index + 6 * b.index + 1) % 12, (4 * x + 6 * y + 1) % 12, points)


@seeded
@given(shapes)
def test_unflatten_agrees_with_numpy_and_flatten_undoes_it(shape):
    points = domain(prod(shape))
    (position,) = points
    indices = unflatten(position.index, shape)
    for index, expected in zip(indices, np.indices(shape), strict=True):
        check(index, expected.ravel(), points)
    assert flatten(indices, shape) == position.index


@seeded
@given(shapes)
def test_unflatten_undoes_flatten(shape):
    indices = tuple(Var("i", extent).index for extent in shape)
    assert unflatten(flatten(indices, shape), shape) == indices


def regrouped(random, factors):
    shape = [1]
    for factor in random.sample(factors, len(factors)):
        shape[-1] *= factor
        shape += [1] * random.choice((0, 1, 1, 2))
    return shape


def test_reshapes_of_dense_data_cost_no_division():
    random = Random(0)
    for _ in range(500):
        factors = random.choices((2, 2, 3, 4, 5, 7), k=random.randint(1, 5))
        before, after = regrouped(random, factors), regrouped(random, factors)
        position = flatten([Var(f"i{axis}", extent).index for axis, extent in enumerate(after)], after)
        assert flatten(unflatten(position, before), before) == position, (before, after)


def test_splits_simplify():
    outer, inner = Var("outer", 5).index, Var("inner", 8).index
    assert (outer * 8 + inner) // 8 == outer
    assert (outer * 8 + inner) % 8 == inner
    assert (outer * 8 + inner) // 16 == outer // 2
    assert least(inner, 7) == greatest(inner, 0) == inner
    assert inner - inner == Index.of(0)


def test_equality_ignores_the_order_of_terms_but_not_the_identity_of_variables():
    a, b = Var("a", 9).index, Var("a", 9).index
    assert len({(a + b) // 2, (b + a) // 2}) == 1
    assert a != b
    assert a // 2 != a % 2


def test_lanes():
    i = Var("i", 9).index
    assert i.lane is None and lane(1).lane is None
    assert ((i + lane(8)) // 3).lane.extent == 8
    assert (i + 2 * lane(8)).stride(lane(8).lane) == 2


@pytest.mark.parametrize(("operation", "divisor"), list(product((operator.floordiv, operator.mod), (0, -2))))
def test_divisors_are_positive(operation, divisor):
    with pytest.raises(ValueError, match="divided by"):
        operation(Var("i", 4).index, divisor)
