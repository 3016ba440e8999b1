"""Whole sequences through the template whose steps begin each other's sums, against ONNX Runtime."""

import numpy as np
import pytest

import luthier
from luthier.compiler.pipeline import read_model
from tests.frontend.models import Net, assert_same, run_reference
from tests.sizes.harness import RangedNet

SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 30))]


def layer(net, x, operator, batch, size, direction):
    gates, states = {"GRU": (3, 1), "LSTM": (4, 2)}[operator]
    ways, attributes = 1 + (direction == "bidirectional"), {"linear_before_reset": 1} if operator == "GRU" else {}
    weights = net.normal(ways, gates * size, 5), net.normal(ways, gates * size, size) / np.float32(size**0.5)
    others = net.normal(ways, 2 * gates * size), None, *(net.input(ways, batch, size) for _ in range(states))
    return net.node(
        operator, x, *weights, *others, hidden_size=size, direction=direction, outputs=1 + states, **attributes
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_random_layers_match_onnx_runtime_run_after_run(seed, tmp_path):
    random, net, threads = np.random.default_rng(seed), Net(), 1 + seed // 2 % 3
    steps, batch, size = (int(random.choice(options)) for options in ([2, 3, 7], [1, 1, 2, 5, 8], [7, 100, 160, 203]))
    direction = str(random.choice(["forward", "reverse", "bidirectional"]))
    case = net.case(*layer(net, net.input(steps, batch, 5), ("LSTM", "GRU")[seed % 2], batch, size, direction))
    assert any(task.steps[0].operator == "recurrent_step" for task in read_model(case.model).tasks)
    with luthier.load(luthier.compile(case.model, tmp_path / "m.so", threads=threads).library, threads) as model:
        for scale in (1, np.nan, -0.5):  # nothing that a run leaves may reach the next
            inputs = {name: array * np.float32(scale) for name, array in case.inputs.items()}
            found = model.run(inputs)
            if not np.isnan(scale):
                assert_same(found, run_reference(case.model, inputs))


def test_the_count_of_steps_may_vary(tmp_path):
    net = RangedNet(n=(1, 9))
    model = net.model(*layer(net, net.ranged("n", 1, 5), "LSTM", 1, 70, "bidirectional"))
    with luthier.load(luthier.compile(model, tmp_path / "m.so", dims=net.dims).library) as library:
        assert any("recurrent" in str(variant["plans"]) for variant in library.description["variants"])
        for steps in (9, 1, 4):
            inputs = net.inputs_at(n=steps)
            assert_same(library.run(inputs), run_reference(model, inputs))
