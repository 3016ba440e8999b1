"""Recognises a softmax that was exported as exp(x - max(x)) over its sum, and the logarithm of one."""

from luthier.graph.nodes import Node, Value
from luthier.graph.passes.rewriting import Rewriter


def recognise_softmax(graph: Rewriter, node: Node) -> Value | None:
    if node.operator == "divide":
        operator, power = "softmax", graph.producer(node.inputs[0], "exp")
        total = graph.producer(node.inputs[1], "reduce_sum")
    elif node.operator == "subtract" and (logarithm := graph.producer(node.inputs[1], "log")):
        operator, total = "log_softmax", graph.producer(logarithm.inputs[0], "reduce_sum")
        power = graph.producer(total.inputs[0], "exp") if total else None
        if power is None or power.inputs != node.inputs[:1]:
            return None
    else:
        return None
    if power is None or total is None or total.inputs != (power.output,):
        return None
    if len(total.attributes["axes"]) != 1 or not total.attributes["keep"]:
        return None
    x = power.inputs[0]
    if difference := graph.producer(x, "subtract"):
        peak = graph.producer(difference.inputs[1], "reduce_max")
        if peak is not None and peak.inputs == difference.inputs[:1] and peak.attributes == total.attributes:
            x = difference.inputs[0]
    return graph.apply(operator, x, name=node.name, axis=total.attributes["axes"][0])
