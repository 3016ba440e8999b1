"""Times whole plans side by side on a device."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from luthier.compiler.pipeline import Assembler, build_library
from luthier.compiler.select.choice import Choice
from luthier.devices import Device, ModelTiming
from luthier.devices.models import Conditions
from luthier.library.program import Program
from luthier.library.reading import library_file
from luthier.library.sizes import Entry, plan_for
from luthier.toolchain import library_folder
from luthier.tuning.size_classes import class_weights

_MOST_PLANS = 7
_MOST_OPEN_BYTES = 1 << 30  # of weights, of which each open plan holds a packed copy


def most_plans_at_once(program: Program) -> int:
    return min(_MOST_PLANS, max(3, _MOST_OPEN_BYTES // (sum(weight.nbytes for weight in program.weights) + 1)))


def time_plans(
    assembler: Assembler,
    device: Device,
    choices: Sequence[Choice],
    threads: int,
    inputs: Sequence[Mapping[str, Any]],
    seconds: float,
    run_limit: float,
) -> tuple[list[ModelTiming], float]:
    """Return the plans' profiles and the seconds that building took. `inputs` are for each of the model's shapes."""
    named = [replace(choice, name=f"plan{number}") for number, choice in enumerate(choices)]
    with library_folder() as folder:
        path, start = folder / "plans.so", time.monotonic()
        build_library(assembler, named, path)
        write_seconds = time.monotonic() - start
        names, conditions = [choice.name for choice in named], Conditions(run_limit=run_limit)
        shapes: list[Mapping[str, Any] | None] = [*inputs] or [None]
        by_shape = [
            device.time_model(path, names, threads, arrays, seconds / len(shapes), profile=True, conditions=conditions)
            for arrays in shapes
        ]
        if not assembler.model.given:  # exact shapes alone, each of which runs its own plan and counts by its time
            return [_together(timings) for timings in zip(*by_shape, strict=True)], write_seconds
        with library_file(path) as file:
            variants = file.description["variants"]
    weights = class_weights(assembler.model.graphs, [timings[0].quiet_seconds for timings in by_shape])
    together = []
    for variant, timings in zip(variants, zip(*by_shape, strict=True), strict=True):
        profiles = zip(variant["plans"], shapes, timings, weights, strict=False)
        together.append(_together([_weighted(variant, *profile) for profile in profiles]))
    return together, write_seconds


def _weighted(
    variant: Entry, plan: Entry, arrays: Mapping[str, Any] | None, timing: ModelTiming, weight: float
) -> ModelTiming:
    """Return the timing with the times that plans are ranked by scaled. They are 0 if an earlier plan ran instead."""
    if arrays is not None and plan_for(variant, arrays) is not plan:
        idle = (0.0,) * len(plan["kernels"])
        return replace(timing, kernel_seconds=idle, quiet_kernel_seconds=idle)
    return replace(timing, quiet_kernel_seconds=tuple(weight * seconds for seconds in timing.quiet_kernel_seconds))


def _together(timings: Sequence[ModelTiming]) -> ModelTiming:
    """Return the sum of the timings at each of a library's shapes."""
    return ModelTiming(
        tuple(map(sum, zip(*(timing.samples for timing in timings), strict=False))),
        tuple(seconds for timing in timings for seconds in timing.kernel_seconds),
        tuple(seconds for timing in timings for seconds in timing.quiet_kernel_seconds),
        max(timing.deviation for timing in timings),
    )
