"""Merges consecutive reshapes and transposes, and drops what changes nothing."""

from luthier.graph.nodes import Node, Value
from luthier.graph.passes.rewriting import Rewriter


def merge_views(graph: Rewriter, node: Node) -> Value | None:
    source, shape = node.inputs[0], node.output.shape
    match node.operator:
        case "reshape":
            return _unflattened_product(graph, source, node) or _reshape(graph, source, node)
        case "transpose":
            order = node.attributes["order"]
            if earlier := graph.producer(source, "transpose"):
                source, order = earlier.inputs[0], tuple(earlier.attributes["order"][axis] for axis in order)
            moving = [axis for axis in order if source.shape[axis] != 1]
            if moving == sorted(moving):
                return _reshape(graph, source, node)
            return None if earlier is None else graph.reapply(node, source, order=order)
        case "slice":
            unchanged = shape == source.shape and min(node.attributes["steps"], default=1) > 0
        case "copy" | "expand" | "pad" | "concat":
            unchanged = shape == source.shape
        case "cast":
            unchanged = node.output.dtype == source.dtype
        case _:
            unchanged = False
    return source if unchanged else None


def _unflattened_product(graph: Rewriter, source: Value, node: Node) -> Value | None:
    """Drop the reshapes that make a matrix for Gemm and undo that, since they part a product from its epilogue."""
    addition = graph.private_producer(source, "add")
    if len(node.output.shape) < 3 or (addition and len(addition.inputs[1].shape) != 1):
        return None
    product = graph.private_producer(addition.inputs[0] if addition else source, "matmul")
    if product is None or product.output.shape != source.shape or {len(x.shape) for x in product.inputs} != {2}:
        return None
    flattening, (*leading, columns) = graph.producer(product.inputs[0], "reshape"), node.output.shape
    if flattening is None or columns != source.shape[1] or not product.inputs[1].is_fixed:
        return None
    rows, shape = flattening.inputs[0], (*leading, flattening.output.shape[1])
    rows = rows if rows.shape == shape else graph.reapply(flattening, rows, shape=shape)
    result = graph.reapply(product, rows, product.inputs[1])
    return graph.reapply(addition, result, addition.inputs[1]) if addition else result


def _reshape(graph: Rewriter, source: Value, node: Node) -> Value | None:
    if earlier := graph.producer(source, "reshape"):
        source = earlier.inputs[0]
    if source.shape == node.output.shape:
        return source
    if earlier is None and node.operator == "reshape":
        return None
    return graph.apply("reshape", source, name=node.name, shape=node.output.shape)
