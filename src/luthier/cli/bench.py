"""`luthier bench`."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import ceil, inf
from statistics import median, quantiles
from typing import Annotated, Any

from typer import Option

from luthier.cli import flags
from luthier.cli.output import counted, note, page_width, print_json, printable, show, time_text
from luthier.cli.reporting.profile import TOP_ROWS, kernel_profile, show_profile
from luthier.errors import DeviceError, RunTimeout, UsageError
from luthier.library.sizes import kernels_at, plan_for, switch_of
from luthier.options.paths import as_path
from luthier.options.running import RunOptions
from luthier.options.values import as_seconds

_SECONDS = 2.0
_PROFILE_SECONDS = 1.0


@flags.with_flags(RunOptions, first=("profile", "shows_all"), without=("seed",))
def bench(
    library: flags.LibraryPath,
    profile: Annotated[
        bool, Option("--profile", help="Add the slowest kernels' times, GFLOP/s and shares of the device's peak.")
    ] = False,
    shows_all: Annotated[
        bool, Option("--all", help=f"Profile, and show every row rather than the first {TOP_ROWS}.")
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
    profile = profile or shows_all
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
            turns = timing.kernel_turns or [None] * len(timing.kernel_seconds)
            times = zip(kernels_at(plan, shapes), timing.kernel_seconds, turns, strict=True)
            kernels = [kernel_profile(*timing, peak, set(chosen["features"])) for timing in times]
            result |= {"peak_gflops": peak and peak / 1e9, "kernels": kernels}
    if result["emulated"]:
        note("the device is emulated: these times say nothing about real hardware")
    if as_json:
        print_json(result)
        return
    if profile:
        show_profile(result["kernels"], result["peak_gflops"], shows_all)
    middle, low, high, fastest = (time_text(result[f"{key}_ms"] / 1e3) for key in ("median", "p10", "p90", "min"))
    where = f"device {options.gpu or 0}" if chosen["gpu"] else counted(model.threads, "thread")
    if "dims" in model.description:
        texts = {name: f"{printable(name)} {list(shape)}" for name, shape in shapes.items()}
        fed = ", ".join(text for name, text in texts.items() if name not in state)
        show(textwrap.fill(f"inputs {fed}", page_width(), subsequent_indent="  "))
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
