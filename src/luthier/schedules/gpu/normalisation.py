"""Softmax, layer normalisation and their kin on a GPU, in one launch. A team of threads takes each row."""

from collections.abc import Callable, Iterator

from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Binary, Expr
from luthier.ir.extents import Undecided
from luthier.ir.index import Index, Indices, lane, least, unflatten
from luthier.ir.tensors import Tensor, expand, identity
from luthier.schedules.epilogue import input_bindings
from luthier.schedules.gpu import grids
from luthier.schedules.gpu.layouts import choose_storage
from luthier.schedules.kernel import Kernel
from luthier.schedules.normalisation import always, rows_of
from luthier.schedules.space import Choose, Schedule, Space
from luthier.schedules.splitting import ceil_divide
from luthier.schedules.stages import combine
from luthier.target.hardware import Target


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    rows, gpu = rows_of(task), grids.gpu_of(target)
    assert rows
    largest = max(
        range(len(task.inputs)), key=lambda number: (not task.inputs[number].constant, task.tensors[number].size)
    )
    layouts = choose_storage(choose, gpu, task, {"input_layout": largest})
    lanes = grids.choose_lanes(choose, gpu, rows.length, is_image=False)
    team = grids.choose_threads(choose, rows.length // lanes, "team", 256)
    teams = grids.choose_threads(choose, rows.count, "teams", 64)
    turns = ceil_divide(rows.length, team * lanes)

    def lower(task: Task, operands: tuple[Operand, ...]) -> Kernel:
        if (rows := rows_of(task)) is None:  # it stays in its rows at the usual sizes only
            raise Undecided(Index.of(task.output.size))
        width = grids.common_divisor(lanes, rows.length)
        builder = Builder("normalise", ceil_divide(rows.count, teams), threads=teams * team)
        number, member = unflatten(builder.thread, (teams, team))
        # Spare teams repeat the last row, because every thread must reach every exchange.
        own = builder.item[0] * teams + number
        row = least(own, rows.count - 1)
        bindings: dict[Tensor, Callable[[Indices], Expr]] = dict(input_bindings(task, operands))

        def columns() -> Iterator[Index]:
            for (vector,) in grids.shared_out(builder, (rows.length // width,), team, member):
                yield vector * width + lane(width)

        for stage in rows.stages:
            if stage.reducer:
                total = builder.variable(identity(stage.reducer, stage.dtype), width)
                for column in columns():
                    over = unflatten(column, stage.reduction_shape)
                    term = expand(stage, unflatten(row, stage.shape), bindings, over)
                    builder.assign(total, Binary(stage.reducer, total, term))
                own_part = combine(stage.reducer, [total])
                bindings[stage] = always(grids.across_team(builder, stage.reducer, own_part, team))
            elif stage.size == rows.count:
                bindings[stage] = always(builder.let(expand(stage, unflatten(row, stage.shape), bindings)))
        with builder.when(rows.count - 1 - own):
            for column in columns():
                at = unflatten(row * rows.length + column, task.output.shape)
                operands[-1].store(builder, at, expand(task.output, at, bindings))
        return Kernel(operands, (builder.finish(),))

    family, passes = gpu.family, 1 + sum(bool(stage.reducer) for stage in rows.stages)
    step = rows.instructions * grids.arithmetic_cycles(family, lanes) + passes * grids.load_cycles(family, lanes)
    # A thread that has a row to itself shares no cache line with its neighbours.
    step *= 1 + min(1.0, family.wave / 32) / team
    barriers = 2 * (passes - 1) * (team.bit_length() - 1)
    grid = grids.Grid(
        ceil_divide(rows.count, teams), teams * team, turns * step, 3 * lanes + 16, 16 * teams * team, barriers
    )
    return grids.gpu_schedule("normalisation", task, gpu, layouts, [grid], lower)


SPACE = Space("gpu-normalisation", 1, lambda task: rows_of(task) is not None, _make)
