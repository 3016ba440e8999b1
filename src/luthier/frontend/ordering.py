"""Which of a graph's nodes are needed, and in what order."""

from collections.abc import Iterator

import onnx

from luthier.errors import ModelError, quoted
from luthier.frontend.files import EXPORT_AGAIN
from luthier.frontend.wording import node_name


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the names that a node reads, including those that its subgraphs capture."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        yield from captured(graph)


def captured(graph: onnx.GraphProto) -> Iterator[str]:
    """Yield the names that a subgraph reads from the graphs around it."""
    own = {info.name for info in (*graph.input, *graph.initializer)}
    own.update(name for inner in graph.node for name in inner.output)
    read = (*(info.name for info in graph.output), *(name for inner in graph.node for name in reads(inner)))
    yield from (name for name in read if name not in own)


def needed_nodes(graph: onnx.GraphProto, model_name: str) -> list[onnx.NodeProto]:
    """Return the nodes that the outputs need, sorted topologically and otherwise in the file's order."""
    nodes = list(graph.node)
    makers: dict[str, int] = {}
    given = {info.name for info in (*graph.input, *graph.initializer)}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if makers.setdefault(name, number) != number or name in given:
                raise ModelError(f"{model_name} defines {quoted(name)} twice", EXPORT_AGAIN)
    sources = [{makers[name] for name in reads(node) if name in makers} for node in nodes]
    needed: set[int] = set()
    pending = [makers[info.name] for info in graph.output if info.name in makers]
    while pending:
        if (number := pending.pop()) not in needed:
            needed.add(number)
            pending += sources[number]

    placed: dict[int, None] = {}
    entered: set[int] = set()
    pending = sorted(needed, reverse=True)
    while pending:
        number = pending[-1]
        waiting = sorted((source for source in sources[number] if source not in placed), reverse=True)
        if not waiting:
            placed[pending.pop()] = None
        elif number in entered:
            raise ModelError(
                f"node {quoted(node_name(nodes[number]))} of {model_name} is part of a cycle", EXPORT_AGAIN
            )
        else:
            entered.add(number)
            pending += waiting
    return [nodes[number] for number in placed]
