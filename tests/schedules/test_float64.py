"""Products of float64 in register tiles. The tolerance is one that a single float32 on the way would break."""

import numpy as np
import pytest

from luthier.schedules.catalogue import SPACES
from luthier.schedules.lowering import lower, preferred_views
from luthier.target import parse_target
from tests.schedules.harness import TARGETS, Tracer, check_kernel, check_random_schedule
from tests.schedules.test_automatic import default_of, einsum, transposed, volume
from tests.schedules.test_own_terms import seeds
from tests.schedules.test_spaces import matmul
from tests.sizes.harness import RangedNet, check_sizes


class WideTracer(Tracer):
    def input(self, *shape):
        return super().input(*shape, dtype="float64")

    def constant(self, *shape):
        return super().constant(*shape, dtype="float64")


def check_random_product(target, seed):
    random, tracer = np.random.default_rng(seed), WideTracer()
    matmul(tracer, random)
    check_random_schedule(SPACES["matmul"], tracer.task(), target, random, 1e-13)


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 24))])
def test_random_choices_match_the_evaluator(seed):
    check_random_product(TARGETS[seed % len(TARGETS)], seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("platform", ["aarch64-linux", "armv7-linux"])
def test_random_choices_match_the_evaluator_under_emulation(platform, seed):
    check_random_product(parse_target(platform, 1 + seed % 3), seed)


@pytest.mark.parametrize("seed", seeds(2, 14))
@pytest.mark.parametrize("make", [einsum, transposed, volume])
def test_other_products_match_the_evaluator(make, seed):
    random, tracer = np.random.default_rng(seed), WideTracer()
    make(tracer, random)
    check_random_schedule(SPACES["automatic"], tracer.task(), TARGETS[seed % len(TARGETS)], random, 1e-13)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_an_einsum_is_tiled_by_default(target):
    t = WideTracer()
    t.einsum(t.input(40, 30), t.constant(37, 30), labels=((0, 1), (2, 1)), kept=(0, 2))
    instance = default_of(t.task(), target)
    kernel = lower(instance, preferred_views(instance))
    assert [buffer.dtype.name for buffer in kernel.packed] == ["float64"]
    check_kernel(instance.task, kernel, target, np.random.default_rng(0), 1e-13)


def test_layers_whose_sizes_vary_run_on_the_template(tmp_path):
    net = RangedNet(n=(1, 70))
    x = net.ranged("n", 37, make=lambda random, shape: random.standard_normal(shape))
    weights, bias = net.random.standard_normal((21, 37)), net.random.standard_normal(21)
    hidden = net.Gemm(x, net.constant(weights), net.constant(bias), transB=1)
    description = check_sizes(net, tmp_path, net.Gemm(hidden, hidden, transB=1), sizes=4, tolerance=1e-13)
    kernels = description["variants"][0]["plans"][0]["kernels"]
    assert [kernel["algorithm"] for kernel in kernels] == ["matmul f64"] * 2
