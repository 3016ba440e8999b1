"""One step of a usual LSTM or GRU, whole, so that a template can run its product and its gates together."""

from collections.abc import Sequence

from luthier.graph.operators.activations import sigmoid
from luthier.graph.operators.registry import operator
from luthier.ir.expressions import Expr, Unary, data_index, guarded
from luthier.ir.index import Index, Indices
from luthier.ir.tensors import Tensor, compute, reduce


def next_state(products: Sequence[Expr], inputs: Sequence[Expr], state: Sequence[Expr], bias: Expr) -> list[Expr]:
    """Return one unit's new state: its output, and an LSTM's memory. Gates are in ONNX's order."""
    *gates, new = (product + x for product, x in zip(products, inputs, strict=True))
    if len(state) == 1:
        update, reset = map(sigmoid, gates)
        return [(1 - update) * Unary("tanh", (products[-1] + bias) * reset + inputs[-1]) + update * state[0]]
    entering, leaving, staying = map(sigmoid, gates)
    memory = staying * state[1] + entering * Unary("tanh", new + bias)
    return [leaving * Unary("tanh", memory), memory]


def checked_turn(turn: Expr, steps: int) -> Index:
    return data_index(turn, steps, "a step lies outside the sequence")


@operator("anchor")
def recurrent_step(
    state: Tensor, weights: Tensor, inputs: Tensor, bias: Tensor, turn: Tensor, *, backwards: bool
) -> Tensor:
    """The state is [1 for a GRU or 2 for an LSTM, batch, size], and `inputs` are [steps, batch, gates * size].

    `bias` is added to the last gate's product. The operator is a loop's whole body: in any turn but the first, a
    kernel that has just run the turn before may take `state` to be what it gave then.
    """
    (_, batch, size), (steps, _, width) = state.shape, inputs.shape
    products = reduce(
        "products", "add", (batch, width), (size,), lambda at, over: state[0, at[0], *over] * weights[at[1], *over]
    )

    def element(at: Indices) -> Expr:
        (part, row, unit), number = at, checked_turn(turn[()], steps)
        time, columns = steps - 1 - number if backwards else number, [unit + start for start in range(0, width, size)]
        new = next_state(
            [products[row, column] for column in columns],
            [inputs[time, row, column] for column in columns],
            [state[old, row, unit] for old in range(state.shape[0])],
            bias[unit],
        )
        return guarded([part - 1], new[-1], new[0])

    return compute("recurrent_step", state.shape, element)
