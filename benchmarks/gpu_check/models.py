"""The GPU check's seeded models, built here because a GPU's machine may have no network and no exporter."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper

from benchmarks.models import BERT_VOCABULARY, IMAGE
from luthier.checking.graphs import Model, SeededGraph
from luthier.checking.models import attention, convolutions
from luthier.cli.resnet import INPUT, resnet18

TOKEN = (1, 2, 1, 16)  # the decoder's input


def narrow_products(dtype: Any) -> list[onnx.ModelProto]:
    """Return layers of floats or of uint8, each large enough for float16, on sizes that leave tails."""
    has_bytes, models = dtype == np.uint8, []
    for operator, shape, weights, attributes in (
        ("Conv", (1, 32, 13, 11), (40, 32, 3, 3), {"pads": [1] * 4}),
        ("Conv", (1, 32, 13, 11), (32, 1, 3, 3), {"pads": [1] * 4, "group": 32}),
        ("MatMul", (37, 208), (208, 60), {}),
    ):
        graph = SeededGraph()
        weight = graph.constant(graph.random.integers(-127, 128, weights).astype(np.int8 if has_bytes else dtype))
        result = graph.node(operator + "Integer" * has_bytes, "input", weight, **attributes)
        models.append(graph.model(np.zeros(shape, dtype), result)[0])
    return models


def decoder() -> tuple[onnx.ModelProto, dict[str, str]]:
    """Return attention over a ring of four keys, with its state: the ring is overwritten, and the position swapped."""
    graph = SeededGraph()
    ring = graph.node("TensorScatter", "ring", "input", "position", mode="circular")
    position = graph.node("Add", "position", graph.constant([1]))
    result = graph.node("Attention", "input", ring, ring)
    model, _ = graph.model(np.zeros(TOKEN, np.float32), result, ring, position, opset=24)
    model.graph.input.append(helper.make_tensor_value_info("ring", onnx.TensorProto.FLOAT, (1, 2, 4, 16)))
    model.graph.input.append(helper.make_tensor_value_info("position", onnx.TensorProto.INT64, (1,)))
    return model, {"ring": ring, "position": position}


def resnet50() -> Model:
    graph = SeededGraph()
    node, convolution = graph.node, graph.convolution
    x = node("Relu", convolution("input", 3, 64, 7, 2))
    x, channels = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for width, blocks, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for stride in [first_stride] + [1] * (blocks - 1):
            branch = node("Relu", convolution(x, channels, width))
            branch = node("Relu", convolution(branch, width, width, 3, stride))
            branch = convolution(branch, width, 4 * width, gain=0.5)
            shortcut = x if channels == 4 * width else convolution(x, channels, 4 * width, 1, stride, gain=1)
            x, channels = node("Relu", node("Add", branch, shortcut)), 4 * width
    return graph.classifier(x, channels)


def mobilenetv2() -> Model:
    graph = SeededGraph()
    node, convolution = graph.node, graph.convolution
    limits = graph.constant(np.float32(0)), graph.constant(np.float32(6))
    x, channels = node("Clip", convolution("input", 3, 32, 3, 2), *limits), 32
    stages = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))
    for expansion, filters, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            width = expansion * channels
            branch = x if expansion == 1 else node("Clip", convolution(x, channels, width), *limits)
            branch = node("Clip", convolution(branch, width, width, 3, stride, groups=width), *limits)
            branch = convolution(branch, width, filters, gain=1)
            x, channels = node("Add", branch, x) if channels == filters else branch, filters
    return graph.classifier(node("Clip", convolution(x, channels, 1280), *limits), 1280)


def bert_base() -> Model:
    """Return BERT-base's encoder, on 128 tokens with no padding."""
    graph, tokens, width = SeededGraph(), 128, 768
    node, weight, linear = graph.node, graph.weight, graph.linear
    batched, flat = graph.constant([1, tokens, width]), graph.constant([tokens, width])

    def normalised_sum(left: str, right: str) -> str:
        scale = graph.constant(graph.random.uniform(0.8, 1.2, width).astype(np.float32))
        return node("LayerNormalization", node("Add", left, right), scale, weight(width))

    x = normalised_sum(node("Gather", weight(BERT_VOCABULARY, width), "input"), weight(tokens, width))
    for _ in range(12):
        projections = [node("Reshape", linear(x, width, width), batched) for _ in range(3)]
        attended = node("Reshape", node("Attention", *projections, q_num_heads=12, kv_num_heads=12), flat)
        x = normalised_sum(linear(attended, width, width), x)
        x = normalised_sum(linear(node("Gelu", linear(x, width, 4 * width)), 4 * width, width), x)
    return graph.model(graph.random.integers(BERT_VOCABULARY, size=tokens), x)


# Between them, these use every GPU schedule space, on sizes that leave tails.
SMALL_MODELS: dict[str, Callable[[], Model]] = {"convolutions": convolutions, "attention": attention}
MODELS: dict[str, Callable[[], Model]] = {
    "resnet50": resnet50,
    "mobilenetv2": mobilenetv2,
    "bert-base": bert_base,
    "resnet18": lambda: (resnet18(), {INPUT: np.random.default_rng(0).random(IMAGE, np.float32)}),
    **SMALL_MODELS,
}
