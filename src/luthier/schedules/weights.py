"""Weights that a product of float32 keeps in 8 or 16 bits, as templates see them."""

from collections.abc import Sequence
from dataclasses import dataclass

from luthier.graph.operands import Operand
from luthier.graph.operators.products import has_narrow_weights, widened
from luthier.graph.tasks import Step, Task
from luthier.ir.expressions import Expr
from luthier.ir.index import IndexLike


@dataclass(frozen=True)
class NarrowWeights(Operand):
    """Loads as float32, less the zero point. So a template is right without knowing how its weights are stored."""

    zero: Operand | None
    axis: int  # along which the zero points vary
    scale: Operand | None  # of a convolution's bytes, for each filter or for all. Loads leave it to the epilogue

    def load(self, indices: Sequence[IndexLike]) -> Expr:
        return widened(super().load(indices), self.zero.load((indices[self.axis],)) if self.zero else None)


def narrow_steps(task: Task) -> list[Step]:
    """Return the task's products whose weights are narrower than their other side."""
    products = (step for step in task.steps if step.operator in ("conv", "matmul"))
    return [step for step in products if has_narrow_weights(*(task.tensors[n].dtype for n in step.inputs[:2]))]


def with_narrow_weights(task: Task, operands: Sequence[Operand]) -> tuple[Operand, ...]:
    """Return the task's operands, with `NarrowWeights` for those that are."""
    result = list(operands)
    for step in narrow_steps(task):
        weight, *zero = (operands[number] for number in step.inputs[1:])
        axis = 0 if step.operator == "conv" else -1 - step.attributes["transposed"]
        scale = _scale_of(task, step, operands)
        result[step.inputs[1]] = NarrowWeights(weight.buffer, weight.view, zero[0] if zero else None, axis, scale)
    return tuple(result)


def _scale_of(task: Task, product: Step, operands: Sequence[Operand]) -> Operand | None:
    """Return the constant that multiplies each filter's sums, if the product is a convolution with bytes."""
    if product.operator != "conv" or task.tensors[product.inputs[1]].dtype.bytes != 1:
        return None
    sums = len(task.inputs) + task.steps.index(product)
    for step in task.steps:
        if step.operator == "multiply" and step.inputs[0] == sums and step.inputs[1] < len(task.inputs):
            factor = task.inputs[step.inputs[1]]
            if factor.constant and factor.shape[1:] == (1, 1):
                return operands[step.inputs[1]]
    return None


def as_packed(weight: Operand, stays_narrow: bool) -> tuple[Operand, Operand | None]:
    """Return what to fill panels from: the weights, and the zero points that are still to be subtracted."""
    if stays_narrow and isinstance(weight, NarrowWeights):
        return Operand(weight.buffer, weight.view), weight.zero
    return weight, None
