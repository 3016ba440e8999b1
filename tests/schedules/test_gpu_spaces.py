"""Every GPU space, on seeded random tasks and choices: on PoCL against the evaluator, and under Oclgrind."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from luthier.compiler.select.recorded import restore
from luthier.records import Setting
from luthier.schedules.catalogue import SPACES
from luthier.schedules.defaults import default_schedules
from luthier.schedules.lowering import lower, preferred_views
from luthier.schedules.space import Rejected, adapt
from luthier.target import parse_target
from luthier.target.gpus import FAMILIES
from tests.emulation import oclgrind, opencl
from tests.gpu.cuda_and_opencl import call_through_driver
from tests.gpu.cuda_stand_in import StandIn
from tests.schedules import harness
from tests.schedules.gpus import LIMITS, NAMES, check, check_halves, gpu_target
from tests.schedules.harness import Tracer

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("seed", [1, 9, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 18))])
@pytest.mark.parametrize("name", NAMES)
def test_random_choices_match_the_evaluator(name, seed):
    """Larger tasks than Oclgrind can take, once for each family. It has the other seeds."""
    opencl()
    check(name, seed)


def simulate(limits, *arguments):
    settings = {"OCLGRIND_MAX_WGSIZE": str(limits[0]), "OCLGRIND_LOCAL_MEM_SIZE": str(limits[1])}
    environment = os.environ | oclgrind() | settings
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("first", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 48, 6))])
@pytest.mark.parametrize("name", NAMES)
def test_random_choices_are_clean_under_oclgrind(name, first):
    """Six seeds are one of each family. Oclgrind ends with status 0 whatever it finds, so its output is the verdict."""
    done = simulate(LIMITS[first // 6 % 2], "-m", "tests.schedules.gpus", name, *map(str, range(first, first + 6)))
    assert (done.stderr, done.stdout.count("checked")) == ("", 6)


@pytest.mark.parametrize("first", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (2, 4, 6, 8, 10))])
def test_halves_are_right_and_clean_under_oclgrind(first):
    every = f"{','.join(NAMES)}:f16"
    done = simulate(LIMITS[first // 6], "-m", "tests.schedules.gpus", every, str(first), str(first + 1))
    assert (done.stderr, done.stdout.count("checked")) == ("", 2 * len(NAMES))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [3, 5])
@pytest.mark.parametrize("name", NAMES)
def test_halves_match_the_evaluator(name, seed):
    opencl()
    check_halves(name, seed, 1e6)


def test_oclgrind_notices_a_missing_barrier():
    script = """
from luthier.ir.builder import Builder
from tests.schedules import gpus
Builder.barrier = lambda self: None
for seed in (0, 3, 4, 12, 15, 16, 24, 27, 28):
    gpus.check("gpu-matmul", seed, 1e5)
"""
    assert "data race" in simulate(LIMITS[0], "-c", script).stderr


def large_product():
    t = Tracer()
    t.matmul(t.input(512, 512), t.constant(512, 512), transposed=False)
    return t.task()


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ({"threads_across": 16, "threads_down": 8}, "a work-group of 128 is above the device's limit of 64"),
        ({"threads_across": 16, "threads_down": 4, "lanes": 8, "vectors": 2, "stage": 32}, "local memory"),
    ],
)
def test_d6_a_limit_is_respected_while_choosing(answers, message):
    with pytest.raises(Rejected, match=message):
        adapt(SPACES["gpu-matmul"], large_product(), gpu_target(0), answers)


def test_a_record_from_before_split_sums_keeps_its_meaning():
    tile = {"weights": "buffer", "lanes": 4, "vectors": 1, "rows": 4, "threads_across": 8, "threads_down": 8}
    choices = tuple(sorted((tile | {"stage": 16, "unroll": 4, "rows_first": True}).items()))
    instance = restore(large_product(), gpu_target(0), Setting("gpu-matmul", 1, choices))
    (function,) = lower(instance, preferred_views(instance)).phases
    assert (function.item.extent, function.threads) == (16 * 16, 64)
    assert sum(buffer.size for buffer in function.shared) == 16 * (33 + 32)
    with pytest.raises(Rejected, match='"lanes" is missing'):
        restore(large_product(), gpu_target(0), Setting("gpu-matmul", 1, choices[1:]))


# Each has a last stage that is part empty, or a last part that is short or empty.
SPLIT_SUMS = [
    {"stage": 8, "buffers": 2, "unroll": 4, "slices": 2, "splits": 4},
    {"stage": 32, "buffers": 2, "unroll": 2, "slices": 4, "splits": 2},
    {"stage": 4, "buffers": 2, "unroll": 4, "splits": 12},
    {"stage": 16, "buffers": 1, "splits": 3},
    {"stage": 0, "unroll": 2, "slices": 2, "splits": 2},
]


def check_split_sums(api):
    if api == "cuda":
        harness.call_on_gpu = call_through_driver
    convolution, pool, random = Tracer(), Tracer(), np.random.default_rng(0)
    x, weights = convolution.input(1, 12, 3, 5), convolution.constant(12, 12, 3, 3)
    convolution.relu(convolution.conv(x, weights, strides=(1, 1), dilations=(1, 1), pads=(1,) * 4, groups=1))
    pool.reduce_max(pool.input(3, 301), axes=(1,), keep=False)
    tile = {"lanes": 4, "rows": 3, "threads_down": 2, "threads_across": 2, "input_layout": "channels-last"}
    cases = [("gpu-direct", convolution, tile | answers) for answers in SPLIT_SUMS]
    for space, tracer, answers in [*cases, ("gpu-automatic", pool, {"team": 4, "threads": 2, "splits": 8})]:
        instance = adapt(SPACES[space], tracer.task(), target := gpu_target(0, api), answers)
        assert answers.items() <= set(instance.candidate.choices)
        kernel = lower(instance, preferred_views(instance))
        assert len(kernel.phases) == 2
        harness.check_kernel(instance.task, kernel, target, random, 2e-5, str(answers))


def test_split_sums_are_right_and_clean_under_oclgrind():
    done = simulate(LIMITS[0], "-c", f"from {__name__} import check_split_sums; check_split_sums('opencl')")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_split_sums_are_right_on_the_stand_in_for_cuda(tmp_path):
    StandIn(tmp_path).call(check_split_sums, "cuda")


@pytest.mark.parametrize("units", [4, 28, 108, 132])
def test_a_default_gives_a_small_product_to_every_compute_unit(units):
    t = Tracer()
    t.matmul(t.input(49, 4096), t.constant(4096, 256), transposed=False)
    (default,) = default_schedules(t.task(), parse_target(f"cuda -arch=sm_80 -compute_units={units}")).values()
    product = lower(default, preferred_views(default)).phases[0]
    assert 0.8 * units <= product.items <= 8 * units and product.items * product.threads >= 128 * units
    assert dict(default.candidate.choices)["buffers"] == 2


def test_a_default_splits_one_long_sum():
    t = Tracer()
    t.reduce_sum(t.input(1 << 22), axes=(0,), keep=False)
    (default,) = default_schedules(t.task(), parse_target("cuda -model=a100")).values()
    first, second = lower(default, preferred_views(default)).phases
    assert first.items >= 108 and second.items == 1


def test_weights_that_padding_makes_too_large_for_an_image_are_refused():
    t, target = Tracer(), gpu_target(list(FAMILIES).index("adreno"))
    t.matmul(t.input(1, 20000), t.constant(20000, 1028), transposed=False)
    answers = {"weights": "image", "vectors": 4}
    fitting = adapt(SPACES["gpu-matmul"], t.task(), target, answers | {"threads_across": 32})
    (image,) = lower(fitting, preferred_views(fitting)).packed
    assert image.size // 4 // image.width <= target.gpu.image_extent
    with pytest.raises(Rejected, match="an image of 10000 rows is above the device's limit of 8192"):
        adapt(SPACES["gpu-matmul"], t.task(), target, answers | {"threads_across": 64})


@pytest.mark.parametrize("seed", range(6))
def test_d6_a_default_can_be_launched_in_any_driver_s_groups(seed):
    (default,) = default_schedules(large_product(), gpu_target(6 + seed)).values()
    for function in lower(default, preferred_views(default)).phases:
        assert function.threads <= 32 or (not function.is_cooperative and function.threads.bit_count() == 1)


@pytest.mark.parametrize("seed", range(6))
def test_halves_are_the_default_where_they_are_allowed(seed):
    defaults = default_schedules(large_product(), gpu_target(seed, half=1))
    best = min(defaults.values(), key=lambda each: each.schedule.seconds)
    assert best.schedule.layouts == ("plain:f16", "plain", "plain:f16")
    assert dict(best.candidate.choices)["weights"] == "halves"


def test_halves_need_the_feature_and_a_large_tensor_of_floats():
    small, mask = Tracer(), Tracer()
    small.matmul(small.input(8, 32), small.constant(32, 32), transposed=False)
    mask.where(mask.input(128, 128, dtype="bool"), mask.constant(), mask.constant())
    for task, half in ((large_product(), 0), (small.task(), 1), (mask.task(), 1)):
        (only,) = default_schedules(task, gpu_target(0, half=half)).values()
        assert set(only.schedule.layouts) == {"plain"} and "halves" not in only.questions.get("weights", ())


def test_families_differ_in_what_is_offered():
    offered = {}
    for target in map(gpu_target, range(6)):
        instance = adapt(SPACES["gpu-matmul"], large_product(), target, {"threads_down": 4})
        offered[target.gpu.family.name] = (
            "image" in instance.questions["weights"],
            len(instance.questions["stage"]) > 1,
        )
    assert [offered[name] for name in ("adreno", "mali", "nvidia")] == [(True, True), (False, False), (False, True)]
