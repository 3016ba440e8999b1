"""Convolutions and matrix products on NVIDIA's tensor cores, in float16 or int8.

No real GPU has run these kernels, so only a trial on the device itself can choose one.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import prod

from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.fragments import MMA_F16, MMA_S8, MMA_U8, MatrixInstruction
from luthier.ir.loops import Buffer
from luthier.ir.types import INT8, UINT8
from luthier.schedules.epilogue import tail_of
from luthier.schedules.gpu import direct, matmul
from luthier.schedules.gpu.grids import Grid, gpu_of, gpu_schedule, load_cycles, powers_of_two
from luthier.schedules.gpu.layouts import may_halve
from luthier.schedules.gpu.tiling_costs import adding_grid
from luthier.schedules.gpu.tilings import GpuExtents, affordable_splits, split_counts
from luthier.schedules.gpu.warp_tiles import CHUNK, WarpProduct, WarpTiling, pack_fragments
from luthier.schedules.kernel import Kernel
from luthier.schedules.space import Answer, Choose, Rejected, Schedule, Space
from luthier.schedules.splitting import ceil_divide
from luthier.target.gpus import Gpu
from luthier.target.hardware import Target

_ROWS = (1, 2, 3, 4, 7, 8)
_MOST_WARPS, _MOST_FRAGMENTS, _MOST_STAGE_STEPS = 8, 16, 16
_MOST_COPIES = 12  # chunks of a stage that one thread holds in registers
_PRODUCT_CYCLES = 8
_WINDOW_ADDRESS = 12  # instructions that find a chunk in a window that may cross a border
_LEAST_SHARED_BYTES = 4 << 10


def instruction_of(task: Task, target: Target) -> MatrixInstruction | None:
    """Return the instruction for a product's task, if the target has one that the precision allows."""
    gpu = target.gpu
    if not gpu or not gpu.has_tensor_cores or gpu.most_threads < MMA_F16.threads:
        return None
    if gpu.shared_bytes < _LEAST_SHARED_BYTES:
        return None
    left, right = (task.tensors[number] for number in task.steps[0].inputs[:2])
    rounds = may_halve(gpu, min(left.size, right.size))
    return {INT8: MMA_S8, UINT8: MMA_U8}.get(left.dtype, MMA_F16 if rounds else None)


def _choose_tiling(choose: Choose, instruction: MatrixInstruction, extents: GpuExtents) -> WarpTiling:
    high, wide = ceil_divide(extents.rows, instruction.columns), ceil_divide(extents.columns, instruction.rows)
    rows = choose("rows", [count for count in _ROWS if count <= high])
    columns = choose("columns", powers_of_two(min(4, _MOST_FRAGMENTS // rows), wide))
    down = choose("warps_down", powers_of_two(_MOST_WARPS, ceil_divide(high, rows)))
    across = choose("warps_across", powers_of_two(_MOST_WARPS // down, ceil_divide(wide, columns)))
    tiling = WarpTiling(instruction, extents, rows, columns, down, across, 1, 1, 1, True)
    slices = choose("slices", powers_of_two(_MOST_WARPS // down // across, tiling.stages))
    steps = choose("steps", powers_of_two(min(4, _MOST_STAGE_STEPS // slices), ceil_divide(tiling.stages, slices)))
    tiling = replace(tiling, slices=slices, steps=steps)
    splits = choose("splits", split_counts(extents, tiling.stages))
    return replace(tiling, splits=splits, rows_first=choose("rows_first", (True, False)))


def _grids(tiling: WarpTiling, gpu: Gpu, finish: float, packs_right: bool) -> list[Grid]:
    extents, terms, local = tiling.extents, tiling.chunk_terms, (gpu.family.shared_cycles or 0) / CHUNK
    lefts, rights = (
        ceil_divide(lines * tiling.stage_chunks, tiling.threads) for lines in (tiling.group_rows, tiling.group_columns)
    )
    if lefts + rights > _MOST_COPIES:
        raise Rejected(f"a thread would hold more than {_MOST_COPIES} loads for the next stage")
    stages, fragments = ceil_divide(tiling.stages, tiling.splits), tiling.rows * tiling.columns
    # A chunk that is not whole, or not packed, is gathered from single terms.
    loads = lefts * (terms if extents.depth % terms else 1) + rights * (1 if packs_right else terms)
    address = _WINDOW_ADDRESS if prod(extents.taps) > 1 else 2
    words = tiling.steps * (2 * tiling.rows + 4 * tiling.columns)
    stores = ceil_divide(tiling.group_rows * tiling.group_columns, tiling.lanes * tiling.threads)
    cycles = stages * (tiling.steps * fragments * _PRODUCT_CYCLES + words / 3 + 4 * loads + lefts * address + 20)
    cycles += 4 * fragments + stores * (tiling.lanes * (tiling.slices + finish * (tiling.splits == 1)) + 12)
    loading = stages * (loads * load_cycles(gpu.family, CHUNK) + (words + CHUNK * (lefts + rights)) * local)
    loading += 8 * fragments * local + stores * load_cycles(gpu.family, tiling.lanes)
    groups = tiling.splits * extents.batches * prod(tiling.blocks)
    first = Grid(
        groups,
        tiling.threads,
        cycles,
        4 * fragments + 6 * (lefts + rights) + 4 * tiling.rows + 8 * tiling.columns + 16,
        4 * tiling.shared_words,
        stages + 2,
        load_cycles=loading,
        waits=stages,
        prefetches=True,
        cache_bytes=4 * (groups * stages * tiling.stage_words + tiling.splits * extents.results),
        memory_bytes=tiling.instruction.element.bytes * prod(tiling.panels_shape),
    )
    second = adding_grid(extents, tiling.splits, tiling.lanes, tiling.threads, gpu.family, finish)
    return [first, second] if tiling.splits > 1 else [first]


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    if not (instruction := instruction_of(task, target)):
        raise Rejected(f"{target.name} has no tensor cores for {task.summary}")
    gpu, form = gpu_of(target), direct if direct.SPACE.applies(task) else matmul
    layouts = form.layouts_of(task, gpu, choose)
    usual = _choose_tiling(choose, instruction, form.extents_of(task))

    def lower(task: Task, operands: tuple[Operand, ...]) -> Kernel:
        extents = form.extents_of(task)
        sides = direct.sides_of(task, operands, prefetches=True) if form is direct else matmul.sides_of(task, operands)
        tiling = replace(usual, extents=extents, splits=affordable_splits(extents, usual.splits))
        if not form.packs_right(task):
            return Kernel(operands, WarpProduct(tiling, sides, None).functions())
        panels = Buffer("panels", instruction.element, prod(tiling.panels_shape))
        phases = WarpProduct(tiling, sides, panels).functions()
        return Kernel(operands, phases, (pack_fragments(tiling, sides, panels),))

    grids = _grids(usual, gpu, tail_of(task).instructions, form.packs_right(task))
    name = f"tensor cores {'int8' if instruction.element == INT8 else 'f16'}"
    return replace(gpu_schedule(name, task, gpu, layouts, grids, lower), may_be_default=False)


def _starts(task: Task, target: Target) -> Iterator[dict[str, Answer]]:
    """Yield the usual tilings, since a warp's tile and a block's shape must change together."""
    names = ("rows", "columns", "warps_down", "warps_across", "slices", "steps", "splits")
    blocks = ((1, 1, 4), (1, 2, 2), (2, 1, 2), (2, 2, 1), (2, 2, 2), (1, 4, 1))
    for tile, block, splits in product(((2, 2), (4, 2), (7, 2), (4, 4)), blocks, (1, 3, 6)):
        yield dict(zip(names, (*tile, *block, 2, splits), strict=True))


def _applies(task: Task) -> bool:
    return direct.SPACE.applies(task) or matmul.SPACE.applies(task)


SPACE = Space("cuda-mma", 1, _applies, _make, starts=_starts)
