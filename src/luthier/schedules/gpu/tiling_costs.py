"""The launches of a tiled product, as the estimate sees them."""

from math import prod

from luthier.schedules.dots import HALVES, LONGEST_RUN
from luthier.schedules.gpu.grids import Grid, arithmetic_cycles, load_cycles
from luthier.schedules.gpu.tilings import MOST_ADDING_THREADS, GpuExtents, GpuTiling
from luthier.schedules.splitting import ceil_divide
from luthier.target.gpus import Family, Gpu

_HALF_LOAD = 0.55  # of the cost of loading floats
_RUN_END = 4  # instructions that add a float16 to its total
_FLOATS_IN_FLIGHT = 32
_LINES_A_TURN = 4
_STAGE = 30  # instructions of a stage's own, by what ptxas makes of it
_SECTOR = 32  # bytes: the least that a cache fetches
# Instructions that find where a load goes: in a matrix, and in a window that may cross a border.
_ADDRESS, _WINDOW_ADDRESS = 3, 20


def product_grids(tiling: GpuTiling, gpu: Gpu, finish: float, left_is_image: bool = False) -> list[Grid]:
    """`finish` is the epilogue's instructions for each vector of results."""
    family, extents = gpu.family, tiling.extents
    rows, vectors, lanes = tiling.rows, tiling.vectors, tiling.lanes
    products, is_half = rows * vectors * _product_cycles(tiling, gpu), tiling.dot == HALVES
    left = _scaled(family, tiling.fetch_lanes if tiling.stage else tiling.left_lanes)
    left *= load_cycles(family, 1, left_is_image)
    right = load_cycles(family, lanes, tiling.storage == "image") * _scaled(family, lanes)
    right *= _HALF_LOAD if tiling.storage == "halves" else 1
    # Loads of one step, from registers' nearest source.
    reads = rows / tiling.left_lanes + vectors * ceil_divide(lanes, family.load_lanes)
    registers = (rows + 1) * vectors * max(lanes, family.simd) + rows * (tiling.left_lanes + 1) + 8
    registers += rows * vectors * lanes // 2 * is_half  # of a run, beside the totals
    # Longer code is slower to fetch, and much slower for a driver to build.
    step = max(products, 8 / family.wave) + 2 / tiling.unroll + 0.003 * products * tiling.unroll
    address = _WINDOW_ADDRESS if prod(extents.taps) > 1 else _ADDRESS
    local = (family.shared_cycles or 0) * (_HALF_LOAD if is_half else 1)
    if tiling.stage:
        waits = ceil_divide(ceil_divide(extents.terms, tiling.stage), tiling.splits)
        steps, (lefts, rights) = waits * tiling.stage // tiling.slices, tiling.copies
        # A loop of copies waits for each few loads, and works out every address anew.
        cycles: float = waits * (lefts * (address + 2) + rights * (_ADDRESS + 2) + _STAGE) * (3 - tiling.buffers)
        loads = waits * (lefts * (left + 2 * local) + rights * (right + 2 * local * ceil_divide(lanes, 4)))
        loads += steps * local * rows / tiling.left_lanes * _scaled(family, tiling.left_lanes)
        loads += (
            steps * local * vectors * ceil_divide(lanes, family.load_lanes) * _scaled(family, lanes) * _crowding(tiling)
        )
        barriers, run = waits * (3 - tiling.buffers), min(tiling.stage, extents.depth)
        if tiling.buffers > 1:
            registers += lefts * (tiling.fetch_lanes + 3) + rights * (lanes + 1) + vectors * lanes + 8
        else:
            waits *= ceil_divide(lefts, 4) + ceil_divide(rights, 4)
    else:
        waits = prod(extents.taps) * ceil_divide(extents.depth // tiling.unroll, tiling.slices * tiling.splits)
        steps, barriers, run = waits * tiling.unroll, 0, extents.depth // (tiling.slices * tiling.splits)
        cycles = prod(extents.taps) * address * rows + waits * rows * (1 + (address > _ADDRESS) * tiling.unroll)
        # A load is slower if a wave's threads ask for many lines.
        lines = min(family.wave, tiling.threads) / tiling.across / _LINES_A_TURN
        loads = steps * (
            rows / tiling.left_lanes * left * max(1, lines) + vectors * right * max(1, lines / tiling.down)
        )
        # A thread waits again for each batch of loads that its spare registers can take.
        waits *= ceil_divide(tiling.unroll * (rows + vectors * lanes), _FLOATS_IN_FLIGHT)
    cycles += steps * (step + reads * (family.wave > 1)) + 8 * rows
    cycles += is_half * ceil_divide(steps, LONGEST_RUN) * _RUN_END * rows * vectors * arithmetic_cycles(family, lanes)
    stores = rows * vectors / tiling.slices
    if tiling.slices > 1:
        loads += 4 * rows * vectors * local * ceil_divide(lanes, 4)
        cycles, barriers, stores = cycles + 2 * products, barriers + 1, max(stores, 1)
    cycles += stores * (finish * (tiling.splits == 1) + 2) * arithmetic_cycles(family, lanes)
    loads += stores * load_cycles(family, lanes)
    groups, width = tiling.splits * extents.batches * prod(tiling.blocks), 2 if tiling.storage == "halves" else 4
    # A group fetches each operand once, in whole sectors.
    fetched = tiling.group_rows * max(4, _SECTOR / max(run, 1) / 2) + tiling.group_columns * width
    written = tiling.splits * extents.results * max(4, _SECTOR / min(tiling.group_columns, extents.columns or 1))
    product = Grid(
        groups,
        tiling.threads,
        cycles,
        registers,
        tiling.shared_bytes,
        barriers,
        load_cycles=loads,
        waits=waits,
        prefetches=tiling.buffers > 1,
        cache_bytes=groups * fetched * steps * tiling.slices,
        result_bytes=written,
        memory_bytes=tiling.packed_size * width,
    )
    if tiling.splits == 1:
        return [product]
    return [product, adding_grid(extents, tiling.splits, tiling.sum_lanes, tiling.threads, family, finish)]


def _product_cycles(tiling: GpuTiling, gpu: Gpu) -> float:
    """Return the cycles of one vector of multiply-adds."""
    if tiling.dot.group > 1:
        # Only an OpenCL driver knows whether it has the instruction.
        return tiling.lanes * (2 if gpu.api == "opencl" else 1 if gpu.architecture >= 61 else tiling.dot.group)
    return arithmetic_cycles(gpu.family, ceil_divide(tiling.lanes, 4 // tiling.dot.packed.bytes))


def _scaled(family: Family, lanes: int) -> float:
    """Return the cost of a narrow load beside that of a full one."""
    return min(1, 0.5 + 0.5 * (lanes - 1) / 3) if family.wave > 1 else 1


def _crowding(tiling: GpuTiling) -> float:
    """Return how much slower local memory is where a wave's threads share few of their loads, or share banks."""
    return (1 if min(tiling.across, tiling.down) > 1 else 2) * ceil_divide(tiling.lanes, 4)


def adding_grid(extents: GpuExtents, splits: int, lanes: int, threads: int, family: Family, finish: float) -> Grid:
    """Return the launch that adds the parts of split sums."""
    threads = min(threads, MOST_ADDING_THREADS)
    cycles = (splits + finish) * arithmetic_cycles(family, lanes) + splits * load_cycles(family, lanes)
    waits, moved = ceil_divide(splits * lanes, 16), 4 * extents.results * (splits + 1)
    return Grid(ceil_divide(extents.results // lanes, threads), threads, cycles, waits=waits, cache_bytes=moved)
