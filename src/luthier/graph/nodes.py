"""The graph: nodes with one result each, in an order in which they can run."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

from numpy.typing import NDArray

from luthier.graph.operators import OPERATORS
from luthier.graph.operators.registry import Kind
from luthier.graph.pool import ArrayPool
from luthier.ir.extents import Requirement, at_sizes, most
from luthier.ir.index import Index, Size
from luthier.ir.tensors import Shape
from luthier.ir.types import UINT64, DType


@dataclass(frozen=True, eq=False)
class Formula:
    """The inputs and the definition of a "generate" node."""

    sources: tuple["Value", ...]
    definition: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    shape: Shape
    dtype: DType
    constant: NDArray[Any] | None = None  # a parameter: generated code never depends on what it holds
    formula: Formula | None = None  # of a constant that is not stored, but made at open

    @property
    def is_fixed(self) -> bool:
        """Whether it is the same in every run."""
        return self.constant is not None or self.formula is not None

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes


# An input that every graph has, and that the runtime feeds: the context's seed, and how many runs it has completed.
STREAM = Value("random stream", (2,), UINT64)


@dataclass(frozen=True, eq=False)
class Transposed(Value):
    """A constant matrix that is not stored, but lies in its source's memory."""

    source: Value = field(kw_only=True)


@dataclass(frozen=True, eq=False)
class Node:
    name: str  # in the user's model
    operator: str
    inputs: tuple[Value, ...]
    attributes: Mapping[str, Any]
    output: Value
    bodies: tuple["Graph", ...] = ()  # of a branch or a loop

    @property
    def kind(self) -> Kind:
        return "control" if self.bodies or self.operator == "result" else OPERATORS[self.operator].kind

    @property
    def sums_channels(self) -> bool:
        """Whether it gives a sum or a mean of floats for each of several pixels, as an image of one channel."""
        is_sum = self.operator in ("reduce_sum", "reduce_mean") and self.inputs[0].dtype.is_float
        is_by_pixel = is_sum and self.attributes["keep"] and self.attributes["axes"] == (1,)
        return is_by_pixel and prod(self.output.shape[2:]) != 1


@dataclass(frozen=True)
class State:
    """An output that stays in the context as the next run's input. All graphs of a model have the same states."""

    input: str
    output: str
    capacity: Shape  # the largest shape, whose strides it always has
    growing: tuple[int, ...] = ()  # the axes that a run may change, which are 0 after a reset


@dataclass(frozen=True)
class Side:
    """The runs in which a switch, an input of one boolean, has this value."""

    switch: str
    value: bool
    ignored: tuple[str, ...]  # inputs that only the other side reads. They are empty here, and may have any shape
    exclusive: tuple[str, ...] = ()  # inputs that only this side reads


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Value, ...]
    outputs: Mapping[str, Value]  # by the model's names. One may be an input, a constant or another output
    nodes: tuple[Node, ...]
    folded_inputs: tuple[str, ...] = ()  # inputs of the model that became constants
    unfused: tuple[str, ...] = ()  # names of the quantised products that run on wider numbers
    pool: ArrayPool = field(default_factory=ArrayPool)  # of its constants, shared with the model's other shapes
    requirements: tuple[Requirement, ...] = ()
    # Every size of the whole model, by number, with the value that this size class is scheduled and tuned for.
    usual: Mapping[Size, int] = field(default_factory=dict)
    class_limit: Index | None = None  # where it is negative, a run takes a later size class
    side: Side | None = None  # the runs that it serves, if not all
    states: tuple[State, ...] = ()  # they are the last of the inputs and of the outputs, in this order
    sums: Mapping[Size, int] = field(default_factory=dict)  # inputs' sizes that must equal a sum of others

    @property
    def ignored(self) -> tuple[str, ...]:
        return self.side.ignored if self.side else ()

    @property
    def fed_inputs(self) -> tuple[Value, ...]:
        """The inputs that the caller gives."""
        return self.inputs[: len(self.inputs) - len(self.states)]

    @property
    def state_values(self) -> list[tuple[Value, Value]]:
        """Each state's input and output."""
        inputs = self.inputs[len(self.fed_inputs) :]
        return [(old, self.outputs[state.output]) for old, state in zip(inputs, self.states, strict=True)]

    @property
    def appended(self) -> dict[Value, Value]:
        """The states' outputs that are their own inputs with rows appended, by those inputs."""
        firsts: dict[Value, Value] = {}
        for node in self.nodes:
            if node.operator == "concat":
                firsts[node.output] = firsts.get(node.inputs[0], node.inputs[0])
        return {old: new for old, new in self.state_values if firsts.get(new) is old}

    @property
    def overwritten(self) -> set[Value]:
        """The states' inputs that become their own outputs by having rows written, and that nothing else needs."""
        uses = self.uses()
        caches = {node.output: node.inputs[0] for node in self.nodes if node.operator == "write_rows"}
        return {old for old, new in self.state_values if caches.get(new) is old and uses[old] == 1}

    def nested(self, runs: int = 1) -> Iterator[tuple["Graph", int]]:
        """Yield this graph and every body within it, each with how often it runs, as far as that is known."""
        yield self, runs
        for node in self.nodes:
            for body in node.bodies:
                yield from body.nested(runs * max(1, self._usual(node.attributes.get("most", 1))))

    def _usual(self, extent: int) -> int:
        return int(at_sizes(extent, self.usual)) if self.usual else most(extent)

    def uses(self) -> Counter[Value]:
        """Return how often each value is a node's input or the graph's output."""
        return Counter([*(value for node in self.nodes for value in node.inputs), *self.outputs.values()])

    def consumers(self) -> dict[Value, list[Node]]:
        found: dict[Value, list[Node]] = {value: [] for value in self.inputs}
        for node in self.nodes:
            found[node.output] = []
            for value in dict.fromkeys(node.inputs):
                found.setdefault(value, []).append(node)
        return found
