"""The operators that are built from elementary functions, compiled, against the bounds in docs/accuracy.md."""

import math
import re

import numpy as np
import pytest

import luthier
from luthier.codegen.llvm_machine import assembly_text
from luthier.ir.elementary import EXPANSIONS
from luthier.ir.types import FLOAT32, FLOAT64
from luthier.schedules.catalogue import SPACES
from luthier.schedules.defaults import space_defaults
from luthier.schedules.lowering import lower, preferred_views
from luthier.target import parse_target
from tests.codegen.test_elementary import SINES, kernel
from tests.frontend.models import Net
from tests.schedules.harness import Tracer, run_kernel
from tests.sizes.harness import RangedNet, check_sizes


def elu(x, alpha=1.0):
    return np.where(x < 0, alpha * np.expm1(x), x)


def gelu(x):
    return x * 0.5 * np.vectorize(math.erfc)(np.float64(-x / np.sqrt(np.longdouble(2))))


def tanh_gelu(x):
    return x / (1 + np.exp(-np.sqrt(2 / np.arctan(np.longdouble(1))) * (x + 0.044715 * x**3)))


# Each operator's reference, its bound in ulp, and its attributes.
FUNCTIONS = {
    "Tan": (np.tan, 6, {}),
    "Sinh": (np.sinh, 9, {}),
    "Cosh": (np.cosh, 7, {}),
    "Asinh": (np.arcsinh, 5, {}),
    "Acosh": (np.arccosh, 5, {}),
    "Atanh": (np.arctanh, 5, {}),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 5, {}),
    "Softplus": (lambda x: np.logaddexp(0, x), 6, {}),
    "Mish": (lambda x: x * np.tanh(np.logaddexp(0, x)), 7, {}),
    "Elu": (elu, 5, {}),
    "Celu": (lambda x: 3 * elu(x / 3), 7, {"alpha": 3.0}),
    "Selu": (lambda x: 1.0625 * elu(x, 1.625), 7, {"alpha": 1.625, "gamma": 1.0625}),
    "Gelu": (gelu, 5, {}),
    "Gelu-tanh": (tanh_gelu, 5, {"approximate": "tanh"}),
}


def samples(dtype, count=2000):
    """Every binade, and densely where the functions bend, near 1 and near overflow."""
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    binades = 2 ** random.uniform(limits.minexp, limits.maxexp - 0.01, count)
    spans = [random.uniform(0, reach, count) for reach in (0.1, 1, 2, 5, 20, math.log(limits.max) + 1, 1e6)]
    near_one = 1 + random.choice([-1, 1], count) * 2 ** random.uniform(-limits.nmant, 0, count)
    overflowing = math.log(limits.max) + random.uniform(-1, 0.69, 100)
    sizes = np.concatenate([binades, *spans, near_one, overflowing, np.arange(500) * math.pi / 2, [limits.max]])
    return np.concatenate([sizes, -sizes]).astype(dtype)


@pytest.fixture(
    scope="module",
    params=[
        (np.float32, "host"),
        pytest.param((np.float32, "x86-64-v2"), marks=pytest.mark.slow),
        pytest.param((np.float64, "host"), marks=pytest.mark.slow),
    ],
    ids=lambda case: f"{case[0].__name__}-{case[1]}",
)
def results(request, tmp_path_factory):
    (dtype, target), net = request.param, Net(opset=29)
    x = net.feed(samples(dtype))
    outputs = {name: net.node(name.split("-")[0], x, **attributes) for name, (*_, attributes) in FUNCTIONS.items()}
    case, path = net.case(*outputs.values()), tmp_path_factory.mktemp("bounds") / "model.so"
    with luthier.load(luthier.compile(case.model, path, targets=[target]).library) as model:
        found = model.run(case.inputs)
    return case.inputs[x], {name: found[output] for name, output in outputs.items()}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_is_within_the_stated_bound(results, name):
    (reference, bound, _), x, actual = FUNCTIONS[name], results[0], results[1][name]
    limits = np.finfo(x.dtype)
    with np.errstate(all="ignore"):
        expected = reference(np.longdouble(x))
        rounded = expected.astype(x.dtype)
    is_finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~is_finite], rounded[~is_finite])
    error, scale = np.abs(actual[is_finite] - expected[is_finite]), (x if "Gelu" in name else expected)[is_finite]
    ulp = np.ldexp(np.longdouble(1), np.frexp(scale)[1] - limits.nmant - 1)
    is_flushed = (actual[is_finite] == 0) & (error < 1100 * limits.smallest_normal)
    assert (error / ulp)[~is_flushed].max() <= bound


@pytest.mark.parametrize(
    "name", ["x86-64-v2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("aarch64-linux", "armv7-linux"))]
)
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_only_the_sines_of_float64_can_call_the_c_library(name, dtype):
    target = parse_target(name, 1)
    functions = {f"run_{operation}": kernel(operation, 16 // dtype.bytes, dtype) for operation in EXPANSIONS[dtype]}
    called = re.findall(r"^\s+(?:callq?|blx?)\s+\*?(\w+)", assembly_text(functions, target), re.MULTILINE)
    assert set(called) == (set(SINES) if dtype == FLOAT64 else set())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logarithms_of_sums_are_within_the_stated_bound(dtype, tmp_path):
    net = Net()
    x = (net.random.standard_normal((400, 100)) * 10 ** np.linspace(-4, 30, 400)[:, None]).astype(dtype)
    fed = net.feed(x)
    case = net.case(net.LogSoftmax(fed), net.ReduceLogSumExp(fed, axes=[1]))
    with luthier.load(luthier.compile(case.model, tmp_path / "model.so").library) as model:
        found = model.run(case.inputs).values()
    peaks = np.longdouble(x).max(1, keepdims=True)
    logarithms = np.log(np.exp(x - peaks).sum(1, keepdims=True))
    for actual, expected in zip(found, (x - peaks - logarithms, peaks + logarithms), strict=True):
        assert (np.abs(actual - expected) / np.spacing(np.maximum(np.abs(expected), 8).astype(dtype))).max() <= 3


@pytest.mark.slow
def test_large_angles_and_quotients_are_right_after_a_product_whose_rows_vary(tmp_path):
    net = RangedNet(n=(1, 40))
    x = net.ranged("n", 1, make=lambda random, shape: np.float32(10 ** random.uniform(0, 14, shape)))
    phases = [net.MatMul(x, net.normal(1, 37)) for _ in range(2)]  # of one term each, so that both sides round alike
    check_sizes(net, tmp_path, net.Sin(phases[0]), net.Mod(phases[1], 0.3, fmod=1), sizes=4, tolerance=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("platform", ["aarch64-linux", "armv7-linux"])
def test_sines_and_powers_are_right_under_emulation(platform, dtype):
    random, tracer, target = np.random.default_rng(0), Tracer(), parse_target(platform, 1)
    angles, bases = (10 ** random.uniform(-1, 20, 1001)).astype(dtype), random.uniform(0.1, 9, 1001).astype(dtype)
    sines = tracer.sin(tracer.input(1001, dtype=dtype))
    tracer.multiply(sines, tracer.power(tracer.input(1001, dtype=dtype), sines))
    instance = next(space_defaults(SPACES["automatic"], tracer.task(), target))
    actual = run_kernel(lower(instance, preferred_views(instance)), target, [angles, bases], random)
    expected = np.sin(np.longdouble(angles))
    np.testing.assert_allclose(actual, expected * bases**expected, rtol=12 * np.finfo(dtype).eps)
