"""Rewrites of a graph that keep its meaning.

They decide by structure. The one look at a learned constant's value is in `scales`, to keep a weight from overflowing.
"""

from dataclasses import replace

from luthier.graph.nodes import Graph
from luthier.graph.passes.attention import recognise_attention
from luthier.graph.passes.attention.groups import share_keys
from luthier.graph.passes.attention.halves import read_halves
from luthier.graph.passes.attention.rotary import rotate_queries, turn_by_view
from luthier.graph.passes.batches import split_batch
from luthier.graph.passes.caches import recognise_row_writes
from luthier.graph.passes.duplicates import merge_duplicates
from luthier.graph.passes.gelu import recognise_gelu
from luthier.graph.passes.group_norm import recognise_group_norm, transpose_last
from luthier.graph.passes.layer_norm import drop_expansions, recognise_layer_norm
from luthier.graph.passes.narrowing import narrow
from luthier.graph.passes.padding import fold_padding
from luthier.graph.passes.pools import pool_first
from luthier.graph.passes.quantisation import dequantise_apart, fuse_quantised
from luthier.graph.passes.residuals import recover_residuals
from luthier.graph.passes.rewriting import rewrite
from luthier.graph.passes.rows import keep_rows
from luthier.graph.passes.scales import fold_scales
from luthier.graph.passes.siblings import merge_siblings
from luthier.graph.passes.softmax import recognise_softmax
from luthier.graph.passes.tables import tie_tables
from luthier.graph.passes.transposed_convolutions import interleave_last, split_phases
from luthier.graph.passes.transposes import cancel_transposes
from luthier.graph.passes.views import merge_views

__all__ = ["simplify"]


def simplify(graph: Graph, signed: bool = False) -> Graph:
    """Run every pass, in order. `signed` says that the target multiplies activations as int8 rather than uint8."""
    nodes = (replace(node, bodies=tuple(simplify(body, signed) for body in node.bodies)) for node in graph.nodes)
    graph = rewrite(recognise_row_writes(replace(graph, nodes=tuple(nodes))), merge_views)
    graph = merge_duplicates(rewrite(graph, cancel_transposes))
    graph = rewrite(rewrite(graph, split_phases), interleave_last)
    graph = fuse_quantised(rewrite(graph, fold_padding), signed)
    # Patterns come before folding, which would take their scalars into weights.
    for rule in (
        recognise_gelu,
        recognise_layer_norm,
        recognise_group_norm,
        drop_expansions,
        recognise_softmax,
        recognise_attention,
        transpose_last,
        fold_padding,
        keep_rows,
        merge_views,
        share_keys,
        read_halves,
        rotate_queries,
        turn_by_view,
        merge_views,
    ):
        graph = rewrite(graph, rule)
    graph = rewrite(merge_duplicates(graph), fold_scales)
    graph = rewrite(rewrite(graph, dequantise_apart), pool_first)
    graph = rewrite(recover_residuals(graph), interleave_last)
    return tie_tables(split_batch(rewrite(merge_siblings(narrow(graph)), merge_views)))
