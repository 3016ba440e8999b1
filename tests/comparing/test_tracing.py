"""Planted faults are traced to their ONNX nodes, in the library that has them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import luthier
from luthier.checking.answers import spread_choice
from luthier.checking.comparing.original import Original
from luthier.checking.comparing.tracing import Tracer
from luthier.compiler.pipeline import choose
from tests.comparing.faults import blamed, compared, program_of, retrained, skipping_work, with_plans, written
from tests.compiler.building import random_costs
from tests.emulation import opencl
from tests.frontend.models import Net
from tests.gpu.cuda_stand_in import StandIn
from tests.gpu.libraries import one_layer
from tests.gpu.test_precision import target_for
from tests.graph.quantised_models import conv

slow = pytest.mark.slow


def network():
    """With folded nodes, a residual, a concatenation, a transpose and a halo."""
    net = Net()
    x = conv(net, net.input(1, 3, 9, 8), 3, 32, 3, 3)
    x = net.Relu(net.BatchNormalization(x, *(net.normal(32) ** 2 + 0.5 for _ in range(4))))
    y = net.Mul(conv(net, net.Add(conv(net, x, 32, 32, 3, 3), x), 32, 16, 1, 1), 0.5)
    y = net.Transpose(net.Concat(y, net.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4), axis=1), perm=[0, 2, 3, 1])
    net.Softmax(net.MatMul(y, net.normal(48, 7) / 40))
    return net.case(declared={"x0": [1, 3, "h", 8]}).model


def randomly(seed):
    return lambda partition, target: choose(partition, random_costs(partition, target, np.random.default_rng(seed)))


def check_each_kernel(model, program, folder, *flags, every=1):
    compared(model, written(program, folder), *flags, status=0)
    names = dict.fromkeys(
        kernel.name for plan in program.variants[0].plans for kernel in plan.kernels if kernel.task >= 0
    )
    for name in list(names)[::every]:
        faulty = skipping_work(program, lambda kernel, name=name: kernel.name == name and kernel.task >= 0)
        result = compared(model, written(faulty, folder), *flags, status=1)
        assert (blamed(result)[0], result["other_weights"]) == (name, [])


def test_a_fault_in_a_schedule(tmp_path):
    check_each_kernel(network(), program_of(network(), dims={"h": 9}), tmp_path, every=3)


@slow
@pytest.mark.parametrize(("seed", "rows"), [(0, 9), (1, "2..20@9")])
def test_a_fault_in_each_kernel_of_random_schedules(tmp_path, seed, rows):
    model = network()
    program = program_of(model, choice=randomly(seed), dims={"h": rows})
    flags = ("--dim", "h=13") * isinstance(rows, str)
    check_each_kernel(model, program, tmp_path, *flags)
    with luthier.load(written(program, tmp_path), 1) as library:
        inputs = {"x0": np.random.default_rng(seed).standard_normal((1, 3, 9, 8), np.float32)}
        results = library.kernel_results(inputs)
    right, wrong = Tracer(*Original(tmp_path / "model.onnx").layers(inputs, 1), False).judge(results, 1e-4)
    assert len(right) >= 5 and not wrong


def test_stale_weights_within_one_kernel(tmp_path):
    net = Net()
    x = net.Relu(conv(net, net.input(1, 16, 12, 12), 16, 32, 1, 1))
    conv(net, net.Relu(conv(net, x, 32, 32, 3, 3, group=32)), 32, 16, 1, 1)
    model = net.case().model
    library = written(program_of(model, choice=spread_choice), tmp_path)
    for name in ("Conv0", "Conv2", "Conv4"):
        result = compared(retrained(model, name), library, status=1)
        assert (blamed(result)[0], result["other_weights"]) == (name, [name])


@slow
def test_a_branch_is_entered_and_a_loop_is_named_whole(tmp_path):
    net = Net()
    x, weights = net.input(4, 8), net.constant(net.normal(8, 8) / 3)
    sides = {side: net.graph(lambda: net.Softmax(net.MatMul(x, weights))) for side in ("then_branch", "else_branch")}
    y = net.If(net.Greater(net.ReduceMax(x, keepdims=0), 0.0), **sides)
    body = net.graph(lambda _, on, z: (on, net.MatMul(z, weights)), np.array(0), np.array(True), net.inputs["x0"])
    net.Sigmoid(net.Loop(3, True, y, body=body))
    model = net.case().model
    program = program_of(model)
    inner = body.node[0].name
    for name, expected in (("MatMul0", "MatMul0"), (inner, model.graph.node[-2].name)):
        faulty = skipping_work(program, lambda kernel, name=name: kernel.name == name)
        assert blamed(compared(model, written(faulty, tmp_path), status=1))[0] == expected


def test_a_library_that_does_not_describe_its_results(tmp_path):
    model = one_layer().model
    faulty = skipping_work(program_of(model), lambda kernel: True)
    old = with_plans(faulty, lambda plan: replace(plan, kernels=tuple(replace(x, result=None) for x in plan.kernels)))
    result = compared(model, written(old, tmp_path), status=1)
    assert result["first_difference"] is None and "built again" in result["untraced"]


def check_overflow(api, folder):
    """The second product's result is beyond float16, and the third brings it back."""
    net = Net()
    x = net.input(64, 64)
    for scale in (1 / 8, 1e5, 1e-6):
        x = net.Relu(net.MatMul(x, net.normal(64, 64) * np.float32(scale)))
    net.Softmax(x)
    program = program_of(net.case().model, target_for(api, half=1), spread_choice)
    result = compared(net.case().model, written(program, Path(folder)), status=1)
    assert (result["precision"], blamed(result)[0], result["other_weights"]) == ("f16", "MatMul2", [])
    assert "float16 ends at 65,504" in result["first_difference"]["remark"]


@slow
def test_float16_overflow_in_opencl(tmp_path):
    opencl()
    check_overflow("opencl", tmp_path)


@slow
def test_float16_overflow_in_cuda(tmp_path):
    StandIn(tmp_path).call(check_overflow, "cuda", str(tmp_path))
