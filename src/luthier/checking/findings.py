"""What one part of a check found, and how outputs are judged."""

from dataclasses import dataclass
from math import inf
from typing import Literal

import numpy as np

from luthier.checking.graphs import Arrays

# Of an output's largest value. For int8, a rounding that is near a tie may move a result by a step or two.
TOLERANCES = {"f32": 2e-4, "f16": 3e-2, "bf16": 5e-2, "int8": 2e-2, "4-bit": 2e-3}


@dataclass(frozen=True)
class Finding:
    part: str  # a precision, "tuning" or "cores CLASS"
    variant: str
    verdict: Literal["ok", "WRONG", "FAILED"]  # the last if it gave no answer
    details: str


def difference(actual: Arrays, expected: Arrays) -> float:
    """Return the largest difference, over its output's largest value. A wrong shape, NaN or infinity gives inf."""
    worst = 0.0
    for name, array in expected.items():
        found, wanted = actual[name].astype(np.float64), array.astype(np.float64)
        finite = np.isfinite(wanted)
        if found.shape != wanted.shape or not np.array_equal(found[~finite], wanted[~finite], equal_nan=True):
            return inf
        gap = np.abs(found[finite] - wanted[finite]).max(initial=0)
        worst = max(worst, inf if np.isnan(gap) else float(gap / (np.abs(wanted[finite]).max(initial=0) or 1)))
    return worst
