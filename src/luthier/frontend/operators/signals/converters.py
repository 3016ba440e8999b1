"""DFT, STFT and MelWeightMatrix."""

from math import prod

import numpy as np

from luthier.frontend.calls import NodeCall, checked_axis, converts
from luthier.frontend.growth import check_table
from luthier.frontend.operators.signals.fft import fft, inverse_real_fft
from luthier.frontend.refusals import Unsupported
from luthier.graph.nodes import Value

MOST_POINTS = 2**22  # the tables of a transform are made while importing, at about 100 bytes for each point


def _transform(call: NodeCall, x: Value, length: int, inverse: bool, one_sided: bool) -> Value:
    """Return the DFT along the last axis but one. The last holds a real number, or a real and an imaginary part."""
    *batch, points, parts = *x.shape[:-1], int(x.shape[-1])
    if parts not in (1, 2) or length < 1 or not points or (one_sided and parts != 1 + inverse):
        raise ValueError(f"a transform of length {length} does not fit a signal of shape {list(x.shape)}")
    if length > MOST_POINTS:
        raise Unsupported(f"a transform of over {MOST_POINTS:,} points")
    half = length // 2 + 1
    used = half if inverse and one_sided else length
    rows = call.pad(call.reshape(x, (prod(batch), points, parts)), (0, 0, 0, 0, used - points, 0))
    rows = call.reshape(rows, (prod(batch), used, parts))  # a fixed extent again, if the points vary
    if inverse and one_sided:
        result = inverse_real_fft(call, rows, length)
    else:
        result = fft(call, rows, half if one_sided else length, inverse)
    return call.reshape(result, (*batch, *result.shape[1:]))


def _number(call: NodeCall, role: str, position: int, default: int) -> int:
    array = call.known(position, role)
    return int(call.attributes.get(role, default) if array is None else array.item())


@converts("DFT")
def fourier_transform(call: NodeCall) -> Value:
    x, inverse, one_sided = call.inputs[0], bool(call.attributes["inverse"]), bool(call.attributes["onesided"])
    rank = len(x.shape)
    axis = checked_axis(_number(call, "axis", 2, -2), rank)
    if axis == rank - 1:
        raise ValueError("the last axis holds the parts of a number, and cannot be transformed")
    length = _number(call, "dft_length", 1, 2 * x.shape[axis] - 2 if inverse and one_sided else x.shape[axis])
    order = (*range(axis), *range(axis + 1, rank - 1), axis, rank - 1)
    result = _transform(call, call.transpose(x, order), length, inverse, one_sided)
    return call.transpose(result, [order.index(number) for number in range(rank)])


@converts("STFT")
def short_time_transform(call: NodeCall) -> Value:
    signal, window = call.inputs[0], call.optional(2)
    signal = call.reshape(signal, (*signal.shape, 1)) if len(signal.shape) == 2 else signal
    if len(signal.shape) != 3:
        raise ValueError(f"a signal of shape {list(signal.shape)} is not [batch, samples, parts]")
    if window and len(window.shape) != 1:
        raise ValueError(f"its window of shape {list(window.shape)} is not flat")
    step, length = (
        _number(call, "frame_step", 1, 0),
        _number(call, "frame_length", 3, (window or signal).shape[window is None]),
    )
    frames = call.apply("frames", signal, length=length, step=step)
    if window:
        frames = call.apply("multiply", frames, call.reshape(window, (length, 1)))
    return _transform(call, frames, length, False, bool(call.attributes["onesided"]))


@converts("MelWeightMatrix")
def mel_weights(call: NodeCall) -> Value:
    """A triangle of weights for each band, with its corners on whole bins."""
    roles = ("count of bands", "length", "sample rate", "lowest frequency", "highest frequency")
    bands, length, rate, *edges = (np.asarray(call.known(number, role)).item() for number, role in enumerate(roles))
    if min(bands, length, rate) < 1 or not 0 <= edges[0] <= edges[1] <= rate / 2:
        raise ValueError(f"{bands} bands from {edges[0]} to {edges[1]} Hz do not fit a rate of {rate}")
    check_table((length // 2 + 1, bands + 2))
    low, high = np.log1p(np.array(edges) / 700)
    corners = (length + 1) * 700 * np.expm1(np.linspace(low, high, bands + 2, endpoint=False)) // rate
    bins, centres = np.arange(length // 2 + 1)[:, None], corners[1:-1]
    widths = np.where(bins < centres, centres - corners[:-2], corners[2:] - centres)
    weights = np.maximum(0, 1 - np.abs(bins - centres) / np.maximum(widths, 1))
    dtype = call.result_type(call.attributes["output_datatype"])
    return call.constant(weights, dtype)
