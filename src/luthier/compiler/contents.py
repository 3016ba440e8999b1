"""What the plans of one program share: weights, their packings, and kernels."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from luthier.graph.nodes import Graph, Value
from luthier.ir.evaluate import Array
from luthier.ir.loops import Buffer, Function
from luthier.runtime.program import Address, Call, Packing
from luthier.schedules.kernel import Kernel


class Contents:
    def __init__(self) -> None:
        self.weights: list[Array] = []
        self.packings: list[Packing] = []
        self.kernels: dict[Kernel, None] = {}
        self._numbers: dict[Value, int] = {}
        self._namesakes: dict[tuple[object, ...], list[int]] = {}
        self._occurrences: Counter[tuple[object, ...]] = Counter()
        self._packed: dict[tuple[str, tuple[Address | None, ...]], Address] = {}

    def weight(self, value: Value, graph: Graph) -> int:
        """The graphs of several shapes each have their own copy of a weight, and it is stored once.

        Copies are paired by name, so that two weights of one graph never merge because they happen to be equal.
        """
        if value not in self._numbers:
            array, form = np.asarray(value.constant, order="C"), (value.name, value.shape, value.dtype)
            self._occurrences[graph, form] += 1
            namesakes = self._namesakes.setdefault((form, self._occurrences[graph, form]), [])
            number = next((each for each in namesakes if _same_bits(self.weights[each], array)), len(self.weights))
            if number == len(self.weights):
                namesakes.append(number)
                self.weights.append(array)
            self._numbers[value] = number
        return self._numbers[value]

    def pack(self, symbol: str, function: Function, packed: Buffer, addresses: Mapping[Buffer, Address]) -> Address:
        key = (symbol, tuple(addresses.get(buffer) for buffer in function.parameters))
        if key not in self._packed:
            self._packed[key] = own = Address("packed", len(self.packings))
            arguments = tuple(addresses.get(buffer, own) for buffer in function.parameters)
            self.packings.append(Packing(packed.bytes, (Call(symbol, function.items, arguments),)))
        return self._packed[key]


def _same_bits(first: Array, second: Array) -> bool:
    return np.array_equal(first.reshape(-1).view(np.uint8), second.reshape(-1).view(np.uint8))
