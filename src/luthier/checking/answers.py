"""Runs the small models in each instruction set and precision that a device has, against NumPy in float64."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path

import onnx

from luthier.checking import models
from luthier.checking.comparing.differences import difference
from luthier.checking.findings import TOLERANCES, Finding
from luthier.checking.graphs import Arrays, Model
from luthier.compiler.pipeline import Assembler, build_library, choose, read_model
from luthier.compiler.select.choice import Choice
from luthier.compiler.select.costs import Costs
from luthier.devices import Device
from luthier.frontend import import_model
from luthier.graph.evaluate import evaluate_graph
from luthier.graph.fusion import Partition
from luthier.graph.layouts import storage_of
from luthier.schedules.catalogue import spaces_for
from luthier.target import Target
from luthier.target.extensions import BYTES, PRECISIONS, extended, multiplies_signed_bytes

Maker = Callable[[], Model]

_FLOATS = (models.products, models.convolutions, models.blocks, models.attention, models.sequence)
MODELS: Mapping[str, Sequence[Maker]] = {
    **dict.fromkeys(PRECISIONS, _FLOATS),
    "int8": (models.quantised,),
    "4-bit": (models.four_bits,),
}


def forms_of(level: Target, precision: str, device: Device) -> list[Target]:
    """Return each variant that a library for this level and precision may hold, if the device can run it."""
    forms = filter(device.can_run, extended(level, {precision if precision in PRECISIONS else BYTES}))
    return [form for form in forms if precision not in PRECISIONS or precision == (form.half or "f32")]


def reference(model: onnx.ModelProto, inputs: Arrays) -> Arrays:
    return evaluate_graph(import_model(model), inputs, precise=True)


def spread_choice(model: Partition, target: Target) -> Choice:
    """Return a choice that uses as many templates as it can, and 16 bits wherever it can, even if that is slower."""
    costs, uses, replaced = Costs(target), Counter[str](), {}
    for task in model.tasks:
        space = min(spaces_for(task, target), key=lambda space: uses[space.name])
        offered = costs.defaults_among(task, [space])
        replaced[task] = {layouts: offered[layouts] for layouts in offered if storage_of(layouts[0])} or offered
        uses[space.name] += 1
    return choose(model, costs.derived({}, replaced))


class Answers:
    def __init__(self, device: Device, folder: Path) -> None:
        self._device, self._library = device, folder / "answers.so"
        self._expected = cache(lambda make: reference(*make()))

    def check(self, precision: str, form: Target) -> Finding:
        gaps = {make.__name__: self._difference(make, form) for make in MODELS[precision]}
        if wrong := [f"{name} is off by {gap:.1e}" for name, gap in gaps.items() if gap > TOLERANCES[precision]]:
            return Finding(precision, form.name, "WRONG", ", ".join(wrong))
        return Finding(precision, form.name, "ok", f"off by {max(gaps.values()):.1e}")

    def _difference(self, make: Maker, form: Target) -> float:
        source, inputs = make()
        # Winograd runs in float32, and would take the place of a kernel in 16 bits.
        model = read_model(source, signed=multiplies_signed_bytes(form.platform), winograd=not form.half)
        build_library(Assembler(model), [spread_choice(model, form)], self._library)
        return difference(self._device.run_model(self._library, inputs), self._expected(make))
