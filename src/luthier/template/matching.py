"""Which tasks a template is for."""

from collections.abc import Callable, Sequence

from luthier.errors import UsageError, listed, quoted
from luthier.frontend.custom import operator_key
from luthier.graph.builder import GraphBuilder
from luthier.graph.tasks import Task
from luthier.schedules.weights import narrow_steps
from luthier.te.nodes import add_nodes
from luthier.te.tensors import Constant, Tensor, definitions_of
from luthier.te.uses import USES, FormulaKey, Use, use_of

Matcher = Callable[[Task], Use | None]
# The operator of the graph that each becomes, and the attributes that templates are promised.
_BUILT_IN = {"MatMul": ("matmul", ("transposed",)), "Conv": ("conv", ("strides", "pads", "dilations", "groups"))}


def matcher(operator: str | Tensor, domain: str, inputs: Sequence[Tensor]) -> Matcher:
    find = _of_name(operator, domain, inputs) if isinstance(operator, str) else _of_formula(operator, domain, inputs)

    def match(task: Task) -> Use | None:
        is_empty = any(tensor.size == 0 for tensor in task.tensors)
        return None if is_empty or any(step.kind != "elementwise" for step in task.steps[1:]) else find(task)

    return match


def _of_name(operator: str, domain: str, inputs: Sequence[Tensor]) -> Matcher:
    if inputs:
        raise UsageError("`inputs` goes with a te formula", "leave it out: the function gets the node's inputs")
    if (key := operator_key(domain, operator)) in USES:
        return lambda task: USES[key].get(_key_of(task))
    if key[0] or operator not in _BUILT_IN:
        raise UsageError(
            f"there is no operator {quoted(operator)} in the domain {quoted(domain)} to write a template for",
            f"name one of {listed(_BUILT_IN)}, or define it with te.register first and give the same domain",
        )
    name, promised = _BUILT_IN[operator]

    def find(task: Task) -> Use | None:
        step = task.steps[0]
        is_plain = step.operator == name and not narrow_steps(task)
        return Use((0, 1), {key: step.attributes[key] for key in promised}) if is_plain else None

    return find


def _of_formula(formula: Tensor, domain: str, inputs: Sequence[Tensor]) -> Matcher:
    outputs, sources = definitions_of(formula, "a template's operator and inputs"), definitions_of(inputs, "the inputs")
    if domain or len(outputs) != 1 or outputs[0].body is None or any(source.body is not None for source in sources):
        raise UsageError(
            "the template's formula or its inputs are of the wrong kind",
            "give one tensor from te.compute, its placeholders and constants as `inputs`, and no domain",
        )
    builder = GraphBuilder()
    given = {
        source: builder.input(source.name, source.shape, source.dtype)
        for source in sources
        if not isinstance(source, Constant)
    }
    key, use = use_of(outputs[0], sources, add_nodes(builder, given, outputs), {})
    return lambda task: use if _key_of(task) == key else None


def _key_of(task: Task) -> FormulaKey:
    step = task.steps[0]
    forms = tuple((task.inputs[number].shape, task.inputs[number].dtype) for number in step.inputs)
    return FormulaKey(step.attributes.get("definition", ()), forms)
