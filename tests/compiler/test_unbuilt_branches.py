"""A branch that cannot be built at the given shapes is an error only when it is taken."""

import subprocess

import numpy as np
import pytest

import luthier
from luthier.frontend import import_model
from luthier.graph.evaluate import evaluate_graph
from luthier.graph.steering import steering_values
from tests.cli.commands import refusal, succeeds
from tests.emulation import program
from tests.frontend.models import Net, assert_same, run_reference

CAUSE = r"its (then branch|else branch|body) cannot be built at these shapes.*\(Reshape\)"
CLIENT = r"""
#include <stdio.h>
#include "rate.h"

int main(void) {
    float x[6] = {0, 1, 2, 3, 4, 5}, y[6];
    int64_t rates[] = {8000, 16000};
    rate_context *context;
    luthier_error error;
    luthier_tensor inputs[] = {rate_inputs(NULL)[0], rate_inputs(NULL)[1]}, output = *rate_outputs(NULL);
    inputs[0].data = x, output.data = y;
    if (rate_open(NULL, &context, &error)) return 1;
    for (int i = 0; i < 2; i++) {
        inputs[1].data = &rates[i];
        if (rate_run(context, inputs, 2, &output, 1, &error))
            puts(error.message);
        else
            printf("%g\n", y[5]);
    }
    rate_close(context);
    return 0;
}
"""


def choice(net, condition, then, otherwise):
    return net.If(condition, then_branch=net.graph(then), else_branch=net.graph(otherwise))


def invalid(net, x):
    return net.Reshape(x, [7, 5])


def rate_switch():
    net = Net(13)
    x, rate = net.input(2, 3), net.feed(16000)
    choice(net, net.Equal(rate, 16000), lambda: net.Add(x, 1.0), lambda: invalid(net, x))
    return net.case()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return luthier.compile(rate_switch().model, tmp_path_factory.mktemp("rate") / "rate.so")


def test_it_builds_with_a_note_and_only_that_branch_fails(built):
    (note,) = built.notes
    assert "else branch cannot be built" in note and "cannot take the shape" in note
    x = rate_switch().inputs["x0"]
    with luthier.load(built.library) as model:
        with pytest.raises(luthier.LuthierError, match=CAUSE):
            model.run({"x0": x, "x1": np.array(8000)})
        np.testing.assert_array_equal(*model.run({"x0": x, "x1": np.array(16000)}).values(), x + 1)


def test_the_command_line_gives_the_cause(built, tmp_path):
    np.savez(tmp_path / "in.npz", **{**rate_switch().inputs, "x1": np.array(8000)})
    text = refusal("run", built.library, "--input", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    assert built.notes[0] in text


def test_c_gets_a_status_and_the_cause(built):
    folder = built.library.parent
    (folder / "client.c").write_text(CLIENT)
    command = [program("gcc"), "client.c", built.library, "-Wl,-rpath,$ORIGIN", "-o", "client"]
    subprocess.run(command, cwd=folder, check=True)
    assert subprocess.check_output([folder / "client"], text=True).splitlines() == [built.notes[0], "6"]


def test_bench_and_tune_keep_out_of_the_branch(built, tmp_path):
    assert "median" in succeeds("bench", built.library, "--repeat", 2).out
    result = luthier.tune(rate_switch().model, tmp_path / "rate.so", trials=1, threads=1)
    assert built.notes[0] in result.notes and result.untuned_ms


def test_new_weights_may_come_from_an_export_with_other_names(tmp_path):
    case = rate_switch()
    library = luthier.compile(case.model, tmp_path / "rate.so", weights="separate").library
    for branch in case.model.graph.node[-1].attribute:
        for node in branch.g.node:
            node.name += "_again"
    with luthier.load(library, weights=luthier.weights(case.model, library, tmp_path / "new.params").output) as model:
        np.testing.assert_array_equal(*model.run(case.inputs).values(), case.inputs["x0"] + 1)


def nested(net, x, n):
    """Neither side of the innermost can be built, so the one around it cannot."""

    def hopeless():
        return choice(net, net.Equal(n, 9), lambda: invalid(net, x), lambda: invalid(net, net.Neg(x)))

    def inner():
        return choice(net, net.Less(n, 5), hopeless, lambda: net.Abs(x))

    return choice(net, net.Greater(n, 100), lambda: net.Neg(x), inner)


def within_a_loop(net, x, n):
    def body(turn, goes_on, state):
        late = net.Greater(net.Add(turn, 3), n)
        return goes_on, choice(net, late, lambda: invalid(net, state), lambda: net.Add(state, x))

    return net.Loop(3, True, x, body=net.graph(body, np.int64(0), np.True_, np.zeros((2, 3), np.float32)))


def a_loop_with_no_turns(net, x, n):
    examples = (np.int64(0), np.True_, np.zeros((2, 3), np.float32))
    body = net.graph(lambda _, goes_on, state: (goes_on, invalid(net, state)), *examples, open_shapes=True)
    return net.Loop(net.Sub(5, n), True, x, body=body)


def of_varying_size(net, x, n):
    return choice(net, net.Less(n, 5), lambda: net.NonZero(invalid(net, x)), lambda: net.NonZero(net.Relu(x)))


@pytest.mark.parametrize("build", [nested, within_a_loop, a_loop_with_no_turns, of_varying_size])
def test_wherever_the_branch_lies(build, tmp_path):
    """Each works for 7 and fails for 4."""
    net = Net()
    case = net.case(build(net, net.input(2, 3), net.feed(7)), declared={"x0": [None, None]})
    result = luthier.compile(case.model, tmp_path / "model.so", shapes={"x0": (2, 3)})
    assert len(result.notes) == 1
    with luthier.load(result.library) as model:
        with pytest.raises(luthier.LuthierError, match=CAUSE):
            model.run({**case.inputs, "x1": np.array(4)})
        assert_same(model.run(case.inputs), run_reference(case.model, case.inputs))


@pytest.mark.parametrize("build", [nested, a_loop_with_no_turns, of_varying_size])
def test_steering_values_avoid_the_failure(build):
    net = Net()
    case = net.case(build(net, net.input(2, 3), net.feed(7)))
    graph = import_model(case.model)
    assert evaluate_graph(graph, {**case.inputs, "x1": steering_values(graph)["x1"]})
    with pytest.raises(IndexError, match=CAUSE):
        evaluate_graph(graph, {**case.inputs, "x1": 1})


def test_what_every_run_would_meet_is_refused_when_compiling():
    net = Net()
    x = net.input(2, 3)
    choice(net, net.feed(True), lambda: invalid(net, x), lambda: invalid(net, net.Neg(x)))
    with pytest.raises(luthier.LuthierError, match="neither branch can be built"):
        import_model(net.case().model)
    with pytest.raises(luthier.LuthierError, match="cannot take the shape"):
        import_model(rate_switch().model, consts={"x1": 8000})
