"""Random networks under random plans: fusion, layouts, views, halos and the arena must keep every answer."""

import numpy as np
import pytest

from tests.compiler.building import check_library, random_costs
from tests.frontend.models import Net
from tests.schedules.harness import TARGETS

SEEDS = [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 120))]


class Network:
    """Grows from any earlier tensor, so that there are branches, joins and tensors with several uses."""

    def __init__(self, seed):
        self.net = Net(seed=seed)
        self.random = self.net.random
        shape = (self.pick(1, 1, 2), self.pick(3, 16, 32), self.pick(5, 8, 12), self.pick(7, 8, 12))
        self.shapes = {self.net.input(*shape): shape}
        self.unused = set()

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def grow(self):
        names = list(self.shapes)
        x = self.pick(names[-1], names[-1], *names[-4:])
        steps = (self.conv, self.conv, self.block, self.join, self.add, self.slice, self.turn, self.pool, self.gate)
        name, shape = self.pick(*steps)(x, self.shapes[x])
        self.shapes[name] = shape
        self.unused = self.unused - {x} | {name}

    def conv(self, x, shape, filters=None, size=None, groups=1):
        filters, size = filters or self.pick(5, 16, 32), size or self.pick(1, 3)
        stride = self.pick(1, 1, 1, 2) if size > 1 else 1
        weight = self.net.normal(filters, shape[1] // groups, size, size)
        weight /= np.sqrt(weight[0].size)
        y = self.net.Conv(x, weight, self.net.normal(filters), pads=[size // 2] * 4, strides=[stride] * 2, group=groups)
        return self.net.Relu(y) if self.pick(0, 1) else y, (shape[0], filters, *(-(-n // stride) for n in shape[2:]))

    def block(self, x, shape):
        x, shape = self.conv(x, shape, size=1)
        return self.conv(*self.conv(x, shape, shape[1], 3, groups=shape[1]), size=1)

    def like(self, shape, axis):
        rest = shape[:axis] + shape[axis + 1 :]
        return self.pick(*(name for name, other in self.shapes.items() if other[:axis] + other[axis + 1 :] == rest))

    def join(self, x, shape):
        axis = self.pick(1, 1, 1, 0, 2, 3)
        parts = [x, *(self.like(shape, axis) for _ in range(self.pick(1, 2)))]
        extent = sum(self.shapes[part][axis] for part in parts)
        return self.net.Concat(*parts, axis=axis), (*shape[:axis], extent, *shape[axis + 1 :])

    def add(self, x, shape):
        return self.net.Add(x, self.like(shape, 4)), shape

    def slice(self, x, shape):
        axis, step = self.pick(1, 1, 2, 3), self.pick(1, 1, 2)
        kept = range(shape[axis])[self.pick(0, shape[axis] // 2) :: step][: self.pick(1, 16, 16)]
        y = self.net.Slice(x, [kept.start], [kept.stop], [axis], [step])
        return y, (*shape[:axis], len(kept), *shape[axis + 1 :])

    def turn(self, x, shape):
        if self.pick(0, 1):
            order = self.pick((0, 2, 3, 1), (0, 3, 1, 2), (0, 1, 3, 2))
            return self.net.Transpose(x, perm=order), tuple(shape[axis] for axis in order)
        swapped = self.pick((*shape[:2], shape[3], shape[2]), (shape[0], shape[2], shape[1], shape[3]))
        return self.net.Reshape(x, swapped), swapped

    def pool(self, x, shape):
        stride = self.pick(1, 2)
        y = self.net.node(
            self.pick("MaxPool", "AveragePool"), x, kernel_shape=[3, 3], pads=[1] * 4, strides=[stride] * 2
        )
        return y, (*shape[:2], *(-(-extent // stride) for extent in shape[2:]))

    def gate(self, x, shape):
        return self.net.Mul(x, self.net.Sigmoid(self.net.GlobalAveragePool(x))), shape


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_plan_keeps_the_answer(seed, tmp_path):
    network = Network(seed)
    for _ in range(9):
        network.grow()
    outputs = sorted({*network.unused, network.pick(*list(network.shapes)[1:])})
    target = TARGETS[seed % len(TARGETS)]
    check_library(network.net.case(*outputs), tmp_path, lambda model: random_costs(model, target, network.random), 2e-4)
