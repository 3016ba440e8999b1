"""The GPU check's models in PyTorch, as a careful user would run them: cuDNN's fastest kernels, in a CUDA graph."""

from collections.abc import Callable
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

from benchmarks.gpu_check.streams import latencies
from benchmarks.models import Arrays


def _attention(
    query: Any, key: Any, value: Any, q_num_heads: int = 0, kv_num_heads: int = 0, is_causal: int = 0
) -> Any:
    if q_num_heads:
        heads = (x.unflatten(2, (q_num_heads, -1)).transpose(1, 2) for x in (query, key, value))
        return _attention(*heads, is_causal=is_causal).transpose(1, 2).flatten(2)
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = (x.repeat_interleave(repeats, 1) for x in (key, value))
    return functional.scaled_dot_product_attention(query, key, value, is_causal=bool(is_causal))


# Only as the check's models use them.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": torch.add,
    "Attention": _attention,
    "Clip": torch.clamp,
    "Conv": lambda x, w, b=None, strides=1, pads=(0, 0), group=1: functional.conv2d(
        x, w, b, strides, pads[:2], 1, group
    ),
    "Erf": torch.erf,
    "Flatten": lambda x: x.flatten(1),
    "Gather": lambda table, indices: functional.embedding(indices, table),
    "Gelu": functional.gelu,
    "Gemm": lambda x, w, b, transB: functional.linear(x, w, b),
    "GlobalAveragePool": lambda x: functional.adaptive_avg_pool2d(x, 1),
    "LayerNormalization": lambda x, scale, bias: functional.layer_norm(x, scale.shape, scale, bias),
    "MatMul": torch.matmul,
    "MaxPool": lambda x, kernel_shape, strides, pads=(0, 0): functional.max_pool2d(x, kernel_shape, strides, pads[:2]),
    "ReduceMean": lambda x, axes: x.mean(axes, keepdim=True),
    "Relu": torch.relu,
    "Reshape": torch.reshape,
    "Softmax": lambda x: x.softmax(-1),
    "Transpose": torch.t,
}


def _forward(model: onnx.ModelProto, device: str, dtype: torch.dtype) -> Callable[[Any], list[Any]]:
    def placed(tensor: Any) -> Any:
        # Tensor cores want the channels last.
        is_image = tensor.ndim == 4 and dtype == torch.float16
        layout = torch.channels_last if is_image else torch.preserve_format
        return tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype, memory_format=layout)

    # Shapes, axes and limits stay in Python, since a CUDA graph cannot read them back.
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    constants = {
        name: placed(torch.tensor(array)) if array.ndim and array.dtype.kind == "f" else array.tolist()
        for name, array in arrays.items()
    }

    def forward(given: Any) -> list[Any]:
        values = {**constants, model.graph.input[0].name: placed(given)}
        for node in model.graph.node:
            attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
            values[node.output[0]] = _OPERATORS[node.op_type](*(values[name] for name in node.input), **attributes)
        return [values[output.name].float() for output in model.graph.output]

    return forward


@torch.inference_mode()
def run_in_torch(model: onnx.ModelProto, inputs: Arrays, precision: str, gpu: int) -> tuple[Arrays, str]:
    """Return the outputs, and a line on their speed. As in Luthier, transfers go through pinned memory."""
    (given,), names = map(torch.from_numpy, inputs.values()), [output.name for output in model.graph.output]
    dtype = torch.float16 if precision == "f16" else torch.float32
    if not torch.cuda.is_available():
        outputs = [tensor.numpy() for tensor in _forward(model, "cpu", dtype)(given)]
        return dict(zip(names, outputs, strict=True)), "not timed: it has no GPU, so it ran on the CPU"
    torch.cuda.set_device(gpu)
    torch.backends.cudnn.benchmark = True
    # TF32 keeps 10 bits of each factor, so it is no float32.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    forward = _forward(model, "cuda", dtype)
    on_gpu, graph, stream = given.cuda(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # cuDNN tries its kernels, which it cannot do during a capture
        for _ in range(3):
            forward(on_gpu)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        results = forward(on_gpu)
    placed, stages = given.cuda(), [torch.empty(x.shape, dtype=x.dtype, pin_memory=True) for x in (given, *results)]
    first_stage, *last_stages = (stage.numpy() for stage in stages)

    def from_host() -> list[Any]:
        first_stage[...] = given.numpy()
        on_gpu.copy_(stages[0], non_blocking=True)
        graph.replay()
        for stage, result in zip(stages[1:], results, strict=True):
            stage.copy_(result, non_blocking=True)
        torch.cuda.synchronize()
        return [stage.copy() for stage in last_stages]

    def on_device() -> list[Any]:
        on_gpu.copy_(placed)
        graph.replay()
        outputs = [result.clone() for result in results]  # as Luthier's, they outlive the next run
        torch.cuda.synchronize()
        return outputs

    versions = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    return dict(zip(names, from_host(), strict=True)), f"{latencies(from_host, on_device)} ({versions})"
