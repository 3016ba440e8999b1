"""`luthier bench`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import ceil, inf
from statistics import median, quantiles
from typing import Annotated, Any

from typer import Option

from luthier.cli import flags
from luthier.cli.output import counted, note, print_json, printable, show, show_table, time_text
from luthier.errors import DeviceError, RunTimeout, UsageError
from luthier.library.sizes import kernels_at, plan_for, switch_of
from luthier.options.paths import as_path
from luthier.options.running import RunOptions
from luthier.options.values import as_seconds
from luthier.target.extensions import BYTES, peak_gain

_SECONDS = 2.0
_PROFILE_SECONDS = 1.0


@flags.with_flags(RunOptions, first=("profile",), without=("seed",))
def bench(
    library: flags.LibraryPath,
    profile: Annotated[
        bool, Option("--profile", help="Add each kernel's time, GFLOP/s and share of the device's peak.")
    ] = False,
    number: flags.Number = None,
    repeat: flags.Repeat = None,
    min_repeat_ms: flags.MinRepeat = None,
    timeout: Annotated[
        str | None,
        Option(metavar="SECONDS", help="For one inference. Default: 600, or 10 where seeded data has to end a loop."),
    ] = None,
    build_timeout: Annotated[
        str | None,
        Option(metavar="SECONDS", help="For opening the library, where a GPU's driver builds. Default: 600."),
    ] = None,
    cache: Annotated[
        str, Option(metavar="MODE", help="flush clears the processor's caches before each run; auto and warm do not.")
    ] = "auto",
    as_json: flags.Json = False,
    **keywords: Any,
) -> None:
    """Time a library's whole model, or each kernel.

    Takes as many samples as fit in two seconds, unless --repeat says how many.
    """
    from luthier.api.inputs import model_inputs
    from luthier.cli.opening import load_on, open_for
    from luthier.devices.device import MOST_REPEATS
    from luthier.devices.models import Conditions, seeded_run_limit
    from luthier.runtime.model import Model, check_inputs

    for flag, value, least in (("--number", number, 1), ("--repeat", repeat, 1), ("--min-repeat-ms", min_repeat_ms, 0)):
        if value is not None and not least <= value < inf:
            raise UsageError(f"{flag} is {value}", f"give a number of {least} or more")
    if cache not in ("auto", "warm", "flush"):
        raise UsageError(f"--cache is {cache!r}", "use auto, warm or flush")
    conditions = Conditions(_limit(build_timeout, "--build-timeout"), _limit(timeout, "--timeout"), cache == "flush")
    path, options = as_path(library, "the library"), RunOptions(**keywords)
    with open_for(path, options) as device, _naming_limits(is_seeded=options.input is None):
        with load_on(device, path, options) as model:
            chosen = next(entry for entry in model.description["variants"] if entry["name"] == model.variant)
            if options.input is None:
                conditions = replace(conditions, run_limit=conditions.run_limit or seeded_run_limit([chosen]))
            # Every run is the agent's, which keeps to the limit.
            setup = (path, [model.variant], model.threads)
            time_on = partial(device.time_model, *setup, weights=options.weights, conditions=conditions)
            arrays = model_inputs(model, options, partial(time_on, seconds=0.0, repeat=1), with_state=True)
            state = [pair["input"] for pair in model.description.get("state", ()) if pair["input"] in arrays]
            if isinstance(model, Model) and not (state and options.input is None):
                check_inputs(model, arrays)  # says best what is wrong with their names, types or shapes
        time_model, shapes = partial(time_on, arrays), {name: array.shape for name, array in arrays.items()}
        if min_repeat_ms:
            (first,) = time_model(0.0)
            number = max(number or 1, ceil(min(min_repeat_ms / 1e3 / min(first.samples), MOST_REPEATS)))
        time_model = partial(time_model, number=number or 0, repeat=repeat or 0)
        (timing,) = time_model(_SECONDS)
        identity = device.gpu(chosen["gpu"]["api"]).name if chosen["gpu"] else device.identity
        result: dict[str, Any] = {"variant": model.variant, "threads": model.threads, "device": identity}
        result |= {"emulated": device.hardware.emulated, "shapes": shapes, **_spread(timing.samples)}
        if profile:
            # In runs of its own, because reading the clock between kernels slows a small model.
            (timing,) = time_model(_PROFILE_SECONDS, True)
            # Only a processor's peak is known.
            peak = None if chosen["gpu"] else device.peak(model.threads)[0]
            plan = plan_for(chosen, arrays)
            assert plan
            times = zip(kernels_at(plan, shapes), timing.kernel_seconds, strict=True)
            kernels = [_kernel(*timing, peak, set(chosen["features"])) for timing in times]
            result |= {"peak_gflops": peak and peak / 1e9, "kernels": kernels}
    if result["emulated"]:
        note("the device is emulated: these times say nothing about real hardware")
    if as_json:
        print_json(result)
        return
    if profile:
        _show_kernels(result["kernels"], result["peak_gflops"])
    middle, low, high, fastest = (time_text(result[f"{key}_ms"] / 1e3) for key in ("median", "p10", "p90", "min"))
    where = f"device {options.gpu or 0}" if chosen["gpu"] else counted(model.threads, "thread")
    if "dims" in model.description:
        texts = {name: f"{printable(name)} {list(shape)}" for name, shape in shapes.items()}
        show(f"inputs {', '.join(text for name, text in texts.items() if name not in state)}")
        if state:
            show(f"state {texts[state[0]]}" + f" and {len(state) - 1} more" * (len(state) > 1))
    if switch := switch_of(chosen):
        show(f"with {printable(switch)}={int(arrays[switch].any())}; --dim sets it")
    show(f"{model.variant} on {where}, {counted(result['samples'], 'sample')}")
    show(f"median {middle} (10% {low}, 90% {high}, fastest {fastest})")


@contextmanager
def _naming_limits(is_seeded: bool) -> Iterator[None]:
    """Add to a timeout the flag that raises its limit. Only this command has such flags."""
    try:
        yield
    except RunTimeout as error:
        if is_seeded:
            raise DeviceError(
                f"on seeded inputs, {error.message}", "pass real ones with --input, or raise --timeout"
            ) from None
        raise DeviceError(error.message, "raise --timeout") from None
    except DeviceError as error:
        if "longer than the limit" not in error.message:
            raise
        raise DeviceError(error.message, "raise --build-timeout") from None


def _limit(text: str | None, flag: str) -> float:
    return 0.0 if text is None else as_seconds(text, flag)


def _spread(samples: Sequence[float]) -> dict[str, float]:
    deciles = quantiles(samples, n=10, method="inclusive") if len(samples) > 1 else samples
    seconds = {"median": median(samples), "min": min(samples), "p10": deciles[0], "p90": deciles[-1]}
    return {**{f"{name}_ms": 1e3 * value for name, value in seconds.items()}, "samples": len(samples)}


def _kernel(kernel: Mapping[str, Any], seconds: float, peak: float | None, features: set[str]) -> dict[str, Any]:
    """Return a kernel's profile. `peak` is for float32, and is scaled for a kernel that multiplies narrower numbers."""
    words = re.findall(r"\w+", kernel["algorithm"])
    gain = max((peak_gain(features, BYTES if word == "int8" else word) for word in words), default=1)
    rate = kernel["flops"] / seconds if seconds else 0.0
    return {**kernel, "ms": 1e3 * seconds, "gflops": rate / 1e9, "share_of_peak": peak and rate / (gain * peak)}


def _show_kernels(kernels: Sequence[Mapping[str, Any]], peak_gflops: float | None) -> None:
    total = sum(kernel["ms"] for kernel in kernels)
    rows = [
        (
            kernel["name"],
            kernel["summary"],
            kernel["algorithm"],
            time_text(kernel["ms"] / 1e3),
            f"{kernel['ms'] / (total or 1):.1%}",
            f"{kernel['gflops']:.1f}" if kernel["flops"] else "-",
            f"{kernel['share_of_peak']:.0%}" if kernel["flops"] and peak_gflops else "-",
        )
        for kernel in kernels
    ]
    show_table(("<layer", "kernel", "algorithm", ">time", ">share", ">GFLOP/s", ">of peak"), rows, may_cut=True)
    remark = f"; the peak is {peak_gflops:.0f} GFLOP/s" if peak_gflops else ", without transfers to and from the GPU"
    show(f"\n{counted(len(kernels), 'kernel')} take {time_text(total / 1e3)}{remark}")
    if peak_gflops and any(re.search(r"\b(int8|b?f16)\b", kernel["algorithm"]) for kernel in kernels):
        show("that is for float32: a kernel on int8 or 16-bit floats is held against the higher peak of its type")
    if any(kernel["algorithm"].startswith("winograd") for kernel in kernels):
        show("GFLOP/s counts the operations of plain arithmetic, so Winograd can pass the peak")
