"""A short tune of a model of many kernels, beside the time that its untuned build takes."""

import argparse
import time
from collections.abc import Iterator

import luthier
from benchmarks.models.published import FILES
from luthier.api.building import partition_for
from luthier.api.tuning import Tuning
from luthier.compiler.pipeline import choose
from luthier.compiler.select.costs import Costs
from luthier.options.building import BuildOptions
from luthier.options.tuning import DeviceOptions, TuneOptions
from luthier.records import Trial
from luthier.tuning.progress import Observer


class _Stopwatch(Observer):
    def __init__(self) -> None:
        self.started = time.monotonic()
        self.first_trials: dict[str, float] = {}  # seconds from the start, by the task's signature

    def trial(self, trial: Trial) -> None:
        self.first_trials.setdefault(trial.task, time.monotonic() - self.started)


def large(flags: argparse.Namespace) -> Iterator[str]:
    file, library, seconds = FILES["kokoro"], flags.folder / "kokoro.so", flags.short or 45
    path = file.path()
    library.with_suffix(".records.jsonl").unlink(missing_ok=True)
    options = BuildOptions.among({"dims": file.dims, "threads": flags.threads}, path, library)
    # Tuning goes first, so that nothing which the build leaves in memory helps it.
    watch = _Stopwatch()
    with Tuning(options, TuneOptions(time=seconds), DeviceOptions()) as tuning:
        result = tuning.run(watch, watch.started)
    build = luthier.compile(path, library, dims=file.dims, threads=flags.threads, records=[]).seconds

    first = min(watch.first_trials.values(), default=None)
    when = "there was no trial" if first is None else f"the first trial ended after {first:.1f} s"
    yield f"kokoro: the untuned build takes {build:.1f} s, and {when}"
    yield f"  --time {seconds:g}s took {result.seconds:.1f} s, with {result.trials} trials"
    partition = partition_for(options)
    untuned = choose(partition, Costs(tuning.targets[0])).selection.instances
    estimates = {group: partition.runs[group] * instance.schedule.seconds for group, instance in untuned.items()}
    tried = sum(estimate for group, estimate in estimates.items() if group.task.signature in watch.first_trials)
    share = tried / sum(estimates.values())
    yield f"  {len(watch.first_trials)} tasks were tried, with {share:.0%} of the estimated time"
    if result.untuned_ms and result.tuned_ms:
        yield f"  untuned {result.untuned_ms:.0f} ms, tuned {result.tuned_ms:.0f} ms"
