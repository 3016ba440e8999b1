"""Small models that stand for those which the pages name."""

import numpy as np

from tests.frontend.models import Case, Net
from tests.graph.quantised_models import conv
from tests.sizes.decoders import merged_decoder, rename

IMAGE = (1, 3, 224, 224)
IMAGE_AXES = ("batch", "channels", "height", "width")


def image_model(seed=0, dims=()):
    """It takes the input that the pages use, and has few kernels, since each one is built many times."""
    net = Net(seed=seed)
    net.inputs["x"] = net.normal(*IMAGE)
    net.Relu(conv(net, "x", 3, 16, 4, 4, strides=[8, 8], pads=[0] * 4))
    declared = [name if name in dims else extent for name, extent in zip(IMAGE_AXES, IMAGE, strict=True)]
    return net.case(declared={"x": declared})


def encoder_model():
    """It takes BERT's inputs."""
    net = Net()
    net.inputs = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), np.ones((1, 4), np.int64))
    ids = net.Mul(net.Add("input_ids", "token_type_ids"), "attention_mask")
    net.Gather(net.normal(8000, 4), ids)
    return net.case(declared={name: ["batch_size", "sequence_length"] for name in net.inputs})


def decoder_model():
    """Its logits come from the mean of all the tokens so far."""
    net = Net()
    ones, past = np.ones((1, 1), np.int64), "past_key_values.0.key"
    net.inputs = {"input_ids": ones, "attention_mask": ones, past: net.normal(1, 1, 8)}
    net.Concat(past, net.Gather(net.normal(8, 8), "input_ids"), axis=1)
    net.nodes[-1].output[0] = keys = "present.0.key"
    net.ReduceMean(net.Mul(keys, net.Unsqueeze(net.Cast("attention_mask", to=1), [2])), axes=[1])
    net.nodes[-1].output[0] = "logits"
    lengths = {"input_ids": ["sequence_length"], "attention_mask": ["total_sequence_length"]}
    lengths[past] = ["past_sequence_length", 8]
    return net.case("logits", keys, declared={name: ["batch_size", *axes] for name, axes in lengths.items()})


def merged_model():
    """With Optimum's names for its dimensions."""
    model, _ = merged_decoder()
    rename(model.graph, {"cross": "past_cross", "flag": "use_cache_branch"})
    lengths = {"n": "decoder", "past": "past_decoder", "frames": "encoder"}
    for dim in (dim for info in model.graph.input for dim in info.type.tensor_type.shape.dim if dim.dim_param):
        dim.dim_param = "batch_size" if dim.dim_param == "b" else f"{lengths[dim.dim_param]}_sequence_length"
    return Case(model)


def model_with_dims(dims):
    net = Net()
    return net.case(net.Relu(net.input(*[2] * len(dims))), declared={"x0": list(dims)})


def model_with_inputs(shapes):
    net = Net()
    net.inputs = {name: net.normal(*shape) for name, shape in shapes.items()}
    return net.case(*map(net.Relu, shapes))
