"""How well the default CUDA kernels fill a card at batch 1. All is counted and nothing is run, so it needs no GPU.

Registers and shared memory are what ptxas reports, and a multiprocessor's limits are NVIDIA's. A launch keeps the card
busy by the product of two shares:

- spread: its blocks, over the blocks that there would be if every multiprocessor had as many as the fullest. So one
  without a block counts as idle, and so does one that finishes early.
- warps: those resident on the fullest multiprocessor, over the two for each scheduler that let one issue while the
  other waits.

Run it with `python -m benchmarks.occupancy`. It fails if a kernel with over 1% of the work is less than half busy.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from benchmarks.gpu_check.models import MODELS
from luthier.compiler.emit.descriptions import kernel_spec
from luthier.compiler.emit.objects import BuiltKernel, KernelSpec, build_kernel
from luthier.compiler.pipeline import choose, read_model
from luthier.compiler.select.choice import scheduled_launches
from luthier.compiler.select.costs import Costs
from luthier.schedules.lowering import lower
from luthier.schedules.splitting import ceil_divide
from luthier.target import Target, parse_target
from luthier.target.gpus import Gpu

WARP, WARPS_A_SCHEDULER = 32, 2
LEAST_SHARE, LEAST_BUSY = 0.01, 0.5


@dataclass(frozen=True)
class Launch:
    """One function of a kernel, as a card gets it."""

    gpu: Gpu
    layer: str
    function: str
    blocks: int
    threads: int
    registers: int
    shared_bytes: int
    spilled_bytes: int = 0
    flops: int = 0  # of its whole layer, if it is the longest launch there
    seconds: float = 0.0  # by the estimate

    @property
    def fitting(self) -> int:
        """The blocks that a multiprocessor can hold at once."""
        return self.gpu.unit.resident_groups(WARP, self.threads, self.registers, self.shared_bytes)

    @property
    def on_fullest(self) -> int:
        return ceil_divide(self.blocks, self.gpu.unit_count)

    @property
    def warps(self) -> float:
        """A warp that is partly empty counts in part."""
        return min(self.on_fullest, self.fitting) * self.threads / WARP

    @property
    def occupancy(self) -> float:
        """NVIDIA's theoretical occupancy, which assumes that there are enough blocks."""
        return self.fitting * ceil_divide(self.threads, WARP) * WARP / self.gpu.unit.threads

    @property
    def spread(self) -> float:
        return self.blocks / (self.on_fullest * self.gpu.unit_count)

    @property
    def busy(self) -> float:
        return self.spread * min(1, self.warps / (WARPS_A_SCHEDULER * self.gpu.unit.schedulers))


def launches_of(model: onnx.ModelProto, target: Target) -> list[Launch]:
    """Return the launches of one run with the default schedules, in order."""
    assert target.gpu
    partition, launches = read_model(model), []
    choice = choose(partition, Costs(target))
    built: dict[KernelSpec, BuiltKernel] = {}
    for placed, instance in scheduled_launches(partition, choice.selection, choice.costs):
        if (spec := kernel_spec(choice, placed, instance)) not in built:
            built[spec] = build_kernel(lower(instance, spec.views), target)
        kernel, times = built[spec], instance.schedule.launch_seconds
        layer = placed.task.summary if placed.group else f"copy: {placed.task.summary}"
        for number, (function, seconds) in enumerate(zip(kernel.outline.phases, times, strict=True)):
            usage, flops = kernel.usage[function], placed.task.flops * (number == times.index(max(times)))
            resources = (function.threads, usage.registers, usage.shared_bytes, usage.spilled_bytes)
            launches.append(Launch(target.gpu, layer, function.name, function.items, *resources, flops, seconds))
    return launches


def shares(launches: Sequence[Launch]) -> dict[Launch, tuple[float, float]]:
    """Return each kernel's share of the arithmetic and of the estimated time, with its repeats counted together."""
    flops, seconds = sum(launch.flops for launch in launches), sum(launch.seconds for launch in launches)
    counts = Counter(launches).items()
    return {launch: (count * launch.flops / flops, count * launch.seconds / seconds) for launch, count in counts}


def heavy_kernels(launches: Sequence[Launch]) -> list[Launch]:
    return [launch for launch, own in shares(launches).items() if max(own) > LEAST_SHARE]


def report(title: str, launches: Sequence[Launch]) -> bool:
    """Print the kernels, and return whether the heavy ones are busy enough."""
    heavy, gpu = heavy_kernels(launches), launches[0].gpu
    print(f"\n{title} on sm_{gpu.architecture} with {gpu.unit_count} multiprocessors (counted, not timed)")
    print(
        f"{'layer':56}{'launch':10}runs arithmetic  time blocks threads registers shared"
        " fit/SM occupancy blocks/SM SMs used spread warps/SM busy"
    )
    for launch, (arithmetic, time) in shares(launches).items():
        per_unit = launch.blocks / gpu.unit_count
        print(
            f"{launch.layer[:55]:56}{launch.function:10}{launches.count(launch):4}{arithmetic:11.1%}{time:6.1%}"
            f"{launch.blocks:7}{launch.threads:8}{launch.registers:10}{launch.shared_bytes:7}{launch.fitting:7}"
            f"{launch.occupancy:10.0%}{per_unit:10.1f}{min(per_unit, 1):9.0%}{launch.spread:7.0%}{launch.warps:9.1f}"
            f"{launch.busy:5.0%}{' IDLE' * (launch in heavy and launch.busy < LEAST_BUSY)}"
        )
    copies, least = sum(launch.layer.startswith("copy") for launch in launches), min(launch.busy for launch in heavy)
    mean = sum(launch.busy * time for launch, (_, time) in shares(launches).items())
    spills = sum(launch.spilled_bytes > 0 for launch in launches)
    print(
        f"{len(launches)} launches, of which {copies} are copies and {spills} spill. By time, they are {mean:.0%} busy."
    )
    print(f"{len(heavy)} kernels have over {LEAST_SHARE:.0%} of the work, and the least busy is at {least:.0%}.")
    return least >= LEAST_BUSY


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.occupancy", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["resnet50", "bert-base"])
    parser.add_argument("--targets", nargs="+", default=["cuda -model=1080ti", "cuda -model=a100"])
    options, verdicts = parser.parse_args(arguments), []
    targets = [parse_target(text) for text in options.targets]
    if not all(target.gpu and target.gpu.api == "cuda" for target in targets):
        parser.error("only CUDA's compiler reports registers: give targets such as 'cuda -arch=sm_80'")
    for name in options.models:
        model, _ = MODELS[name]()
        verdicts += [report(name, launches_of(model, target)) for target in targets]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
