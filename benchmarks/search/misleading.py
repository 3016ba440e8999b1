"""Tunes with an estimate that is wrong about the hardware. Measurements and generated code are left as they are."""

import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from typing import Any

from luthier.graph.tasks import Task
from luthier.schedules import estimate
from luthier.schedules.catalogue import SPACES
from luthier.schedules.space import Choose, Schedule
from luthier.target import Target
from luthier.tuning.measure import workers

# What each true number is multiplied by. The estimate sees huge caches, fast memory and cores that share for free.
_CACHES = {"l1_bytes": 8, "l2_bytes": 16, "l3_bytes": 16}
_LATENCIES = {"_MULTIPLY_LATENCY": 1 / 4, "_L2_CYCLES": 1 / 4, "_L3_CYCLES": 1 / 8, "_EXCHANGE_CYCLES": 1 / 8}
_BANDWIDTH = 8


def mislead() -> None:
    """Change the estimate for good, in this process and in the builders that it starts."""
    for name, factor in _LATENCIES.items():
        setattr(estimate, name, factor * getattr(estimate, name))
    bandwidth = _BANDWIDTH * estimate.MEMORY_BYTES
    for name, module in list(sys.modules.items()):
        if name.startswith("luthier.schedules") and hasattr(module, "MEMORY_BYTES"):
            vars(module)["MEMORY_BYTES"] = bandwidth
    for space in SPACES.values():
        object.__setattr__(space, "make", partial(_make, space.make))
    workers._PROGRAM = f"from {__name__} import mislead; mislead(); {workers._PROGRAM}"


def _make(make: Callable[[Task, Target, Choose], Schedule], task: Task, target: Target, choose: Choose) -> Schedule:
    caches = {name: factor * getattr(target, name) for name, factor in _CACHES.items()}
    return make(task, replace(target, **caches), choose)


def when_misled(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call the function in a new process, so that no true estimate is remembered there and no wrong one here."""
    with ProcessPoolExecutor(1, get_context("spawn"), mislead) as process:
        return process.submit(function, *arguments, **options).result()
