"""Halves and quantised models, on PoCL and the CUDA stand-in. None of this has run on a GPU."""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from luthier.codegen import emit_kernels, nvrtc
from luthier.compiler.emit.descriptions import host_notes
from luthier.compiler.pipeline import read_model
from luthier.compiler.select.costs import Costs, Option
from luthier.graph.layouts import View, storage_of
from luthier.graph.tasks import conversion_task
from luthier.ir.types import FLOAT32
from luthier.runtime import load
from luthier.schedules.catalogue import SPACES
from luthier.schedules.gpu import layouts as gpu_layouts
from luthier.schedules.lowering import lower
from luthier.schedules.space import adapt
from tests.compiler.building import random_costs
from tests.compiler.test_random_networks import Network
from tests.emulation import opencl
from tests.frontend.models import Net, assert_same, run_reference
from tests.gpu.cuda_and_opencl import call_through_driver
from tests.gpu.cuda_stand_in import StandIn, need_nvrtc
from tests.gpu.libraries import HOST, assemble, check_runs, opencl_target, write
from tests.gpu.small_gpu import small_gpu, small_gpu_library  # noqa: F401
from tests.gpu.test_cuda_models import Project
from tests.schedules import gpus, harness

slow = pytest.mark.slow
# Of the largest output. A half's rounding is 5e-4 of its value, and each layer adds some.
HALF_TOLERANCE = 3e-3


def target_for(api, half=0):
    gpu = replace(opencl_target().gpu, half=half) if api == "opencl" else gpus.gpu_target(6, api, half).gpu
    return replace(HOST, name=gpu.name, gpu=gpu)


def check_rounding(api):
    """Every finite half, the points midway between them, and what no half holds. Vectors, then single elements."""
    every = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    floats = np.concatenate([every, (every[1:] + every[:-1]) / 2, np.float32([65519, 65520, 1e30, np.inf, np.nan])])
    floats = np.concatenate([floats, -floats])
    halves = floats.clip(-65504, 65504).astype(np.float16)
    task, target = conversion_task(floats.shape, FLOAT32), target_for(api, half=1)
    for lanes in (4, 1):
        for layouts, given in ((("plain", "plain:f16"), floats), (("plain:f16", "plain"), halves)):
            answers = {"input_layout": layouts[0], "output_layout": layouts[1], "lanes": lanes, "threads": 64}
            instance = adapt(SPACES["gpu-automatic"], task, target, answers)
            kernel = lower(instance, [View.dense(floats.shape, each) for each in layouts])
            source, result = (each.buffer for each in kernel.operands)
            memory = {source: given.copy(), result: np.zeros(given.shape, result.dtype.numpy)}
            call_through_driver({"convert": kernel.phases[0]}, memory, target.gpu)
            np.testing.assert_array_equal(memory[result], halves)


@slow
def test_opencl_rounds_to_the_nearest_even_half():
    opencl()
    check_rounding("opencl")


@slow
def test_cuda_rounds_to_the_nearest_even_half(tmp_path):
    StandIn(tmp_path).call(check_rounding, "cuda")


def check_random_cuda_kernels(seed):
    harness.call_on_gpu = call_through_driver
    for name in gpus.NAMES:
        gpus.check_halves(name, seed, 1e5, "cuda")


@slow
@pytest.mark.parametrize("seed", range(2))
def test_random_cuda_kernels_with_halves(seed, tmp_path):
    StandIn(tmp_path).call(check_random_cuda_kernels, seed)


@pytest.mark.parametrize("architecture", [61, 80])
def test_cuda_moves_halves_as_vectors_without_a_header(architecture):
    need_nvrtc()
    tracer, target = harness.Tracer(), target_for("cuda", half=1)
    tracer.matmul(tracer.input(64, 64), tracer.constant(64, 64), transposed=False)
    answers = {"input_layout": "plain:f16", "output_layout": "plain:f16", "weights": "halves", "lanes": 4}
    instance = adapt(SPACES["gpu-matmul"], tracer.task(), target, answers)
    (function,) = lower(instance, [View.dense((64, 64), each) for each in instance.schedule.layouts]).phases
    compiled = nvrtc.compile_cuda(emit_kernels({"product": function}, target.gpu, function.parameters), architecture)
    assert compiled.cubin and not compiled.spilled_bytes
    assert b"ld.global.nc.v2.u32" in compiled.ptx and b"st.global.v2.u32" in compiled.ptx


def float_network():
    net = Net()
    x = net.Relu(net.Conv(net.input(1, 3, 16, 16), net.normal(16, 3, 3, 3) / 5, net.normal(16), pads=[1] * 4))
    y = net.Add(net.Conv(x, net.normal(16, 1, 3, 3) / 3, pads=[1] * 4, group=16), x)
    y = net.Reshape(net.MaxPool(net.Concat(x, y, axis=1), kernel_shape=[2, 1], strides=[2, 1]), [32, 128])
    net.MatMul(net.LayerNormalization(y, net.normal(128)), net.normal(128, 32) / 11)
    return net.case()


def program_with_halves(case, api):
    program = assemble(case.model, target_for(api, half=1))
    kernels = program.variants[0].plans[0].kernels
    assert all(any(map(storage_of, each.layouts)) for each in kernels) and not host_notes(program)
    return program


@slow
def test_a_model_in_halves_is_close_on_opencl(small_gpu, tmp_path):  # noqa: F811
    case = float_network()
    np.savez(tmp_path / "in.npz", **case.inputs)
    library = write(program_with_halves(case, "opencl"), tmp_path)
    command = [sys.executable, "-m", "luthier", "run", library, "--input", "in.npz", "-o", "out.npz"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and small_gpu.launches(), done.stderr
    assert_same(dict(np.load(tmp_path / "out.npz")), run_reference(case.model, case.inputs), HALF_TOLERANCE)


@slow
@pytest.mark.parametrize("space", ["gpu-direct", "gpu-winograd"])
def test_weights_saturate_as_halves(space, tmp_path):
    """As an infinity, the weight of a dead channel would turn every result into NaN."""
    opencl()
    net = Net()
    x, weights = net.normal(1, 32, 4, 4), net.normal(16, 32, 3, 3) / 17
    x[:, 0], weights[:, 0] = 0, 1e6
    net.Conv(net.feed(x), weights, pads=[1] * 4)
    case = net.case()

    def in_halves(model, target):
        # PoCL can load halves, though it does not claim them. So only the schedule is told that it has them.
        (task,), costs = model.tasks, Costs(target)
        instance = adapt(SPACES[space], task, target_for("opencl", half=1), {"weights": "halves"})
        assert dict(instance.candidate.choices)["weights"] == "halves"
        costs.set_measured({task: [Option(instance, instance.schedule.seconds)]})
        return costs

    program = assemble(case.model, costs=in_halves)
    check_runs(program, case.model, [case.inputs], tmp_path, HALF_TOLERANCE)


def check_cuda_model_in_halves(folder):
    case = float_network()
    check_runs(program_with_halves(case, "cuda"), case.model, [case.inputs], Path(folder), HALF_TOLERANCE)


@slow
def test_a_model_in_halves_is_close_on_cuda(tmp_path):
    StandIn(tmp_path / "stand-in").call(check_cuda_model_in_halves, str(tmp_path))


@slow
def test_tuning_in_halves_refuses_no_right_candidate(tmp_path):
    net = Net()
    x = net.Relu(net.Conv(net.input(1, 8, 12, 12), net.normal(32, 8, 1, 1) / 3))
    net.Conv(x, net.normal(32, 32, 3, 3) / 17, pads=[1] * 4)
    project = Project(net.case(), tmp_path)
    result = project.build("tune", "--target", "cuda", "--precision", "f16", "--trials", 6)
    assert result["trials"] >= 4 and set(result["failures"]) <= {"invalid"}
    project.check(tolerance=HALF_TOLERANCE)
    assert any("cvt.f32.f16" in each.read_text() for each in project.stand_in.folder.glob("*/kernels.ptx"))


def check_random_plan(seed, folder):
    """Views, concatenations and conversions meet halves wherever random costs put them."""
    gpu_layouts.FEWEST_HALVED = 0
    network = Network(seed)
    for _ in range(9):
        network.grow()
    case = network.net.case(*sorted({*network.unused, network.pick(*list(network.shapes)[1:])}))
    costs = partial(random_costs, random=network.random)
    program = assemble(case.model, target_for("cuda", half=1), costs=costs)
    assert any(storage_of(layout) for each in program.variants[0].plans[0].kernels for layout in each.layouts)
    check_runs(program, case.model, [case.inputs] * 2, Path(folder), 1e-2)


@slow
@pytest.mark.parametrize("seed", range(3))
def test_a_random_plan_with_halves_keeps_the_answer(seed, tmp_path):
    StandIn(tmp_path / "stand-in").call(check_random_plan, seed, str(tmp_path))


def test_images_and_halves_are_only_for_floats():
    tracer, attributes = harness.Tracer(), {"strides": (1, 1), "dilations": (1, 1), "pads": (0,) * 4, "groups": 1}
    tracer.saturate(tracer.conv(tracer.input(1, 16, 16, 16), tracer.constant(16, 16, 1, 1), **attributes), to="uint8")
    questions = adapt(SPACES["gpu-direct"], tracer.task(), opencl_target("adreno", half=1), {}).questions
    assert list(questions["input_layout"]) == ["channels-last", "blocked4-image", "channels-last:f16"]
    assert list(questions["output_layout"]) == ["channels-last"]


STEP = 0.05


def quantised_network():
    """In QDQ form: padded, depthwise and pointwise convolutions, a residual, pooling and a product."""
    net = Net()

    def rounded(x, zero):
        scale, zero = np.float32(STEP), np.uint8(zero)
        return net.DequantizeLinear(net.QuantizeLinear(x, scale, zero), scale, zero)

    def weights(*shape, axis=0):
        whole, terms = net.random.integers(-63, 64, shape, np.int8), np.prod(shape) / shape[axis]
        scales = np.float32(net.random.uniform(0.02, 0.03, shape[axis]) / terms**0.5)
        return net.DequantizeLinear(whole, scales, np.zeros(shape[axis], np.int8), axis=axis)

    x = rounded(net.input(1, 3, 10, 9), 120)
    x = rounded(net.Relu(net.Conv(x, weights(16, 3, 3, 3), pads=[1] * 4)), 7)
    y = rounded(net.Conv(x, weights(16, 1, 3, 3), pads=[1] * 4, group=16), 131)
    y = rounded(net.Add(rounded(net.Conv(y, weights(16, 16, 1, 1)), 125), x), 100)
    y = rounded(net.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2]), 100)
    pooled = rounded(net.Flatten(rounded(net.GlobalAveragePool(y), 100)), 100)
    return net.case(y, rounded(net.MatMul(pooled, weights(16, 24, axis=1)), 128))


def integer_product():
    net = Net()
    left, right = net.random.integers(0, 256, (5, 37), np.uint8), net.random.integers(-128, 128, (37, 12), np.int8)
    left[0], right[:, 0] = 255, -128
    net.MatMulInteger(net.feed(left), right, np.uint8(3), np.int8(-5))
    return net.case()


def dynamic_product():
    net = Net()
    whole, scale, zero = net.DynamicQuantizeLinear(net.input(6, 40), outputs=3)
    sums = net.MatMulInteger(whole, net.random.integers(-128, 128, (40, 16), np.int8), zero, np.int8(0))
    net.Mul(net.Cast(sums, to=1), net.Mul(scale, np.float32(0.01)))
    return net.case()


QUANTISED = {make.__name__: make for make in (quantised_network, integer_product, dynamic_product)}


def check_quantised(api, name, folder):
    """Integers must be the processor's. So must floats, but for a rare tie that rounds the other way."""
    case, target = QUANTISED[name](), target_for(api)
    operators = {
        (step.operator, task.inputs[0].dtype.bytes)
        for task in read_model(case.model, None).tasks
        for step in task.steps
    }
    assert operators & {("conv", 1), ("matmul", 1)}, "the products are not on bytes"
    program, results = assemble(case.model, target, HOST), []
    assert not host_notes(program)
    path = write(program, Path(folder))
    for variant in program.variants:
        with load(path, variant=variant.name) as library:
            results.append(library.run(case.inputs))
    for key, expected in results[1].items():
        errors = np.abs(results[0][key] - expected)
        assert len(np.unique(expected)) > 10
        assert errors.max() <= 1.01 * STEP and np.mean(errors > 1e-5) <= 0.02, key


@pytest.mark.parametrize("name", [pytest.param(each, marks=[slow] * (each != "integer_product")) for each in QUANTISED])
def test_a_quantised_model_on_opencl(name, tmp_path):
    opencl()
    check_quantised("opencl", name, tmp_path)


@slow
@pytest.mark.parametrize("name", QUANTISED)
def test_a_quantised_model_on_cuda(name, tmp_path):
    StandIn(tmp_path / "stand-in").call(check_quantised, "cuda", name, str(tmp_path))
