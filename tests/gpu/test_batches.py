"""The agent's child, which keeps a GPU's driver open from batch to batch, and its times for tiny kernels."""

import os
import signal
import time
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest

from luthier.codegen import nvrtc
from luthier.devices import Batch, Input, Job, Problem, Timing, open_device
from luthier.library.program import Module
from luthier.target import host_platform
from luthier.toolchain import link_objects
from luthier.toolchain.zig import run_zig
from tests.gpu.cuda_stand_in import StandIn
from tests.gpu.small_gpu import SmallGpu, small_gpu_library  # noqa: F401
from tests.gpu.test_measuring import COPY, COUNT, failures, job

# ruff: noqa: F811


class WatchedGpu(SmallGpu):
    def ledger(self):
        return [line.split() for line in (self._folder / "ledger").read_text().splitlines()]

    def processes(self):
        """Those that have opened the driver, in order."""
        return [int(process) for kind, _, process in self.ledger() if kind == "context"]

    def held(self):
        """What the latest of them has not released."""
        counts, latest = Counter(), self.processes()[-1]
        for kind, change, process in self.ledger():
            counts[kind] += int(change) * (int(process) == latest)
        return {kind: count for kind, count in counts.items() if count}


@pytest.fixture(scope="session")
def watched_library(small_gpu_library):
    flags = ["-shared", "-fPIC", "-O1", "-rtlib=none", "-Wall", "-Wextra", "-Werror", "-Wl,--no-as-needed"]
    source, folder = Path(__file__).with_name("watched_gpu.c"), small_gpu_library.parent
    run_zig(["cc", *flags, source, small_gpu_library, f"-Wl,-rpath,{folder}", "-o", "watched.so"], folder)
    return folder / "watched.so"


@pytest.fixture
def gpu(watched_library, tmp_path, monkeypatch):
    return WatchedGpu(watched_library, tmp_path / "gpu", monkeypatch)


def measure(device, *jobs, api="opencl", count=COUNT, **timing):
    problem = Problem("copy", (Input(1, count, 1, 2),), Job((), 0, (), (), (), (), (), 0), 1, count, 0.0)
    rules = Timing(1, repeat=2, drop_ratio=0, **timing)
    return device.measure(Batch(link_objects([], host_platform()), problem, jobs, rules, device.gpu(api)))


def status_of(process):
    """Its state, its parent, and more."""
    return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()


def is_alive(process):
    try:
        return status_of(process)[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_one_child_serves_batches_until_something_may_have_harmed_it(gpu):
    with open_device() as device:
        device.gpu("opencl")
        for count in (COUNT, COUNT // 2, COUNT):
            assert failures(measure(device, job(), job(), count=count)) == [None, None]
        assert len(gpu.processes()) == 2  # the first described the device
        assert gpu.held() == {"context": 1, "buffer": 1}  # the word for errors

        short = replace(job(), timed=(replace(job().timed[0], items=1),))
        assert failures(measure(device, short, job())) == ["wrong_result", None]
        assert len(gpu.processes()) == 2 and not is_alive(gpu.processes()[-1])
        assert failures(measure(device, job())) == [None]

        os.kill(gpu.processes()[-1], signal.SIGKILL)
        assert failures(measure(device, job())) == [None]
        assert len(gpu.processes()) == 4 and is_alive(last := gpu.processes()[-1])
        device.list_gpus("opencl")  # as any other request that may need the device
        assert not is_alive(last)


def ends_soon(process):
    for _ in range(600):
        if not is_alive(process):
            return True
        time.sleep(0.1)
    return False


@pytest.mark.slow
def test_a_child_ends_when_it_is_left_idle_and_when_its_agent_dies(gpu):
    with open_device() as device:
        measure(device, job())
        assert ends_soon(gpu.processes()[-1])
        assert failures(measure(device, job())) == [None]
        child = gpu.processes()[-1]
        os.kill(child, signal.SIGSTOP)  # so that it cannot end by itself
        os.kill(int(status_of(child)[1]), signal.SIGKILL)
        assert ends_soon(child)


@pytest.mark.slow
def test_a_crash_or_a_hang_costs_one_candidate_and_the_next_child_stays(gpu):
    gpu.set(faults=".ch")
    with open_device() as device:
        assert failures(measure(device, job())) == [None]
        assert failures(measure(device, job(name="crashes"), job())) == ["crashed", None]
        assert failures(measure(device, job(), job(name="hangs"), timeout=0.5)) == [None, "timeout"]
        # A crash is believed only of a new child.
        assert len(gpu.processes()) == 1 + 1 + 2 + 1
        assert failures(measure(device, job())) == [None]
        assert len(gpu.processes()) == 5


@pytest.mark.slow
def test_a_child_retires_before_its_libraries_pile_up(gpu):
    with open_device() as device:
        for _ in range(70):
            assert failures(measure(device, Job((), 0, (), (), (), (), (), 0))) == [None]
        assert len(gpu.processes()) == 3


def test_tiny_kernels_are_told_apart_by_a_coarse_clock(gpu):
    """It ticks every 20 us. The last job updates its result in place, and is right only after one pass."""
    in_place = job("to[get_global_id(0)] = isnan(to[get_global_id(0)]) ? from[get_global_id(0)] : 0;")
    with open_device() as device:
        outcomes = measure(device, job(threads=32), job(threads=16), in_place)
    assert failures(outcomes) == [None] * 3
    assert [each.samples for each in outcomes] == [pytest.approx([t] * 2, rel=0.05) for t in (8e-6, 16e-6, 16e-6)]


def measure_on_cuda():
    body = COPY.replace("get_global_id(0)", "threadIdx.x")
    text = f'extern "C" __global__ void copy(float *from, unsigned a, float *to, unsigned b) {{ {body} }}'
    compiled, cubins = nvrtc.compile_for_cards(text, 61)
    tiny = replace(job(threads=4), module=Module(compiled.ptx, cubins))
    tiny = replace(tiny, timed=(replace(tiny.timed[0], items=1),))
    with open_device() as device:
        for _ in range(3):
            assert failures(measure(device, tiny, tiny, api="cuda", count=4)) == [None, None]


@pytest.mark.slow
def test_cuda_starts_once_and_times_a_tiny_kernel_as_a_graph(tmp_path):
    stand_in = StandIn(tmp_path)
    stand_in.call(measure_on_cuda, CUDA_STAND_IN_CALLS="1", CUDA_STAND_IN_TICK="2")
    calls = Counter(in_order := stand_in.take("calls"))
    assert calls["cuInit"] == 2 and calls["cuGraphLaunch"] > 0
    assert calls["cuModuleUnload"] >= 6 and calls["cuGraphExecDestroy"] == calls["cuGraphInstantiateWithFlags"]
    # A new graph is sent to the device before the clock starts.
    steps = [name for name in in_order if name.startswith(("cuGraphInstantiate", "cuGraphUpload", "cuEventRecord"))]
    assert {then for first, then in pairwise(steps) if first == "cuGraphInstantiateWithFlags"} == {"cuGraphUpload"}
