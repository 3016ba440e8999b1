"""Runs a fuzzer's cases in a child process, each under caps on memory and time.

A fuzzer is a function of a scratch folder that gives two others: `make(random)`, which spoils a sound input, and
`use(case)`, which hands it to Luthier. `use` may return, or raise an error with status 2 or 3. All else is a fault.
"""

import multiprocessing
import resource
import signal
import time
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from luthier.errors import LuthierError

SPARE_BYTES = 2 << 30
CPU_SECONDS = 20
SILENT_SECONDS = 300  # for a case that sleeps, and so uses no processor time


class Overrun(BaseException):
    """No `except Exception` may swallow it."""


@dataclass
class Findings:
    outcomes: Counter = field(default_factory=Counter)  # "accepted", "refused" and "fault"
    faults: dict = field(default_factory=dict)  # the first case of each kind, by kind

    def __str__(self):
        counts = ", ".join(f"{count:,} {outcome}" for outcome, count in sorted(self.outcomes.items()))
        return "\n".join([counts, *(f"{kind}\n    {case}" for kind, case in self.faults.items())])


def dice(seed, number):
    return Random(f"{seed}:{number}")


def cap_memory(pid, spare=SPARE_BYTES):
    """Counts from what is mapped already, so that it suits a sanitizer's terabytes too."""
    mapped = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * resource.getpagesize()
    resource.prlimit(pid, resource.RLIMIT_AS, (mapped + spare, resource.getrlimit(resource.RLIMIT_AS)[1]))


def lift_memory_cap():
    resource.setrlimit(resource.RLIMIT_AS, (resource.getrlimit(resource.RLIMIT_AS)[1],) * 2)


def run_campaign(make, use, seed, cases, cpu_seconds=CPU_SECONDS):
    """A case that ends the child costs only itself."""
    findings, context = Findings(), multiprocessing.get_context("fork")
    while (first := findings.outcomes.total()) < cases:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(make, use, seed, range(first, cases), cpu_seconds, sender))
        child.start()
        sender.close()
        with receiver:
            while (number := findings.outcomes.total()) < cases and child is not None:
                try:
                    outcome, kind, detail = receiver.recv()
                except EOFError:
                    child.join()
                    outcome, kind, detail, child = "fault", f"the process ended with status {child.exitcode}", "", None
                findings.outcomes[outcome] += 1
                if outcome == "fault" and kind not in findings.faults:
                    findings.faults[kind] = f"case {number}: {detail:.200} <- {make(dice(seed, number))!r:.300}"
        if child is not None:
            child.join()
    return findings


def _work(make, use, seed, numbers, cpu_seconds, sender):
    def overrun(*_):
        raise Overrun(f"over {cpu_seconds} s of processor time")

    cap_memory(multiprocessing.current_process().pid)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, overrun)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    warnings.simplefilter("ignore", UserWarning)
    for number in numbers:
        case = make(dice(seed, number))
        # The timer gives a traceback. The limit ends what never comes back to Python.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        hard = resource.getrlimit(resource.RLIMIT_CPU)[1]
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time() + 2 * cpu_seconds) + 2, hard))
        signal.alarm(SILENT_SECONDS)
        verdict = _judge(use, case)
        signal.setitimer(signal.ITIMER_PROF, 0)
        sender.send(verdict)


def _judge(use, case):
    try:
        use(case)
    except (Exception, Overrun) as error:
        if isinstance(error, LuthierError) and error.exit_status in (2, 3) and error.message:
            return "refused", "", ""
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if "/luthier/" in frame.filename] or frames
        places = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in own[:-4:-1])
        return "fault", f"{type(error).__name__} at {places}", ascii(str(error)[:200])
    return "accepted", "", ""
