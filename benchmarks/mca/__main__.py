"""How near the default AArch64 kernels come to the multiply-add peak, in llvm-mca's models of Neoverse N1 and V2.

    python -m benchmarks.mca
    python -m benchmarks.mca model.onnx --precision f16 --only 'conv3x3' --kernels --worst 5 --listing

Each kernel with a product runs once under qemu, which counts its basic blocks. A hot loop is the innermost loop
around a multiply-add. The peak is llvm-mca's own, for independent sums with the core's best instruction for the type.

    by work    the mean of the hot loops' shares of the peak, weighted by their multiply-adds
    by time    the hot loops' cycles at the peak, over their modelled cycles
    whole      the same over all of these kernels' cycles, with epilogues, copies and outer loops
    covered    the share of the model's multiply-adds that is in kernels with hot loops
    spills     accesses of the stack in hot loops, for every 1,000 of their instructions

Nothing is timed. Every load hits L1, every branch is predicted, and each loop is in its steady state. Kernels without
products, such as normalisations and pools, are left out. Padding is not work; Winograd's transforms are.
"""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.mca.assembly import Block
from benchmarks.mca.cores import CORES
from benchmarks.mca.counting import PLATFORM, block_counts
from benchmarks.mca.loops import Loop, modelled_loops
from benchmarks.models import MODELS, Unavailable, input_shapes, model_path
from luthier.compiler.emit.descriptions import kernel_spec
from luthier.compiler.emit.objects import KernelSpec
from luthier.compiler.pipeline import choose, read_model
from luthier.compiler.select.choice import Choice, scheduled_launches
from luthier.compiler.select.costs import Costs
from luthier.compiler.select.narrow import extend_targets
from luthier.errors import LuthierError
from luthier.graph.fusion import Partition
from luthier.graph.tasks import Task
from luthier.schedules.lowering import lower
from luthier.schedules.space import Instance
from luthier.target import Target, parse_target

PRECISIONS = ("f32", "f16", "int8")
_HEADINGS = ("Model", "Type", "Core", "By work", "By time", "Whole", "Covered", "Spills", "Million cycles")


@dataclass(frozen=True)
class Profile:
    """A kernel on one core."""

    instance: Instance
    launches: int
    loops: Sequence[Loop]

    @property
    def title(self) -> str:
        return _title(self.instance)


def _title(instance: Instance) -> str:
    return f"{instance.schedule.algorithm}: {instance.task.summary}"


def _has_products(task: Task) -> bool:
    return any(step.kind == "anchor" for step in task.steps)


def profiles(model: Partition, precision: str, cores: Sequence[str], only: str) -> Iterator[tuple[str, list[Profile]]]:
    """Yield each core with the kernels of the variant that it would pick."""
    choices: dict[Target, Choice] = {}
    counts: dict[KernelSpec, dict[Block, int]] = {}
    for core in cores:
        forms = extend_targets(model, [parse_target(f"{PLATFORM} -mcpu={core}")], precision)
        target = next(form for form in forms if not form.features & CORES[core])
        choice = choices[target] = choices.get(target) or choose(model, Costs(target))
        instances, launches = {}, Counter[KernelSpec]()
        for launch, instance in scheduled_launches(model, choice.selection, choice.costs):
            if _has_products(launch.task) and re.search(only, _title(instance)):
                spec = kernel_spec(choice, launch, instance)
                instances[spec] = instance
                launches[spec] += 1
        found = []
        for spec, instance in instances.items():
            counts[spec] = counts.get(spec) or block_counts(lower(instance, spec.views), target)
            loops = modelled_loops(counts[spec], instance.task.flops // 2, core)
            found.append(Profile(instance, launches[spec], loops))
        yield core, found


def _every_loop(kernels: Sequence[Profile]) -> list[tuple[int, Loop]]:
    return [(kernel.launches, loop) for kernel in kernels for loop in kernel.loops]


def shares(kernels: Sequence[Profile]) -> tuple[float, float, float]:
    """Return the share of the peak by work, by time, and over the whole kernels."""
    hot = [(times, loop) for times, loop in _every_loop(kernels) if loop.products]
    if not hot:
        return 0, 0, 0
    work, busy = (sum(times * getattr(loop, name) for times, loop in hot) for name in ("work", "busy"))
    by_work = sum(times * loop.work * loop.busy / loop.cycles for times, loop in hot) / work
    return by_work, busy / sum(times * loop.cycles for times, loop in hot), busy / _cycles(kernels)


def spills(kernels: Sequence[Profile]) -> float:
    hot = [(times, loop) for times, loop in _every_loop(kernels) if loop.products]
    return 1000 * sum(n * loop.spills for n, loop in hot) / max(1, sum(n * loop.instructions for n, loop in hot))


def _cycles(kernels: Sequence[Profile]) -> float:
    return sum(times * loop.cycles for times, loop in _every_loop(kernels))


def _row(model: Partition, kernels: Sequence[Profile]) -> list[str]:
    covered = sum(k.launches * k.instance.task.flops for k in kernels if any(loop.products for loop in k.loops))
    wholes = {block.whole for block in model.blocks}
    groups = (group for group in model.all_groups if group not in wholes and _has_products(group.task))
    percentages = (*shares(kernels), covered / max(1, sum(group.task.flops for group in groups)))
    spilled = f"{spills(kernels):.1f}"
    return [*(f"{share:.1%}" for share in percentages), spilled, f"{_cycles(kernels) / 1e6:.2f}"]


def _kernel_lines(kernels: Sequence[Profile]) -> Iterator[str]:
    for kernel in sorted(kernels, key=lambda kernel: -_cycles([kernel])):
        figures = " ".join(f"{share:4.0%}" for share in shares([kernel]))
        answers = " ".join(f"{name}={answer}" for name, answer in kernel.instance.candidate.choices)
        yield f"  {_cycles([kernel]) / 1e6:7.2f} M {figures} spills {spills([kernel]):<5.1f} {kernel.title}"
        yield f"{'':12}{answers}"


def _worst_lines(kernels: Sequence[Profile], count: int, listing: bool) -> Iterator[str]:
    """Describe the loops, hot or not, that lose the most cycles against the peak."""
    loops = [(kernel, loop) for kernel in kernels for loop in kernel.loops]
    for kernel, loop in sorted(loops, key=lambda pair: pair[0].launches * (pair[1].busy - pair[1].cycles))[:count]:
        lost = (loop.cycles - loop.busy) * kernel.launches / _cycles(kernels)
        figures = f"{loop.busy / loop.cycles:4.0%} of the peak, {loop.spills} spills"
        yield f"  loses {lost:5.1%}: {figures}, {loop.label} of {kernel.title}"
        for times, code in loop.listing if listing else ():
            yield "\n        ".join((f"      {times} times:", *code))


def _read(name: str, precision: str) -> Partition | None:
    """Return the model, or None if it has no such form. A file runs in int8 if it was quantised."""
    name = f"{name}-int8" if precision == "int8" and name in MODELS else name
    if name in MODELS:
        return read_model(model_path(name), input_shapes(name), signed=True)
    return None if precision == "int8" else read_model(name, signed=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", nargs="*", default=("resnet50", "mobilenetv2", "minilm"), help="names, or ONNX files of fixed shapes")
    add("--precision", nargs="+", choices=(*PRECISIONS, "bf16"), default=PRECISIONS, help="a quantised file needs f32")
    add("--cores", nargs="+", choices=CORES, default=[*CORES])
    add("--only", default="", metavar="PATTERN", help="the kernels whose algorithm or summary has this pattern")
    add("--kernels", action="store_true", help="list each kernel's cycles, three shares, spills and knobs")
    add("--worst", type=int, default=3, metavar="N", help="list the loops that lose the most cycles (default 3)")
    add("--listing", action="store_true", help="with their instructions")
    options = parser.parse_args(arguments)
    rows = [_HEADINGS, ["---"] * len(_HEADINGS)]
    for name in options.models:
        for precision in options.precision:
            if (model := _read(name, precision)) is None:
                continue
            title = MODELS[name].title if name in MODELS else Path(name).name
            cores = [core for core in options.cores if precision not in CORES[core]]
            for core, kernels in profiles(model, precision.replace("int8", "f32"), cores, options.only):
                rows.append([title, precision, core.removeprefix("neoverse-").upper(), *_row(model, kernels)])
                lines = _kernel_lines(kernels if options.kernels else ())
                print(", ".join(rows[-1]), *lines, *_worst_lines(kernels, options.worst, options.listing), sep="\n")
    print("\nModelled by llvm-mca, not measured. --help says what that leaves out.\n")
    print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n")


if __name__ == "__main__":
    try:
        main()
    except (Unavailable, LuthierError) as error:
        sys.exit(f"error: {error}")
