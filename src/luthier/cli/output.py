"""What commands print. Results go to standard output, and all else to standard error.

Names come from users' models, so nothing is read as markup and no control character reaches the terminal.
"""

import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size

from luthier.target import Target, host_cpu_name

INTERRUPTED = 130  # the exit status after Ctrl-C

GAP = "  "  # between columns
_PAGE = 100  # columns, where no terminal says how many
_NARROWEST = 12  # that a column is cut to


def printable(text: object) -> str:
    """Return the text on one line, with control characters escaped."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(text))


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def show(text: str = "") -> None:
    print(printable_lines(text))


def tell(text: str) -> None:
    print(printable_lines(text), file=sys.stderr, flush=True)


def note(text: str) -> None:
    tell(f"note: {text}")


def print_json(fields: Mapping[str, Any]) -> None:
    print(json.dumps(fields, indent=2, default=os.fspath, allow_nan=False))


def page_width() -> int:
    return (os.get_terminal_size(sys.stdout.fileno()).columns if sys.stdout.isatty() else 0) or _PAGE


def cut(text: str, size: int, at_start: bool = False) -> str:
    step = -1 if at_start else 1
    return text if cell_len(text) <= size else (set_cell_size(text[::step], size - 2) + "..")[::step]


def shortened_summary(summary: str, room: int, least: int) -> str:
    """Cut a task's operators to fit, since it is the shapes after them that tell most tasks apart.

    Where fewer than `least` of their characters would be left, the input's shape makes way.
    """
    operators, _, shapes = summary.partition(" ")
    for tail in (shapes, shapes[shapes.find("->") :]):
        size = room - len(tail) - 1
        if size >= min(len(operators), least):
            return f"{cut(operators, size)} {tail}"
    return summary


def table_lines(headings: Sequence[str], rows: Iterable[Sequence[object]], width: int | None = None) -> list[str]:
    """Return a table's lines. To fit `width`, the widest columns of text are cut.

    A column whose heading starts with ">" is aligned right, and one with "<" is cut at its start.
    """
    right = [heading.startswith(">") for heading in headings]
    cells = [[heading.lstrip("<>") for heading in headings], *([*map(printable, row)] for row in rows)]
    sizes = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    while width and sum(sizes) + len(GAP) * (len(sizes) - 1) > width:
        size, widest = max((0 if right[number] else size, number) for number, size in enumerate(sizes))
        if size <= _NARROWEST:
            break
        sizes[widest] -= 1

    def fit(text: str, size: int, heading: str) -> str:
        text = cut(text, size, heading.startswith("<"))
        padding = " " * (size - cell_len(text))
        return padding + text if heading.startswith(">") else text + padding

    return [GAP.join(map(fit, row, sizes, headings)).rstrip() for row in cells]


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]], may_cut: bool = False) -> None:
    """Print a table. With `may_cut`, it is cut to the width of a terminal."""
    width = os.get_terminal_size(sys.stdout.fileno()).columns if may_cut and sys.stdout.isatty() else None
    print("\n".join(table_lines(headings, rows, width)))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def counts_text(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def trials_text(trials: int, failures: Mapping[str, int]) -> str:
    return counted(trials, "trial") + (f" (failed: {counts_text(failures)})" if failures else "")


def time_text(seconds: float | None) -> str:
    """Return a time with three digits and its unit."""
    if seconds is None:
        return "-"
    value, unit = next(
        ((seconds / size, unit) for size, unit in ((1, "s"), (1e-3, "ms")) if seconds >= size), (seconds * 1e6, "us")
    )
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def tensor_text(dtype: object, shape: Sequence[int]) -> str:
    return f"{dtype} {list(shape)}"


def show_dims(dims: Iterable[Mapping[str, Any]]) -> None:
    rows = (
        (
            dim["name"] + " (from data)" * dim.get("from_data", False),
            f"{dim['min']}..{dim['max']}",
            ", ".join(map(str, dim["usual"])) or "-",
        )
        for dim in dims
    )
    show_table(("dimension", "range", "usual sizes"), rows)


def show_state(pairs: Mapping[str, str]) -> None:
    """Show the pairs. Those that differ only in a layer's number share a line."""
    alike: dict[str, list[str]] = {}
    for text in (f"{printable(source)}={printable(result)}" for source, result in pairs.items()):
        alike.setdefault(re.sub(r"\d+", "N", text), []).append(text)
    for pattern, texts in alike.items():
        show(f"state: {texts[0]}" if len(texts) == 1 else f"state: {pattern} ({len(texts)} pairs)")


def announce_targets(targets: Sequence[Target], detected: bool, device: str | None = None) -> None:
    where = f"on {device or f'this host: {host_cpu_name()}'}"
    source = f" (detected {where})" if detected else f" (measured {where})" if device else ""
    for gpu in (target.gpu for target in targets if target.gpu):
        limits = gpu_limits_text(gpu.most_threads, gpu.shared_bytes, gpu.image_extent)
        tell(f"target: {gpu.name} on {targets[0].platform}, with {limits}")
    if own := [target for target in targets if not target.gpu]:
        tell(f"target: {', '.join(target.name for target in own)} on {counted(own[0].threads, 'thread')}{source}")


def gpu_limits_text(threads: int, shared_bytes: int, image_extent: int) -> str:
    images = f", images of {image_extent:,} texels a side" if image_extent else ""
    return f"work-groups of {threads:,}, {shared_bytes >> 10:,} KiB of local memory{images}"
