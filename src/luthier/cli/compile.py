"""`luthier compile`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from luthier.api.compiling import CompileResult, build
from luthier.cli import flags
from luthier.cli.matrix import show_matrix
from luthier.cli.output import announce_targets, counted, counts_text, note, print_json, printable, show, show_state
from luthier.options.building import BuildOptions, CompileOptions
from luthier.resolver.targets import targets_without_device
from luthier.target import Target


@flags.with_flags(BuildOptions, CompileOptions)
def compile(model: flags.ModelPath, output: flags.LibraryOutput, as_json: flags.Json = False, **keywords: Any) -> None:
    """Build a library, without measuring anything.

    Schedules come from the records where there are any, and from analytic defaults elsewhere.
    """
    options = BuildOptions.among(keywords, model, output)
    targets = targets_without_device(options)
    announce_targets(targets, detected=not options.targets)
    result = build(options, targets, CompileOptions.among(keywords))
    for text in result.notes:
        note(text)
    if as_json:
        print_json(asdict(result))
    else:
        show_built(result, targets)


def show_built(result: CompileResult, targets: Sequence[Target]) -> None:
    if result.fleet:
        show_matrix(result.fleet)
    show_state(result.state)
    show(f"tasks: {counts_text(result.tasks)}")
    *others, last = map(printable, result.files)
    has_gpu = any(target.gpu for target in targets)
    threads = "" if result.fleet or has_gpu else f" on {counted(result.threads, 'thread')}"
    show(f"wrote {', '.join(others)} and {last} for {', '.join(result.variants)}{threads} in {result.seconds:.1f} s")
