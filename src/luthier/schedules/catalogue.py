"""Lists the schedule spaces, and picks those that apply to a task."""

import json
from collections.abc import Sequence

from luthier.graph.tasks import Task
from luthier.schedules import placing, procedure
from luthier.schedules.automatic import space as automatic
from luthier.schedules.cpu import (
    attention,
    bands,
    depthwise,
    direct,
    few_filters,
    group_norm,
    matmul,
    nbit,
    normalisation,
    recurrent,
    sparse,
    winograd,
)
from luthier.schedules.cpu.winograd import rows as winograd_rows
from luthier.schedules.gpu import attention as gpu_attention
from luthier.schedules.gpu import automatic as gpu_automatic
from luthier.schedules.gpu import depthwise as gpu_depthwise
from luthier.schedules.gpu import direct as gpu_direct
from luthier.schedules.gpu import matmul as gpu_matmul
from luthier.schedules.gpu import normalisation as gpu_normalisation
from luthier.schedules.gpu import tensor_cores
from luthier.schedules.gpu import winograd as gpu_winograd
from luthier.schedules.listing import CODE
from luthier.schedules.normalisation import is_over_pixels, rows_of
from luthier.schedules.space import Added, Answer, Candidate, Instance, Rejected, Schedule, Space, instantiate
from luthier.target.hardware import Target

_TEMPLATES: tuple[Space, ...] = (
    placing.SPACE,
    direct.SPACE,
    few_filters.SPACE,
    winograd.SPACE,
    winograd_rows.SPACE,
    depthwise.SPACE,
    bands.SPACE,
    matmul.SPACE,
    sparse.SPACE,
    nbit.SPACE,
    attention.SPACE,
    normalisation.SPACE,
    group_norm.SPACE,
    recurrent.SPACE,
)
_GPU_TEMPLATES = (
    placing.SPACE,
    gpu_direct.SPACE,
    gpu_winograd.SPACE,
    gpu_depthwise.SPACE,
    gpu_matmul.SPACE,
    gpu_attention.SPACE,
    gpu_normalisation.SPACE,
)
_GPU_SPACES = (*_GPU_TEMPLATES, gpu_automatic.SPACE, tensor_cores.SPACE)
SPACES = {space.name: space for space in (*_TEMPLATES, automatic.SPACE, procedure.SPACE, *_GPU_SPACES)}
# No real device has run these, so only a trial on the very device may choose them.
UNPROVEN = frozenset({tensor_cores.SPACE.name})
# Starts the name of each space that `luthier.template` adds to SPACES.
USERS = "template:"
# Strassen's errors follow the largest of the rows, columns and channels that it combines.
_RETIRED = {"strassen"}


def template_name(space: str) -> str:
    return space.removeprefix(USERS)


def users_spaces_for(task: Task) -> list[Space]:
    """Return the users' templates that apply. They take part in searches only, never in defaults or similar tasks."""
    return [space for name, space in SPACES.items() if name.startswith(USERS) and space.applies(task)]


def unproven_spaces_for(task: Task, target: Target) -> list[Space]:
    """Return the unproven spaces that apply. They take part in searches only, never in defaults or transfers."""
    applies = tensor_cores.SPACE.applies(task) and tensor_cores.instruction_of(task, target)
    return [tensor_cores.SPACE] if applies and gpu_automatic.runs_on_gpu(task) else []


def automatic_space(target: Target) -> Space:
    return gpu_automatic.SPACE if target.gpu else automatic.SPACE


def spaces_for(task: Task, target: Target, allow_winograd: bool = True) -> list[Space]:
    """Return the built-in templates that apply to the task, and the auto-scheduler where they leave it room."""
    if procedure.SPACE.applies(task):
        return [procedure.SPACE]
    templates = _TEMPLATES
    if target.gpu:
        templates = _GPU_TEMPLATES if gpu_automatic.runs_on_gpu(task) else (placing.SPACE,)
    barred = barred_spaces(task, allow_winograd)
    spaces = [space for space in templates if space.name not in barred and space.applies(task)]
    # The normalisations' templates each take some layouts only.
    is_norm = all(space in (normalisation.SPACE, group_norm.SPACE) for space in spaces)
    if not spaces or (is_norm and (rows_of(task) is None or is_over_pixels(task))):
        spaces.append(automatic_space(target))
    elif matmul.SPACE in spaces and matmul.uses_right_once(task):
        spaces.append(automatic.SPACE)
    return spaces


def barred_spaces(task: Task, allow_winograd: bool = True) -> set[str]:
    """Return the names of the spaces that must not run this task, even if a record names them."""
    fast = {name for name, space in SPACES.items() if space.rounds_more}
    barred = _RETIRED | fast if task.is_sensitive or not allow_winograd else _RETIRED
    return barred if sparse.has_zeros_to_skip(task) else barred | {sparse.SPACE.name}


def is_tunable(task: Task) -> bool:
    """Whether the task has schedules to search. Views, concatenations and procedures have none."""
    return not (placing.SPACE.applies(task) or procedure.SPACE.applies(task))


def resolve(task: Task, target: Target, candidate: Candidate) -> Instance:
    """Instantiate exactly this candidate. Raises Rejected, with the reason, if it does not fit the task and target."""
    if candidate.listing:  # all that a builder's process knows of a user's template
        return Instance(task, target, candidate, {}, Schedule(candidate.space, (), 0.0, candidate.listing.lower))
    space, is_users = SPACES.get(candidate.space), candidate.space.startswith(USERS)
    title = f"the template {json.dumps(template_name(candidate.space))}"
    if is_users and space is None:
        raise Rejected(f"{title} is not registered: build from a Python program that registers it")
    runs_anywhere = is_users or candidate.space in ("placing", "procedure")
    is_foreign = not runs_anywhere and (space in _GPU_SPACES) != bool(target.gpu)
    if space is None or is_foreign or not space.applies(task):
        raise Rejected(f'there is no schedule space "{candidate.space}" for {task.summary}')
    answers = dict(candidate.choices)

    def refuse(name: str, options: Sequence[Answer]) -> Answer:
        if is_users and name == CODE:
            raise Rejected(f"{title} has changed since it was measured: tune again")
        if name not in answers and isinstance(options, Added):
            first: Answer = options[0]
            return first
        problem = f"is {answers[name]!r}" if name in answers else "is missing"
        raise Rejected(f'choice "{name}" {problem}, and must be one of {list(options)}')

    return instantiate(space, task, target, answers, refuse)
