"""The built-in models. Between them the small ones have a task for every template, on sizes that leave tails."""

from itertools import pairwise
from math import prod, sqrt

import numpy as np

from luthier.checking.graphs import Model, SeededGraph


def products() -> Model:
    """Return layers with enough weights to be kept in 16 bits."""
    graph = SeededGraph()
    rows = graph.node("Reshape", graph.convolution("input", 32, 40, 3), graph.constant([40, 143]))
    result = graph.node("MatMul", rows, graph.weight(143, 60))
    return graph.model(graph.random.standard_normal((1, 32, 13, 11), np.float32), result)


def convolutions() -> Model:
    graph, pads = SeededGraph(), [1] * 4
    node, weight = graph.node, graph.weight
    stem = node("Relu", node("Conv", "input", weight(16, 3, 3, 3), weight(16), pads=pads, strides=[2, 2]))
    block = node("Relu", node("Add", node("Conv", stem, weight(16, 16, 3, 3), pads=pads), stem))
    spread = node("Conv", block, weight(16, 1, 3, 3, scale=0.5), pads=pads, group=16)
    features = node("MaxPool", node("Conv", spread, weight(40, 16, 1, 1)), kernel_shape=[3, 3], strides=[2, 2])
    scores = node("MatMul", node("Flatten", node("GlobalAveragePool", features)), weight(40, 10, scale=1))
    return graph.model(graph.random.standard_normal((1, 3, 37, 45), np.float32), features, scores)


def attention() -> Model:
    graph = SeededGraph()
    node, weight = graph.node, graph.weight
    words = node("LayerNormalization", node("Gather", weight(100, 64), "input"), weight(64, scale=1), weight(64))
    queries, keys = (node("MatMul", words, weight(64, 64, scale=0.04)) for _ in range(2))
    shares = node("Softmax", node("MatMul", queries, node("Transpose", keys)))
    hidden = node("Erf", node("MatMul", node("MatMul", shares, words), weight(64, 72)))
    heads, groups = (node("Reshape", x, graph.constant([1, count, -1, 8])) for x, count in ((queries, 2), (keys, 1)))
    causal = node("Attention", heads, groups, groups, is_causal=1)
    mean = node("ReduceMean", hidden, graph.constant([0]))
    return graph.model(graph.random.integers(100, size=23), hidden, mean, causal)


def blocks() -> Model:
    graph = SeededGraph()
    node, weight, convolution = graph.node, graph.weight, graph.convolution
    wide = node("Relu", convolution("input", 16, 96))
    narrow = node("Relu", convolution(node("Relu", convolution(wide, 96, 96, 3, 2, groups=96)), 96, 32))
    mixed = node("Relu", convolution(node("Relu", convolution(narrow, 32, 64)), 64, 32))
    normalised = node("GroupNormalization", mixed, weight(32, scale=1), weight(32), num_groups=4)
    branch = node("InstanceNormalization", convolution(normalised, 32, 16), weight(16, scale=1), weight(16))
    joined = node("Concat", branch, narrow, axis=1)
    return graph.model(graph.random.standard_normal((1, 16, 29, 35), np.float32), convolution(joined, 48, 3, 3))


def sequence() -> Model:
    graph, length = SeededGraph(), 27
    node, weight = graph.node, graph.weight
    sound = "input"
    for channels, filters in pairwise((16, 24, 32, 32)):
        sound = node("Tanh", node("Conv", sound, weight(filters, channels, 3, scale=0.2), pads=[1, 1]))
    frames = node("Transpose", sound, perm=[0, 2, 1])
    attended = node("Attention", frames, frames, frames, q_num_heads=2, kv_num_heads=2, is_causal=1)
    steps = node("Transpose", attended, perm=[1, 0, 2])
    states = node("LSTM", steps, weight(1, 96, 32, scale=0.3), weight(1, 96, 24), hidden_size=24)
    return graph.model(graph.random.standard_normal((1, 16, length), np.float32), attended, states)


def quantised() -> Model:
    graph, step = SeededGraph(), 1 / 31
    node, constant = graph.node, graph.constant

    def rounded(x: str) -> str:
        grid = constant(np.float32(step)), constant(np.uint8(117))
        return node("DequantizeLinear", node("QuantizeLinear", x, *grid), *grid)

    def weight(*shape: int, depth: int = 0) -> str:
        scale = np.float32(0.01237 / sqrt(depth or prod(shape[1:])))  # keeps activations near 1, and ties rare
        return node("DequantizeLinear", constant(graph.random.integers(-127, 128, shape, np.int8)), constant(scale))

    x = rounded(node("Conv", rounded("input"), weight(40, 19, 3, 3), pads=[1] * 4))
    x = rounded(node("Conv", x, weight(40, 1, 3, 3), pads=[1] * 4, group=40))
    rows = node("Reshape", rounded(node("Conv", x, weight(21, 40, 1, 1))), constant([21, 143]))
    result = node("MatMul", rounded(rows), weight(143, 37, depth=143))
    return graph.model(graph.random.standard_normal((1, 19, 11, 13), np.float32), result)


def four_bits() -> Model:
    """Return products of one row and of many, in floats and with the rows rounded to bytes."""
    graph, depth, columns, block = SeededGraph(), 96, 43, 32
    first, sizes = graph.node("Gather", "input", graph.constant([0])), {"K": depth, "N": columns, "block_size": block}

    def multiplied(rows: str, level: int) -> str:
        codes = graph.constant(graph.random.integers(0, 256, (columns, depth // block, block // 2), np.uint8))
        scales = graph.weight(columns * depth // block)
        return graph.node("MatMulNBits", rows, codes, scales, domain="com.microsoft", accuracy_level=level, **sizes)

    results = [multiplied(rows, level) for rows in (first, "input") for level in (0, 4)]
    return graph.model(graph.random.standard_normal((19, depth), np.float32), *results)


def mobile_net() -> Model:
    """Return the model that is timed: a short MobileNet, with few enough tasks for a brief tune."""
    graph, channels = SeededGraph(), 16
    node, convolution = graph.node, graph.convolution
    x = node("Relu", convolution("input", 3, channels, 3, 2))
    for filters, stride in ((64, 2), (128, 2), (128, 1), (128, 1), (128, 1), (128, 1)):
        x = node("Relu", convolution(x, channels, channels, 3, stride, groups=channels))
        x, channels = node("Relu", convolution(x, channels, filters)), filters
    return graph.classifier(x, channels)
