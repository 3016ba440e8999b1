"""Recognises a softmax that was exported as exp(x - max(x)) over its sum."""

from luthier.graph.nodes import Node, Value
from luthier.graph.passes.rewriting import Rewriter


def recognise_softmax(graph: Rewriter, node: Node) -> Value | None:
    if node.operator != "divide":
        return None
    power, total = graph.producer(node.inputs[0], "exp"), graph.producer(node.inputs[1], "reduce_sum")
    if power is None or total is None or total.inputs != (power.output,):
        return None
    if len(total.attributes["axes"]) != 1 or not total.attributes["keep"]:
        return None
    x = power.inputs[0]
    if difference := graph.producer(x, "subtract"):
        peak = graph.producer(difference.inputs[1], "reduce_max")
        if peak is not None and peak.inputs == difference.inputs[:1] and peak.attributes == total.attributes:
            x = difference.inputs[0]
    return graph.apply("softmax", x, name=node.name, axis=total.attributes["axes"][0])
