"""Turns products between dequantised tensors into integer ones, with requantisation as their element-wise tail."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from luthier.graph.nodes import Graph, Node, Value
from luthier.graph.operators.products import PRODUCTS
from luthier.graph.passes.quantisation.averages import average_bytes
from luthier.graph.passes.quantisation.moving import dequantise_apart, keep_narrow, unify_sign
from luthier.graph.passes.quantisation.nbit import keep_packed
from luthier.graph.passes.quantisation.products import integer_product
from luthier.graph.passes.quantisation.scaling import fold_scaling
from luthier.graph.passes.quantisation.weights import share_transposed, widen_late, widens_weights
from luthier.graph.passes.rewriting import Rewriter, Rule, rewrite
from luthier.graph.passes.rows import keep_rows
from luthier.graph.passes.views import merge_views
from luthier.ir.types import INT8, UINT8

__all__ = ["dequantise_apart", "fuse_quantised"]


def fuse_quantised(graph: Graph, signed: bool = False) -> Graph:
    """Run the passes on bytes and narrow weights. Activations become int8 if `signed`, and otherwise uint8."""
    inner = [name for node in graph.nodes for body in node.bodies for name in body.unfused]
    is_quantised = any(node.operator in ("quantise", "dequantise") for node in graph.nodes)
    if not is_quantised and not any(widens_weights(node) or node.operator == "nbit_dequantise" for node in graph.nodes):
        return replace(graph, unfused=tuple(dict.fromkeys(inner)))
    activations = INT8 if signed else UINT8
    integer_rules: tuple[Rule, ...] = (
        partial(unify_sign, activations),
        keep_narrow,
        partial(integer_product, activations),
        average_bytes,
        keep_rows,
        merge_views,
        fold_scaling,
    )
    for rule in (keep_packed, share_transposed, *integer_rules * is_quantised, widen_late):
        graph = rewrite(graph, rule)
    return replace(rewrite(graph, _fold_constants), unfused=tuple(dict.fromkeys([*_unfused(graph), *inner])))


def _unfused(graph: Graph) -> Iterator[str]:
    """Yield the names of the products that still read dequantised values, directly or through views."""
    dequantised: set[Value] = set()
    for node in graph.nodes:
        reads = not dequantised.isdisjoint(node.inputs)
        if node.operator == "dequantise" or (reads and (node.kind in ("view", "concat") or node.operator == "cast")):
            dequantised.add(node.output)
        elif reads and node.operator in PRODUCTS:
            yield node.name


def _fold_constants(graph: Rewriter, node: Node) -> Value | None:
    """Fold nodes on constants. This widens the weights that no product or look-up took."""
    is_constant = node.kind != "control" and not node.output.formula and all(value.is_fixed for value in node.inputs)
    return graph.reapply(node, *node.inputs) if is_constant else None
