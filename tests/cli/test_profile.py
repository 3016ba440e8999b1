"""`bench --profile`: the turns that it counts, and its table."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
from rich.cells import cell_len

import luthier
from luthier.cli.reporting.profile import TOP_ROWS, kernel_profile, show_profile
from luthier.graph.tasks import Step, Task, TaskInput
from luthier.ir.types import BY_NAME
from tests.cli.commands import as_json, succeeds
from tests.emulation import program
from tests.frontend.models import Net

INNER_TURNS = 3


def nested_loops():
    """Data ends the outer loop after `x1` turns. Each has an inner loop, and the first two take another branch."""
    net = Net()
    x, limit = net.input(1, 64), net.feed(np.int64(1))
    examples = np.int64(0), np.True_, np.zeros((1, 64), np.float32)

    def inner(turn, goes_on, state):
        return goes_on, net.Tanh(net.MatMul(state, net.normal(64, 64)))

    def outer(turn, goes_on, state):
        state = net.Loop(INNER_TURNS, True, state, body=net.graph(inner, *examples))
        arms = {"then_branch": net.graph(lambda: net.Sin(state)), "else_branch": net.graph(lambda: net.Cos(state))}
        return net.Less(net.Add(turn, 1), limit), net.If(net.Less(turn, 2), **arms)

    net.Loop(None, True, net.Softmax(x), body=net.graph(outer, *examples))
    return net.case()


@pytest.mark.parametrize("device", ["local", pytest.param("qemu", marks=pytest.mark.slow)])
def test_the_turns_that_ran_are_counted(device):
    if device == "qemu":
        program("qemu-aarch64")
    case = nested_loops()
    luthier.compile(case.model, "m.so", threads=1, targets=["aarch64-linux" if device == "qemu" else "host"])
    for turns in (1, 7):
        np.savez("in.npz", **case.inputs | {"x1": np.int64(turns)})
        flags = ("--input", "in.npz", "--repeat", 2, "--number", 3, "--device", device)
        kernels = as_json("bench", "m.so", "--profile", *flags)["kernels"]
        found = {re.split(r"\W", kernel["summary"])[0]: kernel for kernel in kernels}
        expected = {"softmax": 1, "matmul": INNER_TURNS * turns, "sin": min(turns, 2), "cos": max(turns - 2, 0)}
        assert {name: found[name]["turns"] for name in expected} == expected
        product = found["matmul"]
        assert product["gflops"] == pytest.approx(INNER_TURNS * turns * 2 * 64 * 64 / product["ms"] / 1e6)
        assert product["streamed_bytes"] == pytest.approx(4 * 64 * 64, rel=0.25)


def test_a_library_that_cannot_count_has_times_and_no_rates():
    library = Path(__file__).parents[1] / "compat/version1/libnet.so"
    kernels = as_json("bench", library, "--profile", "--repeat", 1)["kernels"]
    assert all(kernel["ms"] > 0 and kernel["turns"] is kernel["gflops"] is None for kernel in kernels)
    out = succeeds("bench", library, "--all", "--repeat", 1).out
    assert "conv3x3" in out and "build it again" in out and "GFLOP/s" not in out.splitlines()[0]


def timed(summary, ms, name="layer", algorithm="direct", turns=1.0, **rest):
    kernel = {"name": name, "summary": summary, "algorithm": algorithm, "flops": 10**6, **rest}
    return kernel_profile(kernel, ms / 1e3, turns, 100e9, set())


def test_repeats_share_a_row_and_the_rest_are_summed(capsys):
    kernels = [timed(f"relu {size} -> {size}", 1) for size in range(TOP_ROWS + 4)]
    kernels += [timed("matmul 1x8 -> 1x8", 38, turns=380.0, streamed_bytes=500_000)] * 2
    show_profile(kernels, 100, False)
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split()[-7:] == ["760", "76.0", "ms", "76.0%", "10.0", "10%", "5.0"]
    assert lines[TOP_ROWS + 1] == "and 5 more rows of 5 kernels: 5.00 ms, 5.0%; --all shows them"
    show_profile(kernels, 100, True)
    assert capsys.readouterr().out.count("relu") == TOP_ROWS + 4


@pytest.mark.parametrize("seed", range(20))
def test_the_table_fits_and_keeps_the_shapes(seed, capsys):
    draw, kernels = random.Random(seed), []
    for number in range(6):
        shapes = " -> ".join("x".join(str(draw.randint(1, 300)) for _ in range(draw.randint(1, 4))) for _ in "io")
        summary = "+".join(["conv3x3/2d2g32", *["add"] * draw.randint(0, 8)]) + f" {shapes}"
        algorithm = draw.choice(["direct", "winograd F(4x4,3x3) late weights"])
        kernels.append(timed(summary, 9 - number, "/层\n" * draw.randint(0, 30), algorithm))
    show_profile(kernels, 100, False)
    lines = capsys.readouterr().out.splitlines()
    assert max(map(cell_len, lines)) <= 100
    for kernel, line in zip(kernels, lines[1:], strict=False):
        assert kernel["summary"].partition(" ")[2] in line and "conv3x3/2d2g32" in line


@pytest.mark.parametrize(
    ("groups", "dilation", "name"), [(1, 2, "conv3x3d2"), (2, 1, "conv3x3g2"), (4, 2, "depthwise3x3d2")]
)
def test_groups_and_dilations_are_named(groups, dilation, name):
    inputs = tuple(TaskInput(shape, BY_NAME["float32"]) for shape in ((1, 4, 9, 9), (4, 4 // groups, 3, 3)))
    attributes = {"strides": (1, 1), "pads": (0,) * 4, "dilations": (dilation,) * 2, "groups": groups}
    assert Task(inputs, (Step("conv", (0, 1), attributes),)).summary.split()[0] == name
