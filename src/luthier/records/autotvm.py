"""Reads AutoTVM's logs. Their times are of other kernels, so all that carries over is where to start looking."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from pathlib import Path
from statistics import fmean
from typing import Any

from luthier.errors import UsageError
from luthier.graph.builder import MOST_ELEMENTS
from luthier.graph.tasks import Task
from luthier.records.entries import Hint, Setting, now
from luthier.records.lines import numbered_lines, refuse_endless
from luthier.records.signatures import known_task
from luthier.records.storage import abridged, append_records, read_records

_HINTS_FOR_A_TASK = 3
# TVM's knobs for the rows and the columns of a register tile, in order of preference.
_ROWS = ("tile_ow", "tile_w", "block_ow", "tile_p", "tile_bnb", "tile_x")
_COLUMNS = ("tile_oc", "tile_co", "tile_c", "tile_k", "tile_bna", "tile_f", "tile_fc", "tile_y")
_CONVOLUTIONS = (
    "conv2d_NCHWc.x86",
    "conv2d_NCHWc.intel_graphics",
    "conv2d_nchw.cuda",
    "conv2d_nchw_spatial_pack.arm_cpu",
    "conv2d_nchw_spatial_pack.mali",
    "conv2d_nchw_winograd.arm_cpu",
    "conv2d_nchw_winograd.cuda",
    "conv2d_nchw_winograd.mali",
    "conv2d_nchwc.image2d",
    "topi_nn_conv2d",
    "topi_x86_conv2d",
    "topi_x86_conv2d_NCHWc",
)
_DEPTHWISE = (
    "depthwise_conv2d_NCHWc.x86",
    "depthwise_conv2d_nchw.arm_cpu",
    "depthwise_conv2d_nchw.cuda",
    "depthwise_conv2d_nchwc.image2d",
    "topi_nn_depthwise_conv2d_nchw",
    "topi_x86_depthwise_conv2d_NCHWc_from_nchw",
)
_DENSE = ("dense_pack.x86", "dense_nopack.x86", "topi_nn_dense")
_NUMBER = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\s*")
_LONGEST_NUMBER = 40
_RETUNE = "run `luthier tune`, which needs no log"


@dataclass(frozen=True)
class Imported:
    imported: int  # lines that gave a starting point; the few fastest for each task are written
    skipped: int
    reasons: Mapping[str, int]  # why lines were skipped
    notes: tuple[str, ...]


class _Skipped(Exception):
    """The message says why, in words that many lines can share."""


class _Damaged(_Skipped):
    pass


def import_logs(paths: Iterable[str | os.PathLike[str]], output: str | os.PathLike[str]) -> Imported:
    """Appends hints to the records `output`. Importing a log again adds nothing."""
    found: dict[str, dict[Setting, float]] = {}
    imported, reasons, notes = 0, Counter[str](), []
    for path in map(Path, paths):
        lines, damaged = list(_lines(path)), 0
        for number, line in lines:
            try:
                task, setting, seconds = _read(line, path)
            except _Skipped as reason:
                reasons[str(reason)] += 1
                if isinstance(reason, _Damaged):
                    damaged += 1
                    notes.append(f"skipped {path}:{number}: {reason}")
                continue
            imported += 1
            times = found.setdefault(task.signature, {})
            times[setting] = min(seconds, times.get(setting, inf))
        if lines and damaged == len(lines):
            raise UsageError(f"{path} is not an AutoTVM log", "give a log of version 0.1 or 0.2, a JSON object a line")
    present = {(hint.task, hint.setting) for hint in (read_records([output]).hints if Path(output).exists() else ())}
    best = [
        (task, setting)
        for task, times in found.items()
        for setting in sorted(times, key=times.__getitem__)[:_HINTS_FOR_A_TASK]
    ]
    append_records(output, [Hint(*each, now()) for each in best if each not in present])
    return Imported(imported, reasons.total(), dict(reasons.most_common()), abridged(notes))


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    try:
        refuse_endless(path)
        contents = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the log {path}: {error.strerror}", "check the path") from None
    for number, line in numbered_lines(contents, path):
        # TVM's other form is five fields with tabs between them, most of them pickles in base64.
        if contents.startswith(b"\x80") or (line.count(b"\t") == 4 and b"\tgA" in line):
            raise UsageError(f"{path} is a pickled log, which is not safe to read", "have TVM write it as JSON")
        yield number, line


def _read(line: bytes, path: Path) -> tuple[Task, Setting, float]:
    try:
        record = json.loads(line)
        if isinstance(record, list) and any(isinstance(each, list | str) for each in record):
            raise UsageError(f"{path} looks like a MetaSchedule database, whose records embed TVM's own IR", _RETUNE)
        if str(record.get("v")).startswith("v0."):
            raise UsageError(f"{path} is an auto-scheduler (Ansor) log, which names operators only by a hash", _RETUNE)
        record = _with_numbers(record)
        if "input" in record:
            (target, template, arguments, *_), result = record["input"], record["result"]
            entities, algorithm = record["config"]["entity"], template
        else:
            (target, template, arguments, *_, config), result = record["i"], record["r"]
            entities, algorithm = config["e"], f"{template} {config.get('t')}"
        if template not in (*_CONVOLUTIONS, *_DEPTHWISE, *_DENSE):
            raise _Skipped(f"the template {template!s:.80} has no counterpart")
        if result[1]:
            raise _Skipped("the trial failed")
        knobs = {name: _whole(value[-1] if kind == "sp" else value) for name, kind, value in entities if _is_size(name)}
        if template in _DENSE:
            task, setting = _dense(arguments), _tile("matmul", knobs, ("tile_y",), ("tile_x",), target)
        elif template in _DEPTHWISE:
            task, setting = _convolution(arguments), Setting("depthwise", 1, (("pixels", _first(knobs, _ROWS)),))
        else:
            space = "winograd" if "winograd" in algorithm else "direct"
            columns = ("tile_k", *_COLUMNS) if space == "winograd" else _COLUMNS
            task, setting = _convolution(arguments), _tile(space, knobs, _ROWS, columns, target)
        if not 0 < (seconds := fmean(result[0])) < inf:
            raise ValueError
        return task, setting, seconds
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        raise _Damaged("it is cut short, or is not an AutoTVM record") from None


def _with_numbers(value: Any) -> Any:
    """A log that went through a spreadsheet or a database may have any of its numbers in quotes."""
    if isinstance(value, list):
        return [_with_numbers(each) for each in value]
    if isinstance(value, dict):
        return {key: _with_numbers(each) for key, each in value.items()}
    is_number = isinstance(value, str) and len(value) <= _LONGEST_NUMBER and _NUMBER.fullmatch(value)
    return float(value) if is_number else value


def _whole(value: Any) -> int:
    if value != int(value) or abs(value) > MOST_ELEMENTS:
        raise ValueError
    return int(value)


def _is_size(name: str) -> bool:
    return name in _ROWS or name in _COLUMNS


def _first(knobs: Mapping[str, int], names: Sequence[str]) -> int:
    size = next((knobs[name] for name in names if knobs.get(name, 0) > 0), None)
    if size is None:
        raise _Skipped("none of its knobs carries over")
    return size


def _tile(space: str, knobs: Mapping[str, int], rows: Sequence[str], columns: Sequence[str], target: object) -> Setting:
    """Columns are counted in the vectors of the machine that the log is from."""
    wide = any(name in str(target) for name in ("avx512", "cascadelake", "icelake", "sapphirerapids", "znver4"))
    lanes = 16 if wide else 8 if any(name in str(target) for name in ("avx", "haswell", "skylake", "znver")) else 4
    return Setting(space, 1, (("tile", f"{_first(knobs, rows)}x{max(1, _first(knobs, columns) // lanes)}"),))


def _shapes(arguments: Sequence[Any], rank: int) -> list[tuple[int, ...]]:
    (_, data, dtype), (_, weight, _) = arguments[:2]
    if dtype != "float32":
        raise _Skipped("it is not in float32")
    if len(data) != rank or len(weight) != rank or "NHWC" in arguments:
        raise _Skipped("its tensors are not in the model's own layout")
    shapes = [tuple(map(_whole, shape)) for shape in (data, weight)]
    if min(*shapes[0], *shapes[1]) < 1:
        raise ValueError
    return shapes


def _task(operator: str, shapes: Sequence[tuple[int, ...]], attributes: Mapping[str, object]) -> Task:
    inputs = [["float32", shapes[0], False], ["float32", shapes[1], True]]
    task = known_task(json.dumps({"inputs": inputs, "steps": [[operator, [0, 1], attributes]]}))
    if task is None or not task.output.size:
        raise ValueError
    return task


def _dense(arguments: Sequence[Any]) -> Task:
    return _task("matmul", _shapes(arguments, 2), {"transposed": True})


def _convolution(arguments: Sequence[Any]) -> Task:
    data, weight = _shapes(arguments, 4)
    # The oldest records have the layout where later ones have the dilation.
    dilations = arguments[4] if len(arguments) > 4 and not isinstance(arguments[4], str) else 1
    attributes = {
        "strides": _repeated(arguments[2], 2),
        "pads": _repeated(arguments[3], 4),
        "dilations": _repeated(dilations, 2),
        "groups": data[1] // weight[1],
    }
    if attributes["groups"] == 1 or weight[1] == 1:
        return _task("conv", (data, weight), attributes)
    raise _Skipped("its tensors are not in the model's own layout")


def _repeated(value: Any, count: int) -> tuple[int, ...]:
    numbers = tuple(map(_whole, value if isinstance(value, list) else [value]))
    return numbers * (count // len(numbers))
