"""What the soak does to a tune: kills at random moments, and a busy neighbour."""

import os
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from random import Random

from benchmarks.soak.processes import AGENT, AGENTS_CHILD, BUILDER, Process

START_UP, SEARCH, CONFIRMATION, FINAL_BUILD = "start-up", "search", "confirmation", "final build"
# A tune rightly gives up on work that is lost three times in a row.
_MOST_KILLS_IN_A_ROW = 2
_KILLS_IN_A_SEARCH, _VISITS = 100, 12  # on average
_LEAST_MEAN_GAP = 1.0
_BUILDERS_SHARE = 0.25  # of the time. After it they are spared, or a leak in them would be hidden
_SPIN = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(100_000))"


class Killer:
    """Kills the agent and its child at the start of each phase, and processes at random during the search."""

    def __init__(self, random: Random, seconds: float) -> None:
        self._random, self._seconds = random, seconds
        self._phase, self._progress, self._in_a_row = "", 0, 0
        self._victims: list[str] = []
        self._due = 0.0
        self.kills: Counter[tuple[str, str]] = Counter()  # by phase and role

    def step(self, now: float, phase: str, progress: int, processes: Sequence[Process]) -> None:
        """`progress` grows whenever the tune has finished some work."""
        if progress != self._progress:
            self._progress, self._in_a_row = progress, 0
        if phase != self._phase:
            self._phase, self._in_a_row, self._due = phase, 0, now
            self._victims = self._random.sample([AGENT, AGENTS_CHILD], 2) if phase != FINAL_BUILD else []
            if phase == START_UP:  # in the order in which they start, since the phase ends soon after the builders do
                self._victims = [AGENT, BUILDER, AGENTS_CHILD]
        if phase == SEARCH and not self._victims:
            self._victims = [self._random.choice([AGENT, AGENTS_CHILD, *[BUILDER] * self._builders_turn(now)])]
            self._due = now + self._random.expovariate(1 / max(_LEAST_MEAN_GAP, self._seconds / _KILLS_IN_A_SEARCH))
        if self._victims and now >= self._due and self._in_a_row < _MOST_KILLS_IN_A_ROW:
            self._strike(now, processes)

    def _builders_turn(self, now: float) -> bool:
        return now < _BUILDERS_SHARE * self._seconds

    def _strike(self, now: float, processes: Sequence[Process]) -> None:
        role = self._victims[0]
        found = [process for process in processes if process.role == role]
        if role == AGENT and self._phase == CONFIRMATION and all(process.role != AGENTS_CHILD for process in processes):
            return  # until whole models are running
        if found:
            with suppress(ProcessLookupError):
                os.kill(self._random.choice(found).pid, signal.SIGKILL)
                self.kills[self._phase, self._victims.pop(0)] += 1
                self._in_a_row += role != BUILDER
                self._due = now + self._random.uniform(0.02, 0.1)


class Neighbour:
    """Keeps one core or all of them busy, for about half of the time."""

    def __init__(self, random: Random, seconds: float) -> None:
        self._random, self._mean_stay = random, seconds / _VISITS / 2
        self._spinners: list[subprocess.Popen[bytes]] = []
        self._due = 0.0
        self.visits = 0

    def step(self, now: float) -> None:
        if now < self._due:
            return
        self._due = now + self._random.expovariate(1 / self._mean_stay)
        if self._spinners:
            self.close()
            return
        self.visits += 1
        for _ in range(self._random.choice([1, len(os.sched_getaffinity(0))])):
            self._spinners.append(subprocess.Popen([sys.executable, "-S", "-c", _SPIN, str(os.getpid())]))

    def close(self) -> None:
        while self._spinners:
            spinner = self._spinners.pop()
            spinner.kill()
            spinner.wait()
