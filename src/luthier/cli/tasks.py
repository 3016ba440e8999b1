"""`luthier tasks`."""

from typing import Annotated, Any

from typer import Option

from luthier.api.compiling import choose_schedules, count_tasks, lookup_notes, suggested_tune
from luthier.api.request import Request
from luthier.api.targets import targets_without_device
from luthier.cli import flags
from luthier.cli.output import announce_targets, counts_text, note, print_json, show, show_table, time_text


def tasks(
    model: flags.ModelPath,
    targets: flags.Targets = None,
    target_host: flags.TargetHost = None,
    shapes: flags.Shapes = None,
    consts: flags.Consts = None,
    threads: flags.Threads = None,
    cores: flags.Cores = None,
    records: Annotated[
        list[str] | None, Option("--records", metavar="FILE", help="Tuning records to look in. Repeatable.")
    ] = None,
    precision: flags.Precision = "f32",
    no_winograd: flags.NoWinograd = False,
    as_json: flags.Json = False,
) -> None:
    """List a model's tasks, and which are tuned.

    A task is what one kernel computes. Layers that differ only in their weights share one.
    """
    named = flags.read_shapes(shapes), flags.read_consts(consts)
    options: dict[str, Any] = {"cores": cores, "target_host": target_host, "precision": precision}
    request = Request.of(model, None, targets, *named, threads, records, no_winograd, **options)
    levels = targets_without_device(request)
    announce_targets(levels, detected=not targets)
    partition, lookups = choose_schedules(request, levels)
    variants = [lookup.choice.selection.target for lookup in lookups]
    for text in lookup_notes(lookups, suggested_tune(request, levels)):
        note(text)
    # A task that only places data has no schedule, and is left out.
    listed = [(number, task) for number, task in enumerate(partition.tasks) if task in lookups[0].statuses]
    if as_json:
        first = lookups[0]
        entries = [
            {
                "number": number,
                "summary": task.summary,
                "count": partition.tasks[task],
                "flops": task.flops,
                "layers": [group.name for group in partition.all_groups if group.task == task],
                "status": first.statuses[task],
                "best_ms": 1e3 * first.seconds[task] if task in first.seconds else None,
                "statuses": {lookup.choice.name: lookup.statuses[task] for lookup in lookups},
            }
            for number, task in listed
        ]
        print_json({"tasks": entries, "counts": count_tasks(lookups), "variants": [each.name for each in variants]})
        return
    names = [each.name for each in variants] if len(variants) > 1 else ["schedule"]
    rows = []
    for number, task in listed:
        cells = [cell for each in lookups for cell in (each.statuses[task], time_text(each.seconds.get(task)))]
        rows.append((number, task.summary, partition.tasks[task], f"{task.flops / 1e6:,.2f}", *cells))
    show_table((">#", "task", ">count", ">MFLOP", *(word for name in names for word in (name, ">best"))), rows)
    show(f"\n{counts_text(count_tasks(lookups))}{'' if records else ' (no --records given)'}")
