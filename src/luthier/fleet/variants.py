"""A fleet's variants: a plan for each known device, and portable ones for the rest."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from luthier.compiler.variants import Chooser, Variants
from luthier.fleet.matrix import Fleet, find_fleet
from luthier.library.program import Core
from luthier.records import Machine, Records
from luthier.target import level_name
from luthier.target.extensions import uses_of
from luthier.target.kinds import core_of


def recorded_fleet(chooser: Chooser, records: Records, attached: Collection[Machine] = ()) -> Fleet | None:
    """Return the fleet that this library is for, if the records and the attached devices make one."""
    wanted, model = chooser.wanted, chooser.partition
    if not wanted.processors:
        return None
    return find_fleet(
        records,
        model.signature,
        model.winograd,
        wanted.platform,
        wanted.threads,
        lambda schedules: chooser.restore(schedules) is not None,
        attached,
        lambda machine: uses_of(machine.features) <= chooser.uses,
    )


def unused_fleet_notes(chooser: Chooser, records: Records) -> tuple[str, ...]:
    wanted, model = chooser.wanted, chooser.partition
    if not find_fleet(records, model.signature, not model.winograd, wanted.platform, wanted.threads):
        return ()
    flag = "with" if model.winograd else "without"
    return (f"the records hold a fleet that was tuned {flag} --no-winograd, and is not used",)


def fleet_variants(chooser: Chooser, fleet: Fleet, records: Records) -> Variants:
    platform, portable = chooser.wanted.platform, fleet.portable
    choices, lookups, notes, general = [], [], [], []
    for member, name in _names(fleet.members).items():
        if (row := fleet.best_for(member)) and (choice := chooser.restore(row.schedules)):
            features = member.features if chooser.allows(member.features) else row.schedules.features
            lookup = chooser.look_up(chooser.level(features, member.threads), records, member.device)
            lookups.append(replace(lookup, summary=lookup.summary and f"{member.device}: {lookup.summary}"))
            # A run that was cut short leaves trials that no plan has taken in.
            choice = choice if lookup.planned or features != member.features else lookup.choice
            if cores := cores_of(member.device, platform):
                choices.append(replace(choice, name=name, known=member, cores=cores))
            else:
                notes.append(f"a library cannot recognise {member.device}, which gets the portable plan")
    named = {target.features: target for target in chooser.wanted.processors if chooser.wanted.are_named}
    threads = portable.schedules.threads if portable else chooser.wanted.processors[0].threads
    for level in chooser.levels:
        is_portable = portable is not None and portable.schedules.features == level.features
        if not (is_portable or level.features in named or level is chooser.levels[-1]):
            continue
        row = portable if is_portable else fleet.portable_at(level.features)
        if row and (choice := chooser.restore(row.schedules)):
            choices.append(choice)
            general.append(row)
        else:
            lookup = chooser.look_up(replace(level, threads=threads), records, None)
            choices.append(lookup.choice)
            lookups += [lookup] * (level.features in named)
    widest = next(choice for choice in choices if not choice.known).selection.target
    if len(widest.features) < max(len(member.features) for member in fleet.members) and not named:
        notes.append(f"unknown devices get {widest.name} at most. For wider ones, name each target with --target")
    if chooser.wanted.precision != "f32" and not any(choice.selection.target.half for choice in choices):
        notes.append(f"no plan of this fleet uses {chooser.wanted.precision}. Tune its devices with that --precision")
    behind = [
        member.device
        for member in fleet.members
        if any(row.runs_on(member) and member not in row.slowdowns for row in fleet.rows)
    ]
    if behind:
        notes.append(
            f"some plans are unmeasured on {', '.join(dict.fromkeys(behind))}. "
            "Tune there again with these records, however briefly, to time them"
        )
    return Variants(choices, lookups, tuple(notes), fleet.matrix(general))


def cores_of(identity: str, platform: str) -> tuple[Core, ...]:
    """Return the kinds of core in an identity such as "AMD EPYC x2", or none unless a library can recognise all."""
    counted = [re.fullmatch(r"(.+) x[0-9]+", part) for part in re.split(r"(?<=[0-9]) \+ ", identity)]
    cores = [core_of(found[1], platform) if found else None for found in counted]
    return tuple(dict.fromkeys(core for core in cores if core)) if all(cores) else ()


def _names(members: Sequence[Machine]) -> dict[Machine, str]:
    """Return names such as x86-64-v4@amd-epyc-x2. Where that is not unique, the threads follow, and then a number."""
    stems = {member: f"{level_name(member.platform, member.features)}@{_slug(member.device)}" for member in members}
    repeats, seen = Counter(stems.values()), Counter[str]()
    names = {}
    for member, stem in stems.items():
        name = f"{stem}-{member.threads}t" if repeats[stem] > 1 else stem
        seen[name] += 1
        names[member] = name if seen[name] == 1 else f"{name}-{seen[name]}"
    return names


def _slug(identity: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", re.sub(r"\((r|tm)\)", "", identity.lower())).strip("-")
