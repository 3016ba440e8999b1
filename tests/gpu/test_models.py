"""Whole models on PoCL against ONNX Runtime."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest

import luthier
from luthier.compiler.emit.descriptions import host_notes
from luthier.compiler.select.costs import Costs
from luthier.errors import ModelError, UsageError
from luthier.graph.layouts import IMAGE
from luthier.library import gpu_layout
from luthier.library.program import GPU_SPACES, Copy, Dispatch
from luthier.library.routines import flatten
from luthier.runtime import describe
from luthier.target.gpus import FAMILIES
from tests.compiler import test_control_flow as control
from tests.compiler import test_varying_sizes as varying
from tests.compiler.building import random_costs
from tests.compiler.test_random_networks import Network
from tests.compiler.test_whole_models import model_and_inputs
from tests.emulation import oclgrind, opencl
from tests.frontend.catalogue import CASES
from tests.frontend.models import Case, Fed, Net, assert_same, run_reference, single
from tests.gpu.libraries import (
    HOST,
    assemble,
    check_case,
    check_runs,
    favouring_images,
    one_layer,
    opencl_target,
    small_network,
    write,
)

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def needs_opencl():
    opencl()


def crossings(program):
    """The direction and the bytes of each copy between the host and the GPU."""
    copies = [step for step in program.variants[0].plans[0].steps if isinstance(step, Copy)]
    return [("up" if each.destination.space in GPU_SPACES else "down", each.size) for each in copies]


@pytest.mark.parametrize(
    "family", [each if each in ("generic", "adreno") else pytest.param(each, marks=slow) for each in FAMILIES]
)
def test_only_inputs_and_outputs_cross(family, tmp_path):
    program = check_case(small_network(), tmp_path, opencl_target(family))
    (plan,) = program.variants[0].plans
    assert crossings(program) == [("up", 4 * 270), ("down", 4 * 40)]
    assert (plan.arena_size, host_notes(program)) == (0, ())
    assert bool(plan.images) == FAMILIES[family].has_images


def test_images_are_used_again(tmp_path):
    net = Net()
    x = net.input(1, 16, 8, 8)
    for stride in (1, 1, 1, 2, 1, 1):
        x = net.Tanh(net.Conv(x, net.normal(16, 1, 3, 3) / 3, pads=[1] * 4, strides=[stride] * 2, group=16))
    (plan,) = check_case(net.case(), tmp_path, opencl_target("adreno"), costs=favouring_images).variants[0].plans
    assert sum(kernel.layouts[-1] == IMAGE for kernel in plan.kernels) > len(plan.images) == 2


def sorting_between():
    net = Net()
    best, _ = net.TopK(net.MatMul(net.input(3, 8), net.normal(8, 12)), [5], outputs=2)
    net.Exp(net.Concat(net.CumSum(best, 1), net.Neg(best), axis=1))
    return net.case()


def test_host_operators_run_in_the_middle_and_are_named(tmp_path):
    program = check_case(sorting_between(), tmp_path)
    (note,) = host_notes(program)
    assert '"TopK1"' in note
    assert "MatMul" not in note
    kernels = describe(tmp_path / "model.so")["variants"][0]["plans"][0]["kernels"]
    assert [kernels[place]["on_host"] for place in (0, 1, -1)] == [False, True, False]
    assert not host_notes(assemble(sorting_between().model, HOST))


@slow
@pytest.mark.parametrize("costs", [favouring_images, lambda _, target: Costs(target)])
def test_the_host_works_on_parts_of_tensors_and_beside_images(costs, tmp_path):
    net = Net()
    x = net.Conv(net.input(1, 8, 6, 6), net.normal(16, 8, 3, 3) / 8, pads=[1] * 4)
    wide = net.Cast(net.Mul(net.Cast(x, to=11), np.float64(3)), to=1)
    joined = net.Concat(net.Tanh(x), wide, net.CumSum(net.Slice(x, [1], [4], [3]), 2), axis=3)
    case = net.case(net.Conv(joined, net.normal(16, 16, 3, 3) / 12), joined, net.Conv(wide, net.normal(8, 16, 3, 3)))
    assert host_notes(check_case(case, tmp_path, opencl_target("adreno"), 1e-4, costs=costs))


@slow
def test_a_recurrent_layer(tmp_path):
    net = Net()
    net.LSTM(net.input(10, 2, 24), net.normal(1, 128, 24) / 5, net.normal(1, 128, 32) / 5, hidden_size=32, outputs=3)
    check_case(net.case(), tmp_path)


def test_a_model_with_nothing_for_the_gpu(tmp_path):
    program = check_case(single("Neg", Fed(np.arange(5.0))), tmp_path)
    assert not crossings(program)


def test_empty_tensors_and_outputs_that_are_not_computed(tmp_path):
    net = Net()
    x, nothing = net.input(2, 3), net.input(0, 3)
    outputs = net.Relu(nothing), net.Neg(net.Concat(nothing, x, axis=0)), net.Identity(x), net.Identity([1.0, 2.0])
    check_case(net.case(*outputs, net.ReduceSum(nothing, [0])), tmp_path, shapes={nothing: (0, 3)})


def test_data_picks_a_branch(tmp_path):
    case = control.rate_switch()
    check_runs(assemble(case.model), case.model, [case.inputs | {"x1": rate} for rate in (16000, 1, 16000)], tmp_path)


def test_data_ends_a_loop(tmp_path):
    case = control.doubling(20)
    every_input = [case.inputs | {"x0": np.float32([start, 0])} for start in (1, 60, -1e9, 7)]
    check_runs(assemble(case.model), case.model, every_input, tmp_path)


@slow
def test_a_loop_within_a_loop_with_a_host_operator(tmp_path):
    net = Net()
    x, count = net.Relu(net.input(1, 16, 5, 5)), net.feed(3)
    weight, formals = net.constant(net.normal(16, 16, 3, 3) / 12), (np.int64(0), np.True_, net.inputs["x0"])

    def inner(_, condition, value):
        return condition, net.Tanh(net.CumSum(net.Add(net.Conv(value, weight, pads=[1] * 4), x), 3))

    def outer(number, condition, value):
        return condition, net.Loop(net.Add(number, 1), None, net.Neg(value), body=net.graph(inner, *formals))

    net.Loop(count, None, x, body=net.graph(outer, *formals))
    case = net.case()
    every_input = [case.inputs | {count: each} for each in (2, 0, 1)]
    check_runs(
        assemble(case.model, opencl_target("adreno"), costs=favouring_images), case.model, every_input, tmp_path, 1e-3
    )


@pytest.mark.parametrize(
    "name", [each if each == "product" else pytest.param(each, marks=slow) for each in varying.AFTER]
)
def test_sizes_that_depend_on_data(name, tmp_path):
    net = Net()
    x = net.input(9, 4)
    case, given = net.case(varying.AFTER[name](net, x, varying.positive(net, x))), net.inputs[x]
    check_runs(assemble(case.model), case.model, [{x: each} for each in (given, abs(given), -abs(given))], tmp_path)


def test_the_first_error_in_the_data_is_reported_and_the_context_stays_usable(tmp_path):
    net = Net()
    first, second = net.feed([0, 1]), net.feed([0, 1])
    net.Gather(net.Softmax(net.Gather(net.input(5, 3), first)), second, axis=1)
    case = net.case()
    program = assemble(case.model)
    assert not host_notes(program)
    with luthier.load(write(program, tmp_path)) as model:
        for wrong, extent in (([first], 5), ([second], 3), ([first, second], 5)):
            with pytest.raises(UsageError, match=f"out of range for an axis of {extent}"):
                model.run(case.inputs | {name: np.array([0, 2**40]) for name in wrong})
            assert_same(model.run(case.inputs), run_reference(case.model, case.inputs))


def test_several_shapes_with_separate_weights_in_several_buffers(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_layout, "WEIGHTS_PER_BUFFER", 1600)
    net = Net()
    x = net.Add(net.MatMul(net.input(4, 24), net.normal(24, 16)), net.normal(16))
    net.MatMul(net.Relu(x), net.normal(16, 8))
    case = net.case(declared={"x0": ["rows", 24]})
    program = assemble(case.model, shapes={"x0": [(4, 24), (1, 24)]})
    routines = [flatten(plan.steps) for plan in program.variants[0].plans]
    _, *buffers = gpu_layout.GpuLayout(program, program.variants[0], routines).allocations
    assert len(buffers) > 1
    assert max(each.size for each in buffers) <= 1600
    path = write(program, tmp_path, weights="separate")
    unaligned = memoryview(b"." + path.with_suffix(".params").read_bytes())[1:]
    for weights in (None, unaligned):
        with luthier.load(path, weights=weights) as model:
            for inputs in (case.inputs, {"x0": case.inputs["x0"][:1]}):
                assert_same(model.run(inputs), run_reference(case.model, inputs))


def test_contexts_run_side_by_side_and_time_their_kernels(tmp_path):
    case = one_layer()
    path = write(assemble(case.model), tmp_path)

    def work(scale):
        inputs = {"x0": case.inputs["x0"] * scale}
        expected = run_reference(case.model, inputs)
        with luthier.load(path) as model:
            for _ in range(20):
                assert_same(model.run(inputs), expected)
            assert min(model.profile(inputs)) > 0

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, (1, -2)))


def test_activations_beyond_32_bits_are_refused(tmp_path):
    program = assemble(one_layer().model)
    (variant,) = program.variants
    huge = replace(variant, plans=(replace(variant.plans[0], gpu_arena_size=5 << 30),))
    with pytest.raises(ModelError, match=r"activations would take 5\.0 GiB"):
        write(replace(program, variants=(huge,)), tmp_path)


@pytest.mark.parametrize(("make", "family"), [(small_network, "adreno"), (sorting_between, "generic")])
def test_a_model_is_clean_on_a_small_simulated_device(make, family, tmp_path):
    """Its work-groups are smaller than those that were planned."""
    case, limits = make(), {"OCLGRIND_MAX_WGSIZE": "32", "OCLGRIND_LOCAL_MEM_SIZE": "16384", "OCLGRIND_CHECK_API": "1"}
    # Optimised, a choice among a texel's four parts becomes a switch on two bits, which Oclgrind gets wrong.
    limits["OCLGRIND_BUILD_OPTIONS"] = "-cl-opt-disable"
    program = assemble(case.model, opencl_target(family), costs=favouring_images)
    if make is small_network:
        steps = program.variants[0].plans[0].steps
        assert max(step.function.threads for step in steps if isinstance(step, Dispatch)) > 32
    np.savez(tmp_path / "in.npz", **case.inputs)
    command = [sys.executable, "-m", "luthier", "run", write(program, tmp_path), "--input", "in.npz", "-o", "out.npz"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | oclgrind() | limits, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert_same(dict(np.load(tmp_path / "out.npz")), run_reference(case.model, case.inputs))


@slow
@pytest.mark.parametrize("seed", range(12))
def test_a_random_plan_keeps_the_answer(seed, tmp_path):
    network = Network(seed)
    for _ in range(9):
        network.grow()
    case = network.net.case(*sorted({*network.unused, network.pick(*list(network.shapes)[1:])}))
    target = opencl_target(list(FAMILIES)[seed // 2 % len(FAMILIES)] if seed % 2 else "adreno")
    check_case(case, tmp_path, target, 2e-4, costs=lambda model, target: random_costs(model, target, network.random))


def side_by_side(cases):
    """One model of several, which have the same opsets."""
    whole, inputs = onnx.ModelProto(ir_version=10, opset_import=cases[0].model.opset_import), {}
    whole.graph.name = "all"
    for number, case in enumerate(cases):
        part = onnx.compose.add_prefix_graph(case.model.graph, f"case{number}_")
        for field in ("node", "input", "output", "initializer"):
            getattr(whole.graph, field).extend(getattr(part, field))
        inputs |= {f"case{number}_{name}": array for name, array in case.inputs.items()}
    return Case(whole, inputs)


def operator_batches(size=16):
    """The first case of each set of operators, since PoCL is slow to build a kernel."""
    distinct = {frozenset(node.op_type for node in case.model.graph.node): case for case in reversed(CASES.values())}
    by_opset = {}
    for case in distinct.values():
        by_opset.setdefault(str(case.model.opset_import), []).append(case)
    return [cases[start : start + size] for cases in by_opset.values() for start in range(0, len(cases), size)]


@slow
@pytest.mark.parametrize("cases", operator_batches())
def test_operators(cases, tmp_path):
    check_case(side_by_side(cases), tmp_path)


CONVOLUTIONAL = ["resnet18", "mobilenetv2", "rfb320", "yunet"]
# PoCL takes long over each new kernel, and "generic" and "cpu" offer nothing that these do not.
GPU_FAMILIES = ["adreno", "mali", "intel_graphics", "nvidia"]


@slow
@pytest.mark.parametrize(
    ("name", "family"), [("minilm", "generic"), *((name, family) for name in CONVOLUTIONAL for family in GPU_FAMILIES)]
)
def test_a_real_model(name, family, tmp_path):
    path, inputs = model_and_inputs(name)
    program = assemble(path, opencl_target(family), shapes={key: array.shape for key, array in inputs.items()})
    assert not host_notes(program)
    check_runs(program, path, [inputs], tmp_path, 2e-4)
    (tmp_path / "model.so").unlink()
