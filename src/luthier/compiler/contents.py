"""What the plans of one program share: weights, their packings, and kernels."""

from collections.abc import Mapping, Sequence

from luthier.compiler.weights import gather_weights
from luthier.graph.nodes import Graph, Value
from luthier.ir.loops import Buffer, Function
from luthier.runtime.program import Address, Call, Packing
from luthier.schedules.kernel import Kernel


class Contents:
    def __init__(self, graphs: Sequence[Graph]) -> None:
        self.weights, self.structure, self._numbers = gather_weights(graphs)
        self.packings: list[Packing] = []
        self.kernels: dict[Kernel, None] = {}
        self._packed: dict[tuple[str, tuple[Address | None, ...]], Address] = {}

    def weight(self, value: Value) -> int:
        return self._numbers[value]

    def pack(self, symbol: str, function: Function, packed: Buffer, addresses: Mapping[Buffer, Address]) -> Address:
        key = (symbol, tuple(addresses.get(buffer) for buffer in function.parameters))
        if key not in self._packed:
            self._packed[key] = own = Address("packed", len(self.packings))
            arguments = tuple(addresses.get(buffer, own) for buffer in function.parameters)
            self.packings.append(Packing(packed.bytes, (Call(symbol, function.items, arguments),), packed.width))
        return self._packed[key]
