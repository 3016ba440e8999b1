"""The targets of a build that has no device to ask, completed from the records."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from luthier.options.building import BuildOptions
from luthier.target import Target, for_platform, host_platform, parse_targets
from luthier.target.extensions import every_form
from luthier.target.gpu_fitting import as_stated, best_fitting, family_named, with_generation
from luthier.target.gpus import Gpu
from luthier.target.levels import LEVELS, gpu_target
from luthier.target.parsing import stated_platform

if TYPE_CHECKING:
    from luthier.records import Machine, PlanRecord, Trial


def targets_without_device(options: BuildOptions) -> Sequence[Target]:
    """Return the targets to build. The latest record gives a GPU's limits, and another platform's threads."""
    host = options.target_host
    targets = parse_targets(options.targets, options.threads, options.cores, host)
    is_complete = targets[0].platform == host_platform() or options.stated_threads
    if is_complete and not any(target.gpu for target in targets):
        return targets
    machines = recorded_machines(options.records_to_read)
    found = recorded_gpus(targets, machines)
    if found and not stated_platform(options.targets, host):
        platform = next(iter(found.values())).platform
        host = "x86-64" if platform == "x86-64-linux" else platform
        targets = parse_targets(options.targets, options.threads, options.cores, host)
    if targets[0].platform != host_platform() and not options.stated_threads:
        forms = [form for target in targets for form in every_form(target)]
        own = (machine for machine in machines if not machine.api and any(map(machine.has_instructions_of, forms)))
        if latest := next(own, None):
            targets = parse_targets(options.targets, latest.threads, host=host)
    return distinct(for_platform(found.get(target.name, target), target.platform) for target in targets)


def recorded_machines(paths: Iterable[Path]) -> dict[Machine, int]:
    """Return the machines in the records, the latest first, each with its GPU's compute units or 0."""
    from luthier.records import read_records

    records = read_records(paths)
    trials = sorted((trial for own in records.trials.values() for trial in own), key=lambda trial: trial.date)
    units = {trial.machine: trial.units for trial in trials if trial.units}
    entries: list[Trial | PlanRecord] = [*trials, *records.plans]
    entries.sort(key=lambda entry: entry.date, reverse=True)
    return {entry.machine: units.get(entry.machine, 0) for entry in entries}


def recorded_gpus(targets: Sequence[Target], machines: Mapping[Machine, int]) -> dict[str, Target]:
    """Return each GPU target, by name, as it was when it was last measured."""
    platforms: dict[Gpu, str] = {}
    for machine, units in machines.items():
        if (gpu := Gpu.from_tags(machine.features)) and machine.platform in LEVELS:
            gpu = with_generation(gpu, family_named(machine.device))
            platforms.setdefault(replace(gpu, half=0, units=units), machine.platform)
    names = {target.name for target in targets}
    return {
        target.name: gpu_target(as_stated(gpu, target.gpu), platforms[gpu])
        for target in targets
        if target.gpu and (gpu := best_fitting(target.gpu, list(platforms), names - {target.name}))
    }


def distinct(targets: Iterable[Target]) -> list[Target]:
    """Return the first target of each name. Two strings may turn out to mean one GPU."""
    by_name: dict[str, Target] = {}
    for target in targets:
        by_name.setdefault(target.name, target)
    return list(by_name.values())
