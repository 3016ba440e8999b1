"""One step of an optimiser, from ai.onnx.preview.training. The model is given its gradients."""

from collections.abc import Callable
from functools import partial

import onnx

from luthier.errors import quoted
from luthier.frontend.calls import NodeCall
from luthier.frontend.declarations import declares
from luthier.graph.nodes import Value

TRAINING = "ai.onnx.preview.training"

# Takes the rate, the count of earlier steps, a gradient and a tensor's state. Gives its descent, and its new state.
Step = Callable[..., tuple[Value, ...]]


def _optimiser(operator: str, states: int) -> Callable[[Step], object]:
    schema = onnx.defs.get_schema(operator, 1, TRAINING)
    return lambda step: declares(TRAINING, operator, schema)(partial(_optimise, step, states))


def _optimise(step: Step, states: int, call: NodeCall) -> list[Value]:
    """The inputs are all the tensors, then all their gradients, and then each kind of state. So are the results."""
    count, spare = divmod(len(call.inputs) - 2, 2 + states)
    if spare or call.outputs != count * (1 + states):
        raise ValueError(f"each tensor needs {2 + states} inputs and {1 + states} outputs")
    results = []
    for number in range(count):
        x, gradient, *state = call.inputs[2 + number :: count]
        if any(value.dtype != x.dtype for value in (gradient, *state)):
            raise ValueError("a tensor, its gradient and its state must have one type")
        rate, steps = (call.cast(call.reshape(value, ()), x.dtype) for value in call.inputs[:2])
        gradient = _blend(call, call.attributes["norm_coefficient"], x, 1, gradient)
        descent, *state = step(call, rate, steps, gradient, *state)
        kept = 1 - call.attributes.get("norm_coefficient_post", 0)
        results.append((_blend(call, kept, x, -kept, descent), *state))
    return [value for kind in zip(*results, strict=True) for value in kind]


def _blend(call: NodeCall, share: float, x: Value, other_share: float, other: Value) -> Value:
    return call.apply("add", call.times(x, share), call.times(other, other_share))


def _unless_first(call: NodeCall, steps: Value, factor: Value) -> Value:
    is_later = call.apply("less", call.constant(0, steps.dtype), steps)
    return call.apply("where", is_later, factor, call.constant(1, factor.dtype))


def _adapted(call: NodeCall, rate: Value, direction: Value, squares: Value) -> Value:
    root = call.plus(call.apply("sqrt", squares), call.attributes["epsilon"])
    return call.apply("divide", call.apply("multiply", rate, direction), root)


@_optimiser("Momentum", states=1)
def _momentum(call: NodeCall, rate: Value, steps: Value, gradient: Value, velocity: Value) -> tuple[Value, ...]:
    alpha, mode = call.attributes["alpha"], call.attributes["mode"]
    if mode not in ("standard", "nesterov"):
        raise ValueError(f"its mode {quoted(mode)} is not standard or nesterov")
    beta = _unless_first(call, steps, call.constant(call.attributes["beta"], rate.dtype))
    velocity = _blend(call, alpha, velocity, 1, call.apply("multiply", beta, gradient))
    direction = velocity if mode == "standard" else _blend(call, alpha, velocity, 1, gradient)
    return call.apply("multiply", rate, direction), velocity


@_optimiser("Adagrad", states=1)
def _adagrad(call: NodeCall, rate: Value, steps: Value, gradient: Value, squares: Value) -> tuple[Value, ...]:
    decay = _blend(call, call.attributes["decay_factor"], steps, 1, call.constant(1, steps.dtype))
    squares = call.apply("add", squares, call.apply("multiply", gradient, gradient))
    return _adapted(call, call.apply("divide", rate, decay), gradient, squares), squares


@_optimiser("Adam", states=2)
def _adam(call: NodeCall, rate: Value, steps: Value, gradient: Value, mean: Value, squares: Value) -> tuple[Value, ...]:
    alpha, beta, one = call.attributes["alpha"], call.attributes["beta"], call.constant(1, rate.dtype)
    mean = _blend(call, alpha, mean, 1 - alpha, gradient)
    squares = _blend(call, beta, squares, 1 - beta, call.apply("multiply", gradient, gradient))
    # Both averages started from zero, and have only this much of their weight yet.
    powers = (call.apply("power", call.constant(decay, rate.dtype), steps) for decay in (alpha, beta))
    first, second = (call.apply("subtract", one, power) for power in powers)
    correction = _unless_first(call, steps, call.apply("divide", call.apply("sqrt", second), first))
    return _adapted(call, call.apply("multiply", rate, correction), mean, squares), mean, squares
