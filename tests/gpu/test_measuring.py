"""The agent on a GPU: its checks, its limits, and drivers that fail."""

import os
from contextlib import closing
from dataclasses import replace
from random import Random

import pytest

from luthier.compiler.pipeline import read_model
from luthier.devices import Access, Batch, Input, Invocation, Job, Problem, Timing, open_device
from luthier.devices.jobs import WorkGroups
from luthier.errors import DeviceError
from luthier.library.program import Module
from luthier.schedules.catalogue import SPACES, spaces_for
from luthier.schedules.space import Rejected, instantiate
from luthier.target import host_platform, parse_target
from luthier.toolchain import link_objects
from luthier.tuning.measure.builder import KernelBuilder
from luthier.tuning.measure.runner import KernelRunner
from tests.cli.commands import as_json, succeeds
from tests.emulation import oclgrind, opencl
from tests.frontend.models import Fed, Net, single
from tests.gpu.small_gpu import small_gpu, small_gpu_library  # noqa: F401

# ruff: noqa: F811

COUNT = 256
COPY = "to[get_global_id(0)] = from[get_global_id(0)];"


def job(body=COPY, threads=16, is_cooperative=False, name="copy"):
    """The right result is the input."""
    text = f"__kernel void {name}(__global float *from, uint a, __global float *to, uint b) {{ {body} }}"
    call = Invocation(name, COUNT // threads, (0, 1), WorkGroups(threads, is_cooperative, False, (0, 0)))
    return Job((4 * COUNT,), 0, (), (call,), (), (1,), (), 1, module=Module(text.encode()))


def measure(*jobs, **timing):
    problem = Problem("copy", (Input(1, COUNT, 1, 2),), Job((), 0, (), (), (), (), (), 0), 1, COUNT, 0.0)
    with open_device() as device:
        rules = Timing(1, repeat=2, drop_ratio=0, **timing)
        return device.measure(Batch(link_objects([], host_platform()), problem, jobs, rules, device.gpu("opencl")))


def failures(outcomes):
    assert all(len(each.samples) == (0 if each.failure else 2) for each in outcomes)
    return [each.failure for each in outcomes]


def test_results_are_checked_and_a_compilers_log_is_kept():
    opencl()
    outcomes = measure(job(), job(f"if (get_global_id(0)) {COPY}"), job("no_such_name = 1;"))
    assert failures(outcomes) == [None, "wrong_result", "device_build_failed"]
    assert "no_such_name" in outcomes[2].message
    assert min(outcomes[0].samples) > 0


def test_a_kernel_is_never_launched_above_its_own_limit(small_gpu):
    small_gpu.set(kernel_limit=16)
    outcomes = measure(job(threads=128), job(threads=32, is_cooperative=True))
    assert failures(outcomes) == [None, "invalid"]
    assert "32 is above the driver's limit of 16" in outcomes[1].message
    assert set(small_gpu.launches()) == {(16, 0)}


def test_a_driver_that_crashes_or_hangs_costs_one_candidate(small_gpu):
    small_gpu.set(faults=".ch.")
    outcomes = measure(*(job(name=f"copy{number}") for number in range(4)), timeout=1)
    assert failures(outcomes) == [None, "crashed", "timeout", None]
    assert "SIGSEGV" in outcomes[1].message


def test_compiling_counts_against_the_build_timeout_alone(small_gpu):
    small_gpu.set(faults="sB")
    assert failures(measure(job(), timeout=1)) == [None]
    (outcome,) = measure(job(name="copy1"), build_timeout=0.2)
    assert outcome.failure == "build_timeout" and "--build-timeout" in outcome.message


def test_jobs_are_left_out_once_time_is_up():
    opencl()
    kept, late = measure(job(), job(name="copy1"), keep=1, patience=0)
    assert (len(kept.samples), late.samples, late.failure) == (2, (), None)


def test_devices_lists_gpus_with_their_limits(small_gpu):
    small_gpu.set(name="Mali-G78")
    (gpu,) = as_json("devices", "--device", "local")["devices"][0]["opencl"]
    found = [gpu[key] for key in ("name", "family", "most_threads", "kernel_threads", "shared_bytes")]
    assert found == ["Mali-G78", "valhall", 256, 128, 16384]
    assert 1 <= gpu["units"] <= os.cpu_count()  # PoCL's
    assert "opencl 0 Mali-G78 (family valhall" in succeeds("devices", "--device", "local").out


def test_a_broken_or_missing_gpu_leaves_the_agent_well(small_gpu):
    with open_device(access=Access(gpu=3)) as device, pytest.raises(DeviceError, match="OpenCL device 3"):
        device.gpu("opencl")
    small_gpu.set(name="crash")
    with open_device() as device:
        with pytest.raises(DeviceError, match="SIGSEGV"):
            device.gpu("opencl")
        assert device.peak(1)[0] > 0
    assert "SIGSEGV" in succeeds("devices", "--device", "local").out


def test_times_from_another_gpu_are_refused(small_gpu):
    with open_device() as device:
        problem = Problem("none", (), Job((4,), 0, (), (), (), (), (), 0), 1, 1, 0.0)
        other = replace(device.gpu("opencl"), name="Large GPU")
        batch = Batch(link_objects([], host_platform()), problem, (problem.reference,), Timing(1), other)
        with pytest.raises(DeviceError, match="was Large GPU, and is now Small GPU"):
            device.measure(batch)


def tasks():
    normal = Net().normal
    image = Fed(normal(1, 8, 9, 10))
    cases = (
        single("Conv", image, normal(16, 8, 3, 3), normal(16), pads=[1] * 4),
        single("Conv", image, normal(8, 1, 3, 3), group=8, pads=[1] * 4),
        single("MatMul", Fed(normal(13, 40)), normal(40, 24)),
        single("Attention", Fed(normal(1, 4, 9, 8)), *(Fed(normal(1, 2, 37, 8)) for _ in "kv"), is_causal=1, opset=23),
        single("Softmax", Fed(normal(7, 50))),
        single("LayerNormalization", Fed(normal(5, 48)), normal(48), normal(48)),
        single("MaxPool", image, kernel_shape=[2, 2]),
        single("ReduceMean", image, axes=[2, 3]),
        single("Gather", normal(11, 6), Fed(Net().random.integers(11, size=9))),
    )
    return [task for case in cases for task in read_model(case.model).tasks]


def random_candidates_measured(text, each):
    """The results by space."""
    random, results = Random(0), {}
    with open_device() as device, closing(KernelBuilder()) as builder:
        target = device.gpu_target(parse_target(text))
        runner = KernelRunner(device, builder, target)
        for task in tasks():
            for space in spaces_for(task, target):
                instances = {}
                for _ in range(50):
                    try:
                        instance = instantiate(space, task, target, {}, lambda name, options: random.choice(options))
                    except Rejected:
                        continue
                    instances[instance.candidate] = instance
                if chosen := list(instances.values())[:each]:
                    timing = Timing(1, repeat=1, timeout=60, build_timeout=120)
                    results.setdefault(space.name, []).extend(runner.measure(chosen, timing))
    return results


@pytest.mark.slow
def test_nearly_all_measured_candidates_succeed(monkeypatch):
    opencl()
    by_space = [random_candidates_measured(text, 5) for text in ("opencl", "opencl -device=adreno")]
    for name, value in {**oclgrind(), "OCLGRIND_MAX_WGSIZE": "64", "OCLGRIND_LOCAL_MEM_SIZE": "16384"}.items():
        monkeypatch.setenv(name, value)
    with open_device() as device:
        assert (device.gpu("opencl").most_threads, device.gpu("opencl").shared_bytes) == (64, 16384)
    by_space.append(random_candidates_measured("opencl -device=generic", 2))
    assert {name for found in by_space for name in found} == {name for name in SPACES if name.startswith("gpu")}
    results = [result for found in by_space for each in found.values() for result in each]
    failed = [result for result in results if not result.samples]
    assert len(results) >= 100 and len(failed) <= 0.02 * len(results), failed
