"""`luthier tasks`."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from luthier.api.compiling import local_identity, record_notes, suggested_tune
from luthier.cli import flags
from luthier.cli.output import (
    announce_targets,
    counts_text,
    note,
    print_json,
    show,
    show_dims,
    show_state,
    show_table,
    time_text,
)
from luthier.options.building import BuildOptions
from luthier.resolver.targets import targets_without_device


@flags.with_flags(BuildOptions, without=("records", "prefix", "weights"))
def tasks(
    model: flags.ModelPath,
    records: Annotated[
        list[str] | None, Option("--records", metavar="FILE", help="Tuning records to look in. Repeatable.")
    ] = None,
    as_json: flags.Json = False,
    **keywords: Any,
) -> None:
    """List a model's tasks, and which are tuned.

    A task is what one kernel computes. Layers that differ only in their weights share one.
    """
    from luthier.api.building import read_sources
    from luthier.library.description import describe_dims
    from luthier.library.program import SizeInfo

    options = BuildOptions.among(keywords | {"records": records}, model)
    levels = targets_without_device(options)
    announce_targets(levels, detected=not options.targets)
    recorded, chooser = read_sources(options, levels)
    partition, chosen = chooser.partition, chooser.for_targets(recorded, local_identity(options.cores))
    lookups = chosen.lookups
    variants = [lookup.choice.selection.target for lookup in lookups]
    for text in record_notes(chosen, suggested_tune(options, levels)):
        note(text)
    # A task that only places data has no schedule, and is left out.
    listed = [(number, task) for number, task in enumerate(partition.tasks) if task in lookups[0].statuses]
    sizes = [
        SizeInfo(x.name, x.low, x.high, n, x.from_data) for graph in partition.graphs for x, n in graph.usual.items()
    ]
    dims = describe_dims(sizes, list(map(asdict, partition.given)))
    ranged = {
        group.task: group.ranged.summary for group in reversed(partition.all_groups) if group.ranged != group.task
    }
    if as_json:
        first = lookups[0]
        entries = [
            {
                "number": number,
                "summary": task.summary,
                "ranged": ranged.get(task),
                "count": partition.tasks[task],
                "flops": task.flops,
                "layers": [group.name for group in partition.all_groups if group.task == task],
                "status": first.statuses[task],
                "best_ms": 1e3 * first.seconds[task] if task in first.seconds else None,
                "statuses": {lookup.choice.name: lookup.statuses[task] for lookup in lookups},
            }
            for number, task in listed
        ]
        names = [variant.name for variant in variants]
        print_json(
            {"tasks": entries, "counts": chosen.counts, "variants": names, "dims": dims, "state": partition.state}
        )
        return
    names = [variant.name for variant in variants] if len(variants) > 1 else ["schedule"]
    rows = []
    for number, task in listed:
        cells = [cell for lookup in lookups for cell in (lookup.statuses[task], time_text(lookup.seconds.get(task)))]
        rows.append((number, task.summary, partition.tasks[task], f"{task.flops / 1e6:,.2f}", *cells))
    show_state(partition.state)
    if dims:
        show_dims(dims)
        show("\ntasks are tuned at the usual sizes, and run at all")
    show_table((">#", "task", ">count", ">MFLOP", *(word for name in names for word in (name, ">best"))), rows)
    show(f"\n{counts_text(chosen.counts)}{'' if records else ' (no --records given)'}")
