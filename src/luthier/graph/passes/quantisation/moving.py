"""Keeps tensors in eight bits, and of one signedness, while they are only moved about."""

from luthier.graph.builder import constant
from luthier.graph.nodes import Node, Value
from luthier.graph.operators.views import same_axis
from luthier.graph.passes.rewriting import Rewriter
from luthier.ir.extents import sizes_in
from luthier.ir.types import INT8, INT32, UINT8, DType

# These pick among their first input's elements, by position or by order.
_PICKING = ("expand", "gather", "interleave", "max_pool", "reshape", "slice", "transpose")


def is_positive(scale: Value) -> bool:
    """Whether the scale is a positive constant. ONNX allows a negative one, which reverses the order of values."""
    return scale.constant is not None and bool((scale.constant > 0).all())


def with_sign(graph: Rewriter, whole: Value, zero: Value, dtype: DType) -> tuple[Value, Value]:
    """Return quantised values and their zero point, converted to this 8-bit type."""
    if whole.dtype == dtype:
        return whole, zero
    earlier = graph.producer(whole, "change_sign")
    changed = earlier.inputs[0] if earlier else graph.apply("change_sign", whole, name=whole.name)
    return changed, _shifted_zero(graph, zero, dtype)


def _shifted_zero(graph: Rewriter, zero: Value, dtype: DType) -> Value:
    return graph.apply("add", zero, constant(zero.name, 128 if dtype == UINT8 else -128, INT32), name=zero.name)


def unify_sign(activations: DType, graph: Rewriter, node: Node) -> Value | None:
    """Make every quantisation produce `activations`, and push the sign change on until a dequantisation absorbs it."""
    source = node.inputs[0]
    if node.operator == "quantise" and node.output.dtype in {INT8, UINT8} - {activations}:
        own = graph.reapply(
            node, source, _shifted_zero(graph, node.inputs[1], activations), node.inputs[2], to=activations.name
        )
        return graph.apply("change_sign", own, name=node.name)
    changes = [graph.producer(value, "change_sign") for value in node.inputs]
    if not changes[0]:
        return None
    if node.operator == "dequantise":
        return graph.reapply(node, *with_sign(graph, source, node.inputs[1], activations), *node.inputs[2:])
    if node.operator in _PICKING or (node.operator == "concat" and all(changes)):
        moved = range(len(changes) if node.operator == "concat" else 1)
        inputs = (
            change.inputs[0] if change and number in moved else node.inputs[number]
            for number, change in enumerate(changes)
        )
        return graph.apply("change_sign", graph.reapply(node, *inputs), name=node.name)
    return None


def keep_narrow(graph: Rewriter, node: Node) -> Value | None:
    """Move dequantisation after operators that only pick elements, and quantisation before concatenation."""
    if node.operator == "quantise" and all(parameter.size == 1 for parameter in node.inputs[1:]):
        joined = graph.private_producer(node.inputs[0], "concat")
        if joined is None:
            return None
        return graph.reapply(joined, *(graph.reapply(node, part, *node.inputs[1:]) for part in joined.inputs))
    earlier = graph.producer(node.inputs[0], "dequantise")
    if earlier is None or earlier.inputs[0].shape != earlier.output.shape:
        return None
    if node.operator == "pad":
        return _padded(graph, node, earlier)
    if node.operator not in _PICKING:
        return None
    if node.operator == "max_pool" and not all(map(is_positive, earlier.inputs[2:])):
        return None
    parameters = [_rearranged(graph, node, parameter) for parameter in earlier.inputs[1:]]
    if None in parameters:
        return None
    picked = graph.reapply(node, earlier.inputs[0], *node.inputs[1:])
    return graph.unfolded("dequantise", picked, *filter(None, parameters), name=earlier.name)


def _padded(graph: Rewriter, node: Node, dequantisation: Node) -> Value | None:
    """Pad before dequantising, with the zero point in place of zeros."""
    whole, *parameters = dequantisation.inputs
    if len(node.inputs) > 1 or any(parameter.shape for parameter in parameters):
        return None
    fill = [graph.apply("cast", parameters[0], to=whole.dtype.name)] * (node.attributes["mode"] == "constant")
    return graph.reapply(dequantisation, graph.reapply(node, whole, *fill), *parameters)


def dequantise_apart(graph: Rewriter, node: Node) -> Value | None:
    """Give element-wise work its own copy of a shared dequantisation, so that it reads the bytes."""
    shared = {
        value: source
        for value in node.inputs
        if (source := graph.producer(value, "dequantise")) and graph.uses[value] > 1
    }
    if node.kind != "elementwise" or not shared:
        return None
    own = {value: graph.reapply(source, *source.inputs) for value, source in shared.items()}
    return graph.reapply(node, *(own.get(value, value) for value in node.inputs))


def _rearranged(graph: Rewriter, node: Node, parameter: Value) -> Value | None:
    """Return a scale or zero point rearranged to broadcast against the node's result, or None if it cannot be."""
    if parameter.size == 1:
        return graph.apply("reshape", parameter, shape=())
    source, result = node.inputs[0].shape, node.output.shape
    shape = (1,) * (len(source) - len(parameter.shape)) + parameter.shape
    if node.operator == "transpose":
        return graph.reapply(node, graph.apply("reshape", parameter, shape=shape))
    if node.operator == "slice" and not sizes_in(node.attributes):
        spans = zip(*(node.attributes[key] for key in ("starts", "steps", "shape")), shape, strict=True)
        starts, steps, kept = zip(*((0, 1, 1) if span[3] == 1 else span[:3] for span in spans), strict=True)
        aligned = graph.apply("reshape", parameter, shape=shape)
        return graph.reapply(node, aligned, starts=starts, steps=steps, shape=kept)
    if node.operator == "reshape" and parameter.size in shape:
        axis = same_axis(source, shape.index(parameter.size), result)
        if axis is not None:
            return graph.apply("reshape", parameter, shape=(parameter.size, *(1,) * (len(result) - axis - 1)))
    return None
