"""Error bounds and special values of the elementary functions, against float64: evaluated, and as machine code."""

import ctypes
import math
from fractions import Fraction

import numpy as np
import pytest

from luthier.codegen import compile_functions
from luthier.errors import LuthierError
from luthier.ir.builder import Builder
from luthier.ir.elementary import EXPANSIONS, expand_elementary
from luthier.ir.elementary.exponential import exp_of_negative
from luthier.ir.evaluate import evaluate
from luthier.ir.expressions import Binary, Const, MultiplyAdd, Select, Unary, rewrite
from luthier.ir.index import lane
from luthier.ir.loops import Buffer, Load
from luthier.ir.tensors import compute, placeholder
from luthier.ir.types import FLOAT16, FLOAT32
from luthier.target import host_features, x86
from luthier.toolchain import link_objects

INF, NAN = math.inf, math.nan
HALF_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459") / 2
LARGEST, LEAST_NORMAL = float(np.finfo(np.float32).max), 2.0**-126
REFERENCES = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": np.vectorize(math.erf)}
DOMAINS = {"exp": (-86.98, 88.72283), "log": (LEAST_NORMAL, LARGEST), "tanh": (-LARGEST, LARGEST)}
DOMAINS["erf"] = DOMAINS["tanh"]
REFERENCES |= {"sin": np.sin, "cos": np.cos, "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan}
DOMAINS |= {"asin": (-1, 1), "acos": (-1, 1), "atan": (-1e37, 1e37)}
SINES, BINARY = ("sin", "cos"), ("power", "remainder")
DOMAINS |= dict.fromkeys(SINES, (-LARGEST, LARGEST))
UNARY = sorted(EXPANSIONS[FLOAT32].keys() - BINARY)
ULPS = {"exp": 3, "log": 2, "tanh": 3, "sin": 3, "cos": 3, "asin": 3, "acos": 2, "atan": 3}
SATURATING = [(sign * x, sign * 1.0) for sign in (1, -1) for x in (9.5, 10, 11, 100, 1e10, 1e20, LARGEST, INF)]
EXACT = {
    "exp": [(0.0, 1), (-0.0, 1)]
    + [(x, INF) for x in (88.72284, 89, 90, 200, 1e10, LARGEST, INF)]
    + [(x, 0.0) for x in (-104, -200, -1e10, -LARGEST, -INF)],
    "log": [(1, 0.0), (0.0, -INF), (-0.0, -INF), (INF, INF)] + [(-x, NAN) for x in (LEAST_NORMAL, 1, LARGEST, INF)],
    "tanh": [(0.0, 0.0), (-0.0, -0.0), *SATURATING],
    "erf": [(0.0, 0.0), (-0.0, -0.0), (4, 1), (-4, -1), *SATURATING],
    "sin": [(0.0, 0.0), (-0.0, -0.0), (math.pi / 2, 1), (-math.pi / 2, -1), (INF, NAN), (-INF, NAN)],
    "cos": [(0.0, 1), (-0.0, 1), (math.pi, -1), (INF, NAN), (-INF, NAN)],
    "asin": [(0.0, 0.0), (-0.0, -0.0), (1, math.pi / 2), (-1, -math.pi / 2), (1.0000001, NAN), (-INF, NAN)],
    "acos": [(1, 0.0), (0.0, math.pi / 2), (-1, math.pi), (-1.0000001, NAN), (INF, NAN)],
    "atan": [(0.0, 0.0), (-0.0, -0.0), (LARGEST, math.pi / 2), (INF, math.pi / 2), (-INF, -math.pi / 2)],
}


def unfuse(part):
    return part.operands[0] * part.operands[1] + part.operands[2] if isinstance(part, MultiplyAdd) else part


def unfuse_and_flush(part):
    part = unfuse(part)
    if part.dtype != FLOAT32 or isinstance(part, Const):
        return part
    return Select(Unary("abs", part) < LEAST_NORMAL, part * 0.0, part)


def evaluated(change):
    def run(operation, *operands):
        given = {placeholder("x", values.shape, FLOAT32): values for values in operands}

        def element(at):
            return rewrite(expand_elementary(operation, *(x[at] for x in given)), change)

        return evaluate(compute("y", operands[0].shape, element), given)

    return run


def kernel(operation, lanes, dtype=FLOAT32):
    """A vector for each work item. The buffers have room for any count of items that the caller asks for."""
    x, y, z = (Buffer(name, dtype, lanes << 24) for name in "xyz")
    builder = Builder(operation, 1 << 24)
    offset = builder.item[0] * lanes + lane(lanes)
    first, second = Load(x, offset), Load(z, offset)
    builder.store(y, offset, Binary(operation, first, second) if operation in BINARY else Unary(operation, first))
    return builder.finish()


def compiled(target, lanes, folder, operations=(), dtype=FLOAT32):
    functions = {f"run_{operation}": kernel(operation, lanes, dtype) for operation in operations or EXPANSIONS[dtype]}
    path = folder / "elementary.so"
    path.write_bytes(link_objects([compile_functions(functions, target)], target.platform))
    library = ctypes.CDLL(str(path))

    def run(operation, values, exponents=0):
        symbol, padded = f"run_{operation}", np.pad(values, (0, -values.size % lanes))
        arrays = {"x": padded, "y": np.full_like(padded, 12345), "z": np.resize(exponents, padded.size)}
        pointers = (ctypes.c_void_p * 3)(*(arrays[buffer.name].ctypes.data for buffer in functions[symbol].parameters))
        assert library[symbol](pointers, ctypes.c_int64(0), ctypes.c_int64(padded.size // lanes), None) == 0
        return arrays["y"][: values.size]

    return run


MACHINES = {f"{level.name}-x{lanes}": (level, lanes) for level in x86.LEVELS for lanes in (1, level.lanes(4))}


@pytest.fixture(scope="module", params=["fused", "unfused", *MACHINES])
def run(request, tmp_path_factory):
    if request.param not in MACHINES:
        return evaluated(unfuse_and_flush if request.param == "unfused" else lambda part: part)
    target, lanes = MACHINES[request.param]
    if not target.features <= host_features():
        pytest.skip(f"this CPU cannot run {target.name}")
    return compiled(target, lanes, tmp_path_factory.mktemp("elementary"))


def ulps(actual, expected):
    return (np.abs(actual - expected) / np.ldexp(1.0, np.frexp(expected)[1] - 24)).max()


def samples(operation):
    """Every binade, and densely where the function bends and where the range reduction changes step."""
    random = np.random.default_rng(0)
    binades = random.integers(0x00800000, 0x7F800000, 40_000, dtype=np.int32).view(np.float32)
    spans = [random.uniform(-reach, reach, 40_000) for reach in (0.5, 2, 5, 10, 89)]
    steps = np.concatenate([np.arange(-504, 513) * math.log(2) / 4, [0.5**0.5, 1, 2**0.5]])
    near_steps = np.outer(steps, 1 + np.arange(-8, 9) * 2.0**-23).ravel()
    quarter_turns = np.outer(np.arange(15300) * math.pi / 4, 1 + np.arange(-1, 2) * 2.0**-23).ravel()
    spans += [quarter_turns, random.uniform(0, 12000, 40_000)] if operation in SINES else []
    values = np.concatenate([binades, -binades, *spans, near_steps, DOMAINS[operation]]).astype(np.float32)
    low, high = DOMAINS[operation]
    return values[(values >= low) & (values <= high)]


@pytest.mark.parametrize("operation", UNARY)
def test_error_is_within_the_stated_bound(run, operation):
    values = samples(operation)
    actual, expected = run(operation, values), REFERENCES[operation](values.astype(np.float64))
    error = np.abs(actual - expected)
    if operation == "erf":
        assert error.max() <= 4e-7
        assert np.all(error <= 5e-7 * np.abs(expected))
    else:
        assert ulps(actual, expected) <= ULPS[operation]
    if operation in ("tanh", "erf", "sin"):
        assert np.abs(actual).max() == 1
        np.testing.assert_array_equal(run(operation, -values), -actual)


@pytest.mark.parametrize("operation", UNARY)
def test_special_values_are_exact(run, operation):
    values, expected = np.array(EXACT[operation], np.float32).T.copy()
    actual = run(operation, values)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("operation", UNARY)
def test_any_nan_stays_nan(run, operation):
    nans = np.array([0x7FC00000, 0xFFC00000, 0x7FC00001, 0x7FC000FF, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32)
    assert np.isnan(run(operation, nans.view(np.float32))).all()


@pytest.mark.parametrize("lanes", [1, 2, 3, 13, 16])
def test_angles_of_any_size_are_right_beside_small_ones(lanes, tmp_path):
    run = compiled(x86.LEVELS[0], lanes, tmp_path, SINES)
    random = np.random.default_rng(1)
    values = np.float32(random.choice([-1, 1], 20_000) * 10 ** random.uniform(-1, random.choice([5, 10, 38], 20_000)))
    for operation in SINES:
        assert ulps(run(operation, values), REFERENCES[operation](np.float64(values))) <= ULPS[operation]


@pytest.mark.parametrize("operation", SINES)
def test_large_angles_nearest_to_a_quarter_turn_keep_their_bound(run, operation):
    """A convergent of 2^e / (pi / 2) has a denominator m for which m 2^e is all but a whole count of quarter turns."""
    angles = []
    for exponent in range(-10, 105):
        fraction = (Fraction(2) ** exponent / HALF_PI).limit_denominator(2**24)
        angles.append(math.ldexp(fraction.denominator, exponent))
    values = np.float32([angle for angle in angles if angle <= LARGEST])
    expected = REFERENCES[operation](np.float64(values))
    assert np.abs(expected).min() < 1e-8
    assert ulps(run(operation, values), expected) <= ULPS[operation]


def test_remainders_are_exact(run):
    random = np.random.default_rng(3)
    sizes = [0.0, 0.1, 0.5, 1, 3, 6, 2**28, 3 * 2**28, 1e30, 1e-30, LARGEST, INF, NAN]
    grids = np.meshgrid(*[[*sizes, *np.negative(sizes)]] * 2)
    divisors = 2 ** random.uniform(-90, 90, 9000)
    dividends = [divisors[:6000] * 2 ** random.uniform(-2, 31, 6000), -(2 ** random.uniform(-90, 127.9, 3000))]
    x, y = np.float32([*grids[0].flat, *np.concatenate(dividends)]), np.float32([*grids[1].flat, *divisors])
    with np.errstate(all="ignore"):
        expected = np.fmod(x, y)
    actual, is_number = run("remainder", x, y), ~np.isnan(expected)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[is_number]), np.signbit(expected[is_number]))


def test_power_is_almost_correctly_rounded(run):
    random = np.random.default_rng(2)
    bases = np.float32([*2 ** random.uniform(-126, 127, 9000), *random.uniform(0.5, 2, 9000), 1 + 2**-23, 1 - 2**-24])
    exponents = np.float32(random.uniform(-125, 127, bases.size) / np.log2(np.float64(bases)))
    assert ulps(run("power", bases, exponents), np.float64(bases) ** np.float64(exponents)) <= 0.51


def test_power_has_the_special_cases_of_c(run):
    sizes = [0.0, 0.25, 0.5, 1, 2, 3, 4, 7, 2**23 + 1, 2**24 + 2, 1e30, INF, NAN]
    bases, exponents = (np.float32(grid).ravel() for grid in np.meshgrid(*[[*sizes, *np.negative(sizes)]] * 2))
    with np.errstate(all="ignore"):
        expected = np.float32([np.float64(x) ** np.float64(y) for x, y in zip(bases, exponents, strict=True)])
    actual, is_number = run("power", bases, exponents), ~np.isnan(expected)
    np.testing.assert_allclose(actual, expected, rtol=1.2e-7)
    np.testing.assert_array_equal(np.signbit(actual[is_number]), np.signbit(expected[is_number]))
    is_count = np.isin(expected, np.arange(-3000, 3000))
    np.testing.assert_array_equal(actual[is_count], expected[is_count])


def test_exp_fades_to_zero(run):
    values = np.linspace(-110, -86.9, 5000, dtype=np.float32)
    actual = run("exp", values)
    assert actual.min() == 0
    np.testing.assert_allclose(actual, np.exp(values.astype(np.float64)), rtol=4e-7, atol=1.7e-38)


@pytest.mark.parametrize("change", [lambda part: part, unfuse])
def test_the_exponential_for_softmax_is_within_its_bound(change):
    values = np.float32([*np.linspace(-100, -3, 20000), *np.linspace(-3, 0, 60000), np.nan, -LARGEST, -INF])
    x = placeholder("x", values.shape, FLOAT32)
    found = evaluate(compute("y", x.shape, lambda at: rewrite(exp_of_negative(x[at]), change)), {x: values})
    np.testing.assert_allclose(found, np.exp(np.float64(values)), rtol=0, atol=2e-7)
    np.testing.assert_allclose(found, np.exp(np.float64(values)), rtol=1e-5, atol=2e-38)
    assert not found[-2:].any()


def test_denormals_are_as_good_as_zero(run):
    values = np.array([1e-45, 1e-40, 1e-38], np.float32)
    assert np.all(run("exp", values) == 1)
    assert np.all(run("log", values) == -INF)
    for operation in ("tanh", "erf"):
        assert np.all(np.abs(run(operation, values)) < LEAST_NORMAL)


@pytest.mark.parametrize(("operation", "dtype"), [("sqrt", FLOAT32), ("exp", FLOAT16)])
def test_other_operations_and_types_are_refused(operation, dtype):
    with pytest.raises(LuthierError, match=f"{operation} on {dtype}"):
        expand_elementary(operation, Const(1.0, dtype))
