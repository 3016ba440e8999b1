"""Takes a batch through a network's first layers a few images at a time, so that their tensors stay in cache.

Later layers have small tensors and large weights, and keep the whole batch, which reads those weights once.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from luthier.graph.builder import GraphBuilder, constant
from luthier.graph.control import Body, loop
from luthier.graph.nodes import Graph, Node, Value
from luthier.graph.passes.rewriting import Rewriter
from luthier.ir.extents import at_sizes, varies
from luthier.ir.types import INT64

_CACHED_BYTES = 4 << 20  # a tensor that is still in the last cache when the next layer reads it
_WEIGHT_COST = 3  # of a byte of weights, against one of a tensor: Winograd's are several times as large
_MOST_PIECES = 32


def split_batch(graph: Graph) -> Graph:
    leading = list(_leading_nodes(graph))
    largest = max((at_sizes(node.output.bytes, graph.usual) for node in leading), default=0)
    if largest <= 2 * _CACHED_BYTES:
        return graph
    images = leading[0].output.shape[0]
    if varies(images):
        pieces = at_sizes(images, graph.usual)
    else:
        counts = [count for count in range(1, _MOST_PIECES + 1) if images % count == 0]
        pieces = next((count for count in counts if largest <= count * _CACHED_BYTES), counts[-1])
    if pieces == 1 or not (early := leading[: _best_cut(graph, leading, pieces)]):
        return graph

    rewriter = Rewriter(graph)
    if varies(images):
        _one_at_a_time(rewriter, early, graph)
    else:
        _in_pieces(rewriter, early, pieces)
    for node in graph.nodes[len(early) :]:
        rewriter.add(node)
    return replace(graph, nodes=rewriter.needed_by(graph.outputs))


def _has_images(value: Value, node: Node) -> bool:
    return value.constant is None and len(value.shape) == len(node.output.shape) and value.shape[0] != 1


def _leading_nodes(graph: Graph) -> Iterator[Node]:
    """Yield the graph's first nodes, for as long as each image's result depends on that image alone."""
    for node in graph.nodes:
        shape = node.output.shape
        if len(shape) < 3 or shape[0] != graph.nodes[0].output.shape[0]:
            return
        shared = [value for value in node.inputs if not _has_images(value, node)]
        if node.kind == "elementwise":
            is_separate = all(len(value.shape) < len(shape) or value.shape[0] == 1 for value in shared)
        elif node.operator == "concat":
            is_separate = node.attributes["axis"] > 0 and not shared
        else:
            is_separate = node.operator in ("conv", "max_pool", "average_pool") and shared == list(node.inputs[1:])
        if not is_separate or len(shared) == len(node.inputs):
            return
        yield node


def _best_cut(graph: Graph, leading: Sequence[Node], pieces: int) -> int:
    """Return how many nodes to split. Only the last one's result may be used later, and no epilogue is cut off."""
    uses, waiting = graph.uses(), Counter[Value]()
    best = best_gain = gain = 0
    for count, node in enumerate(leading, 1):
        waiting = waiting + Counter({node.output: uses[node.output]}) - Counter(node.inputs)
        if node.kind != "elementwise":
            sizes = at_sizes((node.inputs[0].bytes, node.output.bytes), graph.usual)
            gain += sum(size for size in sizes if size > _CACHED_BYTES)
        if node.operator == "conv":
            gain -= _WEIGHT_COST * (pieces - 1) * at_sizes(node.inputs[1].bytes, graph.usual)
        is_whole = count == len(graph.nodes) or graph.nodes[count].kind != "elementwise"
        if is_whole and list(waiting) == [node.output] and gain > best_gain:
            best, best_gain = count, gain
    return best


def _in_pieces(rewriter: Rewriter, nodes: Sequence[Node], pieces: int) -> None:
    last = nodes[-1]
    images = last.output.shape[0] // pieces

    def piece(first: int, value: Value) -> Value:
        return rewriter.crop(value, (images, *value.shape[1:]), (first,), name=value.name)

    parts = [_repeated(rewriter, nodes, partial(piece, number * images)) for number in range(pieces)]
    rewriter.add(Node(last.name, "concat", tuple(parts), {"axis": 0}, last.output))


def _one_at_a_time(rewriter: Rewriter, nodes: Sequence[Node], graph: Graph) -> None:
    """Add a loop over a batch whose size varies."""
    last, body = nodes[-1], GraphBuilder(graph.pool)
    name, images, rank = last.name, last.output.shape[0], len(last.output.shape)
    number = body.apply("reshape", body.input(name, (), INT64), name=name, shape=(1,))
    result = _repeated(body, nodes, lambda value: body.apply("gather", value, number, name=value.name, axis=0))
    # A loop's results are plain, and this makes that the channels-last of the layers on both sides.
    result = body.apply("transpose", result, name=name, order=(0, *range(2, rank), 1))
    limit = rewriter.apply("plus_extents", constant(name, 0, INT64), name=name, extents=(images,))
    _, stack = loop(rewriter, name, limit, [], Body(body, [result], graph.usual), False, images)
    stack = rewriter.apply("reshape", stack, name=name, shape=(images, *result.shape[1:]))
    rewriter.add(Node(name, "transpose", (stack,), {"order": (0, rank - 1, *range(1, rank - 1))}, last.output))


def _repeated(builder: GraphBuilder, nodes: Sequence[Node], piece: Callable[[Value], Value]) -> Value:
    """Add the nodes for one piece of the batch, and return the last one's result."""
    own: dict[Value, Value] = {}
    for node in nodes:
        own |= {
            value: piece(value) for value in dict.fromkeys(node.inputs) if value not in own and _has_images(value, node)
        }
        inputs = (own.get(value, value) for value in node.inputs)
        own[node.output] = builder.apply(node.operator, *inputs, name=node.name, **node.attributes)
    return own[nodes[-1].output]
