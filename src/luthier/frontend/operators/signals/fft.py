"""Fast Fourier transforms, as a few products with small matrices, which every target can schedule.

A signal has the shape [rows, points, parts], where the parts are a real number, or a real and an imaginary part.
"""

from collections.abc import Sequence
from itertools import count
from math import prod

import numpy as np

from luthier.frontend.node_builder import NodeBuilder
from luthier.graph.nodes import Value
from luthier.ir.evaluate import Array

# A product's arithmetic is cheap beside a pass through memory, so radices are larger than a scalar FFT's.
_MOST_RADIX, _MOST_PRIME = 32, 127
_MOST_TWIDDLED = 1 << 17  # entries of a pass's matrices, if each is to hold its own twiddle factors


def fft(call: NodeBuilder, x: Value, bins: int, inverse: bool = False) -> Value:
    """Return the first `bins` of each row's transform."""
    length = x.shape[1]
    sign, scale = (1, 1 / length) if inverse else (-1, 1)
    if radices := _radices(length):
        return _mixed_radix(call, x, radices, bins, sign, scale)
    return _bluestein(call, x, bins, sign, scale)


def inverse_real_fft(call: NodeBuilder, x: Value, length: int) -> Value:
    """Return the real signals that have these halves of spectra. A bin that has a mirror image counts twice."""
    bins = np.arange(x.shape[1])[:, None]
    counts = np.where(2 * bins % length == 0, [1, 0], 2)
    whole = call.pad(call.times(x, counts), (0, 0, 0, 0, length - len(bins), 0))
    return call.slice(fft(call, whole, length, inverse=True), {2: range(1)})


def _radices(length: int) -> list[int] | None:
    """Return few and even factors of the length, largest first, or None if it has a large prime factor."""
    primes = []
    for prime in range(2, _MOST_PRIME + 1):
        while length % prime == 0:
            primes.append(prime)
            length //= prime
    if length > 1:
        return None
    for passes in count(1):
        radices = [1] * passes
        for prime in reversed(primes):
            radices[radices.index(min(radices))] *= prime
        if all(radix <= _MOST_RADIX or radix in primes for radix in radices):
            break
    return sorted(radices, reverse=True)


def _roots(powers: Array, order: int) -> Array:
    """Return powers of the first root of unity of this order. Those on the axes are exact."""
    quarters, rest = np.divmod(4 * (powers % order), order)
    return np.asarray(np.array([1, 1j, -1, -1j])[quarters] * np.exp(0.5j * np.pi * rest / order))


def _parts(numbers: Array) -> Array:
    return np.stack((numbers.real, numbers.imag), -1)


def _times(call: NodeBuilder, x: Value, factors: Array) -> Value:
    """Multiply by complex constants, which broadcast against x. Its axis 2 holds the parts."""
    factors = factors.reshape((1,) * (len(x.shape) - factors.ndim) + factors.shape)
    if x.shape[2] == 1:
        return call.times(x, np.concatenate((factors.real, factors.imag), 2))
    swapped, signed = call.slice(x, {2: range(1, -1, -1)}), np.concatenate((-factors.imag, factors.imag), 2)
    return call.apply("add", call.times(x, factors.real), call.times(swapped, signed))


def _mixed_radix(call: NodeBuilder, x: Value, radices: Sequence[int], bins: int, sign: int, scale: float) -> Value:
    """Cooley and Tukey's decimation in time.

    Between passes x is [rows, bins, parts, signals]: the spectra, of `period` points each, of a row's interleaved
    signals. `found` has the numbers of these bins.
    """
    rows, length, parts = x.shape
    x, found, period = call.reshape(call.transpose(x, (0, 2, 1)), (rows, 1, parts, length)), np.zeros(1, int), 1
    for radix in radices:
        # A real signal's spectrum is symmetric. The first pass keeps half of it, which halves the others' work.
        digits = np.arange(radix // 2 + 1 if x.shape[2] == 1 else radix)
        terms = np.arange(radix)
        matrix = _roots(sign * np.outer(terms, digits), radix) * (scale if period == 1 else 1)
        x = _pass(call, x, matrix, _roots(sign * np.outer(found, terms), period * radix))
        found, period = np.add.outer(found, period * digits).ravel(), period * radix

    if parts == 1 and length & (length - 1):
        x = _above_the_axis(call, call.reshape(x, (rows, len(found) // len(digits), 2 * len(digits), 1)))
    x = call.reshape(x, (rows, len(found) * radices[0] // length, *radices[1:], 2))
    return _in_order(call, x, radices, bins)


def _above_the_axis(call: NodeBuilder, x: Value) -> Value:
    """Add the least positive number to each imaginary part, so that none is 0. Axis 2 has the parts in turns.

    PyTorch exports atan2 in a form that gives -pi for an exact zero, and NaN for 0 / 0, which spoils a vocoder's
    sound. A steady signal has many bins that are zero but for rounding, and any of them may come out exact.
    ONNX Runtime's larger rounding errors hide that, except at powers of two, where it has exact zeros too.
    """
    nudges = np.resize([0, np.finfo(np.float32).tiny], x.shape[1:])
    return call.plus(x, nudges)


def _in_order(call: NodeBuilder, x: Value, radices: Sequence[int], bins: int) -> Value:
    """Return the first `bins` of [rows, *digits, 2]. The lowest digit is first, and may lack its upper half."""
    last, kept = len(radices), x.shape[1]
    x = call.transpose(x, (0, *range(last, 0, -1), last + 1))
    if last == 1 and bins <= kept:
        return call.slice(x, {1: range(bins)})
    needed = {1: range(-(-bins // prod(radices[:-1])))} if last > 1 else {}
    halves = [call.slice(x, needed)]
    if missing := radices[0] - kept:
        # Bin k is the conjugate of bin -k.
        mirror = {axis: range(x.shape[axis] - 1, -1, -1) for axis in range(1, last)} | {last: range(missing, 0, -1)}
        halves.append(call.times(call.slice(call.slice(x, mirror), needed), [1, -1]))
    x = call.apply("concat", *halves, axis=last)
    return call.slice(call.reshape(x, (x.shape[0], prod(x.shape[1:-1]), 2)), {1: range(bins)})


def _pass(call: NodeBuilder, x: Value, matrix: Array, twiddles: Array) -> Value:
    """Join the spectra of `radix` signals into one. The matrix is [radix, digits], and twiddles are [bins, radix]."""
    (rows, bins, parts, signals), (radix, digits) = x.shape, matrix.shape
    x = call.reshape(x, (rows, bins, parts, radix, signals // radix))
    if bins * matrix.size <= _MOST_TWIDDLED:
        matrices = twiddles[..., None] * matrix
    else:
        x, matrices = _times(call, x, twiddles[:, None, :, None]), matrix[None]
    # What each part of an input adds to each part of a result.
    table = _parts(np.stack((matrices, 1j * matrices)[:parts], 1)).reshape(-1, parts, radix, 2 * digits)
    row, low, part, term, signal, column = range(6)
    labels = (row, low, part, term, signal), (low, part, term, column)
    product = call.apply("einsum", x, call.constant(table, x.dtype), labels=labels, kept=(row, low, column, signal))
    return call.reshape(product, (rows, bins * digits, 2, signals // radix))


def _bluestein(call: NodeBuilder, x: Value, bins: int, sign: int, scale: float) -> Value:
    """The transform as a convolution with a chirp, which is done by transforms of a length with small factors."""
    length = x.shape[1]
    needed = length + bins - 1
    size = min(odd << (-(-needed // odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15))
    chirp = _roots(sign * np.arange(length) ** 2, 2 * length)
    kernel = np.concatenate((chirp[:bins], np.zeros(size - needed), chirp[:0:-1])).conj()
    spectrum = fft(call, call.pad(_times(call, x, chirp[:, None]), (0, 0, 0, 0, size - length, 0)), size)
    convolved = fft(call, _times(call, spectrum, np.fft.fft(kernel)[:, None]), bins, inverse=True)
    result = _times(call, convolved, scale * chirp[:bins, None])
    return _above_the_axis(call, result) if x.shape[2] == 1 else result
