"""Every space, on seeded random tasks and random choices, against the evaluator."""

from dataclasses import replace

import numpy as np
import pytest

from luthier.schedules.catalogue import SPACES
from luthier.schedules.lowering import lower_plainly
from luthier.target import parse_target
from tests.schedules.harness import TARGETS, Tracer, check_kernel, check_random_schedule

SEEDS = [*range(24), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(24, 150))]


def pick(random, *options):
    return options[random.integers(len(options))]


def with_epilogue(t, value, random, channel_axis):
    bias_shape = (value.shape[channel_axis],) + (1,) * (len(value.shape) - 1 - channel_axis)
    kind = random.integers(5)
    if kind >= 1:
        value = t.add(value, t.constant(*bias_shape))
    if kind == 2:
        value = t.relu(t.add(value, t.input(*value.shape)))
    if kind == 3:
        value = t.multiply(value, t.tanh(value))
    return value


def convolution(t, random, x, filters, groups=1, taps=(1, 1, 2, 3, 3, 5), dilations=(1, 1, 1, 2), constant=True):
    window = [pick(random, *taps) for _ in range(2)]
    dilated = tuple(pick(random, *dilations) for _ in range(2))
    strides = tuple(
        min(pick(random, 1, 1, 2, 3), size) if dilations == (1,) else pick(random, 1, 1, 2) for size in window
    )
    pads = [pick(random, 0, size // 2, size // 2, size) for size in window * 2]
    for axis in range(2):
        pads[2 + axis] += max(
            0, (window[axis] - 1) * dilated[axis] + 1 - x.shape[2 + axis] - pads[axis] - pads[2 + axis]
        )
    weight = (t.constant if constant else t.input)(filters, x.shape[1] // groups, *window)
    return t.conv(x, weight, strides=strides, pads=tuple(pads), dilations=dilated, groups=groups)


def pointwise(t, x, filters):
    return t.conv(x, t.constant(filters, x.shape[1], 1, 1), strides=(1, 1), pads=(0,) * 4, dilations=(1, 1), groups=1)


def image(t, random, channels):
    return t.input(pick(random, 1, 1, 2), channels, pick(random, 1, 2, 5, 7, 13), pick(random, 1, 3, 7, 11, 23, 31))


def direct(t, random):
    groups = pick(random, 1, 1, 1, 2, 3)
    x = image(t, random, groups * pick(random, 2, 3, 7, 16, 32, 192))
    value = convolution(t, random, x, groups * pick(random, 1, 5, 17, 32, 48), groups, constant=random.random() < 0.9)
    with_epilogue(t, value, random, 1)


def few_filters(t, random):
    x = image(t, random, pick(random, 9, 16, 19, 24, 64))
    value = convolution(t, random, x, pick(random, 1, 2, 3, 5, 7), constant=random.random() < 0.9)
    with_epilogue(t, value, random, 1)


def winograd(t, random):
    x = image(t, random, pick(random, 1, 3, 7, 16, 19, 32, 48, 64, 67))
    filters = pick(random, 1, 5, 17, 32, 64)
    if random.integers(4):
        value = convolution(t, random, x, filters, taps=(1, 2, 3, 3, 3, 5, 7), dilations=(1,))
    else:
        down, across = pick(random, 1, 2, 3), pick(random, 2, 3, 5)
        geometry = {"strides": (1, 1), "pads": (down, across, down, across + pick(random, 0, 1)), "groups": 1}
        value = t.conv(x, t.constant(filters, x.shape[1], 3, 3), dilations=(down, across), **geometry)
    with_epilogue(t, value, random, 1)


def row_convolution(t, random, *extents):
    channels, taps, dilation = pick(random, 9, 16, 35, 128), pick(random, 2, 3, 5, 7, 8, 11), pick(random, 1, 1, 2, 3)
    before, after = (pick(random, 0, taps // 2 * dilation, taps * dilation + 1) for _ in range(2))
    filters = pick(random, *(count for count in (1, 5, 17, 32, 96) if count * channels < 1600))
    x, weight = t.input(extents[0], channels, *extents[1:]), t.constant(filters, channels, 1, taps)
    return t.conv(x, weight, strides=(1, 1), pads=(0, before, 0, after), dilations=(1, dilation), groups=1)


def winograd_rows(t, random):
    with_epilogue(t, row_convolution(t, random, pick(random, 1, 2), 1, pick(random, 37, 53, 131)), random, 1)


def depthwise(t, random):
    channels = pick(random, 2, 5, 16, 19, 48, 67)
    value = convolution(t, random, image(t, random, channels), channels, channels, constant=random.random() < 0.9)
    with_epilogue(t, value, random, 1)


def bands(t, random):
    expand, project = pick(random, (True, True), (True, False), (False, True))
    channels = pick(random, 2, 5, 16, 19, 48)
    value = image(t, random, pick(random, 3, 16, 32) if expand else channels)
    if expand:
        first = convolution(t, random, value, channels) if value.shape[1] == 3 else pointwise(t, value, channels)
        value = with_epilogue(t, first, random, 1)
    value = with_epilogue(t, convolution(t, random, value, channels, channels), random, 1)
    if project:
        with_epilogue(t, pointwise(t, value, pick(random, 1, 7, 32)), random, 1)


def matmul(t, random):
    left_batch, right_batch = pick(
        random, ((), ()), ((2, 3), ()), ((3,), (3,)), ((2, 1), (3,)), ((), (2,)), ((2,), (1,))
    )
    rows, depth, columns = (pick(random, 1, 2, 7, 16, 37, 67) for _ in range(3))
    depth = pick(random, depth, depth, 768)
    transposed = pick(random, False, True)
    right = pick(random, t.constant, t.input)(*right_batch, *((columns, depth) if transposed else (depth, columns)))
    value = t.matmul(t.input(*left_batch, rows, depth), right, transposed=transposed)
    with_epilogue(t, value, random, len(value.shape) - 1)


def sparse(t, random):
    channels, columns = pick(random, 32, 40, 64, 96, 168), pick(random, 40, 43, 64, 100, 131)
    if random.integers(3):
        value = convolution(t, random, t.rectified(image(t, random, channels)), columns, taps=(1, 1, 1, 2, 3))
        with_epilogue(t, value, random, 1)
        return
    rows, transposed = pick(random, (16,), (67,), (2, 3, 7)), pick(random, False, True)
    right = t.constant(
        *pick(random, (), (1,), (1, 1, 1)), *((columns, channels) if transposed else (channels, columns))
    )
    value = t.matmul(t.rectified(t.input(*rows, channels)), right, transposed=transposed)
    with_epilogue(t, value, random, len(value.shape) - 1)


def nbit(t, random, rows=None):
    rows = rows or pick(random, (), (1,), (2,), (7,), (2, 3), (37,))
    bits, block = pick(random, 2, 4, 4, 8), pick(random, 16, 32, 32, 48, 128)
    depth, columns = pick(random, 1, 7, 32, 67, 96, 290, 1100), pick(random, 1, 7, 16, 37, 67, 128)
    blocks, make = -(-depth // block), pick(random, t.constant, t.constant, t.constant, t.input)
    parts = [make(columns, blocks * block * bits // 8, dtype="uint8")]
    parts.append(make(columns, blocks, dtype=pick(random, "float32", "float16")))
    parts += pick(random, [], [], [make(columns, -(-blocks * bits // 8), dtype="uint8")], [make(columns, blocks)])
    encoding = {"bits": bits, "block": block, "depth": depth, "zero": pick(random, 0, 1 << bits - 1)}
    value = t.nbit_matmul(t.input(*rows, depth), *parts, rounded=pick(random, False, True), **encoding)
    with_epilogue(t, value, random, len(rows))


def attention(t, random):
    heads = pick(random, (), (3,), (2, 3), (1, 2))
    queries, keys, depth, width = (pick(random, 1, 2, 7, 16, 37) for _ in range(4))
    mask = pick(random, [], [t.input(keys)], [t.input(*heads, queries, keys)], [t.constant(queries, keys)])
    operands = t.input(*heads, queries, depth), t.input(*heads, keys, depth), t.input(*heads, keys, width)
    with_epilogue(t, t.attention(*operands, *mask, scale=0.3), random, len(heads) + 1)


def normalisation(t, random):
    rows, row = pick(random, (), (1,), (5,), (2, 7)), pick(random, (8,), (13,), (64,), (101,), (3, 11))
    x = t.input(*rows, *row)
    if random.integers(2):
        value = t.layer_norm(x, t.constant(*row), t.constant(*row), axis=len(rows), epsilon=1e-5)
    else:
        value = pick(random, t.softmax, t.log_softmax)(x, axis=len(x.shape) - 1)
    with_epilogue(t, value, random, len(x.shape) - 1)


def group_norm(t, random):
    groups, extents = pick(random, 1, 2, 3), pick(random, (2,), (67,), (5, 13), (3, 1, 4))
    x = t.input(pick(random, 1, 2), groups * pick(random, 1, 3, 16, 23), *extents)
    parameters = [t.constant(x.shape[1], *[1] * len(extents)) for _ in range(random.integers(3))]
    if random.integers(3):
        value = t.group_norm(x, *parameters, groups=groups, epsilon=1e-2)
    else:
        value = t.layer_norm(x, *parameters, axis=pick(random, 1, 2), epsilon=1e-2)
    with_epilogue(t, pick(random, lambda: value, lambda: t.multiply(value, t.input(*extents)))(), random, 1)


def recurrent(t, random):
    """A step on its own, whose turn is any byte. test_recurrent.py has steps that follow each other."""
    (states, gates), batch, size = pick(random, (1, 3), (2, 4)), pick(random, 1, 2, 7), pick(random, 1, 7, 32, 67)
    operands = t.input(states, batch, size), t.constant(gates * size, size), t.input(256, batch, gates * size)
    t.recurrent_step(*operands, t.constant(size), t.input(dtype="uint8"), backwards=pick(random, False, True))


def automatic(t, random):
    x = image(t, random, pick(random, 1, 3, 16, 19, 32))
    axis = int(random.integers(4))
    window = {
        "window": (3, 2),
        "strides": (2, 1),
        "pads": (1, 1, 1, 1),
        "dilations": (1, 1),
        "ceil": pick(random, False, True),
    }
    value = pick(
        random,
        lambda: t.copy(x),
        lambda: t.max_pool(x, **window),
        lambda: t.average_pool(x, **window, count_pads=False),
        lambda: t.reduce_mean(x, axes=pick(random, (2, 3), (axis,), (0, 1, 2, 3)), keep=True),
        lambda: t.softmax(x, axis=axis),
        lambda: t.pad(x, pads=(0, 1, 2, 0, 0, 0, 1, 3), mode=pick(random, "constant", "edge")),
        lambda: t.relu(t.transpose(x, order=tuple(map(int, random.permutation(4))))),
        lambda: t.exp(t.reshape(x, shape=(1, x.size // x.shape[3], 1, x.shape[3]))),
        lambda: t.concat(x, t.input(*x.shape), x, axis=axis),
        lambda: t.subtract(x, t.input(*(extent if each == axis else 1 for each, extent in enumerate(x.shape)))),
        lambda: convolution(t, random, x, 5),
    )()
    with_epilogue(t, value, random, 1)


def placing(t, random):
    x = image(t, random, pick(random, 3, 32))
    pick(
        random,
        lambda: t.transpose(x, order=tuple(map(int, random.permutation(4)))),
        lambda: t.reshape(x, shape=(x.shape[0], x.shape[1], x.shape[2] * x.shape[3])),
        lambda: t.slice(x, starts=(0, 1, 0, 0), steps=(1, 1, 1, 1), shape=(x.shape[0], 2, *x.shape[2:])),
    )()


MAKERS = {
    make.__name__: make
    for make in (
        direct,
        few_filters,
        winograd,
        winograd_rows,
        depthwise,
        bands,
        matmul,
        sparse,
        nbit,
        attention,
        normalisation,
        group_norm,
        recurrent,
        automatic,
        placing,
    )
}
# A procedure has no choices, and no expression to evaluate. Each is compared with ONNX Runtime among the operators.
NAMES = [name for name in SPACES if name != "procedure" and not name.startswith(("gpu-", "cuda-"))]


def random_task(name, random):
    while True:
        tracer = Tracer()
        MAKERS[name](tracer, random)
        if SPACES[name].applies(task := tracer.task()):
            return task


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", NAMES)
def test_random_choices_match_the_evaluator(name, seed):
    random = np.random.default_rng(seed)
    tolerance = 1e-4 if SPACES[name].rounds_more else 2e-5
    target = replace(TARGETS[seed % len(TARGETS)], threads=(2, 1, 3)[seed // len(TARGETS) % 3])
    check_random_schedule(SPACES[name], random_task(name, random), target, random, tolerance)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))])
@pytest.mark.parametrize("platform", ["aarch64-linux", "armv7-linux"])
@pytest.mark.parametrize("name", NAMES)
def test_random_choices_match_the_evaluator_under_emulation(name, platform, seed):
    random, target = np.random.default_rng(seed), parse_target(platform, 1 + seed % 3)
    tolerance = 1e-4 if SPACES[name].rounds_more else 2e-5
    check_random_schedule(SPACES[name], random_task(name, random), target, random, tolerance)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", NAMES)
def test_the_plain_lowering_matches_the_evaluator(name, seed, monkeypatch):
    if seed == 3 and name in ("matmul", "nbit", "direct"):  # in blocks, as vast products are
        monkeypatch.setattr("luthier.schedules.lowering._FEWEST_BLOCKED_TERMS", 0)
    random = np.random.default_rng(seed)
    task = random_task(name, random)
    check_kernel(task, lower_plainly(task), TARGETS[seed % len(TARGETS)], random, 2e-5)
