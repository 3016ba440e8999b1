"""Your own operators, as tensor expressions that Luthier schedules and tunes. See docs/custom-operators.md."""

from luthier.te.building import Function, build, tune
from luthier.te.expressions import Expr
from luthier.te.functions import (
    abs,
    all,
    any,
    ceil,
    cos,
    erf,
    exp,
    floor,
    if_then_else,
    log,
    max,
    min,
    round,
    sigmoid,
    sin,
    sqrt,
    sum,
    tanh,
)  # fmt: skip
from luthier.te.nodes import register
from luthier.te.tensors import Tensor, compute, constant, placeholder, reduce_axis

__all__ = [
    "Expr", "Function", "Tensor",
    "abs", "all", "any", "build", "ceil", "compute", "constant", "cos", "erf", "exp", "floor", "if_then_else", "log",
    "max", "min", "placeholder", "reduce_axis", "register", "round", "sigmoid", "sin", "sqrt", "sum", "tanh", "tune",
]  # fmt: skip
