"""Indices over sizes, against Python's own arithmetic."""

import pickle
import random
from math import prod

import pytest

from luthier.ir.extents import Undecided, Unequal, agree, at_sizes, extent_of, larger, most, smaller
from luthier.ir.index import Index, Size, Var, flatten, greatest, least, undecided, unflatten, within

SIZES = Size(0, "b", 1, 5), Size(1, "h", 0, 9), Size(2, "w", 2, 40)
B, H, W = map(extent_of, SIZES)
EXTENTS = (
    B,
    H,
    W,
    W + 2,
    (W - 1) // 2 + 1,
    B * W,
    3 * W,
    2 * H + 2,
    4,
    6,
    smaller(W, 7),
    9 - H,
    -(-W // 3),
    B * (H + 1) * 2,
)


def value_of(index, sizes, positions):
    return int(index.substitute({variable: Index.of(n) for variable, n in positions.items()}).at(sizes))


def random_index(rng, variables, depth):
    """Return an index, and a function that gives its value from the sizes and the variables' positions."""
    if depth == 0:
        variable, extent = rng.choice(variables), rng.choice(EXTENTS)
        if rng.random() < 0.7:
            return variable.index, lambda sizes, positions: positions[variable]
        return Index.of(extent), lambda sizes, positions: at_sizes(extent, sizes)
    (a, first), (b, second) = (random_index(rng, variables, rng.randrange(depth)) for _ in range(2))
    extent = rng.choice(EXTENTS)
    return rng.choice(
        [
            (a + b, lambda *at: first(*at) + second(*at)),
            (a - b - 1, lambda *at: first(*at) - second(*at) - 1),
            (a * extent + b, lambda *at: first(*at) * at_sizes(extent, at[0]) + second(*at)),
            (a // extent, lambda *at: first(*at) // at_sizes(extent, at[0])),
            (a % extent, lambda *at: first(*at) % at_sizes(extent, at[0])),
            (a // extent * extent + a % extent, lambda *at: first(*at) + 0 // at_sizes(extent, at[0])),
            (least(a, b), lambda *at: min(first(*at), second(*at))),
            (greatest(a, b), lambda *at: max(first(*at), second(*at))),
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_random_indices_have_the_right_values_and_ranges(seed):
    rng, compared = random.Random(seed), 0
    for _ in range(40):
        variables = [Var(name, rng.choice(EXTENTS)) for name in "ijk"]
        index, expected = random_index(rng, variables, 4)
        for _ in range(8):
            sizes = {size: rng.choice((size.low, size.high, rng.randint(size.low, size.high))) for size in SIZES}
            if all(at_sizes(extent, sizes) for extent in EXTENTS):
                positions = {variable: rng.randrange(at_sizes(variable.extent, sizes)) for variable in variables}
                assert value_of(index, sizes, positions) == expected(sizes, positions), index
                assert index.range[0] <= expected(sizes, positions) <= index.range[1], index
                compared += 1
    assert compared > 50


@pytest.mark.parametrize(
    "shape", [(B, W, 12, 32), (B, 3, H + 1, (W - 1) // 2 + 1), (4, B * W, 6), (W + 2, W + 2), (B, 2 * H + 2, 3 * W)]
)
def test_a_dense_tensor_is_flattened_and_unflattened_for_nothing(shape):
    at, position = tuple(Var("i", extent).index for extent in shape), Var("p", prod(shape)).index
    assert flatten(unflatten(position, shape), shape) == position
    assert flatten(unflatten(flatten(at, shape), shape), shape) == flatten(at, shape)
    if all(Index.of(extent).lone_atom() or isinstance(extent, int) for extent in shape):
        assert unflatten(flatten(at, shape), shape) == at


def test_a_variable_is_known_to_lie_within_its_extent():
    piece = Var("piece", W // 4).index
    assert undecided(within(Var("x", W).index, 0, W)) == undecided(within(piece * 4 + 3, 0, W)) == ()
    assert len(undecided(within(piece * 4 + 4, 0, W))) == 1


def test_sizes_that_cancel_leave_an_int():
    assert [B * W * 6 // (W * B), W + 2 - W, smaller(W, 1), larger(H, 9), (W + 1) // 2 + W // 2 - W] == [6, 2, 1, 9, 0]
    assert most(W - W // 2) == 20


def test_what_the_ranges_do_not_settle_is_refused():
    assert W > 1 and H <= 9 and H != 0
    for use in (lambda: H > 0, lambda: range(W), lambda: 1 / W, lambda: float(W), lambda: max(H, W)):
        with pytest.raises(Undecided):
            use()
    with pytest.raises(Unequal):
        agree(H, W, "they differ")
    with pytest.raises(ValueError, match="they differ") as raised:
        agree(B, 6, "they differ")
    assert not isinstance(raised.value, Unequal)


def test_an_extent_survives_pickling():
    assert pickle.loads(pickle.dumps(EXTENTS)) == EXTENTS


def test_rounding_a_size_to_a_multiple_keeps_its_value():
    rng = random.Random(0)
    steps = (
        lambda x, n: x + (n - x % n) % n,
        lambda x, n: x - (x + 1) % n,
        lambda x, n: -(-x // n),
        lambda x, n: (n - x) % n * 2 + 2 * x,
        lambda x, n: n - 3 * x,
    )
    for _ in range(200):
        chain = [(rng.choice(steps), rng.randint(2, 6)) for _ in range(3)]
        sizes = {size: rng.randint(size.low, size.high) for size in SIZES}
        extent = rng.choice(EXTENTS)
        number = at_sizes(extent, sizes)
        for step, multiple in chain:
            extent, number = step(extent, multiple), step(number, multiple)
        assert at_sizes(extent, sizes) == number, extent
    assert W + (4 - W % 4) % 4 == -(-W // 4) * 4 == (W + 3) // 4 * 4


def test_the_range_of_quotients_of_one_size_is_exact():
    rng = random.Random(0)
    for _ in range(300):
        low = rng.randrange(40)
        size = Size(0, "n", low, low + rng.randint(1, 90))
        first, second, third = (
            (Index.of(size) * rng.choice((1, 1, 1, 3)) + rng.choice((0, 2, 4, 7, -8))) // rng.choice((4, 6, 8, 16))
            for _ in range(3)
        )
        index = rng.choice((first - second * 2, least(first, 5) - second % 3, first * second - greatest(third, 2)))
        values = [index.at({size: number}) for number in range(size.low, size.high + 1)]
        assert index.range == (min(values), max(values)), index
