"""Operators on n-bit weights, which are packed in bytes and have a scale for each block. See `Encoding`."""

from dataclasses import replace

from luthier.graph.operators.movement import gather
from luthier.graph.operators.nbit_encoding import LARGEST_BYTE, Encoding, byte_factor
from luthier.graph.operators.registry import operator
from luthier.ir.expressions import Cast, Expr, Unary, guarded
from luthier.ir.extents import agree
from luthier.ir.index import Indices
from luthier.ir.tensors import Tensor, compute, inlined, reduce
from luthier.ir.types import FLOAT32


@operator("movement")
def nbit_dequantise(*parts: Tensor, axis: int, **encoding: int) -> Tensor:
    """The weights as float32. The axis that is packed, which is last in the parts, becomes `axis`."""
    form = Encoding(**encoding)
    lines = form.checked_lines(parts)
    shape = (*lines[:axis], form.depth, *lines[axis:])
    return compute("nbit_dequantise", shape, lambda at: form.weight(parts, (*at[:axis], *at[axis + 1 :]), at[axis]))


@operator("movement")
def nbit_gather(indices: Tensor, *parts: Tensor, along: int, axis: int, **encoding: int) -> Tensor:
    """A gather along an axis of `nbit_dequantise`, which computes only the elements that it picks."""
    picked = gather(nbit_dequantise(*parts, axis=axis, **encoding), indices, axis=along)
    return replace(picked, name="nbit_gather", body=inlined(picked, (indices, *parts)))


@operator("anchor")
def nbit_matmul(x: Tensor, *parts: Tensor, rounded: bool, **encoding: int) -> Tensor:
    """The product of x with a line of weights for each column. If `rounded`, each block of x is quantised to int8."""
    form = Encoding(**encoding)
    (columns,) = form.checked_lines(parts)
    agree(x.shape[-1], form.depth, f"an input of shape {list(x.shape)} does not fit weights of depth {form.depth}")
    left = _rounded(x, form) if rounded else x

    def term(at: Indices, over: Indices) -> Expr:
        return left[*at[:-1], over[0]] * form.weight(parts, at[-1:], over[0])

    return reduce("nbit_matmul", "add", (*x.shape[:-1], columns), (form.depth,), term)


def _rounded(x: Tensor, form: Encoding) -> Tensor:
    """Round each block to whole steps of a 127th of its largest magnitude."""

    def magnitude(at: Indices, over: Indices) -> Expr:
        term = at[-1] * form.block + over[0]
        return guarded((form.depth - 1 - term,), Unary("abs", x[*at[:-1], term]), 0)

    peaks = reduce("peaks", "max", (*x.shape[:-1], form.blocks), (form.block,), magnitude)

    def element(at: Indices) -> Expr:
        peak = peaks[*at[:-1], at[-1] // form.block]
        # The casts make an evaluation in float64 round as kernels do, so that both take a near tie the same way.
        steps = Unary("round", Cast(x[at] * Cast(byte_factor(peak), FLOAT32), FLOAT32))
        return steps * (peak / LARGEST_BYTE)

    return compute("rounded", x.shape, element)
