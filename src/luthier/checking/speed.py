"""Tunes and times one model on a device: the user's, or a built-in one."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from statistics import median
from time import monotonic

from luthier.api.building import partition_for
from luthier.api.compiling import build
from luthier.api.inputs import model_inputs
from luthier.api.tuning import TuneResult, Tuning
from luthier.checking.comparing.differences import difference
from luthier.checking.graphs import Arrays
from luthier.compiler.select.deviation import ranks_scores
from luthier.compiler.select.narrow import rounds_to_bytes
from luthier.devices import Device
from luthier.options.building import BuildOptions, CompileOptions
from luthier.options.running import RunOptions
from luthier.options.tuning import DeviceOptions, TuneOptions
from luthier.resolver.targets import targets_without_device
from luthier.runtime import load
from luthier.target.gpus import APIS
from luthier.tuning.progress import Observer

_TOLERANCE = 1e-3  # of an output's largest value. A deep model adds up more rounding than the small ones
_TURNS, _TURN_SECONDS = 3, 0.3


@dataclass(frozen=True)
class Subject:
    """A model with its inputs, and the outputs that untuned plain sums give on this machine."""

    options: BuildOptions
    inputs: Arrays
    expected: Arrays
    tolerance: float

    @staticmethod
    def of(options: BuildOptions, input_file: Path | None, folder: Path) -> "Subject":
        plain = replace(options, output=folder / "plain.so", no_winograd=True)
        build(plain, targets_without_device(plain), CompileOptions())
        with load(plain.library) as model:
            inputs = model_inputs(model, RunOptions(input=input_file), model.run)
            expected = model.run(inputs)
        # Where values are rounded or ranked, near ties grow into differences that say nothing.
        has_ties = any(rounds_to_bytes(task) or ranks_scores(task) for task in partition_for(plain).tasks)
        tolerance = inf if has_ties else _TOLERANCE
        return Subject(replace(options, output=folder / "model.so"), inputs, expected, tolerance)

    def gap(self, device: Device, library: Path, variant: str | None = None) -> float:
        return difference(device.run_model(library, self.inputs, variant), self.expected)

    def tune(
        self,
        target: str | None,
        host: str | None,
        search: TuneOptions,
        where: DeviceOptions,
        display: Callable[[], AbstractContextManager[Observer]],
    ) -> TuneResult:
        started, library = monotonic(), self.options.library.with_stem(target if target in APIS else "cpu")
        options = replace(self.options, output=library, targets=(target,) if target else (), target_host=host)
        with Tuning(options, search, where) as tuning, display() as observer:
            result = tuning.run(observer, started, command="luthier check --time 2m")
        if result.interrupted:
            raise KeyboardInterrupt
        return result

    def race(self, devices: Sequence[Device]) -> list[tuple[str, float, float]]:
        """Return the variant, the median seconds and the gap of each device's own untuned library.

        They take turns, so that heat affects all alike.
        """
        built = [
            build(
                replace(self.options, output=self.options.library.with_stem(f"cores{number}")),
                [device.target()],
                CompileOptions(),
            )
            for number, device in enumerate(devices)
        ]
        samples: list[list[float]] = [[] for _ in devices]
        for _ in range(_TURNS):
            for device, result, own in zip(devices, built, samples, strict=True):
                own += device.time_model(result.library, inputs=self.inputs, seconds=_TURN_SECONDS)[0].samples
        return [
            (result.variants[0], median(own), self.gap(device, result.library))
            for device, result, own in zip(devices, built, samples, strict=True)
        ]
