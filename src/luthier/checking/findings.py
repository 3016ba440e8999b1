"""What one part of a check found, and the errors that it allows."""

from dataclasses import dataclass
from typing import Literal

# Of an output's largest value. For int8, a rounding that is near a tie may move a result by a step or two.
TOLERANCES = {"f32": 2e-4, "f16": 3e-2, "bf16": 5e-2, "int8": 2e-2, "4-bit": 2e-3}


@dataclass(frozen=True)
class Finding:
    part: str  # a precision, "tuning" or "cores CLASS"
    variant: str
    verdict: Literal["ok", "WRONG", "FAILED"]  # the last if it gave no answer
    details: str
