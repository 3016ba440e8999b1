"""Kernels have work to share, even if planned for one thread, and each thread keeps to its own memory."""

from dataclasses import replace

import numpy as np
import pytest

from luthier.compiler.pipeline import read_model
from luthier.graph.layouts import CHANNELS_LAST, View
from luthier.ir.interpreter import interpret
from luthier.ir.loops import If
from luthier.schedules.automatic.space import SPACE
from luthier.schedules.defaults import default_schedules
from luthier.schedules.lowering import lower, preferred_views
from luthier.schedules.space import adapt
from luthier.target import parse_target
from tests.frontend.cases import data, weights
from tests.frontend.models import single
from tests.schedules.harness import Tracer, check_kernel

CASES = {
    "shallow convolution": single("Conv", data(1, 64, 56, 56), weights(64, 64, 3, 3), pads=[1] * 4),
    "deep convolution": single("Conv", data(1, 256, 7, 7), weights(256, 256, 3, 3), pads=[1] * 4),
    "depthwise row": single("Conv", data(1, 16, 1, 999), weights(16, 1, 1, 3), pads=[0, 1, 0, 1], group=16),
    "softmax": single("Softmax", data(128, 384)),
    "pooling": single("MaxPool", data(1, 64, 56, 56), kernel_shape=[2, 2]),
}


@pytest.mark.parametrize("level", ["x86-64-v2", "x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize("name", CASES)
def test_a_kernel_for_one_thread_has_several_work_items(name, level):
    (task,) = read_model(CASES[name].model).tasks
    for instance in default_schedules(task, parse_target(level, 1)).values():
        assert lower(instance, preferred_views(instance)).phases[-1].items >= 2


TWO_THREADS = parse_target("x86-64-v3", 2)


def run_first_share(function, arrays):
    """Run the items of the first of two threads."""
    is_first = function.items // 2 - 1 - function.item.index
    interpret(replace(function, body=(If((is_first,), function.body),)), arrays)


@pytest.mark.parametrize("columns", [2, 3])
def test_threads_write_different_rows_when_the_lanes_run_down_the_columns(columns):
    t = Tracer()
    t.exp(t.input(512, columns))
    halves = [View.dense((512, 2 * columns))] * 2  # as in a concatenation, whose gaps rule out merging the axes
    views = [replace(view, shape=(512, columns)) for view in halves]
    kernel = lower(adapt(SPACE, t.task(), TWO_THREADS, {"items": 8}), views)
    source, result = np.zeros((2, 512, 2 * columns), np.float32)
    run_first_share(kernel.phases[0], {kernel.operands[0].buffer: source, kernel.operands[1].buffer: result})
    assert (result[:256, :columns] == 1).all()
    assert not result[256:].any()


@pytest.mark.parametrize("rows", [28, 29])
def test_in_a_global_pool_each_thread_sums_its_own_rows(rows):
    t = Tracer()
    t.reduce_mean(t.input(1, 96, rows, 28), axes=(2, 3), keep=True)
    instance = adapt(SPACE, t.task(), TWO_THREADS, {"input_layout": CHANNELS_LAST, "items": 8})
    kernel = lower(instance, preferred_views(instance))
    check_kernel(instance.task, kernel, TWO_THREADS, np.random.default_rng(0), 1e-5)
    arrays = {buffer: np.zeros(buffer.size, np.float32) for buffer in kernel.phases[0].parameters}
    arrays[kernel.operands[0].buffer][14 * 28 * 96 :] = np.nan
    run_first_share(kernel.phases[0], arrays)
    assert not np.isnan(arrays[kernel.workspace[0]]).any()
