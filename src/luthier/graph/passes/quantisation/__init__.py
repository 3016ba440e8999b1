"""Turns products between dequantised tensors into integer ones, with requantisation as their element-wise tail."""

from dataclasses import replace
from functools import partial

from luthier.graph.nodes import Graph, Node, Value
from luthier.graph.passes.quantisation.moving import keep_narrow, unify_sign
from luthier.graph.passes.quantisation.products import integer_product
from luthier.graph.passes.quantisation.scaling import fold_scaling
from luthier.graph.passes.rewriting import Rewriter, rewrite
from luthier.ir.types import INT8, UINT8

_PRODUCTS = ("conv", "conv_transpose", "einsum", "matmul")


def fuse_quantised(graph: Graph, signed: bool = False) -> Graph:
    """Activations become int8 if `signed`, and otherwise uint8, whichever the processor's dot product takes."""
    if not any(node.operator in ("quantise", "dequantise") for node in graph.nodes):
        return graph
    activations = INT8 if signed else UINT8
    graph = rewrite(rewrite(graph, partial(unify_sign, activations)), keep_narrow)
    graph = rewrite(rewrite(graph, partial(integer_product, activations)), fold_scaling)
    dequantised = {node.output for node in graph.nodes if node.operator == "dequantise"}
    unfused = (
        node.name for node in graph.nodes if node.operator in _PRODUCTS and dequantised.intersection(node.inputs)
    )
    return replace(rewrite(graph, _fold_constants), unfused=tuple(unfused))


def _fold_constants(graph: Rewriter, node: Node) -> Value | None:
    """The importer leaves weights quantised. Those that no integer product took become floats after all."""
    is_constant = not node.bodies and node.kind != "control" and all(each.constant is not None for each in node.inputs)
    return graph.again(node, *node.inputs) if is_constant else None
