"""The spaces there are, and which of them compete for a task."""

from collections.abc import Sequence

from luthier.graph.tasks import Task
from luthier.schedules import (
    attention,
    automatic,
    bands,
    depthwise,
    direct,
    matmul,
    normalisation,
    placing,
    procedure,
    strassen,
    winograd,
)
from luthier.schedules.gpu import automatic as gpu_automatic
from luthier.schedules.gpu import depthwise as gpu_depthwise
from luthier.schedules.gpu import direct as gpu_direct
from luthier.schedules.gpu import matmul as gpu_matmul
from luthier.schedules.gpu import normalisation as gpu_normalisation
from luthier.schedules.gpu import winograd as gpu_winograd
from luthier.schedules.space import Answer, Candidate, Instance, Rejected, Space, instantiate
from luthier.target.hardware import Target

_TEMPLATES: tuple[Space, ...] = (
    placing.SPACE,
    direct.SPACE,
    winograd.SPACE,
    depthwise.SPACE,
    bands.SPACE,
    matmul.SPACE,
    strassen.SPACE,
    attention.SPACE,
    normalisation.SPACE,
)
_GPU_TEMPLATES = (
    placing.SPACE,
    gpu_direct.SPACE,
    gpu_winograd.SPACE,
    gpu_depthwise.SPACE,
    gpu_matmul.SPACE,
    gpu_normalisation.SPACE,
)
SPACES = {
    space.name: space for space in (*_TEMPLATES, automatic.SPACE, procedure.SPACE, *_GPU_TEMPLATES, gpu_automatic.SPACE)
}


def automatic_space(target: Target) -> Space:
    return gpu_automatic.SPACE if target.gpu else automatic.SPACE


def spaces_for(task: Task, target: Target, allow_winograd: bool = True) -> list[Space]:
    """The templates that fit, or else the auto-scheduler."""
    if procedure.SPACE.applies(task):
        return [procedure.SPACE]
    templates = _TEMPLATES
    if target.gpu:
        templates = _GPU_TEMPLATES if gpu_automatic.runs_on_gpu(task) else (placing.SPACE,)
    allowed = [space for space in templates if allow_winograd or not space.rounds_more]
    return [space for space in allowed if space.applies(task)] or [automatic_space(target)]


def is_tunable(task: Task) -> bool:
    """False for a task that only places data, or whose one schedule is written out."""
    return not (placing.SPACE.applies(task) or procedure.SPACE.applies(task))


def resolve(task: Task, target: Target, candidate: Candidate) -> Instance:
    """Exactly this candidate. Raises Rejected, with the reason, if it does not fit the task and the target."""
    space = SPACES.get(candidate.space)
    is_foreign = candidate.space not in ("placing", "procedure") and candidate.space.startswith("gpu-") != bool(
        target.gpu
    )
    if space is None or is_foreign or not space.applies(task):
        raise Rejected(f'there is no schedule space "{candidate.space}" for {task.summary}')
    answers = dict(candidate.choices)

    def refuse(name: str, options: Sequence[Answer]) -> Answer:
        problem = f"is {answers[name]!r}" if name in answers else "is missing"
        raise Rejected(f'choice "{name}" {problem}, and must be one of {list(options)}')

    return instantiate(space, task, target, answers, refuse)
