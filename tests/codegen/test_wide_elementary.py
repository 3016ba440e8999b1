"""The elementary functions in float64, as machine code, against the C library's in x86's 80-bit floats."""

import math

import numpy as np
import pytest

from luthier.ir.types import FLOAT64
from luthier.target import host_features, x86
from tests.codegen.test_elementary import HALF_PI, INF, NAN, REFERENCES, UNARY, compiled

ULPS = {"exp": 1, "log": 0.51, "tanh": 3, "erf": 2, "sin": 3, "cos": 3, "asin": 3, "acos": 2, "atan": 3}
DOMAINS = {"exp": (-708, 709.78), "log": (2.0**-1022, INF), "asin": (-1, 1), "acos": (-1, 1), "atan": (-1e300, 1e300)}
MACHINES = [
    (x86.LEVELS[0], 3),
    *(pytest.param((level, lanes), marks=pytest.mark.slow) for level in x86.LEVELS for lanes in (1, level.lanes(8))),
]


@pytest.fixture(scope="module", params=MACHINES, ids=lambda machine: f"{machine[0].name}-x{machine[1]}")
def run(request, tmp_path_factory):
    target, lanes = request.param
    if not target.features <= host_features():
        pytest.skip(f"this CPU cannot run {target.name}")
    return compiled(target, lanes, tmp_path_factory.mktemp("elementary"), dtype=FLOAT64)


def exact_erf(x):
    """The series whose terms are all of one sign. NumPy has no erf, and Python's is only a float64."""
    x = np.clip(x, -7, 7)
    total = np.ones_like(x)
    for odd in range(321, 1, -2):
        total = 1 + total * (2 * x * x) / odd
    return total * x * np.exp(-x * x) / np.sqrt(np.arctan(np.longdouble(1)))


def ulps(actual, expected):
    return float((np.abs(actual - expected) / np.ldexp(np.longdouble(1), np.frexp(expected)[1] - 53)).max())


def samples(operation, count=3000):
    random = np.random.default_rng(0)
    binades = random.choice([-1, 1], count) * 2 ** random.uniform(-1022, 1024, count)
    spans = [random.uniform(-reach, reach, count) for reach in (0.5, 1, 2, 6, 20, 710, 2e9)]
    near_one = 1 + random.choice([-1, 1], count) * 2 ** random.uniform(-53, 0, count)
    quarter_turns = [float(int(turns) * HALF_PI) for turns in 2 ** random.uniform(0, 31, 500)]
    values = np.concatenate([binades, *spans, near_one, quarter_turns])
    low, high = DOMAINS.get(operation, (-INF, INF))
    return values[(values >= low) & (values <= high)]


@pytest.mark.parametrize("operation", UNARY)
def test_error_is_within_the_stated_bound(run, operation):
    values, reference = samples(operation), exact_erf if operation == "erf" else REFERENCES[operation]
    assert ulps(run(operation, values), reference(np.longdouble(values))) <= ULPS[operation]


def assert_identical(actual, expected, rtol=0):
    np.testing.assert_allclose(actual, expected, rtol=rtol)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("operation", UNARY)
def test_special_values_are_those_of_c(run, operation):
    exact, others = np.array([0.0, -0.0, INF, -INF, NAN]), np.array([1, -1, 709.782, 709.783, -746, 1.7e308, -1.7e308])
    with np.errstate(all="ignore"):
        assert_identical(run(operation, exact), REFERENCES[operation](exact))
        assert_identical(run(operation, others), REFERENCES[operation](others), rtol=5e-16)


def test_power_is_within_the_stated_bound(run):
    random = np.random.default_rng(2)
    bases = np.array([*2 ** random.uniform(-1022, 1023, 3000), *random.uniform(0.5, 2, 9000), 1 + 2**-52, 1 - 2**-53])
    exponents = random.uniform(-1020, 1023, bases.size) / np.log2(bases)
    assert ulps(run("power", bases, exponents), np.longdouble(bases) ** np.longdouble(exponents)) <= 2


def test_powers_of_integers_are_exact(run):
    """Pow on integers is computed in float64, and then truncated."""
    bases = [*range(2, 3000), *np.random.default_rng(3).integers(3000, 2**26, 3000).tolist()]
    pairs = [(sign * base, n) for base in bases for n in range(int(53 / math.log2(base)) + 1) for sign in (1, -1)]
    np.testing.assert_array_equal(run("power", *np.float64(pairs).T.copy()), [base**n for base, n in pairs])


def test_power_has_the_special_cases_of_c(run):
    sizes = [0.0, 0.25, 0.5, 1, 2, 3, 4, 7, 2**52 + 1, 2**53 + 2, 1e30, 1e300, INF, NAN]
    bases, exponents = (grid.ravel() for grid in np.meshgrid(*[[*sizes, *np.negative(sizes)]] * 2))
    with np.errstate(all="ignore"):
        expected = np.float64(np.longdouble(bases) ** np.longdouble(exponents))
    assert_identical(run("power", bases, exponents), expected, rtol=5e-16)
