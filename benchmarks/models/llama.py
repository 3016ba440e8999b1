"""A decoder of Llama's form with seeded random weights, written as onnxruntime-genai's builder writes it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

_BLOCK = 32  # weights that share a scale
_NORM = {"epsilon": 1e-5}


@dataclass(frozen=True)
class Llama:
    """The defaults are Llama 3.2 1B's sizes."""

    layers: int = 16
    width: int = 2048
    hidden: int = 8192
    heads: int = 32
    key_heads: int = 8
    vocabulary: int = 128_256
    positions: int = 2048
    bits: int = 4  # or 32

    @property
    def head_size(self) -> int:
        return self.width // self.heads


class _Writer:
    def __init__(self, llama: Llama) -> None:
        self.llama, self.random = llama, np.random.default_rng(0)
        opsets = [helper.make_opsetid("", 22), helper.make_opsetid("com.microsoft", 1)]
        self.model = helper.make_model(helper.make_graph([], "llama", [], []), opset_imports=opsets, ir_version=10)

    def stored(self, array: NDArray[Any]) -> str:
        name = f"weight{len(self.model.graph.initializer)}"
        self.model.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def node(self, operator: str, *inputs: str, more: tuple[str, ...] = (), **attributes: Any) -> str:
        """Add a node, and return its first output's name. `more` names the others."""
        name = f"{operator}{len(self.model.graph.node)}"
        domain = "" if onnx.defs.has(operator) or operator == "SimplifiedLayerNormalization" else "com.microsoft"
        self.model.graph.node.append(
            helper.make_node(operator, inputs, (name, *more), name, None, domain, **attributes)
        )
        return name

    def weights(self, depth: int, columns: int) -> tuple[str, ...]:
        if self.llama.bits == 32:
            return (self.stored((self.random.random((depth, columns), np.float32) - 0.5) * (12 / depth) ** 0.5),)
        codes = self.random.integers(256, size=(columns, depth // _BLOCK, _BLOCK // 2), dtype=np.uint8)
        scales = (self.random.random(codes.shape[:2], np.float32) - 0.5) * 0.75 / depth**0.5
        return self.stored(codes), self.stored(scales)

    def product(self, x: str, depth: int, columns: int, weights: tuple[str, ...] = ()) -> str:
        weights = weights or self.weights(depth, columns)
        if self.llama.bits == 32:
            return self.node("MatMul", x, *weights)
        return self.node("MatMulNBits", x, *weights, K=depth, N=columns, bits=4, block_size=_BLOCK, accuracy_level=4)

    def embedded(self, table: tuple[str, ...]) -> str:
        if self.llama.bits == 32:
            return self.node("Gather", self.node("Transpose", *table), "input_ids")
        rows = self.node("Reshape", table[0], self.stored(np.array([self.llama.vocabulary, self.llama.width // 2])))
        return self.node("GatherBlockQuantized", rows, "input_ids", table[1], bits=4, block_size=_BLOCK)

    def gain(self) -> str:
        return self.stored(self.random.random(self.llama.width, np.float32) + 0.5)

    def added(self, residual: str, x: str) -> tuple[str, str]:
        """Return the normalised sum, and the sum."""
        total = f"{x}.sum"
        operator = "SkipSimplifiedLayerNormalization"
        return self.node(operator, residual, x, self.gain(), more=("", "", total), **_NORM), total

    def cache(self, layer: int) -> tuple[list[str], tuple[str, ...]]:
        """Declare a layer's past keys and values and its present ones, and return their names."""
        graph, names = self.model.graph, []
        for prefix, length, infos in (("past_key_values", "past", graph.input), ("present", "total", graph.output)):
            shape = ("batch_size", self.llama.key_heads, f"{length}_sequence_length", self.llama.head_size)
            names.append([f"{prefix}.{layer}.{part}" for part in ("key", "value")])
            infos.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in names[-1])
        return names[0], tuple(names[1])


def decoder(llama: Llama) -> onnx.ModelProto:
    """Return the model, whose last layer reads its table of embeddings."""
    writer = _Writer(llama)
    graph, node, product, width = writer.model.graph, writer.node, writer.product, llama.width
    for name, length in (("input_ids", "sequence_length"), ("attention_mask", "total_sequence_length")):
        graph.input.append(helper.make_tensor_value_info(name, TensorProto.INT64, ("batch_size", length)))
    shape = ("batch_size", "sequence_length", llama.vocabulary)
    graph.output.append(helper.make_tensor_value_info("logits", TensorProto.FLOAT, shape))

    one = writer.stored(np.array([1]))
    last = node("Sub", node("ReduceSum", "attention_mask", one, keepdims=0), one)
    total = node("Gather", node("Shape", "attention_mask"), writer.stored(np.array(1)))
    lengths = [node("Cast", length, to=TensorProto.INT32) for length in (last, total)]
    angles = np.outer(np.arange(llama.positions), 500_000 ** -np.arange(0, 1, 2 / llama.head_size))
    turns = [writer.stored(function(angles).astype(np.float32)) for function in (np.cos, np.sin)]
    heads = {"num_heads": llama.heads, "kv_num_heads": llama.key_heads, "do_rotary": 1}

    table = writer.weights(width, llama.vocabulary)
    residual = writer.embedded(table)
    x = node("SimplifiedLayerNormalization", residual, writer.gain(), **_NORM)
    for layer in range(llama.layers):
        past, present = writer.cache(layer)
        x = product(x, width, width + 2 * llama.key_heads * llama.head_size)
        x = node("GroupQueryAttention", x, "", "", *past, *lengths, *turns, more=present, **heads)
        x, residual = writer.added(residual, product(x, width, width))
        gate, up = (product(x, width, llama.hidden) for _ in range(2))
        x = node("Mul", node("Mul", gate, node("Sigmoid", gate)), up)
        x, residual = writer.added(residual, product(x, llama.hidden, width))
    product(x, width, llama.vocabulary, table)
    graph.node[-1].output[0] = "logits"
    return writer.model
