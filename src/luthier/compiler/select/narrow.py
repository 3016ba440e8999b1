"""What a model and a precision ask of a target: products of bytes, and 16-bit floats."""

from collections.abc import Sequence

from luthier.errors import listed
from luthier.graph.fusion import Partition
from luthier.graph.operators.products import PRODUCTS
from luthier.graph.tasks import Step, Task
from luthier.ir.types import INT8, UINT8
from luthier.target import Target
from luthier.target.extensions import BYTES, extended, require_precision
from luthier.target.levels import LEVELS

_MOST_NAMED = 5


def _rounds_blocks(step: Step) -> bool:
    return step.operator == "nbit_matmul" and step.attributes["rounded"]


def is_byte_product(task: Task, step: Step) -> bool:
    return _rounds_blocks(step) or (step.operator in PRODUCTS and task.tensors[step.inputs[0]].dtype in (INT8, UINT8))


def multiplies_bytes(task: Task) -> bool:
    return any(is_byte_product(task, step) for step in task.steps)


def rounds_to_bytes(task: Task) -> bool:
    return any(step.operator in ("quantise", "saturate") or _rounds_blocks(step) for step in task.steps)


def uses_for(partition: Partition, precision: str) -> frozenset[str]:
    """Return the kinds of instruction-set extension that the model's variants may use."""
    return frozenset((precision, BYTES) if any(map(multiplies_bytes, partition.tasks)) else (precision,))


def extend_targets(partition: Partition, targets: Sequence[Target], precision: str) -> list[Target]:
    """Return the targets with the extensions that the model can use. Raises if none has the precision."""
    forms = extend_all(targets, uses_for(partition, precision))
    require_precision(precision, forms)
    return forms


def extend_all(targets: Sequence[Target], uses: frozenset[str]) -> list[Target]:
    """Replace each target by its extended forms. An app cannot choose its devices, so Android keeps its baseline."""
    forms: list[Target] = []
    for target in targets:
        forms += extended(target, uses)
        is_baseline = not target.gpu and target.features == LEVELS[target.platform][0].features
        if is_baseline and target.platform.endswith("android") and forms[-1] != target:
            forms.append(target)
    return list({form.name: form for form in forms}.values())


def unfused_notes(partition: Partition) -> tuple[str, ...]:
    names = list(dict.fromkeys(name for graph in partition.all_graphs for name in graph.unfused))
    if not names:
        return ()
    subject = "1 quantised product runs" if len(names) == 1 else f"{len(names)} quantised products run"
    return (f"{subject} in float, for want of an integer kernel that fits: {listed(names, _MOST_NAMED)}",)
