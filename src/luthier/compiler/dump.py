"""`--dump`: the result of each step of the pipeline, as text in numbered files."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from luthier.codegen import assembly_text, emit_kernels, emit_module
from luthier.compiler.emit.objects import KernelSpec, aligned_buffers, name_functions
from luthier.compiler.select.choice import Choice
from luthier.errors import UsageError
from luthier.graph.actions import Launch, Place, Placement
from luthier.graph.fusion import Partition
from luthier.graph.nodes import Graph, Value
from luthier.ir.printer import format_function
from luthier.schedules.kernel import Kernel

_STEPS = ("import", "simplify", "fuse", "select", "place", "lower", "emit")
_OWN_FILE = re.compile(rf"\d-({'|'.join(_STEPS)})(-\d+)?\.(txt|ll|s|cl|cu)")


class Dump:
    """Writes each step's result into a folder, in place of an earlier dump. Without a folder it does nothing."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._kernel_numbers: dict[KernelSpec, int] = {}
        if folder:
            with _writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
                for path in folder.iterdir():
                    if _OWN_FILE.fullmatch(path.name):
                        path.unlink()

    def graph(self, step: str, graph: Graph) -> Graph:
        self._append(step, _graph_lines(graph))
        return graph

    def partition(self, model: Partition) -> None:
        self._append("fuse", _partition_lines(model))

    def choice(self, choice: Choice) -> None:
        self._append("select", _choice_lines(choice))

    def placement(self, choice: Choice, placement: Placement, specs: Mapping[Launch, KernelSpec]) -> None:
        self._append("place", self._launch_lines(choice, placement, specs))

    def kernel(self, spec: KernelSpec, kernel: Kernel) -> None:
        if not self._folder:
            return
        number = self._kernel_numbers.setdefault(spec, len(self._kernel_numbers))
        target, (named, on_host, on_gpu) = spec.target, name_functions(kernel, "kernel")
        title = f"{spec.task.summary} for {target.name}"
        self._append("lower", [title, *map(format_function, named.values())], f"-{number:03}.txt")
        if on_host:
            self._append("emit", [emit_module(on_host, target)], f"-{number:03}.ll")
            self._append("emit", [assembly_text(on_host, target)], f"-{number:03}.s")
        if target.gpu and on_gpu:
            text = emit_kernels(on_gpu, target.gpu, aligned_buffers(kernel))
            self._append("emit", [text], f"-{number:03}.{'cu' if target.gpu.api == 'cuda' else 'cl'}")

    def _launch_lines(self, choice: Choice, placement: Placement, specs: Mapping[Launch, KernelSpec]) -> Iterator[str]:
        yield f"variant {choice.name}"
        for launch in placement.all_launches:
            role = " (at open)" if launch.is_at_open else "" if launch.group else " (copy)"
            yield f"  kernel {self._kernel_numbers[specs[launch]]:03}: {json.dumps(launch.name)}{role}"
            yield from (f"    reads {_place(place)}" for place in launch.places[:-1])
            yield f"    writes {_place(launch.places[-1])}"

    def _append(self, step: str, lines: Iterable[str], ending: str = ".txt") -> None:
        """Add to the step's file, in which a model's shapes and a library's variants follow one another."""
        if self._folder:
            path = self._folder / f"{_STEPS.index(step) + 1}-{step}{ending}"
            with _writing(self._folder), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(f"{line}\n" for line in lines)


NO_DUMP = Dump()


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot dump into {folder}: {error.strerror}", "give --dump a writable folder") from None


def _graph_lines(graph: Graph, indent: str = "") -> Iterator[str]:
    yield f"{indent}graph({', '.join(map(_value, graph.inputs))})"
    for node in graph.nodes:
        operands = [_value(value) if value.is_fixed else json.dumps(value.name) for value in node.inputs]
        attributes = [f"{name}={value!r}" for name, value in node.attributes.items()]
        yield f"{indent}  {_value(node.output)} = {node.operator}({', '.join(operands + attributes)})"
        for body in node.bodies:
            yield from _graph_lines(body, indent + "    ")
    yield f"{indent}  return {', '.join(json.dumps(value.name) for value in graph.outputs.values())}"


def _partition_lines(model: Partition) -> Iterator[str]:
    numbers = {task: number for number, task in enumerate(model.tasks)}
    wholes = {block.whole for block in model.blocks}
    for group in model.all_groups:
        yield f"task {numbers[group.task]}: {group.task.summary}{' (a block of the groups above)' * (group in wholes)}"
        yield from (f"  {node.operator} {json.dumps(node.name)}" for node in group.nodes)


def _choice_lines(choice: Choice) -> Iterator[str]:
    yield f"variant {choice.name}"
    for group, instance in choice.selection.instances.items():
        schedule, candidate = instance.schedule, instance.candidate
        yield f"  {json.dumps(group.name)}: {schedule.algorithm}, estimated at {1e6 * schedule.seconds:.3g} us"
        yield f"    layouts: {', '.join(schedule.layouts)}"
        yield f"    {candidate.space}({', '.join(f'{name}={answer}' for name, answer in candidate.choices)})"


def _value(value: Value) -> str:
    return f"{json.dumps(value.name)}: {'constant ' * value.is_fixed}{value.dtype.name}{list(value.shape)}"


def _place(place: Place) -> str:
    storage, view = place.storage, place.view
    where = f"{storage.kind} {json.dumps(storage.value.name)} + {view.offset}"
    halo = f", halo {view.halo}" if view.halo else ""
    return f"{where}: {view.layout} {list(view.shape)}, strides {list(view.strides)}{halo}"
