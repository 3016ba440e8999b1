"""Fused attention on GPUs: under Oclgrind, on PoCL and on the CUDA stand-in, against NumPy in float64."""

from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np
import pytest

from luthier.compiler.emit.objects import build_kernel
from luthier.compiler.select.recorded import restore
from luthier.errors import LuthierError
from luthier.ir.builder import Builder
from luthier.ir.evaluate import evaluate
from luthier.ir.expressions import data_index
from luthier.ir.extents import extent_of
from luthier.ir.index import Index, Size
from luthier.ir.loops import Buffer, Load
from luthier.ir.types import INT32
from luthier.ir.verifier import verify_function
from luthier.records.entries import Setting
from luthier.schedules.defaults import default_schedules
from luthier.schedules.gpu.attention import SPACE
from luthier.schedules.lowering import lower, preferred_views
from luthier.schedules.space import Rejected, adapt
from luthier.target import parse_target
from tests.emulation import opencl
from tests.gpu.cuda_and_opencl import call_through_driver
from tests.gpu.cuda_stand_in import StandIn, need_nvrtc
from tests.schedules import harness
from tests.schedules import test_attention as on_processor
from tests.schedules.gpus import LIMITS, gpu_target
from tests.schedules.harness import Tracer, random_ranged_kernel, ranged_views, run_kernel, valid_sizes
from tests.schedules.test_gpu_spaces import simulate

slow = pytest.mark.slow


def target_of(seed, api):
    if api == "cuda":
        harness.call_on_gpu = call_through_driver
    return gpu_target(seed, api)


def check_random(seeds, most_flops, api="opencl"):
    """The processor's tasks: masks of all kinds, grouped heads, rotation, sinks, 16-bit caches and sizes that vary."""
    for seed in seeds:
        random, target, found = np.random.default_rng(seed), target_of(seed, api), None
        while not found:
            ranged = on_processor.random_task(random, is_ranged=seed % 2 == 1)
            if ranged.at(valid_sizes(ranged, random, 2)[-1]).flops <= most_flops:
                with suppress(Rejected):
                    found = random_ranged_kernel(SPACE, ranged, target, random)
        on_processor.check_kernel(random, target, ranged, *found, 3 if seed % 2 else 1)
        print("checked", seed)


@slow
def test_random_schedules_are_clean_under_oclgrind():
    done = simulate(LIMITS[1], "-c", f"from {__name__} import check_random; check_random(range(6), 1e5)")
    assert (done.stderr, done.stdout.count("checked")) == ("", 6)


@slow
def test_larger_random_schedules_on_pocl():
    opencl()
    check_random(range(12, 15), 2e7)


@slow
def test_random_schedules_on_the_cuda_stand_in(tmp_path):
    StandIn(tmp_path).call(check_random, [*range(4)], 3e5, "cuda")


def attention(queries, keys, heads=2, groups=2, depth=8, width=8, mask=None, **attributes):
    t = Tracer()
    shapes = (1, heads, queries, depth), (1, groups, keys, depth), (1, groups, keys, width), mask or (queries, keys)
    t.attention(*(t.input(*shape) for shape in shapes), scale=0.4, **attributes)
    return t.task()


def check_values_that_are_not_finite():
    """Each row has its own case. They lie in a late block of keys, or in the last, which is not whole."""
    random, target = np.random.default_rng(0), gpu_target(0)
    for number, clears in enumerate(("", "nan", "hidden") * 2):
        task = attention(6, 29, clears=clears)
        query, key, value, mask = inputs = [random.standard_normal(x.shape, np.float32) for x in task.inputs]
        mask[0], mask[1], mask[2, 21], mask[3, 9], mask[4, :17] = -np.inf, on_processor.LOWEST, np.inf, np.nan, -np.inf
        query[0, 0, 5, 3] = np.nan
        mask[:, 13], key[..., 13, :] = -np.inf, np.nan
        if clears == "hidden":
            value[..., 13, :] = np.nan
        answers = {
            "threads": 4,
            "threads_across": 4,
            "rows": 1 + number % 2,
            "stage": number % 2 == 0,
            "parts": 1 + number // 3,
        }
        instance = adapt(SPACE, task, target, answers)
        with np.errstate(all="ignore"):
            expected = evaluate(task.output, dict(zip(task.tensors, inputs, strict=False)), precise=True)
        actual = run_kernel(lower(instance, preferred_views(instance)), target, inputs, random)
        np.testing.assert_allclose(actual, expected, 0, 2e-5, err_msg=f"{clears} {answers}")
        assert np.isnan(expected).any() == (clears != "nan")


def check_that_hidden_blocks_are_not_read():
    """Without `clears`, a value that was read would spoil the result."""
    random, target, task = np.random.default_rng(0), gpu_target(0), attention(3, 64)
    _, _, value, mask = inputs = [random.standard_normal(x.shape, np.float32) for x in task.inputs]
    mask[:, :17] = mask[:, 39:] = -np.inf
    expected = evaluate(task.output, dict(zip(task.tensors, inputs, strict=False)), precise=True)
    value[..., :16, :] = value[..., 40:, :] = np.nan
    instance = adapt(SPACE, task, target, {"threads": 8, "threads_across": 4, "keys": 2, "parts": 2})
    actual = run_kernel(lower(instance, preferred_views(instance)), target, inputs, random)
    np.testing.assert_allclose(actual, expected, 0, 2e-5)


def check_sizes_far_from_the_usual():
    """Only a few rows are split, so the workspace does not grow with the parts. A head's sizes may vary too."""
    random, target = np.random.default_rng(0), gpu_target(0)
    queries, depth = Size(0, "queries", 1, 40), Size(1, "depth", 1, 9)
    ranged = attention(extent_of(queries), 19, depth=extent_of(depth), width=extent_of(depth) + 1)
    answers = {"threads": 4, "threads_across": 4, "parts": 4, "stage": True}
    instance = adapt(SPACE, ranged.at({queries: 1, depth: 8}), target, answers)
    kernel = lower(instance, ranged_views(instance, ranged), ranged)
    assert not kernel.is_fallback and [buffer.size for buffer in kernel.workspace] == [2 * 40 * 12]
    for sizes in ({queries: 4, depth: 9}, {queries: 5, depth: 1}, {queries: 40, depth: 4}):
        harness.check_kernel(ranged, kernel, target, random, sizes=sizes)


def check_every_option_at_once():
    random, target, t = np.random.default_rng(1), gpu_target(1), Tracer()
    query, mask, sinks, *tables = (t.input(*shape) for shape in ((1, 4, 3, 8), (3, 21), (4, 1, 1), (3, 6), (3, 6)))
    key, value = (t.input(1, 2, 21, 8, dtype="float16") for _ in range(2))
    t.attention(query, key, value, mask, sinks, *tables, scale=0.4, softcap=2.5, clears="hidden", rotary="halves")
    instance = adapt(SPACE, t.task(), target, {"rows": 2, "threads": 8, "threads_across": 4})
    on_processor.check_kernel(random, target, t.task(), instance, lower(instance, preferred_views(instance)), 1)


def test_edge_cases_are_clean_under_oclgrind():
    checks = check_values_that_are_not_finite, check_that_hidden_blocks_are_not_read, check_sizes_far_from_the_usual
    checks += (check_every_option_at_once,)
    done = simulate(LIMITS[0], "-c", "; ".join([f"import {__name__} as m", *(f"m.{f.__name__}()" for f in checks)]))
    assert (done.returncode, done.stderr) == (0, "")


def default_kernel(task, target):
    instance = min(default_schedules(task, target).values(), key=lambda each: each.schedule.seconds)
    assert instance.schedule.may_be_default
    return instance, lower(instance, preferred_views(instance))


ENCODER = {"queries": 128, "keys": 128, "heads": 12, "groups": 12, "depth": 64, "width": 64, "mask": (128,)}
DECODER = {"queries": 1, "keys": 4096, "heads": 32, "groups": 8, "depth": 128, "width": 128, "clears": "hidden"}


@pytest.mark.parametrize("architecture", [80, pytest.param(61, marks=slow)])
@pytest.mark.parametrize(("sizes", "launches"), [(ENCODER, 1), (DECODER, 2)])
def test_defaults_fill_a_large_card_without_spills(sizes, launches, architecture):
    need_nvrtc()
    target = parse_target(f"cuda -arch=sm_{architecture}")
    _, kernel = default_kernel(attention(**sizes), target)
    assert len(kernel.phases) == launches and kernel.phases[0].items >= {61: 28, 80: 96}[architecture]
    assert not any(usage.spilled_bytes for usage in build_kernel(kernel, target).usage.values())


@pytest.mark.parametrize("seed", range(6))
def test_defaults_fit_the_smallest_devices(seed):
    for sizes in (ENCODER, DECODER):
        instance, kernel = default_kernel(attention(**sizes), gpu_target(seed))
        assert instance.schedule.algorithm == "attention" and kernel.phases[0].threads <= 32
        assert sum(buffer.bytes for buffer in kernel.phases[0].shared) <= LIMITS[0][1]


def test_a_head_beyond_local_memory_still_has_a_schedule():
    target = gpu_target(0)
    instance, _ = default_kernel(
        attention(2, 3, depth=300), replace(target, gpu=replace(target.gpu, shared_bytes=1024))
    )
    assert instance.schedule.algorithm == "automatic"


def test_a_record_of_attention_in_five_launches_still_builds():
    t, target = Tracer(), gpu_target(0)
    t.attention(t.input(1, 2, 5, 8), t.input(1, 2, 19, 8), t.input(1, 2, 19, 8), scale=0.4)
    choices = {f"stage{number}_{knob}": 1 for number in range(5) for knob in ("lanes", "team", "threads", "unroll")}
    choices |= {"input_layout": "plain", "output_layout": "plain", "stage0_tiled": False, "stage4_tiled": False}
    instance = restore(t.task(), target, Setting("gpu-automatic", 1, tuple(sorted(choices.items()))))
    assert len(lower(instance, preferred_views(instance)).phases) == 5


@pytest.mark.parametrize("source", ["one place", "each thread's place", "a register"])
def test_data_may_decide_the_barriers_only_if_all_threads_have_the_same(source):
    builder, counts = Builder("turns", 1, threads=4), Buffer("counts", INT32, 4)
    count = Load(counts, Index.of(0) if source == "one place" else builder.thread)
    with builder.loop("turn", data_index(builder.let(count) if source == "a register" else count, 9, "")):
        builder.barrier()
    with nullcontext() if source == "one place" else pytest.raises(LuthierError, match="by every thread"):
        verify_function(builder.finish())
