"""Fused attention on a GPU: a work-group takes a block of queries through blocks of keys, with an online softmax.

Scores stay in registers, and weights in local memory. Heads that share keys go together. Where the queries are too few
to fill the device, work-groups take parts of the keys, and a second launch merges them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from luthier.graph.layouts import PLAIN, Layout, arrangement_of, canonical, head_layouts
from luthier.graph.operands import Operand
from luthier.graph.operators.attention import heads_per_key
from luthier.graph.operators.rotary import rotated
from luthier.graph.tasks import Task
from luthier.ir.expressions import Expr
from luthier.ir.extents import Undecided, most
from luthier.ir.index import Index, Indices
from luthier.ir.tensors import expand
from luthier.schedules.attention import Attention, is_attention
from luthier.schedules.epilogue import input_bindings
from luthier.schedules.gpu import automatic
from luthier.schedules.gpu.attention.blocking import Blocking
from luthier.schedules.gpu.attention.costs import attention_grids
from luthier.schedules.gpu.attention.groups import WorkGroup
from luthier.schedules.gpu.attention.loops import Loops
from luthier.schedules.gpu.attention.parts import Parts
from luthier.schedules.gpu.grids import gpu_of, gpu_schedule, powers_of_two
from luthier.schedules.gpu.layouts import and_halves
from luthier.schedules.kernel import Kernel
from luthier.schedules.layouts import layouts_like_result
from luthier.schedules.space import Choose, Layouts, Rejected, Schedule, Space
from luthier.schedules.splitting import ceil_divide
from luthier.target.gpus import Gpu
from luthier.target.hardware import Target

_ROWS = (1, 2, 3, 4, 6, 7, 8)
# Vectors of columns for a thread, and the threads that a value may then need. Wider heads are not fused.
_MOST_VECTORS, _MOST_MIXERS = 4, 32
_MOST_SUMS = 128
_MOST_THREADS, _MOST_TEAMS, _MOST_PARTS = 256, 16, 64
_SPLIT_ROWS = 4  # times the usual number, where that varies


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    query, key, value = (task.inputs[number].shape for number in task.steps[0].inputs[:3])
    (keys, depth), width, rows = key[-2:], value[-1], query[-2] * heads_per_key(query, key)
    gpu = gpu_of(target)
    smallest_team = 1 << (ceil_divide(Blocking(gpu, depth, width).vectors, _MOST_VECTORS) - 1).bit_length()
    if smallest_team > _MOST_MIXERS or not Blocking(gpu, depth, width, smallest_team).fits:
        return automatic.SPACE.make(task, target, choose)
    layouts = _choose_layouts(task, gpu, choose)
    team_rows = choose("rows", [count for count in _ROWS if count <= rows])
    teams = [team for team in powers_of_two(_MOST_THREADS, max(keys, width)) if team >= smallest_team]
    most_down = powers_of_two(_MOST_TEAMS, ceil_divide(rows, team_rows))[-1]
    sizes = powers_of_two(min(_MOST_THREADS, teams[-1] * most_down))
    threads = choose("threads", [size for size in sizes if size >= smallest_team])
    across = choose("threads_across", [team for team in teams if team <= threads <= team * most_down])
    parts = choose("parts", powers_of_two(min(_MOST_PARTS, ceil_divide(keys, across))))
    own_keys = choose("keys", powers_of_two(8, ceil_divide(keys, across * parts)))
    stages = choose("stage", (False, True) if gpu.family.shared_cycles and threads > 1 else (False,))
    unroll = choose("unroll", (1, 2, 4))
    blocking = Blocking(gpu, depth, width, across, threads // across, team_rows, own_keys, stages, unroll)
    if _too_many_sums(blocking):
        raise Rejected(f"a thread has more than {_MOST_SUMS} sums")

    def lower(task: Task, operands: tuple[Operand, ...]) -> Kernel:
        attention = Attention.of(task, operands)
        resized = replace(blocking, depth=attention.depth, width=attention.width)
        if not resized.fits or _too_many_sums(resized):  # at the largest sizes of a head
            raise Undecided(Index.of(attention.depth + attention.width))
        split = Parts(attention, parts, min(most(attention.rows), _SPLIT_ROWS * rows)) if parts > 1 else None
        loops = Loops(WorkGroup(attention, resized, split.count if split else 1))
        main = loops.function(_queries(task, operands, attention.rotary), split)
        return Kernel(operands, (main, split.merge(resized.width_lanes)) if split else (main,))

    return gpu_schedule("attention", task, gpu, layouts, attention_grids(task, blocking, parts), lower)


def _too_many_sums(blocking: Blocking) -> bool:
    return blocking.rows * blocking.vectors * blocking.width_lanes > _MOST_SUMS


def _choose_layouts(task: Task, gpu: Gpu, choose: Choose) -> Layouts:
    step = task.steps[0]
    query, key, _ = (task.inputs[number] for number in step.inputs[:3])
    result = choose(
        "output_layout", and_halves(gpu, head_layouts(task.output.shape), task.output.shape, task.output.dtype)
    )
    # A cache is plain, and rotated queries may be.
    is_simple = len(step.attributes) == 1 and heads_per_key(query.shape, key.shape) == 1
    arrangements = list(dict.fromkeys((arrangement_of(result), *[PLAIN] * (not is_simple))))
    query_layout = key_layout = choose("query_layout", and_halves(gpu, arrangements, query.shape))
    if not is_simple:
        key_layout = choose("key_layout", and_halves(gpu, head_layouts(key.shape), key.shape, key.dtype))

    def fitted(layout: Layout, number: int) -> Layout:
        shape, dtype = task.inputs[number].shape, task.inputs[number].dtype
        offered = and_halves(gpu, [canonical(arrangement_of(layout), shape)], shape, dtype)
        return offered[0] if layout == arrangement_of(layout) else offered[-1]

    wanted = zip(step.inputs, (query_layout, key_layout, key_layout), strict=False)
    given = dict.fromkeys(step.inputs[3:], PLAIN) | {number: fitted(layout, number) for number, layout in wanted}
    return layouts_like_result(task, result, given)


def _queries(task: Task, operands: Sequence[Operand], rotary: str) -> Callable[[Indices], Expr]:
    """Return what loads elements of the queries, and rotates them if the task has a rotary embedding."""
    numbers = task.steps[0].inputs
    if not rotary:
        return operands[numbers[0]].load
    query, cosines, sines = (task.tensors[number] for number in (numbers[0], *numbers[-2:]))
    turned = rotated(query, cosines, sines, rotary)
    return lambda at: expand(turned, at, input_bindings(task, operands))


SPACE = Space("gpu-attention", 1, is_attention, _make)
