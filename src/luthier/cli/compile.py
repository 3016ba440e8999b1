"""`luthier compile`."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from luthier.api.compiling import CompileResult, build
from luthier.api.request import Request
from luthier.api.targets import targets_without_device
from luthier.cli import flags
from luthier.cli.matrix import show_matrix
from luthier.cli.output import announce_targets, counted, counts_text, note, print_json, printable, show
from luthier.target.gpus import APIS


def compile(
    model: flags.ModelPath,
    output: flags.LibraryOutput,
    targets: flags.Targets = None,
    target_host: flags.TargetHost = None,
    shapes: flags.Shapes = None,
    consts: flags.Consts = None,
    threads: flags.Threads = None,
    cores: flags.Cores = None,
    records: flags.Records = None,
    strict: Annotated[bool, Option("--strict", help="Fail unless every task has a record of its own.")] = False,
    precision: flags.Precision = "f32",
    no_winograd: flags.NoWinograd = False,
    prefix: flags.Prefix = None,
    weights: flags.Weights = "embed",
    as_json: flags.Json = False,
) -> None:
    """Build a library, without measuring anything.

    Schedules come from the records where there are any, and from analytic defaults elsewhere.
    """
    named = flags.read_shapes(shapes), flags.read_consts(consts)
    request = Request.of(
        model, output, targets, *named, threads, records, no_winograd, prefix, cores, weights, target_host, precision
    )
    variants = targets_without_device(request)
    announce_targets(variants, detected=not targets)
    result = build(request, variants, strict)
    for text in result.notes:
        note(text)
    if as_json:
        print_json(asdict(result))
    else:
        show_built(result)


def show_built(result: CompileResult) -> None:
    if result.fleet:
        show_matrix(result.fleet)
    show(f"tasks: {counts_text(result.tasks)}")
    *others, last = map(printable, result.files)
    has_gpu = any(name.startswith(APIS) for name in result.variants)
    threads = "" if result.fleet or has_gpu else f" on {counted(result.threads, 'thread')}"
    show(f"wrote {', '.join(others)} and {last} for {', '.join(result.variants)}{threads} in {result.seconds:.1f} s")
