"""Where along one axis a resize reads, and with what weights.

Positions are computed in float32, step for step as ONNX Runtime does, since rounding decides which element is nearest.
"""

from dataclasses import dataclass
from fractions import Fraction
from math import ceil, floor, lcm

import numpy as np

from luthier.frontend.growth import check_table
from luthier.frontend.wording import quoted
from luthier.graph.operators.movement import Line
from luthier.ir.evaluate import Array

_HALF = Fraction(1, 2)
_LARGEST_DIVISOR = 1 << 14
_MOST_TAPS = 256
# Each way of rounding, as (what is added first, whether it then rounds up).
_ROUNDINGS = {
    "floor": (Fraction(0), False),
    "ceil": (Fraction(0), True),
    "round_prefer_ceil": (_HALF, False),
    "round_prefer_floor": (-_HALF, True),
}


@dataclass(frozen=True)
class Axis:
    before: int  # the extents
    after: int
    scale: np.float32
    mapping: str  # ONNX's coordinate_transformation_mode
    region: tuple[float, float] = (0, 1)

    @property
    def is_unchanged(self) -> bool:
        return self.scale == 1 and self.before == self.after and self.region == (0, 1)

    def positions(self) -> Array:
        at, scale = np.arange(self.after, dtype=np.float32), self.scale
        before, after, half = np.float32(self.before), np.float32(self.after), np.float32(0.5)
        match self.mapping:
            case "asymmetric":
                return at / scale
            case "half_pixel" | "pytorch_half_pixel":
                return at * 0 if self.after == 1 and self.mapping != "half_pixel" else (at + half) / scale - half
            case "half_pixel_symmetric":
                offset = before / 2 * (1 - after / (scale * before))
                return np.asarray(np.float64(offset) + (at + np.float64(0.5)) / np.float64(scale) - 0.5, np.float32)
            case "tf_half_pixel_for_nn":
                return (at + half) / scale
            case "align_corners":
                return at * (before - 1) / np.float32(max(self.after - 1, 1))
            case "tf_crop_and_resize":
                start, end = np.array(self.region, np.float32)
                if self.after == 1:
                    return np.array([half * (start + end) * (before - 1)])
                return np.asarray(start * (before - 1) + at * (end - start) * (before - 1) / (after - 1))
        raise ValueError(f"the coordinate transformation {quoted(self.mapping)} is unknown")

    def _exact(self) -> tuple[Fraction, Fraction]:
        """The slope and the offset that the positions probably have without rounding. Callers check."""
        if self.mapping == "align_corners":
            return Fraction(self.before - 1, max(self.after - 1, 1)), Fraction(0)
        slope = (1 / Fraction(float(self.scale))).limit_denominator(_LARGEST_DIVISOR // 16)
        if np.float32(self.after) / np.float32(self.before) == self.scale:
            slope = Fraction(self.before, self.after)
        centred = {"asymmetric": Fraction(0), "tf_half_pixel_for_nn": slope / 2}
        return slope, centred.get(self.mapping, slope / 2 - _HALF)

    def nearest(self, rounding: str) -> Line | Array:
        """The nearest elements: a line where one gives them all, and otherwise a table."""
        if rounding not in _ROUNDINGS:
            raise ValueError(f"the nearest mode {quoted(rounding)} is unknown")
        added, upwards = _ROUNDINGS[rounding]
        moved = self.positions().astype(np.float64) + float(added)
        table = np.clip(np.ceil(moved) if upwards else np.floor(moved), 0, self.before - 1).astype(np.int32)
        slope, offset = self._exact()
        step, divisor = slope.numerator, slope.denominator
        start = ceil((offset + added) * divisor) + divisor - 1 if upwards else floor((offset + added) * divisor)
        if step <= 1 << 31:
            on_line = np.clip((np.arange(self.after) * step + start) // divisor, 0, self.before - 1)
            if np.array_equal(on_line, table):
                return step, start, divisor
        return table

    def line(self) -> Line | None:
        """The positions as a line, if they differ from it by rounding alone."""
        slope, offset = self._exact()
        divisor = lcm(slope.denominator, offset.denominator)
        exact = np.arange(self.after) * float(slope) + float(offset)
        if divisor > _LARGEST_DIVISOR or not np.allclose(self.positions(), exact, rtol=3e-7, atol=3e-7):
            return None
        return int(slope * divisor), int(offset * divisor), divisor

    def taps(self, cubic: float | None, antialias: bool, exclude_outside: bool) -> tuple[Array, Array]:
        """Positions and weights, a row for each tap. `cubic` is the cubic filter's coefficient, or None for linear."""
        narrowing = min(float(self.scale), 1) if antialias else 1
        reach = ceil((1 if cubic is None else 2) / narrowing)
        if 2 * reach > _MOST_TAPS:
            raise ValueError(f"an antialiasing filter of {2 * reach} taps is too long: the limit is {_MOST_TAPS}")
        check_table([2 * reach, self.after])
        centres = self.positions().astype(np.float64)
        sources = np.floor(centres) + np.arange(1 - reach, reach + 1)[:, None]
        distance = np.abs(sources - centres) * narrowing
        if cubic is None:
            weights = np.maximum(1 - distance, 0)
        else:
            near = ((cubic + 2) * distance - (cubic + 3)) * distance**2 + 1
            far = cubic * (((distance - 5) * distance + 8) * distance - 4)
            weights = np.select([distance <= 1, distance < 2], [near, far])
        if exclude_outside:
            weights = np.where((sources >= 0) & (sources < self.before), weights, 0)
        total = weights.sum(axis=0)
        return np.clip(sources, 0, self.before - 1), weights / np.where(total == 0, 1, total)
