"""Ties a table of embeddings to the product's weights that have the same bits, so that they are stored once.

Exporters write a tied table twice, or derive one form from the other. No task changes, only where its constants lie.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from luthier.graph.nodes import Graph, Node, Transposed, Value
from luthier.graph.pool import ArrayPool
from luthier.ir.evaluate import Array

# The inputs that hold the weights, by operator.
LOOKUPS = {"gather": slice(0, 1), "nbit_gather": slice(1, None)}
_PRODUCTS = {"matmul": slice(1, 2), "nbit_matmul": slice(1, None)}

_FEWEST_TIED = 4096  # elements
_ROWS_AT_ONCE = 64  # so that a transposed comparison stays in cache


def tie_tables(graph: Graph) -> Graph:
    products = [node.inputs[_PRODUCTS[node.operator]] for node in graph.nodes if node.operator in _PRODUCTS]

    def tied(node: Node) -> Node:
        if node.operator not in LOOKUPS or not _is_learned(table := node.inputs[LOOKUPS[node.operator]]):
            return node
        for weights in products if table not in products else ():
            parts = [_as_view(part, weight, graph.pool) for part, weight in zip(table, weights, strict=False)]
            if len(table) == len(weights) and all(parts):
                views = dict(zip(table, parts, strict=True))
                return replace(node, inputs=tuple(views.get(value) or value for value in node.inputs))
        return node

    return replace(graph, nodes=tuple(map(tied, graph.nodes)))


def _is_learned(table: Sequence[Value]) -> bool:
    """Whether it cannot equal other weights by chance, as a small table or a placeholder with equal rows can."""
    if (rows := table[0].constant) is None or rows.ndim != 2 or rows.size < _FEWEST_TIED:
        return False
    return any((rows[0] != row).any() for row in rows)


def _as_view(table: Value, weight: Value, pool: ArrayPool) -> Value | None:
    """Return the table as the weight or its transpose, or None if it is neither."""
    own, other = table.constant, weight.constant
    if own is None or other is None or table.dtype != weight.dtype or own.shape not in (other.shape, other.shape[::-1]):
        return None
    seen = other if own.shape == other.shape else other.T
    # The pool remembers the answer for the model's other shapes.
    if pool.get(("tied", pool.key(own), pool.key(other)), lambda: other if _same_bits(own, seen) else own) is not other:
        return None
    return weight if seen is other else Transposed(table.name, table.shape, table.dtype, seen, source=weight)


def _same_bits(first: Array, second: Array) -> bool:
    one, other = (array.view(f"u{array.itemsize}") for array in (first, second))
    parts = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(one), _ROWS_AT_ONCE))
    return all(np.array_equal(one[rows], other[rows]) for rows in parts)
