"""The analytic estimate. It only has to rank schedules, so one nominal core stands for all."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from math import gcd, log1p

from luthier.graph.tasks import Task
from luthier.ir.fragments import MatrixInstruction
from luthier.schedules.space import Halos, Layouts, Lower, Schedule
from luthier.schedules.splitting import ceil_divide, tile_sizes
from luthier.target.hardware import Target

_CYCLES_PER_SECOND = 3.3e9
_MULTIPLIERS, _MULTIPLY_LATENCY, _LOADS, _ISSUE = 2, 4.7, 2, 4.5
_CALL_CYCLES, _BARRIER_CYCLES, _ITEM_CYCLES = 200, 1500, 25
_SLOWNESS = 4  # the items that a fast core does while a slow one does one
_LEAST_SHARED = 1 << 14  # operations
# What a byte adds to a kernel that has arithmetic to overlap it with.
_L2_CYCLES, _L3_CYCLES, _EXCHANGE_CYCLES = 0.004, 0.03, 0.4
_MEMORY_OVER_L3, _L3_SHARES = 2.0, 4.0
LINE_BYTES = 64
WAY_BYTES = 4096  # in most CPUs, a way of L1 spans a page
_SPARE_WAYS = 6  # the rest are taken by weights and results
# Memory serves one core at this many bytes a cycle, and several cores little faster.
MEMORY_BYTES, _MOST_MEMORY_SPEED_UP = 4.5, 1.6


def step_cycles(target: Target, rows: int, vectors: int, unroll: int) -> float:
    """Estimate the cycles for one reduction step of a register tile."""
    products = rows * vectors
    if target.has_lane_products:
        others = vectors + rows / min(unroll, target.lanes(4)) + (3 + rows) / unroll  # loads, and their addresses
        if target.in_order:  # one vector instruction at a time
            return max(products + others, 2 * _MULTIPLY_LATENCY)
        return max(products / _MULTIPLIERS, _MULTIPLY_LATENCY) + others / _ISSUE
    instructions = products * (1 if target.has_fma else 3) + rows + vectors + 3 / unroll
    limits = (products / _MULTIPLIERS, (rows + vectors) / _LOADS, instructions / _ISSUE, _MULTIPLY_LATENCY)
    # Running close to a second limit costs something too.
    return max(limits) + 0.06 * sum(limits[1:])


def matrix_step_cycles(target: Target, matrix: MatrixInstruction, rows: int, vectors: int, unroll: int) -> float:
    """Like `step_cycles`. Rows are rounded up to whole bands, and a shuffle puts each band's words together."""
    bands = ceil_divide(rows, matrix.rows)
    products = bands * matrix.rows * vectors
    others = matrix.depth * vectors + rows / min(unroll, target.lanes(4) // matrix.depth) + (3 + rows) / unroll
    if target.in_order:
        return max(products + bands + others, 2 * matrix.depth * _MULTIPLY_LATENCY)
    return max(products / _MULTIPLIERS, matrix.depth * _MULTIPLY_LATENCY) + bands / _MULTIPLIERS + others / _ISSUE


@lru_cache(maxsize=4096)
def product_cycles(
    target: Target,
    extent: int,
    rows: int,
    vectors: int,
    depth: float,
    unroll: int,
    finish: float,
    matrix: MatrixInstruction | None = None,
) -> float:
    """Estimate the cycles for one panel over `extent` rows. `finish` is the cycles to store a vector of results."""
    step = partial(matrix_step_cycles, target, matrix) if matrix else partial(step_cycles, target)
    finish += bool(matrix) / _MULTIPLIERS  # a shuffle takes each vector out of its fragments
    return sum(
        count * (depth * step(size, vectors, unroll) + size * vectors * finish + 12)
        for size, count in tile_sizes(extent, rows, matrix.rows if matrix else 1)
    )


def crowding(rows: int, stride_bytes: int) -> float:
    """Return the slowdown from a tile's rows falling into the same sets of L1 and evicting each other."""
    return 1 + 0.06 * max(0, ceil_divide(rows * gcd(stride_bytes, WAY_BYTES), WAY_BYTES) - _SPARE_WAYS)


@dataclass
class Work:
    """The estimated cycles and memory traffic of one phase of a kernel, summed over all threads."""

    items: int
    cycles: float = 0.0
    l2_bytes: float = 0.0
    l3_bytes: float = 0.0
    weight_bytes: float = 0.0  # from memory
    exchanged_bytes: float = 0.0  # between cores
    prefetched: bool = False
    evenness: float = 1.0  # the largest item over the mean
    notes: dict[str, float] = field(default_factory=dict)

    def read(self, target: Target, size: float, kept: float) -> None:
        """Charge for reading `size` bytes again, after `kept` other bytes have passed through the caches."""
        beyond_l2 = min(1.0, max(0.0, 1.6 * kept / target.l2_bytes - 1))
        # Other cores and programs have most of L3.
        beyond_l3 = min(1.0, max(0.0, _L3_SHARES * kept / target.l3_bytes - 0.5))
        self.l3_bytes += size * (beyond_l2 + _MEMORY_OVER_L3 * beyond_l3)
        self.l2_bytes += size * min(1.0, max(0.0, 1.6 * kept / target.l1_bytes - 1))

    def split_by_columns(self, target: Target, source_bytes: float, result_bytes: float) -> None:
        """Charge for the traffic between cores when threads split the columns, so that each touches every row."""
        self.exchanged_bytes += (source_bytes + result_bytes / target.threads) * (target.threads - 1)

    def imbalance(self, target: Target) -> float:
        """Return the busiest thread's share over the mean: above 1 even for equal shares, as cores' speeds differ."""
        if target.threads == 1:
            return 1.0
        fast = min(target.fast_cores or target.threads, target.threads)
        # A slow core takes only the items that it can finish in time (runtime/c/os/pace.h).
        turns, left = divmod(self.items, _SLOWNESS * fast + target.threads - fast)
        rounds = _SLOWNESS * turns + min(_SLOWNESS, ceil_divide(left, fast))
        return (rounds + 0.1) * target.threads / self.items * self.evenness

    def seconds(self, target: Target) -> float:
        busy = self.cycles + self.items * _ITEM_CYCLES + self.l2_bytes * _L2_CYCLES + self.l3_bytes * _L3_CYCLES
        busy += self.exchanged_bytes * _EXCHANGE_CYCLES
        busy *= self.imbalance(target) / target.threads
        waiting = self.weight_bytes / MEMORY_BYTES / min(target.threads, self.items, _MOST_MEMORY_SPEED_UP)
        overlapped = max(busy, waiting) + (0.2 if self.prefetched else 0.6) * min(busy, waiting)
        call = _BARRIER_CYCLES if target.threads > 1 and self.items > 1 else _CALL_CYCLES
        return (overlapped + call) / _CYCLES_PER_SECOND


def is_worth_sharing(task: Task) -> bool:
    """Whether to cut the task into work items even for one thread, since the library may be run on several."""
    return task.flops > _LEAST_SHARED


def cpu_schedule(
    name: str, target: Target, layouts: Layouts, phases: Sequence[Work], lower: Lower, halos: Halos | None = None
) -> Schedule:
    """Return the schedule with these phases' estimate. Most features are ratios, which carry over between tasks."""
    cycles = sum(phase.cycles for phase in phases) + 1
    main = max(phases, key=lambda phase: phase.cycles)
    features = {
        "log_cycles": log1p(cycles),
        "log_items": log1p(main.items),
        "phases": len(phases),
        "imbalance": main.imbalance(target),
        "l2_bytes_per_cycle": sum(phase.l2_bytes for phase in phases) / cycles,
        "l3_bytes_per_cycle": sum(phase.l3_bytes for phase in phases) / cycles,
        "weight_bytes_per_cycle": sum(phase.weight_bytes for phase in phases) / cycles,
        "exchanged_bytes_per_cycle": sum(phase.exchanged_bytes for phase in phases) / cycles,
        "prefetched": float(main.prefetched),
        **main.notes,
    }
    return Schedule(name, layouts, sum(phase.seconds(target) for phase in phases), lower, features, halos or {})
