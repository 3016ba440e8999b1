"""A small merged decoder, in the form that Optimum exports, and a caller that feeds its caches back."""

import numpy as np
import onnx
from onnx import helper

from tests.sizes.harness import RangedNet

WIDTH = 8


def merged_decoder(has_encoder=True, has_bias=False):
    """Its inputs are tokens, past, flag, and either audio and cross or attention_mask. The bias is T5's."""
    net = RangedNet(b=(1, 2), n=(1, 5), past=(0, 12), **({"frames": (2, 6)} if has_encoder else {}))
    names = {"tokens": net.ranged("b", "n", WIDTH), "past": net.ranged("b", "past", WIDTH)}
    if has_encoder:
        names |= {"audio": net.ranged("b", "frames", WIDTH), "cross": net.ranged("b", "frames", WIDTH)}
    else:
        names["attention_mask"] = net.ranged("b", "total")
    names["flag"] = net.feed(np.array([True]))
    weights = [net.constant(net.normal(WIDTH, WIDTH) / 3) for _ in range(3)]
    table = net.constant(net.normal(4))

    def attend(queries, keys, is_biased):
        scores = net.MatMul(queries, net.Transpose(keys, perm=[0, 2, 1]))
        if is_biased:
            total, count = (net.Gather(net.Shape(x), 1) for x in (keys, queries))
            rows = net.Unsqueeze(net.Range(net.Sub(total, count), total, 1), [1])
            scores = net.Add(scores, net.Gather(table, net.Min(net.Abs(net.Sub(rows, net.Range(0, total, 1))), 3)))
        if not has_encoder:
            scores = net.Add(scores, net.Unsqueeze(names["attention_mask"], [1]))
        return net.MatMul(net.Softmax(scores), keys)

    def branch(has_past):
        queries, keys = (net.MatMul(names["tokens"], weight) for weight in weights[:2])
        keys = net.Concat(names["past"], keys, axis=1) if has_past else keys
        result = attend(queries, keys, has_bias)
        if not has_encoder:
            return result, keys
        cross = names["cross"] if has_past else net.MatMul(names["audio"], weights[2])
        nothing = net.constant(np.zeros((0, 1, WIDTH), np.float32))
        return attend(result, cross, False), keys, nothing if has_past else cross

    then, otherwise = net.graph(lambda: branch(True)), net.graph(lambda: branch(False))
    outputs = ["logits", "present", "present_cross"][: len(then.output)]
    net.nodes.append(helper.make_node("If", [names["flag"]], outputs, then_branch=then, else_branch=otherwise))
    model = net.model(*outputs)
    rename(model.graph, {own: name for name, own in names.items()})
    return model, net.dims


def rename(graph, names):
    for info in graph.input:
        info.name = names.get(info.name, info.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                rename(attribute.g, names)


def feeds(model, reference, lengths, dummy=0, batch=2, frames=5, seed=0):
    """Yield each run's inputs and the outputs that `reference` gives. The first has dummy caches of this length."""
    random, names = np.random.default_rng(seed), [info.name for info in model.graph.input]

    def draw(length):
        return random.standard_normal((batch, length, WIDTH)).astype(np.float32)

    inputs = {"audio": draw(frames), "past": draw(dummy), "cross": draw(dummy)}
    for number, length in enumerate(lengths):
        inputs |= {"tokens": draw(length), "flag": np.array([number > 0])}
        inputs["attention_mask"] = draw(sum(lengths[: number + 1]))[..., 0]
        fed = {name: inputs[name] for name in names}
        outputs = reference(model, fed)
        yield fed, outputs
        inputs["past"] = outputs["present"]
        if number == 0:
            inputs["cross"] = outputs.get("present_cross")
