"""RNN, GRU and LSTM. The inputs of all steps are multiplied at once, and a loop does the rest."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from luthier.errors import quoted
from luthier.frontend.calls import NodeCall, converts
from luthier.frontend.operators.agreement import shaped
from luthier.frontend.operators.constants import positions
from luthier.frontend.operators.iteration import Iteration, backwards, pick, repeat
from luthier.frontend.operators.quantisation import dynamically_quantised
from luthier.graph.nodes import Value
from luthier.ir.extents import most, varies
from luthier.ir.types import FLOAT32, INT64

# Each with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    "relu": ("relu", ()), "tanh": ("tanh", ()), "sigmoid": ("sigmoid", ()), "softsign": ("softsign", ()),
    "softplus": ("softplus", ()), "leakyrelu": ("leaky_relu", (0.01,)), "elu": ("elu", (1.0,)),
    "thresholdedrelu": ("thresholded_relu", (1.0,)), "hardsigmoid": ("hard_sigmoid", (0.2, 0.5)),
    "affine": ("affine", (1.0, 0.0)), "scaledtanh": ("scaled_tanh", (1.0, 1.0)),
}  # fmt: skip
_Activation = tuple[str, dict[str, float]]
_MOST_WHOLE_ROWS = 8  # of a batch. With more, arithmetic is the limit, and a plain product is as fast


def _times(call: NodeCall, x: Value, weights: Value) -> Value:
    if call.attributes.get("quantises"):  # DynamicQuantizeLSTM
        x = dynamically_quantised(call, x)
    return call.apply("matmul", x, weights, transposed=True)


@dataclass(frozen=True)
class _Cell:
    """One direction's parameters."""

    call: NodeCall
    size: int
    weights: Value  # [gates * size, size]
    bias: Value | None  # of the product with the state, where that cannot join the input's
    peepholes: Value | None
    activations: Sequence[_Activation]

    def part(self, x: Value, first: int, count: int = 1, axis: int = -1) -> Value:
        return self.call.slice(x, {axis % len(x.shape): range(first * self.size, (first + count) * self.size)})

    def product(self, state: Value, first: int, count: int, addend: Value | None) -> Value:
        weights = self.call.builder.local(self.weights)  # so that the loop's product sees how they are stored
        product = _times(self.call, state, self.part(weights, first, count, 0))
        return self.call.apply("add", product, addend) if addend else product

    def activate(self, number: int, x: Value, clipped: bool = True) -> Value:
        call, (operator, attributes) = self.call, self.activations[number]
        if clipped and (limit := call.attributes.get("clip")):
            x = call.apply("clip", x, call.constant(-limit, x.dtype), call.constant(limit, x.dtype))
        return call.apply(operator, x, **attributes)


def _rnn_step(cell: _Cell, x: Value, state: Sequence[Value]) -> list[Value]:
    return [cell.activate(0, cell.product(state[0], 0, 1, x))]


def _gru_step(cell: _Cell, x: Value, state: Sequence[Value]) -> list[Value]:
    apply, (hidden,) = cell.call.apply, state
    gates = cell.activate(0, cell.product(hidden, 0, 2, cell.part(x, 0, 2)))
    update, reset = cell.part(gates, 0), cell.part(gates, 1)
    if cell.call.attributes["linear_before_reset"]:
        total = apply("add", apply("multiply", cell.product(hidden, 2, 1, cell.bias), reset), cell.part(x, 2))
    else:
        total = cell.product(apply("multiply", reset, hidden), 2, 1, cell.part(x, 2))
    new = apply("multiply", apply("subtract", cell.call.constant(1, x.dtype), update), cell.activate(1, total))
    return [apply("add", new, apply("multiply", update, hidden))]


def _lstm_step(cell: _Cell, x: Value, state: Sequence[Value]) -> list[Value]:
    apply, (hidden, memory) = cell.call.apply, state
    totals = cell.product(hidden, 0, 4, x)

    def gate(number: int, seen: Value) -> Value:
        total = cell.part(totals, number)
        if cell.peepholes:
            total = apply("add", total, apply("multiply", cell.part(cell.peepholes, number), seen))
        return cell.activate(0, total)

    entering, is_coupled = gate(0, memory), cell.call.attributes["input_forget"]
    staying = apply("subtract", cell.call.constant(1, x.dtype), entering) if is_coupled else gate(2, memory)
    new = apply("multiply", entering, cell.activate(1, cell.part(totals, 3)))
    memory = apply("add", apply("multiply", staying, memory), new)
    return [apply("multiply", gate(1, memory), cell.activate(2, memory, clipped=False)), memory]


@dataclass(frozen=True)
class _Layer:
    gates: int
    states: int
    activations: tuple[str, ...]
    step: Callable[[_Cell, Value, Sequence[Value]], list[Value]]


_LAYERS = {
    "RNN": _Layer(1, 1, ("Tanh",), _rnn_step),
    "GRU": _Layer(3, 1, ("Sigmoid", "Tanh"), _gru_step),
    "LSTM": _Layer(4, 2, ("Sigmoid", "Tanh", "Tanh"), _lstm_step),
}


@converts(*_LAYERS)
def recurrent(call: NodeCall) -> list[Value]:
    layer, direction = _LAYERS[call.operator], call.attributes["direction"]
    if direction not in ("forward", "reverse", "bidirectional"):
        raise ValueError(f"the direction {quoted(direction)} is none of forward, reverse and bidirectional")
    reverse = (False, True) if direction == "bidirectional" else (direction == "reverse",)
    if any(len(value.shape) != 3 for value in filter(None, (*call.operands[:3], *call.operands[5:7]))):
        raise ValueError("its input, its weights and its state must have three axes each")
    if batch_first := call.attributes.get("layout"):
        swapped = (x and call.transpose(x, (1, 0, 2)) if n in (0, 5, 6) else x for n, x in enumerate(call.operands))
        call = replace(call, operands=tuple(swapped))
    call = _with_checked_shapes(call, layer, len(reverse))
    activations = _activations(call, layer, len(reverse))
    runs = [
        _one_way(call, layer, number, back, [next(activations) for _ in layer.activations])
        for number, back in enumerate(reverse)
    ]
    results = []
    for axis, values in zip((1, 0, 0), zip(*runs, strict=True), strict=False):
        parts = [call.reshape(value, (*value.shape[:axis], 1, *value.shape[axis:])) for value in values]
        joined = call.apply("concat", *parts, axis=axis)
        results.append(call.transpose(joined, (2, 0, 1, 3) if axis else (1, 0, 2)) if batch_first else joined)
    return results


def _with_checked_shapes(call: NodeCall, layer: _Layer, ways: int) -> NodeCall:
    (_, batch, width), size = call.inputs[0].shape, call.attributes.get("hidden_size", call.inputs[2].shape[2])
    rows, state = layer.gates * size, (ways, batch, size)
    shapes = ((ways, rows, width), (ways, rows, size), (ways, 2 * rows), (batch,), state, state, (ways, 3 * size))
    others = (
        x and shaped(call, x, shape, f"its input {quoted(x.name)} has the shape {list(x.shape)}, not {list(shape)}")
        for x, shape in zip(call.operands[1:], shapes, strict=False)
    )
    return replace(call, operands=(call.operands[0], *others))


def _activations(call: NodeCall, layer: _Layer, ways: int) -> Iterator[_Activation]:
    names = call.attributes.get("activations") or layer.activations * ways
    counts = (ways * len(layer.activations), 2 * len(layer.activations))  # RNN's default is for both directions
    if len(names) not in counts or any(name.lower() not in _ACTIVATIONS for name in names):
        raise ValueError(f"the activations {quoted(list(names))} are too few, too many or unknown")
    given = {key: iter(call.attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    for operator, defaults in (_ACTIVATIONS[name.lower()] for name in names):
        yield operator, {key: next(given[key], default) for key, default in zip(given, defaults, strict=False)}


def _is_usual(cell: _Cell, layer: _Layer, batch: int) -> bool:
    """Whether the layer is one that `recurrent_step` computes, and gains by that."""
    attributes, weights = cell.call.attributes, cell.weights
    if cell.peepholes or any(map(attributes.get, ("clip", "input_forget", "quantises"))):
        return False
    if weights.constant is None or weights.dtype != FLOAT32 or not weights.size:
        return False
    if varies(batch) or not 0 < batch <= _MOST_WHOLE_ROWS:
        return False
    has_defaults = [name for name, _ in cell.activations] == [name.lower() for name in layer.activations]
    return has_defaults and bool(layer.step is _lstm_step or attributes.get("linear_before_reset"))


def _whole_steps(cell: _Cell, inputs: Value, start: Sequence[Value], back: bool) -> Iteration:
    call, bias = cell.call, cell.bias or cell.call.filled((cell.size,), 0, FLOAT32)

    def step(inner: NodeCall, number: Value, state: Sequence[Value]) -> Iteration:
        new = inner.apply("recurrent_step", *state, cell.weights, inputs, bias, number, backwards=back)
        return Iteration([new], [pick(inner, new, inner.constant(0, INT64), 0)])

    state = call.apply("concat", *(call.reshape(part, (1, *part.shape)) for part in start), axis=0)
    done = repeat(call, inputs.shape[0], [state], step)
    return Iteration([pick(call, done.state[0], call.constant(n, INT64), 0) for n in range(len(start))], done.pieces)


def _one_way(call: NodeCall, layer: _Layer, way: int, back: bool, activations: Sequence[_Activation]) -> list[Value]:
    """Run one direction. Return the outputs of all steps, and then the last state."""
    x, lengths = call.inputs[0], call.optional(4)
    own = {n: pick(call, v, call.constant(way, INT64), 0) for n, v in enumerate(call.operands) if v and n not in (0, 4)}
    own |= {n: call.builder.folded(value) for n, value in own.items() if n > 2}  # only the matrices stay narrow
    (steps, batch, _), size = x.shape, own[2].shape[1]
    cell = _Cell(call, size, own[2], None, own.get(7), activations)
    inputs = _times(call, x, own[1])
    if bias := own.get(3):
        outer, inner = cell.part(bias, 0, layer.gates), cell.part(bias, layer.gates, layer.gates)
        if call.attributes.get("linear_before_reset"):
            cell, inner = replace(cell, bias=cell.part(inner, 2)), call.pad(cell.part(inner, 0, 2), (0, size))
        inputs = call.apply("add", inputs, call.apply("add", outer, inner))
    zero = call.constant(0, x.dtype)
    if lengths:
        lengths = call.apply("checked", lengths, extent=steps + 1, message="a sequence is longer than the input")
        times = call.reshape(positions(call, steps), (steps, 1, 1))
        active = call.apply("less", times, call.reshape(lengths, (batch, 1)))

    def step(inner: NodeCall, number: Value, state: Sequence[Value]) -> Iteration:
        time = inner.apply("subtract", inner.constant(steps - 1, INT64), number) if back else number
        new = layer.step(replace(cell, call=inner), pick(inner, inputs, time, 0), state)
        if lengths:
            new = [inner.apply("where", pick(inner, active, time, 0), *pair) for pair in zip(new, state, strict=True)]
        return Iteration(new, new[:1])

    start = [own.get(5 + number) or call.filled((batch, size), 0, x.dtype) for number in range(layer.states)]
    if not lengths and most(steps) > 1 and _is_usual(cell, layer, batch):
        done = _whole_steps(cell, inputs, start, back)
    else:
        done = repeat(call, steps, start, step)
    outputs = backwards(call, done.pieces[0], 0) if back else done.pieces[0]
    if not lengths:
        return [outputs, *done.state]
    has_begun = call.apply("less", call.constant(0, INT64), call.reshape(lengths, (batch, 1)))
    return [call.apply("where", active, outputs, zero), *(call.apply("where", has_begun, x, zero) for x in done.state)]
