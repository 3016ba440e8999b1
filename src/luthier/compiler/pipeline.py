"""The whole compiler, in reading order. Every library is built here, and tuning only changes what `Costs` knows.

read_model      import, simplify, fuse
choose          select
Assembler       place, lower, emit, write plans
build_library   link
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

from luthier.compiler.dump import NO_DUMP, Dump
from luthier.compiler.emit.descriptions import describe_kernel, describe_variant, host_notes, kernel_spec
from luthier.compiler.emit.objects import BuiltKernel, KernelSpec, build_kernel
from luthier.compiler.emit.threads import compiler_threads
from luthier.compiler.memory.gpu_planning import GpuPlanWriter
from luthier.compiler.memory.planning import PlanWriter
from luthier.compiler.memory.shared import SharedParts
from luthier.compiler.memory.tied import lower_spec, tie_lookups
from luthier.compiler.select.choice import Choice, placements_of, schedule_of
from luthier.compiler.select.costs import Costs
from luthier.compiler.select.narrow import unfused_notes
from luthier.compiler.select.packings import share_packings
from luthier.compiler.select.selection import select
from luthier.frontend import Shapes, import_shapes, parse_model, with_state
from luthier.graph.control import failure_notes
from luthier.graph.fusion import Partition, partition
from luthier.graph.passes import simplify
from luthier.graph.steering import steering_values
from luthier.ir.extents import Dim
from luthier.library.program import Program, StateInfo, Variant
from luthier.schedules.space import Instance
from luthier.toolchain import write_library


def read_model(
    source: str | PathLike[str] | Any,
    shapes: Shapes | None = None,
    consts: Mapping[str, Any] | None = None,
    signed: bool = False,
    winograd: bool = True,
    dump: Dump = NO_DUMP,
    dims: Mapping[str, Dim] | None = None,
    state: Sequence[str] = (),
) -> Partition:
    """Return the tasks of an ONNX file or message. With `signed`, quantised activations are int8 and not uint8."""
    parsed = with_state(parse_model(source), state, consts or {})
    graphs, given = import_shapes(parsed, shapes or {}, consts or {}, dims or {})
    graphs = [dump.graph("import", graph) for graph in graphs]
    graphs = [dump.graph("simplify", simplify(graph, signed)) for graph in graphs]
    model = replace(partition(*graphs, winograd=winograd), given=given)
    dump.partition(model)
    return model


def choose(model: Partition, costs: Costs) -> Choice:
    """Return the variant with the schedules and layouts that cost least."""
    return Choice(costs.target.name, share_packings(select(model, costs), costs), costs)


class Assembler:
    """Turns choices into a program. It keeps its kernels, so a second program costs only those that changed."""

    def __init__(self, model: Partition, dump: Dump = NO_DUMP) -> None:
        self.model, self._dump = model, dump
        self._task_numbers = {task: number for number, task in enumerate(model.tasks)}
        self.built: dict[KernelSpec, BuiltKernel] = {}

    def program(self, choices: Sequence[Choice], notes: Mapping[str, Any] | None = None) -> Program:
        """Return a program with a variant for each choice and a plan for each shape. Its description gets `notes`."""
        first = self.model.graphs[0]
        shared, steering = SharedParts(self.model.graphs), steering_values(first)
        variants = tuple(self._variant(choice, shared) for choice in choices)
        own = {"steering": steering, "ranges": list(map(asdict, self.model.given))}
        return Program(
            choices[0].selection.target.platform,
            variants,
            shared.weights,
            tuple(shared.packings),
            tuple(shared.objects),
            first.folded_inputs,
            {**(notes or {}), **{key: note for key, note in own.items() if note}},
            shared.structure,
            tuple(
                StateInfo(state.input, state.output, old.dtype.onnx, state.capacity, state.growing)
                for state, (old, _) in zip(first.states, first.state_values, strict=True)
            ),
        )

    def _variant(self, choice: Choice, shared: SharedParts) -> Variant:
        """Return the choice's variant, and add to `shared` what its plans need."""
        self._dump.choice(choice)
        placements = placements_of(self.model, choice.selection)
        launches = [launch for placement in placements for launch in placement.all_launches]
        instances = {launch: schedule_of(launch, choice.selection, choice.costs) for launch in launches}
        specs = tie_lookups({launch: kernel_spec(choice, launch, instance) for launch, instance in instances.items()})
        self._build({spec: instances[launch] for launch, spec in specs.items()})
        kernels = {launch: self.built[spec] for launch, spec in specs.items()}
        target, plans = choice.selection.target, []
        for graph, placement in zip(self.model.graphs, placements, strict=True):
            self._dump.placement(choice, placement, specs)
            infos = tuple(
                describe_kernel(launch, instances[launch], kernels[launch], target, self._task_numbers)
                for launch in placement.launches
            )
            writer = GpuPlanWriter if target.gpu else PlanWriter
            plans.append(writer(graph, placement, kernels, shared).plan(infos))
        return describe_variant(choice, tuple(plans), kernels.values())

    def _build(self, instances: Mapping[KernelSpec, Instance]) -> None:
        """Lower each missing kernel here, and emit it on another thread."""
        with compiler_threads() as threads:
            jobs = {}
            for spec in (spec for spec in instances if spec not in self.built):
                kernel = lower_spec(spec, instances)
                self._dump.kernel(spec, kernel)
                jobs[spec] = threads.submit(build_kernel, kernel, spec.target)
            self.built |= {spec: job.result() for spec, job in jobs.items()}


def build_library(
    assembler: Assembler,
    choices: Sequence[Choice],
    path: Path,
    prefix: str | None = None,
    weights: str = "embed",
    fleet: Mapping[str, Any] | None = None,
) -> tuple[str, ...]:
    """Write the library and its header, and return notes on the layers that run slowly or cannot run."""
    program = assembler.program(choices, {"fleet": fleet} if fleet else {})
    write_library(program, path, prefix, weights)
    return (*host_notes(program), *unfused_notes(assembler.model), *failure_notes(assembler.model.graphs))
