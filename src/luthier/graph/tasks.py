"""A task is what one kernel computes, stripped of names and of weights' values, so that repeats are one task."""

import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce
from math import prod
from typing import Any

from luthier.graph.nodes import Node, Value
from luthier.graph.operators import OPERATORS
from luthier.graph.operators.registry import Kind
from luthier.graph.sparsity import where_zeros_count
from luthier.ir.extents import Varying, at_sizes, larger
from luthier.ir.index import Size
from luthier.ir.tensors import Shape, Tensor, placeholder, stages
from luthier.ir.types import BY_NAME, DType


@dataclass(frozen=True)
class TaskInput:
    shape: Shape
    dtype: DType
    constant: bool = False
    rectified: bool = False  # see graph/sparsity.py. Records omit it


@dataclass(frozen=True)
class Step:
    operator: str
    inputs: tuple[int, ...]  # numbers count the task's inputs, then the results of its steps
    attributes: Mapping[str, Any]

    @property
    def kind(self) -> Kind:
        return OPERATORS[self.operator].kind


@dataclass(frozen=True, eq=False)
class Task:
    """What one kernel computes: the types of its inputs and a list of operators. Tuning works on tasks."""

    inputs: tuple[TaskInput, ...]
    steps: tuple[Step, ...]  # the last gives the result
    # Its convolution needs plain sums: see graph/sensitivity.py. Times do not depend on it, so records omit it.
    is_sensitive: bool = False

    @cached_property
    def signature(self) -> str:
        """Canonical JSON. Records store it, so its form must not change."""
        inputs = [[operand.dtype.name, operand.shape, operand.constant] for operand in self.inputs]
        steps = [[step.operator, step.inputs, dict(step.attributes)] for step in self.steps]
        return json.dumps({"inputs": inputs, "steps": steps}, sort_keys=True, separators=(",", ":"), default=_spelt)

    @staticmethod
    def from_signature(signature: str) -> "Task":
        parsed = json.loads(signature)
        inputs = (TaskInput(tuple(shape), BY_NAME[dtype], constant) for dtype, shape, constant in parsed["inputs"])
        steps = (
            Step(name, tuple(sources), {key: _tuples(value) for key, value in attributes.items()})
            for name, sources, attributes in parsed["steps"]
        )
        return Task(tuple(inputs), tuple(steps))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Task) and self._identity == other._identity

    @cached_property
    def _identity(self) -> tuple[object, ...]:
        return self.signature, self.is_sensitive, *(operand.rectified for operand in self.inputs)

    def __hash__(self) -> int:
        return hash(self.signature)

    def __reduce__(self) -> tuple[Any, ...]:
        return Task, (self.inputs, self.steps, self.is_sensitive)

    def at(self, sizes: Mapping[Size, int]) -> "Task":
        """Return the task at these sizes, where it is like any other task of fixed shapes."""
        if not sizes:
            return self
        inputs = (replace(operand, shape=at_sizes(operand.shape, sizes)) for operand in self.inputs)
        steps = (replace(step, attributes=at_sizes(step.attributes, sizes)) for step in self.steps)
        fixed = Task(tuple(inputs), tuple(steps), self.is_sensitive)
        return self if fixed == self else fixed

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """The definition: a tensor for each input, then for each step."""
        return _define(self)

    @property
    def input_tensors(self) -> tuple[Tensor, ...]:
        return self.tensors[: len(self.inputs)]

    @property
    def output(self) -> Tensor:
        return self.tensors[-1]

    def is_rectified(self, number: int) -> bool:
        """Whether a ReLU made this input or step's result."""
        if number < len(self.inputs):
            return self.inputs[number].rectified
        step = self.steps[number - len(self.inputs)]
        return step.operator == "relu" or (step.operator == "clip" and self.is_rectified(step.inputs[1]))

    @property
    def is_conversion(self) -> bool:
        """Whether the task only changes a tensor's layout. See `conversion_task`."""
        return len(self.steps) == 1 and self.steps[0].operator == "copy"

    @cached_property
    def reduction_length(self) -> int:
        """The most terms that a stage combines."""
        return max((prod(stage.reduction_shape) for stage in stages(self.output)), default=1)

    @cached_property
    def flops(self) -> int:
        """The operation count: two for each term of a sum, or without a sum one for each term or element."""
        if (first := self.steps[0]).operator == "conv_transpose":  # its sum also has terms that fall between taps
            source, weight = (self.tensors[number] for number in first.inputs[:2])
            return 2 * source.size * prod(weight.shape[1:])
        every = stages(self.output)
        sums = sum(2 * stage.size * prod(stage.reduction_shape) for stage in every if stage.reducer == "add")
        return sums or reduce(larger, (stage.size * prod(stage.reduction_shape) for stage in every), 0)

    @cached_property
    def summary(self) -> str:
        """A short description, such as "conv3x3/2+add+relu 1x64x56x56 -> 1x128x28x28".

        After a convolution's window, "/2" is its stride, "d2" its dilation and "g2" its groups.
        """
        names = []
        for step in self.steps:
            name = step.operator
            if name in ("conv", "conv_transpose"):
                name = _convolution_text(step, self.tensors[step.inputs[1]].shape)
            names.append(name)
        shown = "+".join(names if len(names) <= 9 else [*names[:7], "...", names[-1]])
        return f"{shown} {_text(self.source_shape)} -> {_text(self.output.shape)}"

    @property
    def source_shape(self) -> Shape:
        """The shape of the first input that is not a constant."""
        return next((operand.shape for operand in self.inputs if not operand.constant), ())


@cache
def _define(task: Task) -> tuple[Tensor, ...]:
    """Return the task's tensors. They compare by identity, so equal tasks share them and can share cached results."""
    tensors = [
        placeholder(f"input{number}", operand.shape, operand.dtype) for number, operand in enumerate(task.inputs)
    ]
    for step in task.steps:
        tensors.append(OPERATORS[step.operator].define(*(tensors[n] for n in step.inputs), **step.attributes))
    return tuple(tensors)


def _tuples(value: Any) -> Any:
    return tuple(_tuples(item) for item in value) if isinstance(value, list) else value


def _spelt(extent: Varying) -> list[Any]:
    return [repr(extent), sorted((size.number, size.name, size.low, size.high) for size in extent.index.sizes)]


def _text(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _convolution_text(step: Step, weight: Shape) -> str:
    attributes = step.attributes
    marks = {"/": max(attributes["strides"]), "d": max(attributes["dilations"]), "g": attributes["groups"]}
    name = step.operator
    if name == "conv" and weight[1] == 1 < attributes["groups"]:
        name = "depthwise"
        del marks["g"]
    return name + _text(weight[2:]) + "".join(f"{mark}{number}" for mark, number in marks.items() if number > 1)


def conversion_task(shape: Shape, dtype: DType) -> Task:
    """Return the task that changes a tensor's layout. The two layouts are knobs of its schedule."""
    return Task((TaskInput(shape, dtype),), (Step("copy", (0,), {}),))


@dataclass(frozen=True, eq=False)
class Group:
    """Fused nodes that run as one kernel: one occurrence of a task in a graph."""

    nodes: tuple[Node, ...]
    task: Task  # at the graph's usual sizes. This is what is scheduled, tuned and recorded
    inputs: tuple[Value, ...]
    ranged: Task  # for all sizes. This is what is lowered

    @property
    def name(self) -> str:
        return self.nodes[0].name

    @property
    def output(self) -> Value:
        return self.nodes[-1].output

    def rectified_like(self, twin: Task) -> "Group":
        if self.task.inputs == twin.inputs:
            return self

        def marked(task: Task) -> Task:
            inputs = (replace(own, rectified=x.rectified) for own, x in zip(task.inputs, twin.inputs, strict=True))
            return replace(task, inputs=tuple(inputs))

        task = marked(self.task)
        return replace(self, task=task, ranged=task if self.ranged is self.task else marked(self.ranged))

    @staticmethod
    def of(
        nodes: Sequence[Node],
        sensitive: Container[Value] = (),
        usual: Mapping[Size, int] | None = None,
        rectified: Container[Value] = (),
    ) -> "Group":
        results = [node.output for node in nodes]
        inputs = tuple(dict.fromkeys(value for node in nodes for value in node.inputs if value not in results))
        numbers = {value: number for number, value in enumerate((*inputs, *results))}
        steps = (Step(node.operator, tuple(numbers[value] for value in node.inputs), node.attributes) for node in nodes)
        counted = set(map(where_zeros_count, nodes))
        described = (TaskInput(x.shape, x.dtype, x.is_fixed, x in counted and x in rectified) for x in inputs)
        is_sensitive = nodes[0].operator == "conv" and nodes[0].output in sensitive
        ranged = Task(tuple(described), tuple(steps), is_sensitive)
        return Group(tuple(nodes), ranged.at(usual or {}), inputs, ranged)
