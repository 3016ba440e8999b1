"""What `bench --profile` says of each kernel, and its table."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from luthier.cli.output import GAP, counted, cut, page_width, printable, shortened_summary, show, table_lines, time_text
from luthier.target.extensions import BYTES, peak_gain

Kernel = Mapping[str, Any]

TOP_ROWS = 20
_SHORTEST_LAYER, _SHORTEST_ALGORITHM, _SHORTEST_OPERATORS = 8, 10, 6  # characters that these are cut to


def kernel_profile(
    kernel: Kernel, seconds: float, turns: float | None, peak: float | None, features: set[str]
) -> dict[str, Any]:
    """Return the kernel with its time and rates over all of its turns. If those are unknown, so are the rates.

    `peak` is for float32, and is scaled for a kernel that multiplies narrower numbers.
    """
    timed = {**kernel, "ms": 1e3 * seconds, "turns": turns, "gflops": None, "share_of_peak": None}
    if turns is None:
        return timed
    words = re.findall(r"\w+", kernel["algorithm"])
    gain = max((peak_gain(features, BYTES if word == "int8" else word) for word in words), default=1)
    rate = turns * kernel["flops"] / seconds if seconds else 0.0
    return timed | {
        "turns": int(turns) if turns.is_integer() else turns,
        "gflops": rate / 1e9,
        "share_of_peak": peak and rate / (gain * peak),
    }


def show_profile(kernels: Sequence[Kernel], peak_gflops: float | None, shows_all: bool) -> None:
    """Print a row for each kernel and its repeats, the slowest first."""
    alike: dict[tuple[str, str, int], list[Kernel]] = {}
    for kernel in kernels:
        alike.setdefault((kernel["summary"], kernel["algorithm"], kernel["flops"]), []).append(kernel)
    groups = sorted(alike.values(), key=_milliseconds, reverse=True)
    shown = groups if shows_all else groups[:TOP_ROWS]
    total = _milliseconds(kernels)
    rows = [_row(repeats, total) for repeats in shown]
    if rows:
        show("\n".join(_fitted(rows, page_width())))
    if rest := [kernel for repeats in groups[len(shown) :] for kernel in repeats]:
        rest_ms, more = _milliseconds(rest), counted(len(groups) - len(shown), "more row")
        cost = f"{time_text(rest_ms / 1e3)}, {rest_ms / (total or 1):.1%}"
        show(f"and {more} of {counted(len(rest), 'kernel')}: {cost}; --all shows them")

    remark = f"; the peak is {peak_gflops:.0f} GFLOP/s" if peak_gflops else ", without transfers to and from the GPU"
    show(f"\n{counted(len(kernels), 'kernel')} take{'s' * (len(kernels) == 1)} {time_text(total / 1e3)}{remark}")
    if any(kernel["turns"] is None for kernel in kernels):
        show("this library is too old to count the turns of loops, so it has no rates; build it again for them")
        return
    algorithms = [row["algorithm"] for row in rows]
    if peak_gflops and any(re.search(r"\b(int8|b?f16)\b", algorithm) for algorithm in algorithms):
        show("that is for float32: a kernel on int8 or 16-bit floats is held against the higher peak of its type")
    if any(algorithm.startswith("winograd") for algorithm in algorithms):
        show("GFLOP/s counts the operations of plain arithmetic, so Winograd can pass the peak")
    if any("sparse" in algorithm for algorithm in algorithms):
        show("a sparse kernel skips zeros, so it can pass the peak, and its time depends on the input")
    if any(row[">GB/s"] for row in rows):
        show("GB/s is of weights, for products with so few rows that reading those is the limit")


def _milliseconds(kernels: Sequence[Kernel]) -> float:
    return float(sum(kernel["ms"] for kernel in kernels))


def _row(repeats: Sequence[Kernel], total_ms: float) -> dict[str, str]:
    """Return the cells by their headings, as `table_lines` takes those. A cell that does not apply is empty."""
    slowest, ms = max(repeats, key=lambda kernel: kernel["ms"]), _milliseconds(repeats)
    is_counted = slowest["turns"] is not None
    runs = sum(kernel["turns"] for kernel in repeats) if is_counted else len(repeats)
    gflops = share = gigabytes = 0.0
    if is_counted and ms:
        gflops = sum(kernel["gflops"] * kernel["ms"] for kernel in repeats) / ms
        share = sum((kernel["share_of_peak"] or 0) * kernel["ms"] for kernel in repeats) / ms
        gigabytes = sum(kernel["turns"] * kernel.get("streamed_bytes", 0) for kernel in repeats) / ms / 1e6
    return {
        "<layer": slowest["name"],
        "kernel": slowest["summary"],
        "algorithm": slowest["algorithm"],
        ">runs" if is_counted else ">count": f"{runs:,.1f}".removesuffix(".0"),
        ">time": time_text(ms / 1e3 or None),
        ">share": f"{ms / (total_ms or 1):.1%}".replace("100.0", "100"),
        ">GFLOP/s": f"{gflops:.1f}" if gflops else "",
        ">peak": f"{share:.0%}" if share else "",
        ">GB/s": f"{gigabytes:.1f}" if gigabytes else "",
    }


def _fitted(rows: Sequence[Mapping[str, str]], width: int) -> list[str]:
    """Return the table's lines within `width`. Names and algorithms are cut first, then operators, and shapes last."""
    headings = [heading for heading in rows[0] if not heading.startswith(">") or any(row[heading] for row in rows)]
    columns = {heading: [printable(row[heading]) or "-" for row in rows] for heading in headings}
    sizes = {heading: max(map(cell_len, [heading.lstrip("<>"), *cells])) for heading, cells in columns.items()}

    def excess() -> int:
        return sum(sizes.values()) + len(GAP) * (len(sizes) - 1) - width

    # The first operator says what a kernel is, and the shapes tell it from others of its kind.
    briefest = max(cell_len(re.sub(r"\+\S+", "..", summary, count=1)) for summary in columns["kernel"])
    for heading, least in (
        ("<layer", 2 * _SHORTEST_LAYER),
        ("algorithm", _SHORTEST_ALGORITHM),
        ("<layer", _SHORTEST_LAYER),
        ("kernel", briefest),
    ):
        sizes[heading] -= max(0, min(excess(), sizes[heading] - least))
    if excess() > 0:
        del columns["<layer"], sizes["<layer"]
    room = sizes["kernel"] - excess()
    columns["kernel"] = [shortened_summary(summary, room, _SHORTEST_OPERATORS) for summary in columns["kernel"]]
    for heading in columns.keys() & {"<layer", "algorithm"}:
        columns[heading] = [cut(cell, sizes[heading], heading.startswith("<")) for cell in columns[heading]]
    return table_lines(list(columns), zip(*columns.values(), strict=True), width)
