"""Helpers of every GPU space: work-groups within the device's limits, the estimate, and teams of threads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import gcd, hypot, log1p, prod

from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Expr
from luthier.ir.index import Index, Indices, unflatten
from luthier.ir.loops import TEXEL, Exchange
from luthier.ir.tensors import Reducer, combined
from luthier.schedules.gpu.layouts import halved_share
from luthier.schedules.space import Choose, Layouts, Lower, Rejected, Schedule
from luthier.schedules.splitting import ceil_divide
from luthier.target.gpus import Family, Gpu
from luthier.target.hardware import Target

# A driver may allow a kernel fewer threads than the device, and says so only once it is built. Where threads do not
# meet, the runtime then launches smaller groups. Where they do, a default keeps to what every driver allows.
_MOST_SAFE_THREADS = 32
_MOST_USUAL_THREADS = 256  # drivers rarely allow more to a kernel that holds a tile in registers
_MOST_THREADS = 512
_LAUNCH_SECONDS = {"opencl": 5e-6, "cuda": 2e-6}
_BARRIER_CYCLES, _THREAD_CYCLES, _GROUP_CYCLES = 30, 20, 40
_CYCLES_BETWEEN_WAITS = 100  # of a thread, in a kernel that does not count its waits
_ENOUGH_FILL = 0.6
_STALLS = 0.8  # cycles that a wave alone on its scheduler waits for its own results, for each that it works
_IMAGE_SAVING = 0.6
# Of a kernel's work, if every tensor is in halves. A prior: about half of it is waiting for memory.
_HALVES_SAVE = 0.25


def gpu_of(target: Target) -> Gpu:
    assert target.gpu
    return target.gpu


def powers_of_two(most: int, enough: int | None = None) -> list[int]:
    """Return the powers of two up to `most`, stopping at the first that reaches `enough`."""
    return [1 << power for power in range(most.bit_length()) if enough is None or not power or 1 << power - 1 < enough]


def common_divisor(number: int, extent: int) -> int:
    """Return the greatest divisor of a number that the extent is a multiple of at every size."""
    index = Index.of(extent)
    return gcd(number, index.constant, *index.terms.values())


def choose_lanes(choose: Choose, gpu: Gpu, extent: int, is_image: bool, name: str = "lanes") -> int:
    widths = [width for width in powers_of_two(max(8, gpu.family.load_lanes)) if extent % width == 0]
    return choose(name, [TEXEL] if is_image else widths)


def choose_threads(choose: Choose, positions: int, name: str = "threads", most: int = _MOST_THREADS) -> int:
    return choose(name, powers_of_two(most, positions))


@contextmanager
def each_position(name: str, shape: Sequence[int], threads: int) -> Iterator[tuple[Builder, Indices]]:
    """Yield the builder of a function with a thread for each position in `shape`, and that position."""
    builder = Builder(name, ceil_divide(prod(shape), threads), threads=threads)
    position = builder.item[0] * threads + builder.thread
    with builder.when(prod(shape) - 1 - position):  # the last group's spare threads do nothing
        yield builder, unflatten(position, shape)


def shared_out(builder: Builder, shape: Sequence[int], team: int, member: Index) -> Iterator[Indices]:
    """Loop over one member's share of the positions in `shape`, which a team of threads takes in turns."""
    with builder.loop("turn", ceil_divide(prod(shape), team)) as turn:
        position = turn * team + member
        with builder.when(prod(shape) - 1 - position):
            yield unflatten(position, shape)


def across_team(builder: Builder, reducer: Reducer, total: Expr, team: int) -> Expr:
    """Combine the values of each run of `team` threads, for all of them. Every thread of the group must get here."""
    for distance in reversed(powers_of_two(team)[:-1]):
        own = builder.let(total)
        total = combined(reducer, own, builder.let(Exchange(own, distance)))
    return builder.let(total)


def arithmetic_cycles(family: Family, lanes: int) -> int:
    return ceil_divide(lanes, family.simd)


def load_cycles(family: Family, lanes: int, is_image: bool = False) -> float:
    return ceil_divide(lanes, family.load_lanes) * family.load_cycles * (_IMAGE_SAVING if is_image else 1)


@dataclass(frozen=True)
class Grid:
    """One launch, as the estimate sees it."""

    groups: int
    threads: int  # in each
    cycles: float  # of one thread
    registers: int = 16
    shared_bytes: int = 0
    barriers: int = 0  # that one thread passes
    load_cycles: float = 0  # of one thread's loads and stores, if `cycles` leaves them out. The two then overlap
    waits: float = 0  # of one thread for a load that misses the nearest cache, if they are counted
    prefetches: bool = False  # it works while it waits
    cache_bytes: float = 0  # between all units and the device's last cache
    memory_bytes: float = 0  # that come from memory, as weights do
    result_bytes: float = 0  # that it writes at its end, when there is nothing left to overlap with

    @staticmethod
    def flat(positions: int, threads: int, cycles: float, registers: int = 16) -> "Grid":
        return Grid(ceil_divide(positions, threads), threads, cycles, registers)

    def check(self, gpu: Gpu) -> None:
        if self.threads > gpu.most_threads:
            raise Rejected(f"a work-group of {self.threads} is above the device's limit of {gpu.most_threads}")
        if self.shared_bytes > gpu.shared_bytes:
            raise Rejected(f"{self.shared_bytes} bytes of local memory are above the device's {gpu.shared_bytes}")

    def resident(self, gpu: Gpu) -> int:
        """Return how many of its groups fit on a compute unit at once."""
        return max(1, gpu.unit.resident_groups(gpu.family.wave, self.threads, self.registers, self.shared_bytes))

    def occupancy(self, gpu: Gpu) -> float:
        """Return the share of the device's room for threads that it fills."""
        return min(self.groups / gpu.unit_count, self.resident(gpu)) * self.threads / gpu.unit.threads

    def fill(self, gpu: Gpu) -> float:
        """Return the share of the device that is busy, if each scheduler needs two waves."""
        fullest, enough = ceil_divide(self.groups or 1, gpu.unit_count), 2 * gpu.unit.schedulers * gpu.family.wave
        spread = self.groups / (fullest * gpu.unit_count)
        return spread * min(1.0, min(fullest, self.resident(gpu)) * self.threads / enough)

    def seconds(self, gpu: Gpu) -> float:
        """The launch takes as long as its busiest unit, which works through its groups in rounds."""
        unit, resident = gpu.unit, self.resident(gpu)
        rounds, rest = divmod(ceil_divide(self.groups, gpu.unit_count), resident)
        cycles = (rounds and rounds * self._round(gpu, resident)) + (rest and self._round(gpu, rest))
        memory = self.memory_bytes / unit.memory_bytes / gpu.unit_count
        cycles = _overlapped(cycles, memory) + self.result_bytes / unit.cache_bytes / gpu.unit_count
        # Few waves expose the stalls that are not counted here, such as those for the first instructions.
        cycles *= 1 + max(0.0, _ENOUGH_FILL - self.fill(gpu))
        return _LAUNCH_SECONDS[gpu.api] + cycles / (1e9 * unit.gigahertz)

    def _round(self, gpu: Gpu, groups: int) -> float:
        """Return the cycles that a unit takes for so many groups side by side."""
        unit, wave = gpu.unit, gpu.family.wave
        spilling = max(1.0, self.registers / min(gpu.family.registers, unit.registers // self.threads)) ** 2
        if wave == 1:  # a processor takes the threads in turn, and pays for each at each barrier
            own = self.cycles + 0.3 * self.load_cycles + _THREAD_CYCLES + self.barriers * 3 * _BARRIER_CYCLES
            return self.threads * own * spilling + _GROUP_CYCLES + self.cache_bytes / self.groups / unit.cache_bytes
        waves = ceil_divide(self.threads, wave)
        # Waves that share a scheduler hide one another's stalls. All schedulers share the path of loads.
        sharing, issue = ceil_divide(groups * waves, unit.schedulers), wave * unit.schedulers / unit.cores
        own = (self.cycles + _THREAD_CYCLES) * spilling
        loading = groups * waves * self.load_cycles * unit.load_cost * wave / unit.cores
        fetching = groups * self.cache_bytes / self.groups / unit.cache_bytes
        busy = _overlapped(own * (sharing * issue + _STALLS), loading, fetching) + groups * _GROUP_CYCLES
        # While one wave waits, others work. Between barriers, a group's waves all wait together.
        alone = busy / (groups if self.barriers else sharing)
        waiting = (self.waits or 1 + self.cycles / _CYCLES_BETWEEN_WAITS) * unit.latency
        if self.prefetches:
            waiting = _overlapped(waiting, alone) - alone + unit.latency
        waiting += self.barriers * _BARRIER_CYCLES * (1 + waves / 8)
        return hypot(busy, ((alone + waiting) ** 2 - alone**2) ** 0.5)


def _overlapped(first: float, second: float, third: float = 0.0) -> float:
    """Return the time of things that go on at once: the longest, and somewhat more if another is close."""
    return float((first**3 + second**3 + third**3) ** (1 / 3))


def _operand_bytes(task: Task) -> int:
    """Return the bytes that any kernel must move. A table that is looked up is not read whole."""
    most = max(task.flops, task.output.size)
    return sum(min(tensor.size, most) * tensor.dtype.bytes for tensor in (*task.input_tensors, task.output))


def gpu_schedule(name: str, task: Task, gpu: Gpu, layouts: Layouts, grids: Sequence[Grid], lower: Lower) -> Schedule:
    """Return the schedule for these launches. Raises Rejected if one of them exceeds a limit of the device."""
    for grid in grids:
        grid.check(gpu)
    if not any(grid.cache_bytes for grid in grids):
        grids = [replace(grids[0], cache_bytes=_operand_bytes(task)), *grids[1:]]
    times = [grid.seconds(gpu) for grid in grids]
    family, main, seconds = gpu.family, grids[times.index(max(times))], sum(times)
    features = {
        "phases": len(grids),
        "log_groups": log1p(main.groups),
        "threads": main.threads,
        "log_thread_cycles": log1p(main.cycles),
        "cycles_per_flop": main.groups * main.threads * main.cycles / (task.flops + 1),
        "registers": main.registers,
        "shared_bytes": main.shared_bytes,
        "occupancy": main.occupancy(gpu),
        "fill": main.fill(gpu),
    }
    is_safe = gpu.api == "cuda" or all(
        grid.threads <= (_MOST_SAFE_THREADS if grid.barriers else _MOST_USUAL_THREADS) for grid in grids
    )
    is_safe &= all(grid.registers <= family.registers for grid in grids)
    seconds -= (seconds - len(grids) * _LAUNCH_SECONDS[gpu.api]) * _HALVES_SAVE * halved_share(task, layouts)
    return Schedule(name, layouts, seconds, lower, features, may_be_default=is_safe, launch_seconds=tuple(times))
