"""Every GPU space, on seeded random tasks and choices: on PoCL against the evaluator, and under Oclgrind."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from luthier.compiler.select.recorded import restore
from luthier.records import Setting
from luthier.schedules.catalogue import SPACES
from luthier.schedules.defaults import default_schedules
from luthier.schedules.lowering import lower, preferred_views
from luthier.schedules.space import Rejected, adapt
from luthier.target.gpus import FAMILIES
from tests.emulation import oclgrind, opencl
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
