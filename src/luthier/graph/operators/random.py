"""A key for each draw, and the distributions that are drawn with one."""

from collections.abc import Sequence
from math import tau

from luthier.graph.operands import Operand
from luthier.graph.operators.procedures import Procedure, procedure
from luthier.graph.operators.registry import operator
from luthier.graph.operators.threefry import Words, shifted_right, threefry
from luthier.ir.builder import Builder
from luthier.ir.expressions import Const, Expr, IndexValue, Unary, cast
from luthier.ir.index import Indices, flatten
from luthier.ir.loops import Function
from luthier.ir.tensors import Shape, Tensor, compute, reduce
from luthier.ir.types import BY_NAME, FLOAT64, INT32, UINT32, UINT64, DType


@procedure
def random_key(stream: Tensor, *labels: Tensor) -> Procedure:
    """A key that depends on the stream's seed and run, and on each of some 64-bit scalars."""

    def write(inputs: Sequence[Operand], result: Operand) -> tuple[Function, ...]:
        builder = Builder("random_key")
        key = _words(inputs[0].load((0,)))
        for number in (inputs[0].load((1,)), *(label.load(()) for label in inputs[1:])):
            first, second = threefry(key, _words(cast(number, UINT64)))
            key = builder.let(first), builder.let(second)
        for position, word in enumerate(key):
            result.store(builder, (position,), word)
        return (builder.finish(),)

    return Procedure((2,), UINT32, write)


@operator("movement")
def random_uniform(key: Tensor, *, shape: Shape, dtype: str) -> Tensor:
    """In [0, 1), in steps that the type holds exactly."""

    def element(at: Indices) -> Expr:
        (first, second), wanted = _bits(key, at, shape), BY_NAME[dtype]
        if wanted == FLOAT64:
            return _fraction(first, 27, wanted) + _fraction(second, 26, wanted) * 2.0**-27
        return _fraction(first, 24, wanted)

    return compute("uniform", shape, element)


@operator("movement")
def random_normal(key: Tensor, *, shape: Shape, dtype: str) -> Tensor:
    """With mean 0 and variance 1, by the Box-Muller transform."""

    def element(at: Indices) -> Expr:
        radial, angular = (_fraction(word, 31, BY_NAME[dtype]) for word in _bits(key, at, shape))
        # Half a step keeps the logarithm finite.
        radius = Unary("sqrt", Unary("abs", 2 * Unary("log", radial + 2.0**-32)))
        return radius * Unary("cos", (angular - 0.5) * tau)

    return compute("normal", shape, element)


@operator("reduction")
def pick_class(totals: Tensor, fractions: Tensor) -> Tensor:
    """For each fraction of a row's sum, the first class whose running total exceeds it."""
    last = totals.shape[1] - 1

    def is_passed(at: Indices, over: Indices) -> Expr:
        return cast(totals[at[0], over[0]] <= fractions[at] * totals[at[0], last], INT32)

    return reduce("class", "add", fractions.shape, (last,), is_passed)


def _words(number: Expr) -> Words:
    return cast(number, UINT32), cast(shifted_right(number, 32), UINT32)


def _bits(key: Tensor, at: Indices, shape: Shape) -> Words:
    return threefry((key[0], key[1]), (cast(IndexValue(flatten(at, shape)), UINT32), Const(0, UINT32)))


def _fraction(word: Expr, bits: int, dtype: DType) -> Expr:
    """Return the word's first bits as a fraction of 1. Few targets convert unsigned vectors in one instruction."""
    return cast(cast(shifted_right(word, 32 - bits), INT32), dtype) * 2.0**-bits
