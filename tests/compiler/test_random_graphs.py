"""Random graphs of odd shapes: broadcasts, axes of 0 and 1, and outputs that are inputs or are used again."""

import numpy as np
import pytest

from tests.frontend.models import Net, assert_same, run_reference

SEEDS = [*range(16), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(16, 120))]


def random_graph(seed):
    net = Net(seed=seed)
    random = net.random

    def pick(*options):
        return options[random.integers(len(options))]

    def broadcast(x, shape):
        other = tuple(pick(1, n) if n != 1 else pick(1, 1, 3) for n in shape[random.integers(len(shape)) :])
        operand = net.input(*other) if pick(0, 1) else net.normal(*other)
        return net.node(pick("Add", "Mul", "Max"), x, operand), np.broadcast_shapes(shape, other)

    def again(x, shape):
        return net.Sub(net.Tanh(x), pick(*(name for name, other in shapes.items() if other == shape))), shape

    def turn(x, shape):
        order = random.permutation(len(shape)).tolist()
        return net.Transpose(x, perm=order), tuple(shape[axis] for axis in order)

    def fold(x, shape):
        new = (shape[0] * shape[1], *shape[2:]) if len(shape) > 2 else (*shape, 1)
        return net.Reshape(x, new, allowzero=1), new

    def along(x, shape):
        axis = int(random.integers(len(shape)))
        kept, twin = range(shape[axis])[pick(0, 1) :: pick(1, 2)], net.Neg(x)
        name, extent = pick(
            lambda: (net.Concat(x, twin, x, axis=axis), 3 * shape[axis]),
            lambda: (net.Slice(x, [kept.start], [99], [axis], [kept.step]), len(kept)),
            lambda: (net.ReduceSum(x, [axis]), 1),
            lambda: (net.CumSum(x, axis), shape[axis]),
            lambda: (net.Softmax(x, axis=axis), shape[axis]),
        )()
        return name, (*shape[:axis], extent, *shape[axis + 1 :])

    def multiply(x, shape):
        width = pick(1, 5, 17)
        return (net.MatMul(x, net.normal(shape[-1], width)), (*shape[:-1], width)) if all(shape) else (x, shape)

    first = tuple(pick(0, 1, 1, 2, 3, 3, 5, 7, 9, 17, 2, 4) for _ in range(pick(2, 3, 4)))
    shapes = {net.input(*first): first}
    for _ in range(10):
        x = pick(*list(shapes)[-3:])
        name, shape = pick(broadcast, broadcast, again, turn, fold, along, along, multiply)(x, shapes[x])
        shapes[name] = shape
    names = list(shapes)
    case = net.case(*dict.fromkeys((names[-1], pick(*names), pick(*names[:2]), net.Identity(names[-1]))))
    for output in case.model.graph.output:
        output.type.tensor_type.elem_type = 1
    return case


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_matches_onnx_runtime(seed):
    from luthier import backend

    case = random_graph(seed)
    expected = run_reference(case.model, case.inputs)
    assert_same(dict(zip(expected, backend.run_model(case.model, case.inputs), strict=True)), expected)
