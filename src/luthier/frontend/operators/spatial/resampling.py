"""Where along one axis a resize reads, and with what weights.

Positions are exact fractions, since a rounding error would decide a tie between two nearest elements.
"""

from dataclasses import dataclass
from math import ceil, gcd, lcm

import numpy as np

from luthier.errors import quoted
from luthier.frontend.growth import check_table
from luthier.frontend.sizes.float_sizes import Ratio, as_fraction
from luthier.graph.operators.resizing import Line, cubic_pieces
from luthier.ir.evaluate import Array
from luthier.ir.extents import fewest, larger, most, smaller, varies
from luthier.ir.index import Index

_LARGEST_DIVISOR = 1 << 14
# Each way of rounding, as (the halves that are added first, whether it then rounds up).
_ROUNDINGS = {"floor": (0, False), "ceil": (0, True), "round_prefer_ceil": (1, False), "round_prefer_floor": (-1, True)}


def _common_factor(*extents: int) -> int:
    return gcd(*(number for index in map(Index.of, extents) for number in (index.constant, *index.terms.values())))


def _divided(line: Line, factor: int) -> Line:
    return line[0] // factor, line[1] // factor, line[2] // factor


@dataclass(frozen=True)
class ResizeAxis:
    before: int  # the extents
    after: int
    scale: Ratio
    mapping: str  # ONNX's coordinate_transformation_mode
    region: tuple[float, float] = (0, 1)

    @property
    def is_unchanged(self) -> bool:
        return self.scale[0] == self.scale[1] and self.before == self.after and self.region == (0, 1)

    @property
    def varies(self) -> bool:
        return varies(self.before, self.after, *self.scale)

    @property
    def may_shrink(self) -> bool:
        return fewest(self.scale[0] - self.scale[1]) < 0

    def exact(self) -> Line:
        """Return the line that maps result positions to source positions."""
        line = self._mapped()
        return _divided(line, _common_factor(*line))

    def _mapped(self) -> Line:
        (new, old), last, gaps = self.scale, self.before - 1, larger(self.after - 1, 1)
        has_several = smaller(larger(self.after - 1, 0), 1)
        match self.mapping:
            case "asymmetric":
                return old, 0, new
            case "half_pixel":
                return 2 * old, old - new, 2 * new
            case "pytorch_half_pixel":
                return 2 * old, (old - new) * has_several, 2 * new
            case "half_pixel_symmetric":
                return 2 * old, last * new - (self.after - 1) * old, 2 * new
            case "tf_half_pixel_for_nn":  # at a scale of 1, nothing moves
                return 2 * old, old * smaller(abs(new - old), 1), 2 * new
            case "align_corners":
                return last, 0, gaps
            case "tf_crop_and_resize":
                corners = [as_fraction(corner) for corner in self.region]
                unit = lcm(*(corner.denominator for corner in corners))
                start, end = (int(corner * unit) * last for corner in corners)
                return 2 * (end - start), 2 * start * gaps + (end - start) * (1 - has_several), 2 * unit * gaps
        raise ValueError(f"the coordinate transformation {quoted(self.mapping)} is unknown")

    def rounded(self, rounding: str) -> Line:
        """Return a line that, rounded down, gives the rounded source positions. They may lie outside the input."""
        if rounding not in _ROUNDINGS:
            raise ValueError(f"the nearest mode {quoted(rounding)} is unknown")
        (halves, upwards), (slope, offset, divisor) = _ROUNDINGS[rounding], self.exact()
        line = 2 * slope, 2 * offset + halves * divisor + (2 * divisor - 1) * upwards, 2 * divisor
        return _divided(line, _common_factor(line[0], line[2]))

    def fits(self, line: Line, bits: int) -> bool:
        """Whether the line's numbers fit signed integers of so many bits."""
        slope, offset, divisor = (most(abs(number)) for number in line)
        return max(most(self.after) * slope + offset, divisor) < 1 << (bits - 1)

    def is_index(self, line: Line) -> bool:
        """Whether a kernel can follow the line without a table."""
        return fewest(line[0]) >= 0 and self.fits(line, 32)

    def line(self) -> Line | None:
        """Return the source positions as a line, or None unless it rises and its numbers are small."""
        line = self.exact()
        return line if self.is_index(line) and most(line[2]) <= _LARGEST_DIVISOR else None

    def along(self, line: Line) -> Array:
        """Evaluate the line at every result position, in Python's integers so that nothing overflows."""
        step, start, divisor = line
        return np.asarray((np.arange(self.after, dtype=object) * step + start) // divisor)

    def taps(self, cubic: float | None, antialias: bool, exclude_outside: bool) -> tuple[Array, Array]:
        """Return positions and weights, a row for each tap. `cubic` is the cubic coefficient, or None for linear."""
        narrowing = min(self.scale[0] / self.scale[1], 1) if antialias else 1
        reach = ceil((1 if cubic is None else 2) / narrowing)
        check_table([2 * reach, self.after])
        slope, offset, divisor = self.exact()
        centres = np.arange(self.after) * (slope / divisor) + offset / divisor
        sources = np.floor(centres) + np.arange(1 - reach, reach + 1)[:, None]
        distance = np.abs(sources - centres) * narrowing
        if cubic is None:
            weights = np.maximum(1 - distance, 0)
        else:
            weights = np.select([distance <= 1, distance < 2], cubic_pieces(distance, cubic))
        if exclude_outside:
            weights = np.where((sources >= 0) & (sources < self.before), weights, 0)
        total = weights.sum(axis=0)
        return np.clip(sources, 0, self.before - 1), weights / np.where(total == 0, 1, total)
