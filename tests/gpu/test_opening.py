"""Which variant opens, and what is said when none can."""

import os
import re
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import luthier
from luthier.errors import DeviceError, UsageError
from luthier.library.program import Address, Core, Dispatch, Image, Loop, Module
from luthier.runtime import describe
from tests.cli.commands import as_json, refusal, succeeds
from tests.emulation import opencl, program
from tests.frontend.models import assert_same, run_reference
from tests.gpu.libraries import HOST, assemble, one_layer, opencl_target, small_network, write
from tests.gpu.test_models import sorting_between

CASE = one_layer()


@pytest.fixture(scope="module")
def both():
    opencl()
    return assemble(CASE.model, opencl_target(), HOST)


def holding(whole, *variants):
    return replace(whole, variants=variants)


def opened(path, case=CASE, **options):
    with luthier.load(path, **options) as model:
        assert_same(model.run(case.inputs), run_reference(case.model, case.inputs))
        return model.variant


def with_functions(variant, **changes):
    (plan,) = variant.plans
    steps = [replace(x, function=replace(x.function, **changes)) if isinstance(x, Dispatch) else x for x in plan.steps]
    gpu = replace(variant.gpu, shared_bytes=1 << 30)
    return replace(variant, plans=(replace(plan, steps=tuple(steps)),), gpu=gpu)


def broken(variant):
    return replace(variant, name="broken", modules=(Module(b"this_is_no_type x;\n"), *variant.modules))


def test_variants_are_tried_in_the_order_given(both, tmp_path):
    gpu, cpu = both.variants
    elsewhere = replace(cpu, name="elsewhere", cores=(Core("no such brand"),))
    brand = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    here = replace(cpu, name="here", cores=(Core(" ".join(brand.partition(":")[2].split())),))
    for variants, first, fallback in (
        ((gpu, cpu), gpu, cpu),
        ((cpu, gpu, here), cpu, cpu),
        ((elsewhere, gpu, cpu, here), gpu, here),
        ((here, gpu), here, here),
    ):
        path = write(holding(both, *variants), tmp_path)
        assert describe(path)["selected"] == opened(path) == first.name
        assert opened(path, gpu=7) == fallback.name
        assert opened(path, variant=gpu.name) == gpu.name


def test_without_a_driver(both, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("LUTHIER_OPENCL_LIBRARY", str(tmp_path / "absent.so"))
    path = write(both, tmp_path)
    assert describe(path)["selected"] == opened(path) == opened(path, calibrate=50) == HOST.name
    reason = rf"falling back to {HOST.name}: .*no OpenCL driver was found .*absent\.so"
    assert re.search(reason, caplog.text)
    # A limit on the device makes the agent choose, as on a phone.
    for words in (["run"], ["bench", "--repeat", "1"], ["run", "--device", "local:isa=x86-64-v2"]):
        assert len(re.findall(reason, succeeds(*words, path).err)) == 1
    with luthier.load(path, variant=HOST.name) as model:
        assert model.fallback is None
    with pytest.raises(DeviceError, match=r"variant opencl: .*absent\.so"):
        luthier.load(path, variant="opencl")
    path = write(holding(both, both.variants[0]), tmp_path)
    assert describe(path)["selected"] is None
    with pytest.raises(DeviceError, match=r"(?s)OpenCL.*--target host"):
        luthier.load(path)


UNFIT = {
    "bytes of local memory": lambda gpu: with_functions(gpu, shared_bytes=1 << 29),
    "work-groups of up to": lambda gpu: with_functions(gpu, threads=1 << 20, is_cooperative=True),
    "texels a side": lambda gpu: replace(gpu, plans=(replace(gpu.plans[0], images=(Image(1 << 20, 1),)),)),
    "need sm_80": lambda gpu: replace(gpu, gpu=replace(gpu.gpu, architecture=80)),
}


@pytest.mark.parametrize("reason", UNFIT)
def test_a_device_beyond_whose_limits_the_kernels_go(reason, both, tmp_path):
    gpu, cpu = both.variants
    path = write(holding(both, UNFIT[reason](gpu), cpu), tmp_path)
    assert describe(path)["selected"] == opened(path) == cpu.name
    with pytest.raises(DeviceError, match=reason):
        luthier.load(path, variant=gpu.name)


def test_a_build_that_fails_shows_its_log(both, tmp_path):
    gpu, _ = both.variants
    path = write(holding(both, broken(gpu), gpu), tmp_path)
    assert opened(path, cache_dir=tmp_path / "cache") == gpu.name
    assert "this_is_no_type" in (tmp_path / "cache" / "luthier-build.log").read_text()
    assert list((tmp_path / "cache").glob("*.bin"))
    with pytest.raises(DeviceError, match=r"(?s)variant broken: .*this_is_no_type"):
        luthier.load(path, variant="broken")


def test_each_kernel_keeps_to_its_own_limit(tmp_path, monkeypatch):
    opencl()
    case = small_network()
    whole = assemble(case.model, opencl_target("adreno"), HOST)
    functions = [step.function for step in whole.variants[0].plans[0].steps if isinstance(step, Dispatch)]
    needed = max(each.threads for each in functions if each.is_cooperative)
    assert needed < max(each.threads for each in functions)
    path, source = write(whole, tmp_path), Path(__file__).with_name("strict_kernels.c")
    for limit, expected in ((needed, "opencl-adreno"), (needed - 1, HOST.name)):
        driver = tmp_path / f"driver{limit}.so"
        flags = ["-shared", "-fPIC", f"-DLIMIT={limit}", "-Wl,--no-as-needed", "-l:libOpenCL.so.1", "-ldl"]
        subprocess.run([program("gcc"), source, *flags, "-o", driver], check=True)
        monkeypatch.setenv("LUTHIER_OPENCL_LIBRARY", str(driver))
        assert opened(path, case) == expected
    with pytest.raises(DeviceError, match=f"up to {needed - 1} threads, and it needs {needed}"):
        luthier.load(path, variant="opencl-adreno")


def test_calibration_tries_the_gpu(both, tmp_path):
    """The other variant does its work so many times over that the result does not depend on the machine."""
    gpu, cpu = both.variants
    (plan,), counter = cpu.plans, Address("arena", 0, cpu.plans[0].arena_size)
    repeating = Loop(counter, Address("weight", len(both.weights)), None, plan.steps)
    plan = replace(plan, steps=(repeating,), arena_size=plan.arena_size + 64)
    whole = replace(both, weights=(*both.weights, np.array([2_000_000])))
    path = write(holding(whole, replace(cpu, plans=(plan,)), gpu), tmp_path)
    assert opened(path, calibrate=60_000, threads=1) == gpu.name


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_the_gpu(both, tmp_path):
    path = write(both, tmp_path)
    with luthier.load(path) as model:
        if not (child := os.fork()):
            code = 1
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            try:
                with pytest.raises(DeviceError, match="fork"):
                    model.run(CASE.inputs)
                model.close()
                with pytest.raises(DeviceError, match="spawn"):
                    luthier.load(path)
                code = 0 if luthier.load(path, variant=HOST.name).run(CASE.inputs) else 2
            finally:
                os._exit(code)
        assert os.waitpid(child, 0)[1] == 0
        assert model.run(CASE.inputs)


def test_the_commands(tmp_path):
    opencl()
    path = write(assemble(sorting_between().model, opencl_target(), HOST), tmp_path)
    shown = succeeds("inspect", path).out
    assert "planned for a GPU (opencl, family generic" in shown
    assert 0 < shown.count("(on the host)") == shown.partition(f"variant {HOST.name}")[0].count("(on the host)")
    assert "would run opencl" in shown
    assert [each["gpu"] and each["gpu"]["api"] for each in as_json("inspect", path)["variants"]] == ["opencl", None]
    assert [as_json("run", path, "--gpu", gpu)["variant"] for gpu in (0, 7)] == ["opencl", HOST.name]
    assert "--gpu is -1" in refusal("run", path, "--gpu", -1)
    profile = as_json("bench", path, "--profile", "--repeat", 2)
    assert (profile["variant"], profile["peak_gflops"]) == ("opencl", None)
    assert all(kernel["ms"] > 0 and kernel["turns"] == 1 for kernel in profile["kernels"])
    with pytest.raises(UsageError, match="--gpu is 'first'"):
        luthier.load(path, gpu="first")


def test_a_library_for_the_processor_holds_no_gpu_code(both, tmp_path):
    assert b"libOpenCL" in write(both, tmp_path).read_bytes()
    assert b"libOpenCL" not in write(assemble(CASE.model, HOST), tmp_path).read_bytes()
