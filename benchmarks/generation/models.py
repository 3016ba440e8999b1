"""The decoders' files, each exported on first use, and the bytes that a step must read."""

import logging
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx

from benchmarks.engines import Setup
from benchmarks.generation.engines import OnnxRuntime
from benchmarks.models import cache_folder
from examples import decoders

SMOLLM, GPT2, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "openai/whisper-tiny"
MERGED, ENCODER = "decoder_model_merged.onnx", "encoder_model.onnx"


@dataclass(frozen=True)
class Model:
    title: str
    origin: str  # its name on the hub
    path: Callable[[], Path]  # of the decoder
    four_bits: bool = False
    shares_buffers: bool = False  # whether ONNX Runtime can append to its caches in place

    @property
    def encoder(self) -> Path | None:
        return self.path().with_name(ENCODER) if self.origin == WHISPER else None

    @property
    def reference(self) -> Callable[[Setup], OnnxRuntime]:
        head_size = decoders.settings(self.path()).get("head_size", 0)
        return partial(OnnxRuntime, encoder=self.encoder, head_size=head_size, shared=self.shares_buffers)

    @property
    def tolerance(self) -> float:
        """Of a step's logits, by norm. In 4 bits, ONNX Runtime's own steps are 5% from its prompt's."""
        return 0.25 if self.four_bits else 2e-4


def checkpoint(origin: str) -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(origin, allow_patterns=["*.json", "merges.txt", "model.safetensors"]))


def _spelt_out(origin: str) -> Path:
    return decoders.onnx_file(origin, decoders.GENERATION, "model.onnx")


def _from_builder(precision: str) -> Path:
    def build(output: Path) -> None:
        # As a script, with its package off the path: importing that loads a library that reports usage.
        builder = decoders.installed("onnxruntime-genai==0.18.0") / "onnxruntime_genai" / "models" / "builder.py"
        flags = ["-i", checkpoint(SMOLLM), "-o", output, "-p", precision, "-e", "cpu", "-c", output.parent / "cache"]
        decoders.python(builder, *flags)

    return decoders.cached(cache_folder() / f"smollm-genai-{precision}", "exporting SmolLM2", build) / "model.onnx"


def _gpt2_in_four_bits() -> Path:
    def quantise(output: Path) -> None:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        logging.getLogger(MatMulNBitsQuantizer.__module__).setLevel(logging.WARNING)
        model = onnx.load(source := _spelt_out(GPT2))
        nodes = [part for node in model.graph.node for part in _without_gemm(node)]
        model.graph.ClearField("node")
        model.graph.node.extend(nodes)
        quantiser = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=4)
        quantiser.process()
        quantiser.model.save_model_to_file(str(output / "model.onnx"))
        for file in source.parent.glob("*.json"):
            shutil.copy(file, output)

    return decoders.cached(cache_folder() / "distilgpt2-4bit", "quantising distilgpt2", quantise) / "model.onnx"


def _without_gemm(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The quantiser takes only MatMul, and GPT-2's layers are Gemms with neither transposes nor factors."""
    if node.op_type != "Gemm":
        return [node]
    product = f"{node.output[0]}/product"
    return [
        onnx.helper.make_node("MatMul", node.input[:2], [product], product),
        onnx.helper.make_node("Add", [product, node.input[2]], node.output, node.name),
    ]


MODELS: Mapping[str, Model] = {
    "smollm": Model("SmolLM2", SMOLLM, partial(_from_builder, "fp32"), shares_buffers=True),
    "smollm-4bit": Model("SmolLM2, 4-bit", SMOLLM, partial(_from_builder, "int4"), four_bits=True, shares_buffers=True),
    "smollm-spelt-out": Model("SmolLM2, spelt out", SMOLLM, partial(_spelt_out, SMOLLM)),
    "distilgpt2": Model("distilgpt2", GPT2, partial(_spelt_out, GPT2)),
    "distilgpt2-4bit": Model("distilgpt2, 4-bit", GPT2, _gpt2_in_four_bits, four_bits=True),
    "whisper": Model("whisper-tiny", WHISPER, partial(decoders.onnx_file, WHISPER, decoders.TRANSCRIPTION, MERGED)),
}


def weight_bytes(source: Path) -> int:
    """Return the stored size of the products' weights. Of a table, such as an embedding, a step reads one row."""
    graph = onnx.load(source, load_external_data=False).graph
    read = set(_factors(graph))
    return sum(
        math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for tensor in graph.initializer
        if tensor.name in read
    )


def _factors(graph: onnx.GraphProto) -> Iterator[str]:
    transposed = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Transpose"}
    for node in graph.node:
        if node.op_type in ("MatMul", "Gemm", "MatMulNBits", "Conv"):
            yield from (transposed.get(name, name) for name in node.input)
        elif node.op_type == "If":  # a merged decoder's steps take this branch
            yield from _factors(onnx.helper.get_node_attr_value(node, "then_branch"))


def cache_bytes(source: Path, tokens: int) -> int:
    """Return the size of the float32 caches with this many tokens in them."""
    config, graph = decoders.settings(source), onnx.load(source, load_external_data=False).graph
    total = 0
    for tensor in graph.input:
        if tensor.name.startswith("past_key_values"):
            _, heads, _, size = (axis.dim_value for axis in tensor.type.tensor_type.shape.dim)
            length = config["max_source_positions"] if ".encoder." in tensor.name else tokens
            total += 4 * heads * length * (size or config["head_size"])
    return total
