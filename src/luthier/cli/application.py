"""The list of commands, and how each kind of ending becomes a message and an exit status."""

import io
import os
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import luthier
from luthier.cli import (
    bench,
    check,
    compare,
    compile,
    demo,
    devices,
    farm,
    inspect,
    records,
    report,
    run,
    tasks,
    tune,
    weights,
)
from luthier.cli.output import INTERRUPTED, note, print_json, tell
from luthier.errors import DeviceError, LuthierError, OpenDimensions, UsageError
from luthier.options.building import shell_word


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"luthier {luthier.__version__}")
        raise typer.Exit


def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Tunes ONNX models into small, fast native libraries."""


def application() -> typer.Typer:
    app = typer.Typer(
        callback=_top,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for command in (
        *(demo.demo, compile.compile, tune.tune, run.run, bench.bench, compare.compare, tasks.tasks, inspect.inspect),
        *(weights.weights, report.report, devices.devices, check.check, farm.tracker, farm.serve),
    ):
        app.command()(command)
    app.add_typer(records.application(), name="records")
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *rest, **more: note(str(message))
            status = typer.main.get_command(application()).main(words, "luthier", standalone_mode=False)
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 1
    except OpenDimensions as error:
        end = words.index("--") if "--" in words else len(words)
        command = " ".join(map(shell_word, ["luthier", *words[:end], *error.flags, *words[end:]]))
        return _report(UsageError(error.message, error.remedy(command)), as_json="--json" in words)
    except Exception as error:
        return _report(error, as_json="--json" in words)
    if status == INTERRUPTED:
        tell("interrupted")
    return status if isinstance(status, int) else 0


def _report(error: Exception, as_json: bool) -> int:
    if isinstance(error, typer.TyperException):
        error = _usage_error(error)
    elif isinstance(error, MemoryError):
        error = DeviceError("this machine ran out of memory", "free some, or use smaller shapes")
    if not isinstance(error, LuthierError) or error.exit_status == 1:
        tell("".join(traceback.format_exception(error)).rstrip())
        cause = error.message if isinstance(error, LuthierError) else f"{type(error).__name__}: {error}"
        error = LuthierError(cause, "this is a fault in Luthier: please report it, with the lines above")
    tell(f"error: {error}")
    if as_json:
        print_json({"error": error.message, "hint": error.hint})
    return error.exit_status


def _usage_error(error: typer.TyperException) -> UsageError:
    context, message = getattr(error, "ctx", None), error.format_message()
    hint = f"see `{context.command_path if context else 'luthier'} --help`"
    if "extra argument" in message:
        hint = f"put a path or a value that holds spaces in quotes, and repeat a flag for each of its values; {hint}"
    elif re.match(r"No such option:? '?-[^-]", message):
        hint = f"write a path that starts with a dash as ./-name; {hint}"
    return UsageError(message[:1].lower() + message[1:].rstrip("."), hint)
