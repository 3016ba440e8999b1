"""Sizes that vary, on OpenCL and CUDA. Nothing here runs on a GPU: only on PoCL, Oclgrind and a stand-in for CUDA."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from luthier.compiler.pipeline import Assembler, choose, read_model
from luthier.compiler.select.costs import Costs
from luthier.graph.layouts import IMAGE
from luthier.ir.extents import Dim
from luthier.library.program import Copy, Dispatch, Formula
from luthier.schedules.catalogue import spaces_for
from luthier.schedules.space import Rejected, instantiate
from tests.emulation import oclgrind, opencl
from tests.gpu.cuda_stand_in import StandIn
from tests.gpu.libraries import check_runs
from tests.schedules.gpus import gpu_target
from tests.sizes.harness import RangedNet, check_sizes

ROOT = Path(__file__).parents[2]


def encoder():
    """A layer of BERT with its embedding, mask and mean."""
    net = RangedNet(batch=(1, 3), tokens=(1, 21))
    words = net.ranged("batch", "tokens", make=lambda random, shape: random.integers(0, 30, shape))
    x = net.LayerNormalization(net.Gather(net.normal(30, 16), words), net.normal(16))

    def heads(order):
        return net.Transpose(net.Reshape(net.MatMul(x, net.normal(16, 16) / 4), [0, 0, 2, 8]), perm=order)

    scores = net.Mul(net.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), 0.3)
    weights = net.Softmax(net.Add(scores, net.ranged("batch", 1, 1, "tokens")))
    mixed = net.Reshape(net.Transpose(net.MatMul(weights, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3]), [0, 0, 16])
    net.ReduceMean(net.Add(net.Erf(net.MatMul(mixed, net.normal(16, 16) / 4)), x), axes=[1])
    return net, ()


def convolutions():
    net = RangedNet(batch=(1, 2), height=(1, 13), width=(1, 17))
    x = net.Conv(net.ranged("batch", 3, "height", "width"), net.normal(8, 3, 3, 3) / 5, pads=[1] * 4, strides=[2, 2])
    y = net.Conv(net.Relu(x), net.normal(8, 8, 3, 3) / 8, net.normal(8), pads=[1] * 4)
    y = net.Add(net.Conv(y, net.normal(8, 1, 3, 3) / 3, pads=[1] * 4, group=8), y)
    return net, (y, net.ReduceMax(y, axes=[2, 3]))


def products():
    net = RangedNet(batch=(1, 2), rows=(0, 9), depth=(0, 24), columns=(1, 24))
    left, right = net.ranged("batch", "rows", "depth"), net.ranged("batch", "depth", "columns")
    return net, (net.MatMul(left, right), net.Softmax(right), net.ReduceSum(left, [2]), net.Transpose(right))


def spectra():
    net = RangedNet(batch=(1, 2), samples=(64, 200))
    net.STFT(net.ranged("batch", "samples", 1), 24, net.normal(64))
    return net, ()


def scan_between():
    """The host writes a part of a concatenation whose place varies, after the GPU has written the part before it."""
    net = RangedNet(first=(1, 9), second=(1, 7))
    x, y = net.Relu(net.ranged("first", 6)), net.Neg(net.ranged("second", 6))
    net.Abs(net.Concat(x, net.CumSum(y, 1), axis=0))
    return net, ()


MODELS = {make.__name__: make for make in (encoder, convolutions, products, scan_between)}


def random_costs(partition, target, random):
    """Each task has one random schedule, from the last of its spaces, so that Winograd is among them."""
    costs, replaced = Costs(target), {}
    for task in partition.tasks:
        while task not in replaced:
            with suppress(Rejected):
                space = spaces_for(task, target)[-1]
                instance = instantiate(
                    space, task, target, {}, lambda _, options: options[random.integers(len(options))]
                )
                if IMAGE not in instance.schedule.layouts:
                    replaced[task] = {instance.schedule.layouts: instance}
    return costs.derived({}, replaced)


def check_random_schedules(name, seed, folder, api="opencl"):
    """The usual sizes are round, so that other sizes do not fill the schedules' vectors, unrolling and stages."""
    (net, outputs), random = MODELS[name](), np.random.default_rng(seed)
    net.random, model = random, net.model(*outputs)
    usual = {key: (high // 8 * 8 or int(random.integers(1, high + 1)),) for key, (_, high) in net.dims.items()}
    partition = read_model(model, dims={key: Dim(*ends, usual[key]) for key, ends in net.dims.items()})
    program = Assembler(partition).program([choose(partition, random_costs(partition, gpu_target(seed, api), random))])
    check_runs(program, model, [net.inputs_at(**sizes) for sizes in net.some_sizes(3)], Path(folder), 1e-4)
    for plan in program.variants[0].plans:
        assert "fallback" not in {kernel.algorithm for kernel in plan.kernels}
        assert sum(kernel.on_host for kernel in plan.kernels) == (name == "scan_between")
    return program


def kernels_of(description):
    return [kernel for plan in description["variants"][0]["plans"] for kernel in plan["kernels"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "target"), [(encoder, "opencl"), (spectra, "opencl"), (convolutions, "opencl -device=adreno")]
)
def test_a_model_runs_wholly_on_pocl(make, target, tmp_path):
    opencl()
    net, outputs = make()
    kernels = kernels_of(check_sizes(net, tmp_path, *outputs, tolerance=1e-4, targets=[target]))
    assert not [kernel for kernel in kernels if kernel["on_host"] or kernel["algorithm"] == "fallback"]


def test_work_and_transfers_follow_the_size_on_pocl(tmp_path):
    opencl()
    (plan,) = check_random_schedules("scan_between", 0, tmp_path).variants[0].plans
    table, *copies = (step for step in plan.steps if isinstance(step, Copy))
    groups = [step.groups for step in plan.steps if isinstance(step, Dispatch)]
    assert table.size == 16 and all(isinstance(copy.size, Formula) for copy in copies)
    assert any(isinstance(count, Formula) for count in groups)


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        ("products", 0),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in (("products", 4), ("convolutions", 0))),
    ],
)
def test_random_schedules_are_right_and_clean_under_oclgrind(name, seed, tmp_path):
    """Oclgrind ends with status 0 whatever it finds, so its output is the verdict."""
    code = f"from {__name__} import check_random_schedules as check; check({name!r}, {seed}, {str(tmp_path)!r})"
    environment = os.environ | oclgrind()
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_random_schedules_are_right_on_the_stand_in_for_cuda(tmp_path):
    StandIn(tmp_path / "stand-in").call(check_random_schedules, "products", 1, str(tmp_path), "cuda")


@pytest.mark.slow
def test_a_loop_carries_and_stacks_rows_that_data_counts_on_pocl(tmp_path):
    opencl()
    net = RangedNet(rows=(1, 9))
    x = net.ranged("rows", 6)
    kept = net.Relu(net.Compress(x, net.Greater(net.Gather(x, 0, axis=1), np.float32(0)), axis=0))

    def body(_, condition, value):
        value = net.Tanh(net.CumSum(net.Add(value, kept), 0))
        return condition, value, net.Neg(value)

    graph = net.graph(body, np.int64(0), np.True_, net.inputs[x])
    graph.input[2].type.tensor_type.ClearField("shape")
    check_sizes(net, tmp_path, *net.Loop(np.int64(3), None, kept, body=graph, outputs=2), targets=["opencl"])


@pytest.mark.slow
def test_a_kernel_that_cannot_follow_a_size_stays_on_pocl(tmp_path):
    opencl()
    net = RangedNet(taps=(1, 20, (4,)))
    net.Conv(net.ranged(1, 4, 2, 24), net.ranged(4, 1, 1, "taps"), group=4)
    kernels = kernels_of(check_sizes(net, tmp_path, sizes=2, targets=["opencl"]))
    assert "fallback" in {kernel["algorithm"] for kernel in kernels}
    assert not any(kernel["on_host"] for kernel in kernels)
