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
from luthier.schedules.space import Answer, Candidate, Instance, Rejected, Space, instantiate
from luthier.target.hardware import Target

_TEMPLATES = (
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
SPACES = {space.name: space for space in (*_TEMPLATES, automatic.SPACE, procedure.SPACE)}


def spaces_for(task: Task, allow_winograd: bool = True) -> list[Space]:
    """The templates that fit, or else the auto-scheduler."""
    if procedure.SPACE.applies(task):
        return [procedure.SPACE]
    allowed = [space for space in _TEMPLATES if allow_winograd or not space.rounds_more]
    return [space for space in allowed if space.applies(task)] or [automatic.SPACE]


def is_tunable(task: Task) -> bool:
    """False for a task that only places data, or whose one schedule is written out."""
    return not (placing.SPACE.applies(task) or procedure.SPACE.applies(task))


def resolve(task: Task, target: Target, candidate: Candidate) -> Instance:
    """Exactly this candidate. Raises Rejected, with the reason, if it does not fit the task and the target."""
    space = SPACES.get(candidate.space)
    if space is None or not space.applies(task):
        raise Rejected(f'there is no schedule space "{candidate.space}" for {task.summary}')
    answers = dict(candidate.choices)

    def refuse(name: str, options: Sequence[Answer]) -> Answer:
        problem = f"is {answers[name]!r}" if name in answers else "is missing"
        raise Rejected(f'choice "{name}" {problem}, and must be one of {list(options)}')

    return instantiate(space, task, target, answers, refuse)
