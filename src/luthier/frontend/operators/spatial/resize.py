"""Resize and Upsample."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from math import prod
from operator import lt

import numpy as np

from luthier.errors import quoted
from luthier.frontend.calls import NodeCall, checked_axes, converts
from luthier.frontend.operators.constants import positions
from luthier.frontend.operators.spatial.resampling import ResizeAxis
from luthier.frontend.refusals import Unsupported
from luthier.frontend.sizes.float_sizes import Ratio, as_fraction, ratio, reals
from luthier.graph.builder import check_size
from luthier.graph.nodes import Value
from luthier.graph.operators.resizing import Line
from luthier.ir.extents import larger, most, smaller, varies
from luthier.ir.types import FLOAT32, INT32, INT64

_LONGEST_AXIS = 1 << 20
_MOST_UNROLLED_TAPS = 16


@converts("Resize", "Upsample")
def resize(call: NodeCall) -> Value:
    x, mode = call.inputs[0], call.attributes["mode"]
    if mode not in ("nearest", "linear", "bilinear", "cubic"):
        raise ValueError(f"the mode {quoted(mode)} is none of nearest, linear and cubic")
    if mode != "nearest" and not x.dtype.is_float:
        raise Unsupported(f"{mode} resizing of {x.dtype}")
    axes = {number: axis for number, axis in _axes(call, x).items() if not axis.is_unchanged}
    shape = tuple(axes[number].after if number in axes else extent for number, extent in enumerate(x.shape))
    check_size(shape)
    if 0 in shape:
        return call.constant(np.empty(shape), x.dtype)
    if any(not axis.varies and axis.after > _LONGEST_AXIS for axis in axes.values()):
        raise ValueError(f"the shape {list(shape)} is too large: the limit is {_LONGEST_AXIS:,} along a resized axis")
    result = _nearest(call, x, axes) if mode == "nearest" else _interpolated(call, x, axes)
    for number, axis in axes.items():
        if axis.mapping == "tf_crop_and_resize":
            below, above = (_rounded(call, axis, axis.rounded(way), -1, axis.before) for way in ("floor", "ceil"))
            starts = call.apply("less", call.constant(-1, INT32), below)
            inside = call.apply("and", starts, call.apply("less", above, call.constant(axis.before, INT32)))
            inside = call.along(inside, number, len(shape))
            result = call.apply("where", inside, result, call.constant(call.attributes["extrapolation_value"], x.dtype))
    return result


def _floats(call: NodeCall, role: str, position: int) -> list[float]:
    array = call.attributes[role] if role in call.attributes else call.known(position, role)
    numbers = np.ravel([] if array is None else array)
    if not np.isfinite(numbers).all():
        raise ValueError(f"its {role} must be finite")
    return [float(number) for number in numbers]


def _axes(call: NodeCall, x: Value) -> dict[int, ResizeAxis]:
    numbers = checked_axes(call.attributes.get("axes") or range(len(x.shape)), len(x.shape))
    extents = [x.shape[number] for number in numbers]
    factors, scales = _scales(call)
    sizes = list(call.integers("sizes", 3) or ())
    message = f"it needs either positive scales or positive sizes, one for each of {len(numbers)} axes"
    if sorted((len(scales), len(sizes))) != [0, len(numbers)] or min(map(most, extents), default=1) <= 0:
        raise ValueError(message)
    if scales:
        call.require(message, *(new - 1 for new, _ in scales))
        sizes = _scaled(call, extents, factors)
    else:
        pairs = list(zip(sizes, extents, strict=True))
        for pair in pairs:  # an axis is empty on both sides, or on neither
            call.require(message, *(a - smaller(b, 1) for a, b in (pair, pair[::-1])))
        scales = [ratio(*pair) for pair in pairs]
        policy = call.attributes.get("keep_aspect_ratio_policy", "stretch")
        if policy in ("not_larger", "not_smaller"):
            unit = prod(old for _, old in scales)
            common = reduce(smaller if policy == "not_larger" else larger, (new * (unit // old) for new, old in scales))
            scales = [ratio(common, unit)] * len(scales)
            sizes = [(2 * new * extent + old) // (2 * old) for (new, old), extent in zip(scales, extents, strict=True)]

    mapping = call.attributes.get("coordinate_transformation_mode", "asymmetric")
    corners = _floats(call, "roi", 1) if mapping == "tf_crop_and_resize" else [0.0] * len(sizes) + [1.0] * len(sizes)
    if len(corners) != 2 * len(numbers):
        raise ValueError(f"its roi needs a start and an end for each of {len(numbers)} axes")
    return {
        number: ResizeAxis(extents[n], sizes[n], scales[n], mapping, (corners[n], corners[len(numbers) + n]))
        for n, number in enumerate(numbers)
    }


def _scales(call: NodeCall) -> tuple[Value, list[Ratio]]:
    """Return the scales as floats, and as the fractions that those stand for. They may be computed from sizes."""
    position = 2 if call.opset >= 11 else 1
    if (given := call.optional(position)) and not given.is_fixed:
        found = reals(given, call.builder.producer, call.builder.numbers)
        if found is not None and all(real.is_near_fraction() for real in found.flat):
            return given, [real.fraction for real in found.flat]
    factors = _floats(call, "scales", position)
    return call.constant(factors, FLOAT32), [as_fraction(factor).as_integer_ratio() for factor in factors]


def _scaled(call: NodeCall, extents: list[int], factors: Value) -> list[int]:
    """Return each extent times its factor, which is rounded to float32 and then down."""
    sizes: list[int] = []
    for number, extent in enumerate(extents):
        factor = call.slice(call.reshape(factors, (len(extents),)), {0: range(number, number + 1)})
        if factor.constant is not None and (factor.constant == 1 or not varies(extent)):
            sizes.append(extent if factor.constant == 1 else int(factor.constant[0] * np.float32(extent)))
        else:
            size = call.cast(call.apply("multiply", call.cast(call.constant(extent, INT64), FLOAT32), factor), INT64)
            sizes += replace(call, operands=(size,)).integers("size", 0) or ()
    return sizes


def _places(call: NodeCall, axis: ResizeAxis, line: Line) -> Value:
    """Return the result's positions, from which a run works out its tables along the line."""
    if not axis.fits(line, 63):
        raise Unsupported("so fine a scale or region along an axis that varies")
    return positions(call, axis.after)


def _rounded(call: NodeCall, axis: ResizeAxis, line: Line, low: int, high: int) -> Value:
    """Return a table of the line's positions, rounded down and clamped."""
    if axis.varies:
        places = _places(call, axis, line)
        return call.reshape(call.apply("tap_positions", places, line=line, taps=1, low=low, high=high), places.shape)
    return call.constant(np.clip(axis.along(line), low, high), INT32)


def _nearest(call: NodeCall, x: Value, axes: Mapping[int, ResizeAxis]) -> Value:
    shape, lines = list(x.shape), [(1, 0, 1)] * len(x.shape)
    for number, axis in axes.items():
        # Before opset 11 the rounding was not specified, and this is what ONNX Runtime does.
        line = axis.rounded(call.attributes.get("nearest_mode") or ("ceil" if lt(*axis.scale) else "floor"))
        shape[number] = axis.after
        if axis.is_index(line):
            lines[number] = line
        else:
            x = call.apply("gather", x, _rounded(call, axis, line, 0, axis.before - 1), axis=number)
    if tuple(shape) == x.shape and set(lines) <= {(1, 0, 1)}:
        return x
    return call.apply("resize_nearest", x, shape=tuple(shape), lines=tuple(lines))


def _interpolated(call: NodeCall, x: Value, axes: Mapping[int, ResizeAxis]) -> Value:
    cubic = call.attributes.get("cubic_coeff_a", -0.75) if call.attributes["mode"] == "cubic" else None
    for number, axis in sorted(axes.items(), reverse=True):
        antialias = bool(call.attributes.get("antialias") and axis.may_shrink)
        if cubic is None and not antialias and (line := axis.line()):
            x = call.apply("resize_linear", x, axis=number, extent=axis.after, line=line)
        else:
            exclude = bool(call.attributes.get("exclude_outside")) and (antialias or cubic is not None)
            sources, weights = _taps(call, axis, cubic, antialias, exclude)
            is_short = not varies(sources.shape[0]) and sources.shape[0] <= _MOST_UNROLLED_TAPS
            x = call.apply("interpolate" if is_short else "resample", x, sources, weights, axis=number)
    return x


def _taps(call: NodeCall, axis: ResizeAxis, cubic: float | None, antialias: bool, exclude: bool) -> tuple[Value, Value]:
    """Return the tables of `ResizeAxis.taps`. If the axis varies, each run works them out."""
    dtype = call.inputs[0].dtype
    if not axis.varies:
        sources, shares = axis.taps(cubic, antialias, exclude)
        return call.constant(sources, INT32), call.constant(shares, dtype)
    new, old = axis.scale if antialias else (1, 1)
    radius, line = 1 if cubic is None else 2, axis.exact()
    places = _places(call, axis, line)
    shared = {"line": line, "taps": 2 * larger(-(-radius * old // new), radius)}
    kernel = {"narrowing": (smaller(new, old), old), "cubic": cubic, "extent": axis.before if exclude else None}
    return (
        call.apply("tap_positions", places, **shared, low=0, high=axis.before - 1),
        call.apply("tap_weights", places, **shared, **kernel, to=dtype.name),
    )
