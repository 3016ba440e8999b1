"""Matrix products and determinants."""

from math import prod

from luthier.frontend.calls import NodeCall, converts
from luthier.frontend.operators.agreement import shaped
from luthier.frontend.operators.elementwise import floating
from luthier.graph.nodes import Value


def _product(call: NodeCall, left: Value, right: Value, transposed: bool) -> Value:
    """Multiply as NumPy does: a vector is a row on the left or a column on the right, and that axis is dropped."""
    if not left.shape or not right.shape:
        raise ValueError("a scalar cannot be multiplied as a matrix")
    is_row, is_column = len(left.shape) == 1, len(right.shape) == 1
    left = call.reshape(left, (1, left.size)) if is_row else left
    right = call.reshape(right, (right.size, 1)) if is_column else right
    # A language model's last layer reads its table of embeddings, which is then stored once.
    if (original := call.builder.transposed_from.get(right)) is not None:
        right, transposed = original, not transposed
    product = call.apply("matmul", left, right, transposed=transposed)
    *batch, rows, columns = product.shape
    return call.reshape(product, batch + [rows] * (not is_row) + [columns] * (not is_column))


@converts("MatMul")
def matmul(call: NodeCall) -> Value:
    return _product(call, call.inputs[0], call.inputs[1], transposed=False)


@converts("Gemm")
def gemm(call: NodeCall) -> Value:
    (left, right), bias = call.inputs[:2], call.optional(2)
    if len(right.shape) != 2 or (len(left.shape) != 2 and call.opset < 29):
        raise ValueError(f"its inputs of shapes {list(left.shape)} and {list(right.shape)} are not both matrices")

    def scaled(value: Value, factor: float) -> Value:
        return value if factor == 1 else call.cast(call.times(floating(call, value), factor), value.dtype)

    if call.attributes["transA"] and (rank := len(left.shape)) > 1:
        left = call.transpose(left, (*range(rank - 2), rank - 1, rank - 2))
    product = _product(call, left, right, bool(call.attributes["transB"]))
    product = scaled(product, call.attributes["alpha"])
    if bias is None or call.attributes["beta"] == 0:
        return product
    result = call.apply("add", product, scaled(bias, call.attributes["beta"]))
    if result.shape != product.shape:
        raise ValueError(f"a bias of shape {list(bias.shape)} does not fit a product of shape {list(product.shape)}")
    return result


@converts("Det")
def determinant(call: NodeCall) -> Value:
    (x,) = call.inputs
    message = f"its input of shape {list(x.shape)} holds no square matrices"
    if len(x.shape) < 2:
        raise ValueError(message)
    x = shaped(call, x, (*x.shape[:-1], x.shape[-2]), message)
    return call.reshape(call.apply("determinant", call.reshape(x, (prod(x.shape[:-2]), *x.shape[-2:]))), x.shape[:-2])
