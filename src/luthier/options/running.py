"""The options that `run` and `bench` share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from luthier.ir.extents import Dim
from luthier.options.building import BuildOptions
from luthier.options.declaring import PATH, Options, ValueType, option, shared_option, text, whole
from luthier.options.tuning import DeviceOptions


@dataclass(frozen=True)
class RunOptions(Options):
    input: Path | None = shared_option(DeviceOptions, "input")
    dims: Mapping[str, Dim] = option(
        BuildOptions.declared()["dims"].type,
        "NAME=N",
        "A dimension's size in seeded inputs. Repeatable. Default: its first usual size.",
        default={},
        flag="--dim",
    )
    shapes: Mapping[str, Sequence[Sequence[int | Dim]]] = option(
        BuildOptions.declared()["shapes"].type,
        "NAME=1,3,224,224",
        "A seeded input's shape.",
        default={},
        flag="--shape",
    )
    threads: int | None = shared_option(BuildOptions, "threads")
    variant: str | None = option(
        text("give its name"), "NAME", "The variant to run. Default: the one that best fits the CPU and the threads."
    )
    gpu: int | None = option(whole(), "INDEX", "Which GPU to use, as `luthier devices` numbers them. Default: 0.")
    seed: int | None = option(whole(), "N", "Of the model's random operators. Default: 0.")
    calibrate: float | None = option(
        ValueType(lambda value, flag: value, float, float),  # checked where the library is opened
        "MS",
        "Time the variants for up to this long, and run the fastest.",
    )
    weights: Path | None = option(
        PATH, "FILE.params", "For a library with separate weights. Default: the file beside it."
    )
    devices: tuple[str, ...] = shared_option(DeviceOptions, "devices")
    cores: str | None = shared_option(BuildOptions, "cores")
    tracker: str | None = shared_option(DeviceOptions, "tracker")
    credentials: Path | None = shared_option(DeviceOptions, "credentials")
    priority: int | None = shared_option(DeviceOptions, "priority")
