"""Every platform and variant in Luthier's own tables runs a model, as a shared and as a static library, and tunes."""

import math
import re
from contextlib import closing
from functools import cache

import numpy as np
import pytest

import luthier
from luthier.devices import Device, open_device, thermostat
from luthier.library.abi import TABLE_SYMBOL
from luthier.library.header import FUNCTIONS
from luthier.records import read_records
from luthier.target import architecture
from luthier.target.gpus import APIS
from luthier.target.levels import LEVELS, all_forms
from luthier.toolchain import platforms
from luthier.toolchain.platforms import find_platform
from luthier.tuning.confirm import confirmer as confirming
from luthier.tuning.measure.builder import KernelBuilder
from tests.emulation import opencl, program
from tests.frontend.models import assert_same, run_reference
from tests.platforms.libraries import (
    KINDS,
    choosing,
    forms_like,
    narrowest_precision,
    put_libraries,
    suffix_of,
    target_with,
)
from tests.platforms.models import model_to_tune, models
from tests.toolchain import deployed

TOLERANCES = {None: 2e-5, "f16": 4e-3, "bf16": 2e-2}


def _lesser_matrix_forms(platform):
    return [form for form in all_forms(platform) if form.matrix_instructions][1:]


def every_variant(among):
    pairs = [(platform, form) for platform in among for form in all_forms(platform)]
    # Android's kernels are Linux's, so the best of those with matrix instructions stands for them all.
    pairs = [(name, form) for name, form in pairs if "android" not in name or form not in _lesser_matrix_forms(name)]
    cases = (
        pytest.param(name, form, id=f"{name}:{form.name}", marks=[pytest.mark.slow] * bool(form.matrix_instructions))
        for name, form in pairs
    )
    return pytest.mark.parametrize(("platform", "form"), [*cases])


def assert_computed_by(form, actual, expected):
    assert_same(actual, expected, TOLERANCES[form.half or None])
    product = next(iter(expected))
    is_float32 = np.allclose(actual[product], expected[product], rtol=0, atol=2e-5 * np.abs(expected[product]).max())
    assert is_float32 == (not form.half)


@pytest.fixture(scope="module")
def tune(tmp_path_factory):
    @cache
    def tuned(target, device, precision, variant_count):
        library = tmp_path_factory.mktemp("tuned") / "model.so"
        search = {"trials": 4 * variant_count, "tuner": "random", "number": 1, "repeat": 1, "min_repeat_ms": 0}
        flags = {"targets": [target], "devices": [device], "precision": precision, "threads": 1}
        return luthier.tune(model_to_tune().model, library, **flags, **search)

    def peak_once(device, threads=None, measure=Device.peak):
        platform = device.hardware.target.platform
        peaks[platform] = peaks.get(platform) or measure(device, threads)
        return peaks[platform]

    # Starting a builder, measuring the peak and timing plans are most of a short tune's work.
    peaks = {}
    with pytest.MonkeyPatch.context() as patch, closing(KernelBuilder()) as builder:
        patch.setattr(builder, "close", lambda: None)
        patch.setattr("luthier.tuning.model.KernelBuilder", lambda timeout: builder)
        patch.setattr(Device, "peak", peak_once)
        patch.setattr(confirming, "_RUNS", 4)
        patch.setattr(confirming, "_FAIR_SECONDS", 0.02)
        patch.setattr(confirming, "_LEAST_SECONDS", 0.01)
        patch.setattr(thermostat, "_SLOW", math.inf)  # emulated times drift as they please
        yield tuned
        patch.undo()


def test_the_tables_of_targets_and_of_platforms_agree():
    assert set(LEVELS) == set(platforms._PLATFORMS)


@every_variant(LEVELS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_program_gets_onnx_runtime_s_answers(machine, form, kind, tmp_path):
    command = machine.link(deployed.SOURCE, tmp_path, *put_libraries(tmp_path, form, kind))
    settings = choosing(form)
    if lacked := machine.lacks(form):
        assert lacked <= set(re.findall(r"[\w.]*\w", deployed.run(command, tmp_path, models(), **settings).stdout))
        pytest.skip(f"this machine's CPU lacks {', '.join(sorted(lacked))}")
    products, functions = deployed.answers(command, tmp_path, models(), **settings)
    assert_computed_by(form, *products)
    assert_same(*functions)


@pytest.mark.parametrize("platform", LEVELS)
def test_a_library_defines_nothing_that_could_meet_a_program_s_own_helpers(platform, tmp_path):
    def defined(kind, flag):
        _, library = put_libraries(tmp_path, LEVELS[platform][0], kind)
        return set(deployed.output(program("nm"), flag, "-j", "--defined-only", tmp_path / library).split())

    functions = {f"two_{name}" for name in FUNCTIONS}
    assert defined("static", "-g") - {"two.o:"} == functions
    assert find_platform(platform).is_windows or defined("shared", "-D") == {TABLE_SYMBOL, *functions}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("platform", LEVELS)
def test_gpu_variants_run_or_fall_back(machine, platform, kind, tmp_path):
    """PoCL is the only driver here, and only code for x86-64 can load it."""
    opencl()
    baseline = LEVELS[platform][0]
    one, two = put_libraries(tmp_path, baseline, kind)
    library = tmp_path / f"one{suffix_of(platform, kind)}"
    luthier.compile(models()["one"].model, library, targets=[*APIS, f"llvm -mtriple={baseline.triple}"])
    command, has_driver = machine.link(deployed.SOURCE, tmp_path, one, two), architecture(platform) == "x86-64"
    for settings in ({}, {"ONE_VARIANT": "opencl"})[: 1 + has_driver]:
        for actual, expected in deployed.answers(command, tmp_path, models(), **settings):
            assert_same(actual, expected)
    assert has_driver or "libOpenCL" in deployed.run(command, tmp_path, models(), ONE_VARIANT="opencl").stdout


# Windows has no agent: its kernels are Linux's, and are tuned there.
@every_variant(platform for platform in LEVELS if not find_platform(platform).is_windows)
def test_a_short_tune(machine, form, tune):
    if lacked := machine.lacks(form):
        pytest.skip(f"this machine's CPU lacks {', '.join(sorted(lacked))}")
    runnable = [other for other in forms_like(form) if not machine.lacks(other)]
    precision = narrowest_precision([form, *runnable])
    result = tune(target_with(form, precision), machine.device, precision, len(runnable))
    assert (result.failures, form.name in result.variants) == ({}, True)
    assert any(entry.machine.features == form.features for entry in read_records([result.records]).entries)
    case = model_to_tune()
    with open_device(machine.device, platform=form.platform) as device:
        actual = device.run_model(result.library, case.inputs, variant=form.name)
    assert_computed_by(form, actual, run_reference(case.model, case.inputs))
