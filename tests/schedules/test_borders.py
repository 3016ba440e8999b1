"""Rows that are padded, resized or interleaved go in vectors along the row, with shuffles and own code at the ends."""

import numpy as np
import pytest

from luthier.graph.layouts import PLAIN
from luthier.schedules.automatic.space import SPACE
from luthier.schedules.lowering import lower, preferred_views
from luthier.schedules.space import instantiate
from luthier.target import parse_target
from tests.schedules.harness import TARGETS, Tracer, awkward_views, check_kernel

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))]
ROWS = {
    "reflect": lambda t, x, n: t.pad(x, pads=(0, 1, 3, 0, 0, 2), mode="reflect"),
    "edge": lambda t, x, n: t.pad(x, pads=(0, 0, 1, 0, 0, 4), mode="edge"),
    "wrap": lambda t, x, n: t.pad(x, pads=(0, 0, 2, 0, 0, 1), mode="wrap"),
    "zeros": lambda t, x, n: t.pad(x, pads=(0, 1, 1, 0, 1, 1), mode="constant"),
    "nearest": lambda t, x, n: t.resize_nearest(x, shape=(2, 3, 2 * n), lines=((1, 0, 1), (1, 0, 1), (1, 0, 2))),
    "linear": lambda t, x, n: t.resize_linear(x, axis=2, extent=2 * n, line=(2, -1, 4)),
    "interleaved": lambda t, x, n: t.reshape(t.transpose(x, order=(1, 2, 0)), shape=(1, 3, 2 * n)),
    "reversed": lambda t, x, n: t.relu(t.slice(x, starts=(0, 0, n - 1), steps=(1, 1, -1), shape=x.shape)),
}


def task_of(name, length):
    tracer = Tracer()
    ROWS[name](tracer, tracer.input(2, 3, length), length)
    return tracer.task()


def plain_instance(task, target, unroll):
    answers = {"input_layout": PLAIN, "output_layout": PLAIN, "unroll": unroll}
    return instantiate(SPACE, task, target, answers, lambda _, options: options[0])


@pytest.mark.parametrize("name", ROWS)
def test_the_best_direction_is_along_the_row(name):
    assert dict(plain_instance(task_of(name, 256), TARGETS[-1], 1).candidate.choices)["lanes0"].endswith("-2")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ROWS)
def test_random_rows_match_the_evaluator(name, seed):
    random = np.random.default_rng([seed, len(name)])
    target = parse_target(("aarch64-linux", "armv7-linux")[seed % 2], 2) if seed > 7 else random.choice(TARGETS)
    task = task_of(name, int(random.choice([24, 47, 64, 131, 200])))
    instance = plain_instance(task, target, int(random.choice([1, 2, 4, 8])))
    views = awkward_views(instance, random) if random.integers(2) else preferred_views(instance)
    check_kernel(task, lower(instance, views), target, random)
