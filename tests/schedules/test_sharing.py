"""A library that was planned for one thread may run on more, so its kernels must have work to share."""

import pytest

from luthier.compiler.pipeline import read_model
from luthier.schedules.defaults import default_schedules
from luthier.schedules.lowering import lower, preferred_views
from luthier.target import parse_target
from tests.frontend.cases import data, weights
from tests.frontend.models import single

CASES = {
    "shallow convolution": single("Conv", data(1, 64, 56, 56), weights(64, 64, 3, 3), pads=[1] * 4),
    "deep convolution": single("Conv", data(1, 256, 7, 7), weights(256, 256, 3, 3), pads=[1] * 4),
    "softmax": single("Softmax", data(128, 384)),
    "pooling": single("MaxPool", data(1, 64, 56, 56), kernel_shape=[2, 2]),
}


@pytest.mark.parametrize("level", ["x86-64-v2", "x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize("name", CASES)
def test_a_kernel_for_one_thread_has_several_work_items(name, level):
    (task,) = read_model(CASES[name].model).tasks
    for instance in default_schedules(task, parse_target(level, 1)).values():
        assert lower(instance, preferred_views(instance)).phases[-1].items >= 2
