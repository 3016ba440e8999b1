"""Products of bytes and float16 arithmetic, on PoCL, Oclgrind and stand-ins. None of this has run on a GPU."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from luthier.codegen import emit_kernels, nvrtc
from luthier.compiler.select.costs import Costs
from luthier.compiler.select.recorded import restore, setting_of
from luthier.ir.builder import Builder
from luthier.ir.expressions import Const
from luthier.ir.loops import Buffer, DotAdd, Load
from luthier.ir.types import INT32, UINT32
from luthier.library.program import Dispatch
from luthier.schedules.catalogue import SPACES
from luthier.schedules.defaults import default_schedules, descend
from luthier.schedules.lowering import lower, preferred_views
from luthier.schedules.space import adapt
from luthier.target import parse_target
from tests.emulation import oclgrind
from tests.frontend.models import Net
from tests.gpu import narrow
from tests.gpu.cuda_and_opencl import call_through_driver
from tests.gpu.cuda_stand_in import StandIn, need_nvrtc
from tests.gpu.libraries import assemble, check_runs
from tests.gpu.small_gpu import small_gpu, small_gpu_library  # noqa: F401
from tests.schedules import harness
from tests.schedules.test_narrow_spaces import ByteTracer

# ruff: noqa: F811

slow = pytest.mark.slow
ARM, KHR, HALF = "cl_arm_integer_dot_product_int8", "cl_khr_integer_dot_product", "cl_khr_fp16"
FORMS = [*product(("matmul", "direct"), ("uint8", "float16", "int8")), ("depthwise", "uint8"), ("depthwise", "int8")]
IN_HALVES = {"input_layout": "plain:f16", "weights": "halves", "arithmetic": "f16", "lanes": 4}


def with_extensions(small_gpu, listed, arm_mark=0, khr_mark=0):
    marks = f"#define ARM_MARK {arm_mark}\n#define KHR_MARK {khr_mark}\n"
    prelude = marks + Path(__file__).with_name("extensions.cl").read_text()
    small_gpu.set(extensions=listed, prelude=prelude, kernel_limit=256)


def dot_errors(device):
    """Return what the dot products of signed and of unsigned bytes are off by, at the ends of their ranges too."""
    random, count = np.random.default_rng(0), 64
    given = [
        random.choice([0, 127, 128, 255, *random.integers(256, size=4)], (count, 4)).astype(np.uint8) for _ in "ab"
    ]
    left, right, result = (
        Buffer("left", UINT32, count),
        Buffer("right", UINT32, count),
        Buffer("sums", INT32, 2 * count),
    )
    builder = Builder("dots", threads=count)
    for number, element in enumerate(("int8", "uint8")):
        words = (Load(buffer, builder.thread) for buffer in (left, right))
        builder.store(result, builder.thread + number * count, DotAdd(element, *words, Const(7, INT32)))
    memory = {left: given[0].view(np.uint32), right: given[1].view(np.uint32), result: np.zeros((2, count), np.int32)}
    call_through_driver({"dots": builder.finish()}, memory, narrow.target_for(device, 0, 0).gpu)
    expected = [7 + (given[0].view(kind).astype(int) * given[1].view(np.int8)).sum(1) for kind in (np.int8, np.uint8)]
    return [set(row.tolist()) for row in memory[result] - expected]


@pytest.mark.parametrize(
    ("listed", "marks"),
    [(KHR, [{2000}, {2000}]), (ARM, [{1000}, {0}]), pytest.param("none", [{0}, {0}], marks=slow)],
)
def test_opencl_multiplies_bytes_with_the_extension_that_the_device_lists(listed, marks, small_gpu):
    """Unsigned bytes take the difference of two of Arm's products, so its marks cancel."""
    with_extensions(small_gpu, listed, 1000, 2000)
    assert dot_errors("opencl") == marks


def half_product(device, left, right, **answers):
    t, target = harness.Tracer(), narrow.target_for(device, 0, 1)
    t.matmul(t.input(*left.shape), t.constant(*right.shape), transposed=False)
    instance = adapt(SPACES["gpu-matmul"], t.task(), target, IN_HALVES | answers)
    assert (IN_HALVES | answers).items() <= dict(instance.candidate.choices).items()
    with patch.object(harness, "call_on_gpu", call_through_driver):
        kernel = lower(instance, preferred_views(instance))
        return harness.run_kernel(kernel, target, [np.float32(left), np.float32(right)], np.random.default_rng(0))


def check_runs_of_halves(device, has_halves, **answers):
    """Float16 loses a 1 beside 2048, so the first column tells the length of a run, and the second that runs add up."""
    left, right = np.ones((2, 4224)), np.zeros((4224, 4))
    right[:, :2], right[0, 0], right[:256, 2], right[256:512, 2] = 1, 2048, 6e4, -6e4
    left[1, 0] = np.nan
    result = half_product(device, left, right, **answers)
    assert result[0].tolist() == [2048 + 4224 - (128 if has_halves else 1), 4224, 0, 0] and np.isnan(result[1]).all()


def check_each_cuda_instruction():
    assert dot_errors(52) == dot_errors(80) == [{0}, {0}]
    check_runs_of_halves(80, True)
    for form, element, seed in (("mma direct", "float16", 0), ("mma matmul", "uint8", 1), ("mma matmul", "int8", 2)):
        narrow.check(80, form, element, seed, 2e4)


def test_cuda_runs_each_instruction_and_a_form_for_older_cards(tmp_path):
    StandIn(tmp_path).call(check_each_cuda_instruction, cards="80")
    texts = [path.read_text() for path in tmp_path.glob("tmp*/kernels.ptx")]
    found = {re.search(r"sm_\d+", text)[0]: set() for text in texts}
    for text in texts:
        found[re.search(r"sm_\d+", text)[0]].update(re.findall(r"dp4a\S+|fma\S+x2|(?<=row.col.)\S+", text))
    products = {"f32.f16.f16.f32", "s32.s8.u8.s32", "s32.s8.s8.s32"}
    assert found == {"sm_52": set(), "sm_80": {"dp4a.u32.s32", "dp4a.s32.s32", "fma.rn.f16x2", *products}}


@pytest.mark.parametrize(
    ("listed", "answers"),
    [
        (HALF, {}),
        pytest.param(HALF, {"threads_down": 2, "stage": 32, "buffers": 2}, marks=slow),
        ("none", {}),
    ],
)
def test_opencl_sums_runs_of_halves_only_where_the_device_lists_them(listed, answers, small_gpu):
    with_extensions(small_gpu, listed)
    check_runs_of_halves("opencl", listed == HALF, **answers)


def under_oclgrind(code):
    """Oclgrind ends with status 0 whatever it finds, so its output is the verdict."""
    command, root = [sys.executable, "-c", code], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=os.environ | oclgrind(), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@slow
def test_random_kernels_are_right_and_clean_under_oclgrind():
    """Its compiler claims float16 and Arm's dot product, though it cannot run them and does not list them."""
    cases = [("opencl", *form, seed) for seed, form in enumerate([*FORMS, FORMS[1], FORMS[4]], 1)]
    printed = under_oclgrind(f"from tests.gpu.narrow import check_all; check_all({cases!r}, 3e4)")
    assert printed.count("checked") == len(cases)


def build_with_real_declarations():
    from tests.schedules.opencl import _device

    for seed, (form, element) in enumerate(FORMS[:6] * 2):
        target = narrow.target_for("opencl", seed, int(element == "float16"))
        *_, kernel = narrow.random_kernel(form, element, target, np.random.default_rng(seed), False, 1e5)
        text = emit_kernels({"kernel0": kernel.phases[0]}, target.gpu, kernel.phases[0].parameters)
        _device().build(f"#define LUTHIER_{ARM}\n#define LUTHIER_{HALF}\n{text}")


@slow
def test_the_extensions_forms_compile_against_clang_s_own_declarations():
    under_oclgrind(f"from {__name__} import build_with_real_declarations as build; build()")


@slow
@pytest.mark.parametrize("listed", [f"{ARM} {HALF}", KHR])
def test_random_kernels_with_the_extensions(listed, small_gpu):
    with_extensions(small_gpu, listed)
    narrow.check_all([("opencl", *FORMS[n], n + 6) for n in ((1, 4, 5) if HALF in listed else (3,))])


@slow
def test_random_kernels_on_cuda(tmp_path):
    cases = [(61 if "int8" in form[1] else 70, *form, 2 * n + 1) for n, form in enumerate(FORMS[::2] + FORMS[1:2])]
    assert StandIn(tmp_path).call(narrow.check_all, cases, cards="70").count("checked") == len(cases)


def large_product(text, half=1):
    t, target = harness.Tracer(), parse_target(text, 1)
    t.matmul(t.input(256, 512), t.constant(512, 512), transposed=False)
    return t.task(), replace(target, gpu=replace(target.gpu, half=half))


@pytest.mark.parametrize(
    ("text", "half", "algorithm"),
    [
        ("opencl -device=adreno", 1, "matmul f16"),
        ("opencl -device=mali", 1, "matmul f16"),
        ("cuda -arch=sm_75", 1, "matmul f16"),
        ("cuda -arch=sm_61", 1, "matmul"),
        ("cuda -arch=sm_75", 0, "matmul"),
    ],
)
def test_halves_are_multiplied_by_default_only_where_that_is_fast_and_allowed(text, half, algorithm):
    default = descend(SPACES["gpu-matmul"], *large_product(text, half), {"input_layout": "plain:f16"})
    assert default.schedule.algorithm == algorithm


def test_a_record_from_before_the_knob_keeps_float32_arithmetic():
    task, target = large_product("cuda -arch=sm_75")
    setting = setting_of(adapt(SPACES["gpu-matmul"], task, target, IN_HALVES))
    older = setting._replace(choices=tuple(choice for choice in setting.choices if choice[0] != "arithmetic"))
    assert [restore(task, target, own).schedule.algorithm for own in (setting, older)] == ["matmul f16", "matmul"]


@slow
def test_a_library_for_many_cards_has_dp4a_in_those_that_can_run_it():
    need_nvrtc()
    target = narrow.target_for(52, 0, 0)
    *_, kernel = narrow.random_kernel("matmul", "uint8", target, np.random.default_rng(0), False, 1e5)
    text = emit_kernels({"product": kernel.phases[0]}, target.gpu)
    assert [b"dp4a" in nvrtc.compile_cuda(text, number).ptx for number in (52, 60, 61, 90)] == [
        False,
        False,
        True,
        True,
    ]


def test_a_record_of_the_auto_scheduler_still_serves_a_product_of_bytes():
    (t := ByteTracer("uint8")).matmul(t.input(8, 64), t.constant(64, 16), transposed=False)
    task, target = t.task(), narrow.target_for(61, 0, 0)
    older = setting_of(adapt(SPACES["gpu-automatic"], task, target, {}))
    assert restore(task, target, older).schedule.algorithm == "automatic"
    assert {own.schedule.algorithm for own in default_schedules(task, target).values()} == {"matmul int8"}


def check_views_off_alignment(folder):
    """Products read and write runs of whole vectors, in views that start one and three elements into their tensors."""
    net = Net()
    x = net.Reshape(net.Slice(net.Neg(net.input(133)), [1], [129]), [8, 16])
    y = net.Reshape(net.MatMul(x, net.normal(16, 8)), [64])
    net.Abs(net.Concat(net.Neg(net.input(3)), y, axis=0))
    case = net.case()
    check_runs(assemble(case.model, narrow.target_for(61, 0, 0)), case.model, [case.inputs], Path(folder), 1e-5)


@slow
def test_wide_accesses_stay_aligned_in_views_that_are_not(tmp_path):
    StandIn(tmp_path / "stand-in").call(check_views_off_alignment, str(tmp_path))


def test_a_staged_kernel_asks_for_no_more_local_memory_than_it_declares():
    """A schedule may fill the device's, and a library that asked for more would not open there."""
    net = Net()
    net.MatMul(net.input(16, 32), net.normal(32, 16))

    def staged(model, target):
        (task,), answers = model.tasks, {"threads_down": 16, "lanes": 4, "stage": 32}
        instance = adapt(SPACES["gpu-matmul"], task, target, answers)
        return Costs(target).derived({}, {task: {instance.schedule.layouts: instance}})

    (plan,) = assemble(net.case().model, narrow.target_for("opencl", 0, 0), costs=staged).variants[0].plans
    (launch,) = (step for step in plan.steps if isinstance(step, Dispatch))
    assert launch.function.shared_bytes == 4 * 32 * (16 + 1 + 4)
