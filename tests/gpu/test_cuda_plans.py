"""Plans that are more than one fixed stretch, in graphs and on device tensors. On a stand-in, never on a GPU."""

from pathlib import Path

import numpy as np
import pytest

import luthier
from tests.compiler import test_control_flow as control
from tests.frontend.models import Net, assert_same, run_reference
from tests.gpu.cuda_stand_in import StandIn
from tests.gpu.cuda_tensors import Device
from tests.sizes.harness import RangedNet
from tests.state import small_decoders

TARGET = "cuda -arch=sm_61"
pytestmark = pytest.mark.slow


class OnStreams:
    """Stands for a model, and runs it on device tensors, on another stream each time."""

    def __init__(self, model, device):
        self._model, self._device = model, device

    def __getattr__(self, name):
        return getattr(self._model, name)

    def run(self, inputs):
        given = {name: self._device.put(np.array(array), is_temporary=True) for name, array in inputs.items()}
        outputs = self._model.run(given, self._device.stream())
        return {name: self._device.take(output, self._device.stream()) for name, output in outputs.items()}


def chain(net, x, length=3):
    """So many kernels that cannot fuse, all with the same code."""
    for _ in range(length):
        x = net.Tanh(net.MatMul(x, net.normal(8, 8) / 3))
    return x


def load(model, folder, **options):
    luthier.compile(model, Path(folder) / "model.so", targets=[TARGET], **options)
    return luthier.load(Path(folder) / "model.so")


def check_runs(library, model, device, every_input):
    """Returns the counts of the last plain run, and of the last on a stream."""
    found = []
    for runner in (library, OnStreams(library, device)):
        for inputs in every_input * 3:
            with device.counting() as counts:
                actual = runner.run(inputs)
            assert_same(actual, run_reference(model, {name: np.asarray(x) for name, x in inputs.items()}), 1e-5)
        found.append(counts)
    return found


def host_layers(folder, device):
    """The host reads an input, works between two stretches, and writes outputs. Data decides one's size."""
    net = Net()
    x = net.input(4, 8)
    middle = net.CumSum(chain(net, net.CumSum(x, 1)), 0)
    last = chain(net, middle)
    case = net.case(middle, net.CumSum(last, 1), last, net.NonZero(net.Greater(x, np.float32(0))), net.Identity(x))
    with load(case.model, folder) as library:
        every_input = [{x: np.zeros((4, 8), np.float32)}, {x: net.normal(4, 8)}, case.inputs]
        plain, queued = check_runs(library, case.model, device, every_input)
    assert plain["cuGraphLaunch"] >= 2 and queued["cuGraphLaunch"] >= 2 and not plain["pageable"]


def branches_and_loops(folder, device):
    case = control.rate_switch()
    with load(case.model, folder) as library:
        check_runs(library, case.model, device, [case.inputs | {"x1": np.array(rate)} for rate in (16000, 1)])
    case = control.doubling(20)
    with load(case.model, folder) as library:
        check_runs(library, case.model, device, [case.inputs | {"x0": np.float32([x, 0])} for x in (1, 60, -1e9)])
    net = Net()

    def body(_, condition, x):
        return condition, (x := chain(net, x)), x

    x = net.input(4, 8)
    net.Loop(30, None, x, body=net.graph(body, np.int64(0), np.True_, net.inputs[x]), outputs=2)
    with load((case := net.case()).model, folder) as library:
        plain, _ = check_runs(library, case.model, device, [case.inputs])
    assert plain["cuGraphLaunch"] == 30 and not plain["cuGraphInstantiateWithFlags"]


def sizes_that_vary(folder, device):
    net = RangedNet(rows=(0, 300))
    result = net.ranged("rows", 8)
    for _ in range(3):
        result = net.Softmax(result)
    with load(model := net.model(result), folder, dims={"rows": "0..300"}) as library:
        plain, _ = check_runs(library, model, device, [net.inputs_at(rows=rows) for rows in (300, 0, 1, 5)])
        assert (plain["cuGraphLaunch"], plain["cuLaunchKernel"], plain["waits"], plain["pageable"]) == (1, 0, 1, 0)
        stream, given = device.stream(), [device.put(net.normal(rows, 8)) for rows in (300, 5)]
        with device.counting() as queued:
            results = [library.run({"x0": tensor}, stream) for tensor in given]
        assert (queued["cuGraphLaunch"], queued["cuMemcpyDtoHAsync_v2"]) == (2, 0)
        library.synchronize()
        del results
        with device.counting() as queued:
            results = [library.run({"x0": tensor}, stream) for tensor in given]
        assert not queued["waits"]
        for tensor, outputs in zip(given, results, strict=True):
            assert_same({result: outputs[result].numpy()}, run_reference(model, {"x0": tensor.array}), 1e-5)


def state(folder, device):
    decoder = small_decoders.Decoder("scatter", "recurrent", "scanned")
    with luthier.load(decoder.compile(folder, TARGET)) as library:
        for runner in (OnStreams(library, device), library):
            list(decoder.steps(runner, small_decoders.ALONE))
            library.reset()


def a_switch(folder, device):
    model, dims, state = small_decoders.merged_decoder()
    runs = [{"x0": Net().normal(1, tokens, 32), "x3": np.array([tokens == 1])} for tokens in (3, 1, 1, 2, 1)]
    with load(model, folder, dims=dims, state=state) as library:
        expected = [library.run(inputs) for inputs in runs]
        library.reset()
        for inputs, outputs in zip(runs, expected, strict=True):
            assert_same(OnStreams(library, device).run(inputs), outputs, 0)


def check(name, folder):
    with Device() as device:
        globals()[name](folder, device)


@pytest.mark.parametrize("plan", [host_layers, branches_and_loops, sizes_that_vary, state, a_switch])
def test_graphs_and_streams(plan, tmp_path):
    StandIn(tmp_path / "stand-in").call(check, plan.__name__, str(tmp_path))
