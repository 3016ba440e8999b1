"""The schema of a records file's lines, and the conversion of a record to one line and back."""

import json
import sys
from datetime import datetime
from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import UNSET, Meta, Struct, UnsetType

from luthier.records.entries import (
    LEAST_MEASURE,
    MOST_MEASURE,
    Comparison,
    Contender,
    Entry,
    Hint,
    Incumbent,
    Machine,
    PlanRecord,
    Schedules,
    Setting,
    Trial,
)
from luthier.target.parsing import MOST_THREADS

VERSION = 1
LINE_START = '{"version":'

_Measure = Annotated[float, Meta(ge=LEAST_MEASURE, le=MOST_MEASURE)]
_Samples = Annotated[tuple[_Measure, ...], Meta(min_length=1)]
_Threads = Annotated[int, Meta(ge=1, le=MOST_THREADS)]
_Choices = dict[str, int | str | bool]


class Unusable(Exception):
    """A line that is not a record. The message says why."""


class Newer(Exception):
    """A line in a later version of the format, which is the argument."""


class _Target(Struct, frozen=True):
    platform: str
    features: tuple[str, ...]
    threads: _Threads


class _Schedule(Struct):
    space: str
    space_version: int
    choices: _Choices


class _Incumbent(_Schedule):
    samples: _Samples


class _Conversion(Struct):
    task: str
    space: str
    space_version: int
    choices: _Choices


class _Contender(Struct):
    features: tuple[str, ...]
    threads: _Threads
    seconds: _Measure
    label: str
    groups: list[_Schedule | None]
    conversions: list[_Conversion]


class _Line(Struct, kw_only=True, tag_field="kind"):
    version: Literal[1]
    date: str


class _TrialLine(_Line, tag="trial", omit_defaults=True):
    task: str
    target: _Target
    device: str
    space: str
    space_version: int
    choices: _Choices
    cache: str
    batch: str
    failure: str | None = None
    message: str | None = None
    samples: tuple[_Measure, ...] = ()
    incumbent: _Incumbent | None = None
    retimed: bool = False
    default: bool = False
    error: Annotated[float, Meta(gt=1e-9, lt=1e3)] | None = None
    units: Annotated[int, Meta(ge=0, lt=1 << 31)] = 0


class _ConversionLine(_TrialLine, tag="conversion"):
    pass


class _PlanLine(_Line, tag="plan"):
    model: str
    target: _Target
    device: str
    winograd: bool
    groups: list[_Schedule | None]
    conversions: list[_Conversion]
    untuned_seconds: _Measure
    tuned_seconds: _Measure
    layers: tuple[tuple[str, str], ...] = ()
    peak: tuple[_Measure, _Measure] | None = None
    dims: tuple[str, ...] | UnsetType = UNSET


class _ComparisonLine(_Line, tag="comparison"):
    model: str
    target: _Target
    device: str
    winograd: bool
    plans: list[_Contender]


class _HintLine(_Line, tag="hint"):
    task: str
    space: str
    space_version: int
    choices: _Choices


_AnyLine = _TrialLine | _ConversionLine | _PlanLine | _ComparisonLine | _HintLine
_DECODER = msgspec.json.Decoder(_AnyLine)


def encode(entry: Entry) -> str:
    """Return the record's line, in ASCII and without its end."""
    # The version comes first, so that even a torn line shows that the file holds records.
    fields = {"version": VERSION} | msgspec.to_builtins(_line(entry), enc_hook=np.generic.item)
    return json.dumps(fields, separators=(",", ":"))


def decode(text: bytes, origin: str) -> Entry:
    """Return the record on a line. Raises Unusable or Newer."""
    try:
        line = _DECODER.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        line = _decode_leniently(text)
    return _entry(line, origin)


def _decode_leniently(text: bytes) -> _AnyLine:
    """Decode a line that has 2.0 for 2, as tools that rewrite JSON leave it, or half a surrogate pair."""
    try:
        fields = json.loads(text.decode(), parse_float=_real)
        fields = json.loads(json.dumps(fields, ensure_ascii=False).encode(errors="replace"))
    except UnicodeError:
        raise Unusable("it is not UTF-8; save the file as UTF-8") from None
    except (ValueError, RecursionError):
        raise Unusable("it is cut short, or is not JSON") from None
    if not isinstance(fields, dict) or type(fields.get("version")) is not int or fields["version"] < 1:
        raise Unusable("it is not one of Luthier's records")
    if fields["version"] > VERSION:
        raise Newer(fields["version"])
    try:
        line: _AnyLine = msgspec.convert(fields, _AnyLine)
    except msgspec.ValidationError as error:
        raise Unusable(f"a field is wrong: {error!s:.160}") from None
    return line


def _real(text: str) -> float:
    return int(text[:-2]) if text.endswith(".0") else float(text)


def _line(entry: Entry) -> _AnyLine:
    common: dict[str, Any] = {"version": VERSION, "date": entry.date.isoformat()}
    if isinstance(entry, Hint):
        return _HintLine(entry.task, *_schedule_fields(entry.setting), **common)
    machine = entry.machine
    target, device = _Target(machine.platform, tuple(sorted(machine.features)), machine.threads), machine.device
    if isinstance(entry, Comparison):
        plans = [
            _Contender(tuple(sorted(plan.features)), plan.threads, seconds, label, *_kernel_fields(plan))
            for plan, seconds, label in entry.contenders
        ]
        return _ComparisonLine(entry.model, target, device, entry.winograd, plans, **common)
    if isinstance(entry, PlanRecord):
        groups, conversions = _kernel_fields(entry.schedules)
        results = entry.untuned_seconds, entry.tuned_seconds, entry.layers, entry.peak, entry.dims or UNSET
        return _PlanLine(entry.model, target, device, entry.winograd, groups, conversions, *results, **common)
    incumbent = entry.incumbent
    return (_TrialLine if entry.kind == "trial" else _ConversionLine)(
        entry.task,
        target,
        device,
        *_schedule_fields(entry.setting),
        entry.cache,
        entry.batch,
        failure=entry.failure or None,
        message=entry.message if entry.failure else None,
        samples=() if entry.failure else entry.samples,
        incumbent=_Incumbent(*_schedule_fields(incumbent.setting), incumbent.samples) if incumbent else None,
        retimed=entry.retimed,
        default=entry.default,
        error=entry.error or None,
        units=entry.units,
        **common,
    )


def _schedule_fields(setting: Setting) -> tuple[str, int, _Choices]:
    return setting.space, setting.version, dict(setting.choices)


def _kernel_fields(schedules: Schedules) -> tuple[list[_Schedule | None], list[_Conversion]]:
    groups = [_Schedule(*_schedule_fields(setting)) if setting else None for setting in schedules.groups]
    return groups, [_Conversion(task, *_schedule_fields(setting)) for task, setting in schedules.conversions]


def _entry(line: _AnyLine, origin: str) -> Entry:
    date = _date(line.date)
    if isinstance(line, _HintLine):
        return Hint(line.task, _setting(line), date, origin)
    machine = _machine(line.target, line.device)
    if isinstance(line, _ComparisonLine):
        contenders = tuple(
            Contender(Schedules(frozenset(plan.features), plan.threads, *_kernels(plan)), plan.seconds, plan.label)
            for plan in line.plans
        )
        return Comparison(line.model, machine, line.winograd, contenders, date, origin)
    if isinstance(line, _PlanLine):
        groups, conversions = _kernels(line)
        results = line.untuned_seconds, line.tuned_seconds, date, line.layers, line.peak, line.dims or ()
        return PlanRecord(line.model, machine, line.winograd, groups, conversions, *results, origin)
    if not (line.samples or line.failure):
        raise Unusable('it has neither "samples" nor a "failure"')
    return Trial(
        "conversion" if isinstance(line, _ConversionLine) else "trial",
        sys.intern(line.task),
        machine,
        _setting(line),
        line.cache,
        line.batch,
        date,
        samples=() if line.failure else line.samples,
        failure=line.failure or None,
        message=line.message or "",
        incumbent=Incumbent(_setting(line.incumbent), line.incumbent.samples) if line.incumbent else None,
        retimed=line.retimed,
        default=line.default,
        error=line.error,
        units=line.units,
        origin=origin,
    )


def _setting(stored: _Schedule | _Conversion | _TrialLine | _HintLine) -> Setting:
    return Setting(stored.space, stored.space_version, tuple(sorted(stored.choices.items())))


def _kernels(plan: _PlanLine | _Contender) -> tuple[tuple[Setting | None, ...], tuple[tuple[str, Setting], ...]]:
    groups = tuple(_setting(group) if group else None for group in plan.groups)
    return groups, tuple((conversion.task, _setting(conversion)) for conversion in plan.conversions)


@lru_cache
def _machine(target: _Target, device: str) -> Machine:
    """Return the machine. It is cached, so that a file's many lines share a few."""
    return Machine(target.platform, frozenset(target.features), target.threads, device)


def _date(text: str) -> datetime:
    try:
        date = datetime.fromisoformat(text)
    except ValueError:
        raise Unusable('its "date" is not in ISO 8601') from None
    if date.tzinfo is None:
        raise Unusable('its "date" has no time zone')
    return date
