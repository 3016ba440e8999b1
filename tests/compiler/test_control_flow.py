"""Branches and loops, through generated code and against ONNX Runtime."""

import numpy as np
import pytest

import luthier
from luthier.compiler.pipeline import Assembler, choose, read_model
from luthier.compiler.select.costs import Costs
from luthier.frontend import import_model
from luthier.library.program import Call, Loop
from luthier.target import parse_target
from tests.compiler.building import check_library, check_runs, random_costs
from tests.frontend.models import Fed, Net, assert_same, operators, run_reference, shared_model
from tests.schedules.harness import TARGETS


def rate_switch():
    """X + 1 at one rate and X * 2 at others, with a branch on X's shape inside."""
    net = Net(13)
    x, rate = net.input(2, 3), net.feed(16000)
    is_matrix = net.Equal(net.Size(net.Shape(x)), 2)
    inner = {"then_branch": net.graph(lambda: net.Add(x, 1.0)), "else_branch": net.graph(lambda: net.Neg(x))}
    then = net.graph(lambda: net.If(is_matrix, **inner))
    net.If(net.Equal(rate, 16000), then_branch=then, else_branch=net.graph(lambda: net.Mul(x, 2.0)))
    return net.case()


def test_data_picks_a_branch_and_shapes_fold_one(tmp_path):
    case = rate_switch()
    (node,) = (node for node in import_model(case.model).nodes if node.bodies)
    assert [operators(body) for body in node.bodies] == [["add"], ["multiply"]]
    assert operators(import_model(case.model, consts={"x1": 8000})) == ["multiply"]
    model = luthier.load(luthier.compile(case.model, tmp_path / "model.so").library)
    x = case.inputs["x0"]
    for rate, expected in ((16000, x + 1), (8000, x * 2), (16000, x + 1)):
        np.testing.assert_array_equal(*model.run({"x0": x, "x1": np.array(rate)}).values(), expected)


def test_branches_of_different_ranks_name_the_input_that_decides():
    net = Net()
    x = net.input(4)
    arms = {"then_branch": net.graph(lambda: net.Neg(x)), "else_branch": net.graph(lambda: net.Unsqueeze(x, [0]))}
    net.If(net.feed(True), **arms)
    with pytest.raises(luthier.LuthierError, match=r"(?s)the shapes \[4\] and \[1, 4\].*--const x1=VALUE"):
        import_model(net.case().model)


def doubling(limit):
    """Swaps two values and doubles one until it passes 100, and keeps each."""
    net = Net()
    first, second, floor = net.feed([1.0, 2.0]), net.feed([3.0, 4.0]), net.Abs(net.input(2))

    def body(number, _, a, b):
        grown = net.Add(net.Mul(a, 2.0), floor)
        return net.Less(net.ReduceMax(grown, keepdims=0), 100.0), b, grown, net.Neg(grown), net.Identity(number)

    graph = net.graph(body, np.int64(0), np.True_, np.float32([0, 0]), np.float32([0, 0]))
    net.Loop(limit, True, first, second, body=graph, outputs=4)
    return net.case()


def test_data_ends_a_loop_and_decides_the_length_of_its_scan_outputs(tmp_path):
    case = doubling(20)
    check_runs(case.model, [case.inputs | {"x0": np.float32([start, 0])} for start in (1, 60, -1e9, 7)], tmp_path)


def test_scan_outputs_need_a_limit_that_is_known():
    with pytest.raises(
        luthier.LuthierError, match=r"(?s)scan outputs' length.*--dim loop_turns=1..1024.*--const x3=VALUE"
    ):
        import_model(doubling(Fed(np.array(20))).model)


def test_data_gives_the_count_of_a_loop_within_a_loop(tmp_path):
    net = Net()
    x, count = net.Relu(net.input(1, 16, 5, 5)), net.feed(3)
    weight = net.constant(net.normal(16, 16, 3, 3) / 12)
    formals = np.int64(0), np.True_, net.inputs["x0"]

    def inner(_, condition, value):
        return condition, net.Tanh(net.Add(net.Conv(value, weight, pads=[1] * 4), x))

    def outer(number, condition, value):
        return condition, net.Loop(number, None, net.Neg(value), body=net.graph(inner, *formals))

    net.Conv(net.Concat(net.Loop(count, None, x, body=net.graph(outer, *formals)), x, axis=1), net.normal(4, 32, 1, 1))
    case = net.case()
    check_runs(case.model, [case.inputs | {"x1": np.array(n)} for n in (3, 0, 4, -1)], tmp_path)
    for seed in range(3):
        check_library(case, tmp_path, lambda model: random_costs(model, TARGETS[1], np.random.default_rng(seed)), 1e-4)  # noqa: B023


def test_a_loop_whose_shapes_grow_is_written_out(tmp_path):
    net = Net()

    def body(_, condition, value):
        return condition, net.Concat(value, net.Neg(value), axis=0)

    x = net.input(3)
    net.Loop(3, None, x, body=net.graph(body, np.int64(0), np.True_, np.zeros(0, np.float32), open_shapes=True))
    assert not any(node.bodies for node in import_model(net.case().model).nodes)
    check_library(net.case(), tmp_path)


@pytest.mark.parametrize("batch, step", [(2, "recurrent_step"), pytest.param(9, "matmul", marks=pytest.mark.slow)])
def test_a_recurrent_layer_compiles_its_step_once_and_tunes_its_products(batch, step, tmp_path):
    net = Net()
    weights = net.normal(1, 128, 24) / 5, net.normal(1, 128, 32) / 5
    net.LSTM(net.input(40, batch, 24), *weights, hidden_size=32, outputs=3)
    case = net.case()
    model = read_model(case.model)
    products = [group for group in model.groups if group.nodes[0].kind == "anchor"]
    assert [(group.nodes[0].operator, model.runs[group]) for group in products] == [("matmul", 1), (step, 40)]
    result = luthier.tune(case.model, tmp_path / "model.so", trials=12)
    assert not result.failures
    assert_same(luthier.load(result.library).run(case.inputs), run_reference(case.model, case.inputs))


def test_a_recurrent_step_of_one_row_streams_its_weights_back_and_forth(tmp_path):
    net = Net()
    net.RNN(net.input(40, 1, 8), net.normal(1, 320, 8) / 3, net.normal(1, 320, 320) / 24, hidden_size=320, outputs=2)
    model = read_model(net.case().model)
    (plan,) = Assembler(model).program([choose(model, Costs(parse_target("x86-64-v4", 2)))]).variants[0].plans
    (loop,) = (step for step in plan.steps if isinstance(step, Loop))
    alternating = [step for step in loop.body if isinstance(step, Call) and step.alternates]
    assert [plan.kernels[call.kernel].algorithm for call in alternating] == ["matmul"]
    check_library(net.case(), tmp_path)


@pytest.mark.parametrize("consts", [{}, {"sr": 16000}])
def test_a_voice_detector_keeps_its_state_from_run_to_run(consts, tmp_path):
    path, random = shared_model("silero-vad/silero_vad_16k_op15.onnx"), np.random.default_rng(0)
    shapes = {"input": (1, 576), "state": (2, 1, 128)}
    model = luthier.load(luthier.compile(path, tmp_path / "vad.so", shapes=shapes, consts=consts).library)
    state = np.zeros(shapes["state"], np.float32)
    for _ in range(3):
        inputs = {"input": random.uniform(-1, 1, (1, 576)).astype(np.float32), "state": state, "sr": np.array(16000)}
        outputs = model.run({name: array for name, array in inputs.items() if name not in consts})
        assert_same(outputs, run_reference(path, inputs), 1e-3)
        _, state = outputs.values()
