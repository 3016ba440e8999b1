"""The launches of fused attention, as the estimate sees them."""

from math import prod

from luthier.graph.operators.attention import heads_per_key
from luthier.graph.tasks import Task
from luthier.schedules.epilogue import tail_of
from luthier.schedules.gpu.attention.blocking import Blocking
from luthier.schedules.gpu.attention.parts import MERGING_THREADS
from luthier.schedules.gpu.grids import Grid, arithmetic_cycles, load_cycles
from luthier.schedules.splitting import ceil_divide
from luthier.target.gpus import Family

_SOFTMAX_CYCLES = 14  # for one score
_FINISH_CYCLES = 40  # for one row
_COPY_CYCLES = 6  # to stage one vector
_LOADS_IN_FLIGHT = 4  # of a loop, for each wait
_BROADCAST = 0.5  # the cost of a load from local memory that a whole team shares


def attention_grids(task: Task, blocking: Blocking, parts: int) -> list[Grid]:
    query, key = (task.inputs[number] for number in task.steps[0].inputs[:2])
    heads, length, rows = prod(key.shape[:-2]), key.shape[-2], query.shape[-2] * heads_per_key(query.shape, key.shape)
    family, finish, lanes = blocking.gpu.family, tail_of(task).instructions + 2, blocking.width_lanes
    row_blocks, blocks = ceil_divide(rows, blocking.group_rows), ceil_divide(length, blocking.block * parts)
    sums = blocking.rows * blocking.vectors * arithmetic_cycles(family, lanes)
    copies = ceil_divide(blocking.group_rows * blocking.depth // blocking.depth_lanes, blocking.threads)
    cycles, loads, waits = (blocks * cost for cost in _block_costs(blocking))
    cycles += copies * _COPY_CYCLES + blocking.rows * _FINISH_CYCLES + sums * (finish + blocking.slices - 1)
    loads += (copies + blocking.rows * (blocking.vectors + blocking.slices - 1)) * load_cycles(family, lanes)
    cached = heads * length * (blocking.depth + blocking.width) * key.dtype.bytes
    results = 4 * task.output.size * parts
    main = Grid(
        heads * row_blocks * parts,
        blocking.threads,
        cycles,
        _registers(blocking),
        blocking.shared_bytes,
        barriers=blocks * (4 if blocking.stages else 2) + 2,
        load_cycles=loads,
        waits=waits + ceil_divide(copies, _LOADS_IN_FLIGHT),
        cache_bytes=row_blocks * cached + 4 * prod(query.shape) * parts + results,
        memory_bytes=cached * (length > query.shape[-2]),  # earlier steps wrote a cache
    )
    if parts == 1:
        return [main]
    cycles = parts * (3 * load_cycles(family, lanes) + _SOFTMAX_CYCLES) + _FINISH_CYCLES + lanes * finish
    groups, waits = ceil_divide(task.output.size // lanes, MERGING_THREADS), 2 * ceil_divide(parts, _LOADS_IN_FLIGHT)
    return [main, Grid(groups, MERGING_THREADS, cycles, waits=waits, cache_bytes=results)]


def _block_costs(blocking: Blocking) -> tuple[float, float, float]:
    """Return one thread's cycles of arithmetic, cycles of loads and waits for memory, for a block of keys."""
    family, rows, keys, vectors = blocking.gpu.family, blocking.rows, blocking.keys, blocking.vectors
    deep, wide, run = blocking.depth_lanes, blocking.width_lanes, blocking.run
    steps, mixed, posts = (
        blocking.depth // deep,
        blocking.block // blocking.slices,
        blocking.across // blocking.shuffling,
    )
    # Longer code is slower to fetch, and much slower for a driver to build.
    scoring = rows * keys * arithmetic_cycles(family, deep) * (1 + 0.003 * blocking.unroll) + 2 / blocking.unroll
    sums = rows * vectors * arithmetic_cycles(family, wide)
    cycles = steps * (scoring + rows + keys) + mixed * (sums + vectors + (rows + 2) / run) + sums
    cycles += rows * ((keys + 1) * _SOFTMAX_CYCLES + 3 * (blocking.shuffling.bit_length() - 1) + posts)
    shared = steps * _near(family, deep) + mixed / run * _near(family, run) + _near(family, posts) * (posts > 1)
    loads = rows * (shared * _BROADCAST + keys * (_near(family, 1) + load_cycles(family, 1)) / 2)
    if not blocking.stages:
        # Each thread's key lies in its own cache line, and each line that a wave touches takes the cache a turn.
        spread = max(1, min(family.wave, blocking.across) / 4)
        loads += steps * keys * load_cycles(family, deep) * spread + mixed * vectors * load_cycles(family, wide)
        return cycles, loads, ceil_divide(steps, blocking.unroll) + mixed / run
    copies = [ceil_divide(blocking.block * count, blocking.threads) for count in (steps, blocking.width // wide)]
    loads += steps * keys * _near(family, deep) + mixed * vectors * _near(family, wide)
    loads += sum(copies) * (load_cycles(family, wide) + 2 * _near(family, wide))
    return cycles + sum(copies) * _COPY_CYCLES, loads, sum(ceil_divide(count, _LOADS_IN_FLIGHT) for count in copies)


def _registers(blocking: Blocking) -> int:
    """The sums last. Scores give way to a block's own sums."""
    simd, rows, deep, wide = blocking.gpu.family.simd, blocking.rows, blocking.depth_lanes, blocking.width_lanes
    sums = rows * blocking.vectors * max(wide, simd)
    scoring = rows * blocking.keys * min(deep, simd) + (blocking.keys * blocking.unroll + 1) * deep
    return sums + max(scoring, sums + rows * blocking.run + wide) + 4 * rows + 12


def _near(family: Family, lanes: int) -> float:
    """Return the cycles to load a vector from local memory."""
    return ceil_divide(lanes, family.load_lanes) * (family.shared_cycles or family.load_cycles)
