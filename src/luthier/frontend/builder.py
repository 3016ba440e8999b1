"""The builder that converters use. It puts off the widening of narrow weights, and limits computed constants."""

from collections.abc import Mapping, Sequence
from typing import Any

from luthier.frontend.growth import Growth
from luthier.frontend.sizes.sizing import SizeTable, SizingBuilder
from luthier.graph.nodes import Node, Value
from luthier.graph.pool import ArrayPool

# These leave weights in their 8 or 16 bits, for a product or a look-up. All others are given them as float constants.
KEEP_WEIGHTS_NARROW = (
    "Conv", "Flatten", "Gather", "Gemm", "Identity", "MatMul", "Reshape", "Shape", "Squeeze", "Transpose", "Unsqueeze",
    "Attention", "ConvTranspose", "EmbedLayerNormalization", "FusedConv", "FusedGemm", "FusedMatMul", "GemmFastGelu",
    "NhwcConv", "TransposeMatMul", "Concat", "Einsum", "GRU", "LSTM", "Pad", "RNN", "Slice", "Split",
)  # fmt: skip
_LONGEST_DEFERRAL = 64  # nodes in a chain. Folding one recurs, so the library computes any that are longer


class ImportBuilder(SizingBuilder):
    def __init__(
        self, outer: "ImportBuilder | None" = None, pool: ArrayPool | None = None, table: SizeTable | None = None
    ) -> None:
        super().__init__(outer, pool, table)
        self._deferred: dict[Value, Node] = outer._deferred if outer else {}
        self._depths: dict[Value, int] = outer._depths if outer else {}  # of deferred values
        self.growth: Growth = outer.growth if outer else Growth()
        self._folded: dict[Value, Value] = {}
        self.zero_points: dict[Value | None, Value] = {}  # as int32, by the model's own

    def deferred(self, operator: str, *values: Value, name: str = "", **attributes: Any) -> Value:
        """Like `apply`, but constants are not folded until `folded` asks for it."""
        if any(value.constant is None for value in values):
            return self.apply(operator, *values, name=name, **attributes)
        self.growth.read(values)
        return self._noted(self.unfolded(operator, *values, name=name, **attributes))

    def unrounded(self, value: Value) -> Value | None:
        """Return what a deferred value was cast from, if it was."""
        node = self._deferred.get(value)
        return node.inputs[0] if node and node.operator == "cast" else None

    def folded(self, value: Value) -> Value:
        """Return a deferred value as a constant, and any other value unchanged."""
        if (node := self._deferred.get(value)) is None:
            return value
        if value not in self._folded:
            inputs = map(self.folded, node.inputs)
            self._folded[value] = self.apply(node.operator, *inputs, name=node.name, **node.attributes)
        return self._folded[value]

    def local(self, value: Value) -> Value:
        """Rebuild a deferred value inside this branch or loop, so that its products can see the quantised weights."""
        if (node := self._deferred.get(value)) is None or value in self.producers:
            return value
        return self._noted(
            self.unfolded(node.operator, *map(self.local, node.inputs), name=node.name, **node.attributes)
        )

    def _noted(self, value: Value) -> Value:
        if node := self.producers.get(value):
            depth = 1 + max((self._depths.get(operand, 0) for operand in node.inputs), default=0)
            if depth <= _LONGEST_DEFERRAL:
                self._deferred[value], self._depths[value] = node, depth
        return value

    def apply(self, operator: str, *values: Value, name: str = "", **attributes: Any) -> Value:
        self.growth.read(values)
        result = super().apply(operator, *values, name=name, **attributes)
        waiting = [value for value in values if value.constant is None]
        if waiting and all(value in self._deferred for value in waiting):
            return self._noted(result)
        return result

    def fold(
        self, name: str, operator: str, values: Sequence[Value], attributes: Mapping[str, Any], size: int
    ) -> Value:
        is_view = operator == "reshape" and values[0].constant is not None
        self.growth.check(0 if is_view else size)
        return self.growth.made(super().fold(name, operator, values, attributes, size), is_view)
