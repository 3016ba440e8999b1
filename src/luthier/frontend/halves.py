"""Computes float16 and bfloat16 operators in float32, as ONNX Runtime does on a CPU."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from onnx.defs import OpSchema

from luthier.frontend.builder import KEEP_WEIGHTS_NARROW
from luthier.frontend.calls import NodeCall
from luthier.graph.nodes import Value
from luthier.ir.types import BFLOAT16, FLOAT16, FLOAT32

_HALVES = (FLOAT16, BFLOAT16)
# These act on the type itself, or pass it on to nodes that do.
_TYPED = (
    "BitCast", "Cast", "CastLike", "DequantizeLinear", "EyeLike", "Identity", "If", "Loop", "Scan", "Shape", "Size",
    "Bernoulli", "RandomNormalLike", "RandomUniformLike", "TensorScatter",
)  # fmt: skip


class Halves:
    """Remembers each result from before its rounding. The next operator reads that, so the two can still fuse."""

    def __init__(self) -> None:
        self._wide: dict[Value, Value] = {}

    def convert(
        self, call: NodeCall, schema: OpSchema, convert: Callable[[NodeCall], Sequence[Value]]
    ) -> Sequence[Value]:
        halves = {number: x.dtype for number, x in enumerate(call.operands) if x and x.dtype in _HALVES}
        if call.operator == "Cast" and call.attributes["to"] == FLOAT32.onnx and _is_weight(call.inputs[0]):
            return [_widened_later(call, call.inputs[0])]
        # A cache that grows in its own type can grow in place.
        appends = call.operator == "Concat" and call.operands[0] in call.builder.inputs
        if not halves or call.operator in _TYPED or appends:
            return convert(call)
        types = {schema.inputs[min(number, len(schema.inputs) - 1)].type_str: dtype for number, dtype in halves.items()}
        operands = tuple(value and self._widened(call, value) for value in call.operands)
        results = list(convert(replace(call, operands=operands)))
        for number, wide in enumerate(results):
            dtype = types.get(schema.outputs[min(number, len(schema.outputs) - 1)].type_str)
            if dtype and wide.dtype == FLOAT32:
                results[number] = call.cast(wide, dtype)
                self._wide[results[number]] = wide
        return results

    def _widened(self, call: NodeCall, value: Value) -> Value:
        if value.dtype not in _HALVES:
            return value
        if call.operator in KEEP_WEIGHTS_NARROW and _is_weight(value):
            return _widened_later(call, value)
        wide = call.builder.unrounded(value) or self._wide.get(value) or call.cast(value, FLOAT32)
        if value.constant is not None:  # any other cast belongs to the branch or the loop that made it
            self._wide[value] = wide
        return wide


def _is_weight(value: Value) -> bool:
    return value.dtype in _HALVES and value.constant is not None and len(value.shape) > 1


def _widened_later(call: NodeCall, weight: Value) -> Value:
    return call.builder.deferred("cast", weight, name=weight.name, to=FLOAT32.name)
