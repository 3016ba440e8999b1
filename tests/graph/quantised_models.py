"""Small float models, and what ONNX Runtime's tool makes of them."""

import logging

import numpy as np
import onnx
from onnx.shape_inference import infer_shapes

from tests.frontend.models import Net, run_reference


def conv(net, x, channels, filters, *window, group=1, **attributes):
    weight = net.normal(filters, channels // group, *window)
    weight *= np.float32((2 / weight[0].size) ** 0.5)
    pads = attributes.pop("pads", [each // 2 for each in window] * 2)
    return net.Conv(x, weight, net.normal(filters) / 4, group=group, pads=pads, **attributes)


def residual(seed=0):
    """With each kind of layer that CNNs have between their convolutions."""
    net = Net(seed=seed)
    x = net.Relu(conv(net, net.input(1, 3, 22, 18), 3, 16, 3, 3))
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    inner = net.Clip(conv(net, x, 16, 16, 3, 3, group=16), 0.0, 6.0)
    x = net.Relu(net.Add(x, conv(net, inner, 16, 16, 1, 1)))
    pooled = net.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)
    padded = conv(net, net.Pad(x, [0, 0, 1, 2, 0, 0, 1, 0]), 16, 8, 3, 3, group=2, pads=[0] * 4)
    x = conv(net, net.Concat(pooled, net.LeakyRelu(padded, alpha=0.1), axis=1), 24, 16, 1, 1)
    x = net.Mul(x, net.Sigmoid(conv(net, net.GlobalAveragePool(x), 16, 16, 1, 1)))
    x = net.AveragePool(net.Mul(x, net.Sigmoid(x)), kernel_shape=[2, 2], strides=[2, 2])
    net.Gemm(net.Flatten(conv(net, x, 16, 4, 1, 1)), net.normal(40, 80) / 8, net.normal(40), transB=1)
    return net.case()


def sequence(seed=0):
    """1-D convolutions, then a product with weights."""
    net = Net(seed=seed)
    x = net.Relu(conv(net, net.input(2, 5, 37), 5, 12, 5))
    x = net.Add(x, conv(net, net.MaxPool(x, kernel_shape=[3], pads=[1, 1]), 12, 12, 3, group=3))
    net.MatMul(conv(net, x, 12, 7, 3, strides=[2]), net.normal(19, 11))
    return net.case()


def samples(case, count, seed):
    random = np.random.default_rng(seed)
    return [
        {name: random.standard_normal(x.shape, np.float32) for name, x in case.inputs.items()} for _ in range(count)
    ]


def quantise(case, path, form="QDQ", activations="QUInt8", weights="QInt8", per_channel=True, **extra):
    """`form` may also be "dynamic"."""
    from onnxruntime import quantization as tool

    class Reader(tool.CalibrationDataReader):
        feeds = iter(samples(case, 8, seed=1))

        def get_next(self):
            return next(self.feeds, None)

    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for output in model.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    options = {"per_channel": per_channel, "weight_type": tool.QuantType[weights], "extra_options": extra}
    logging.disable(logging.WARNING)  # its advice on pre-processing
    try:
        if form == "dynamic":
            tool.quantize_dynamic(infer_shapes(model), path, **options)
        else:
            options |= {"quant_format": tool.QuantFormat[form], "activation_type": tool.QuantType[activations]}
            tool.quantize_static(infer_shapes(model), path, Reader(), **options)
    finally:
        logging.disable(logging.NOTSET)
    return path


def distance(run, original, feeds):
    """The RMS difference of the first output from the float model's, over its RMS."""
    ours = np.array([next(iter(run(feed).values())) for feed in feeds], np.float64)
    exact = np.array([next(iter(run_reference(original, feed).values())) for feed in feeds], np.float64)
    return np.linalg.norm(ours - exact) / np.linalg.norm(exact)
