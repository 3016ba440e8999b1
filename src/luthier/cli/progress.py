"""Tuning as it goes: a live table on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.control import Control
from rich.live import Live
from rich.segment import ControlType
from rich.text import Text

from luthier.cli.output import (
    counted,
    counts_text,
    note,
    printable_lines,
    shortened_summary,
    table_lines,
    tell,
    time_text,
    trials_text,
)
from luthier.tuning.progress import Observer, Progress, TaskProgress

_PHASES = {
    "preparing": "preparing the untuned model",
    "searching": "searching",
    "confirming": "comparing whole models",
    "comparing": "timing the fleet's plans",
    "building": "building the library",
}
_QUIET_SECONDS = 10.0  # the longest that a log goes without a line while trials run
_WIDE = 110  # columns, from which the default's time fits too
_SHORTEST_OPERATORS = 12  # characters, below which a task's input shape makes way for them


@contextmanager
def display() -> Iterator[Observer]:
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    if not sys.stderr.isatty() or not console.is_interactive:
        yield Lines()
        return
    board = Board(console)
    # Drawing takes processor time from the kernels that are being timed, so it is rare.
    live = Live(board, console=console, refresh_per_second=1, redirect_stdout=False)
    try:
        live.start(refresh=True)
        yield board
    finally:
        last_notes = board.finish()
        live.stop()
        for text in last_notes:
            board.note(text)


def _clock(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def _status(progress: Progress, seconds_left: float) -> str:
    # After Ctrl-C or an early stop, the rest of the budget is not going to be spent.
    left = "" if progress.phase == "building" else f"{_clock(seconds_left)} left, "
    return f"{left}{_PHASES[progress.phase]} for {progress.target}, {trials_text(progress.trials, progress.failures)}"


def _gflops(task: TaskProgress) -> str:
    return "-" if task.gflops is None else f"{task.gflops:.1f}"


class Lines(Observer):
    """Prints a line when the phase changes, and when a task is first measured, improves, fails or stops."""

    def __init__(self) -> None:
        self._stage: tuple[str, str] | None = None
        self._shown: dict[int, TaskProgress] = {}
        self._last_line = time.monotonic()

    def progress(self, progress: Progress) -> None:
        if self._stage != (progress.phase, progress.target):
            self._stage, self._shown = (progress.phase, progress.target), {}
            tell(_status(progress, progress.seconds_left))
        for task in progress.tasks:
            if task.number == progress.current and self._is_news(task):
                self._shown[task.number], self._last_line = task, time.monotonic()
                words = [f"best {time_text(task.best_seconds)}", f"{_gflops(task)} GFLOP/s"]
                words.append(counted(task.trials, "trial"))
                words += [f"failed: {counts_text(task.failures)}"] if task.failures else []
                words += [f"stopped: {task.stopped}"] if task.stopped else []
                tell(f"{_clock(progress.seconds_left)} left, task {task.number} ({task.summary}): {', '.join(words)}")

    def note(self, text: str) -> None:
        note(text)

    def _is_news(self, task: TaskProgress) -> bool:
        before = self._shown.get(task.number)
        if before is None or not before.best_seconds or not task.best_seconds:
            return True
        return (
            task.best_seconds < 0.98 * before.best_seconds
            or (task.failures.keys(), task.stopped) != (before.failures.keys(), before.stopped)
            or time.monotonic() > self._last_line + _QUIET_SECONDS
        )


class Board(Observer):
    """Draws a live table. If not all tasks fit the terminal, it shows those that take the most time."""

    def __init__(self, console: Console) -> None:
        self._console = console
        # Replaced as a whole, because another thread draws it.
        self._latest: tuple[Progress, tuple[TaskProgress, ...], float] | None = None
        self._is_finished = False
        self._drawn: list[int] = []  # the length of each line on the screen
        self._last_notes: list[str] = []

    def finish(self) -> list[str]:
        """Take work under way off the screen. Returns the notes that belong below the table."""
        self._is_finished = True
        return self._last_notes

    def progress(self, progress: Progress) -> None:
        tasks = progress.tasks or (self._latest[1] if self._latest else ())
        self._latest = (progress, tasks, time.monotonic() + progress.seconds_left)

    def note(self, text: str) -> None:
        # These sum the run up and say how to resume, and above the table they would scroll away.
        if self._latest and self._latest[0].phase == "building" and not self._is_finished:
            self._last_notes.append(text)
        else:
            self._console.print(Text(printable_lines(f"note: {text}")), soft_wrap=True)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = options.max_width
        # A terminal that was made narrower has wrapped the last drawing, and rich erases only the rows that it drew.
        if wrapped := sum(max(0, length - 1) // width for length in self._drawn):
            yield Control(*[(ControlType.CURSOR_UP, 1), (ControlType.ERASE_IN_LINE, 2)] * wrapped)
        lines = [part for line in self._lines(width, console.height) for part in line.wrap(console, width)]
        self._drawn = [line.cell_len for line in lines]
        yield from lines

    def _lines(self, width: int, height: int) -> Iterator[Text]:
        if self._latest is None:
            if not self._is_finished:
                yield Text("reading the model", style="bold")
            return
        progress, tasks, deadline = self._latest
        current = None if self._is_finished else progress.current
        if self._is_finished and not any(task.best_seconds for task in tasks):
            return
        by_cost = sorted(tasks, key=lambda task: (task.number != current, -task.count * (task.best_seconds or 0)))
        shown = sorted(by_cost[: max(1, height - 6)], key=lambda task: task.number)
        if shown:
            heading, *lines = _table(shown, width)
            yield Text(heading, style="bold", no_wrap=True)
            for task, line in zip(shown, lines, strict=True):
                style = "cyan" if task.number == current else "dim" if task.stopped else ""
                yield Text(line, style=style, no_wrap=True)
        if len(shown) < len(tasks):
            yield Text(f"and {counted(len(tasks) - len(shown), 'more task')}", style="dim")
        if not self._is_finished:
            yield Text(_status(progress, deadline - time.monotonic()), style="bold")


def _table(tasks: list[TaskProgress], width: int) -> list[str]:
    columns: dict[str, list[object]] = {
        ">#": [task.number for task in tasks],
        "task": [task.summary for task in tasks],
        ">count": [task.count for task in tasks],
        ">default": [time_text(task.default_seconds) for task in tasks],
        ">best": [time_text(task.best_seconds) for task in tasks],
        ">GFLOP/s": [_gflops(task) for task in tasks],
        ">trials": [task.trials for task in tasks],
        "failures": [counts_text(task.failures) for task in tasks],
        "stopped": [task.stopped or "" for task in tasks],
    }
    omitted = (">count", ">default", "stopped") if width < _WIDE else ()
    kept = {name: cells for name, cells in columns.items() if name not in omitted and set(cells) != {""}}
    excess = max(map(cell_len, table_lines(list(kept), zip(*kept.values(), strict=True)))) - width
    room = max(len(task.summary) for task in tasks) - excess
    kept["task"] = [shortened_summary(task.summary, room, _SHORTEST_OPERATORS) for task in tasks]
    return table_lines(list(kept), zip(*kept.values(), strict=True), width)
