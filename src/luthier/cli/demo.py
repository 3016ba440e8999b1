"""`luthier demo`."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from functools import partial
from statistics import median
from time import monotonic
from typing import Annotated

from typer import Exit, Option

from luthier.api.compiling import build
from luthier.api.tuning import Tuning
from luthier.cli import flags
from luthier.cli.output import INTERRUPTED, announce_targets, counted, print_json, show, show_table, tell, time_text
from luthier.errors import UsageError, install_command
from luthier.options.building import BuildOptions, CompileOptions
from luthier.options.tuning import DeviceOptions, TuneOptions
from luthier.options.values import as_seconds

_TITLES = {"untuned": "Luthier, untuned", "tuned": "Luthier, tuned", "onnxruntime": "ONNX Runtime"}
_TIMING_SECONDS = 3.0


def demo(
    time: Annotated[str, Option("--time", metavar="TIME", help="How long to tune.")] = "30s",
    threads: flags.Threads = None,
    cores: flags.Cores = None,
    as_json: flags.Json = False,
) -> None:
    """Tune a built-in ResNet-18 and show its latency.

    The weights are seeded, so nothing is downloaded, and no file is left behind.
    ONNX Runtime is timed too where it is installed.
    """
    started = monotonic()
    import numpy as np

    from luthier.checking.comparing.differences import relative_error
    from luthier.checking.comparing.reference import TAKING_TURNS, open_session
    from luthier.checking.comparing.timing import Engine, time_in_turns
    from luthier.cli.progress import display
    from luthier.cli.resnet import INPUT, INPUT_SHAPE, resnet18
    from luthier.runtime import load
    from luthier.toolchain import library_folder

    model, inputs = resnet18(), {INPUT: np.random.default_rng(0).random(INPUT_SHAPE, np.float32)}
    with library_folder() as folder, ExitStack() as stack:
        paths = {name: folder / f"{name}.so" for name in ("untuned", "tuned")}
        options = BuildOptions(model, paths["tuned"], threads=threads, cores=cores)
        with Tuning(options, TuneOptions(as_seconds(time, "--time")), DeviceOptions()) as tuning:
            tell(f"tuning ResNet-18 at 224x224 for {time}")
            announce_targets(tuning.targets, detected=True)
            with display() as observer:
                result = tuning.run(observer, started, command="luthier demo --time 2m")
        if result.interrupted:
            raise Exit(INTERRUPTED)
        tell("timing the engines side by side")
        build(BuildOptions(model, paths["untuned"]), tuning.targets, CompileOptions())
        libraries = {name: stack.enter_context(load(path, result.threads, cores=cores)) for name, path in paths.items()}
        engines: dict[str, Engine] = {name: (library.run, [inputs]) for name, library in libraries.items()}
        difference = None
        with suppress(UsageError):  # ONNX Runtime is not installed
            session = open_session(model.SerializeToString(), result.threads, TAKING_TURNS)
            engines["onnxruntime"] = (partial(session.run, None), [inputs])
            (found,), (expected,) = libraries["tuned"].run(inputs).values(), session.run(None, inputs)
            difference = relative_error(found, expected)
        seconds = {name: median(samples) for name, samples in time_in_turns(engines, _TIMING_SECONDS).items()}
        if not result.trials:
            seconds["tuned"] = seconds["untuned"]  # the two libraries have the same kernels, so any gap is noise

    if as_json:
        times = {f"{name}_ms": 1e3 * seconds[name] if name in seconds else None for name in _TITLES}
        run = {"variant": result.variants[0], "threads": result.threads, "trials": result.trials}
        print_json({**times, **run, "difference": difference})
        return
    show(f"\nResNet-18 for {result.variants[0]} on {counted(result.threads, 'thread')}, after {result.trials} trials\n")
    baseline = seconds.get("onnxruntime", seconds["untuned"])
    rows = [(_TITLES[name], time_text(value), f"{baseline / value:.2f}x") for name, value in seconds.items()]
    show_table(("engine", ">latency", ">speed"), rows)
    if difference is None:
        show(f"\nto compare with ONNX Runtime: {install_command('onnxruntime')}")
    else:
        show(f"\nthe tuned output differs from ONNX Runtime's by {difference:.1e} of its largest value")
