"""The verifier accepts sound programs, and names the fault in each broken one."""

from dataclasses import replace

import pytest

from luthier.errors import LuthierError
from luthier.ir import expressions as ex
from luthier.ir.elementary import EXPANSIONS, expand_elementary
from luthier.ir.index import Index, Var, lane, within
from luthier.ir.loops import (
    Across,
    Assign,
    Buffer,
    For,
    Function,
    If,
    Load,
    Narrow,
    Prefetch,
    Register,
    Store,
    Subroutine,
)
from luthier.ir.tensors import compute, placeholder, reduce
from luthier.ir.types import BOOL, FLOAT32, INT8, INT32, INT64
from luthier.ir.verifier import verify_function
from tests.ir import examples
from tests.ir.tensor_verifier import verify_tensor

X, N = placeholder("x", (4,), FLOAT32), placeholder("n", (4,), INT32)
DATA, OTHER = Buffer("data", FLOAT32, 8), Buffer("other", FLOAT32, 8)
ITEM, STEP = Var("item", 2), Var("step", 4)
ZERO, FOUR, ONE = Index.of(0), Index.of(4), ex.Const(1.0, FLOAT32)
FIXED, VECTOR = Register("fixed", FLOAT32, 1, mutable=False), Register("vector", FLOAT32, 4, mutable=True)


def function(*body):
    return Function("f", ITEM, body, (DATA,), (), ())


def test_sound_programs_pass():
    verify_tensor(examples.padded_convolution()[0])
    verify_tensor(examples.gather()[0])
    verify_function(examples.row_norms()[0])
    verify_function(examples.reversed_tiles()[0])
    for operation in EXPANSIONS[FLOAT32]:
        operands = [Load(DATA, lane(8))] * (2 if operation in ("power", "remainder") else 1)
        verify_function(function(Store(DATA, lane(8), expand_elementary(operation, *operands))))


def test_accesses_that_never_happen_pass():
    empty = placeholder("empty", (0,), FLOAT32)
    verify_tensor(compute("y", (0,), lambda at: empty[at]))
    verify_tensor(reduce("y", "add", (2,), (0,), lambda _, over: empty[over]))
    verify_tensor(compute("y", (4,), lambda at: ex.guarded(within(at[0] - 2, 0, 0), empty[at[0] - 2], 0.0)))
    verify_function(function(For(STEP, Index.of(1), FOUR, (Store(DATA, STEP.index - 1, ONE),))))
    verify_function(function(If((-ITEM.index,), (Store(DATA, 8 * ITEM.index, ONE),))))


@pytest.mark.parametrize(
    ("element", "message"),
    [
        (lambda i: X[i] + N[i], "operands of add differ in type: float32, int32"),
        (lambda i: X[i] < N[i], "operands of < differ"),
        (lambda i: ex.Unary("exp", N[i]), "no exp on int32"),
        (lambda i: ex.Binary("xor", X[i], X[i]), "no xor on float32"),
        (lambda i: ex.MultiplyAdd(N[i], 1, 1), "no multiply_add on int32"),
        (lambda i: ex.Const(True, BOOL) + 1, "no add on bool"),
        (lambda i: N[i] * 0.5, "0.5 is no int32"),
        (lambda i: ex.Const(128, INT8), "128 is no int8"),
        (lambda i: ex.Reinterpret(X[i], INT64), "another size"),
        (lambda i: ex.Select(N[i], ONE, ONE), "condition of a Select is int32"),
        (lambda i: ex.Select(X[i] < 0, ONE, N[i]), "sides of a Select"),
        (lambda i: ex.guarded([i - 1], ONE, N[i]), "sides of a Guarded"),
        (lambda i: X[STEP.index], "'step' is not in scope"),
        (lambda i: X[lane(4)], "its value has 4"),
        (lambda i: X[i + 1], "'axis 0 of x' is accessed out of bounds"),
        (lambda i: X[2 - i], "out of bounds"),
        (lambda i: ex.guarded([i - 1], X[i + 4], 0.0), "out of bounds"),
        (lambda i: ex.guarded([i - 1], shared := X[i - 1], 0.0) + shared, "out of bounds"),
        (lambda i: X[ex.data_index(N[i + 1], 4, "bad")], "'axis 0 of n'"),
    ],
)
def test_faults_in_an_earlier_stage(element, message):
    inner = compute("inner", (4,), lambda at: element(at[0]))
    with pytest.raises(LuthierError, match=f"function 'inner' is malformed: .*{message}"):
        verify_tensor(compute("outer", (4,), lambda at: inner[at]))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ([Store(DATA, ZERO, X[0])], "tensor 'x' is read in a loop function"),
        ([Store(DATA, ZERO, ex.Const(1, INT32))], "store to 'data' and its value differ in type"),
        ([Store(DATA, ZERO, Load(DATA, lane(4)))], "has 1 lanes, and its value has 4"),
        ([Store(DATA, lane(8), Load(DATA, lane(4)))], "has 8 lanes, and its value has 4"),
        ([Store(DATA, lane(4), Load(DATA, lane(4)) + Load(DATA, lane(2)))], r"mixes vectors of \[2, 4\] lanes"),
        ([Store(DATA, lane(4) + lane(2), ONE)], "mixes lanes"),
        ([Store(DATA, lane(8), Narrow(Load(DATA, lane(4)), 8))], "4 lanes are narrowed to 8"),
        ([Store(OTHER, ZERO, ONE)], "'other' is not declared"),
        ([Assign(FIXED, Load(OTHER, ZERO))], "'other' is not declared"),
        ([Prefetch(DATA, lane(4), 1)], "prefetch is a vector"),
        ([Store(DATA, 5 * ITEM.index + lane(4), ONE)], "out of bounds"),
        ([Assign(FIXED, Across("add", Load(DATA, lane(4) - 1)))], "out of bounds"),
        ([For(STEP, ZERO, FOUR, (Store(DATA, 3 * STEP.index, ONE),))], "out of bounds"),
        ([If((-ITEM.index,), (Store(DATA, lane(4) + 5, ONE),))], "out of bounds"),
        ([Assign(FIXED, ONE), Assign(FIXED, ONE)], "'fixed' is assigned twice"),
        ([Assign(FIXED, Load(DATA, lane(4)))], "register 'fixed' has 1 lanes"),
        ([Assign(VECTOR, VECTOR + 1.0)], "register 'vector' is not in scope"),
        ([If((-ITEM.index,), (Assign(FIXED, ONE),)), Store(DATA, ZERO, FIXED)], "register 'fixed' is not in scope"),
        ([For(STEP, ZERO, FOUR, ()), Store(DATA, STEP.index, ONE)], "variable 'step' is not in scope"),
        ([Assign(FIXED, ONE), Subroutine((), (Store(DATA, ZERO, FIXED),))], "register 'fixed' is not in scope"),
        ([Assign(VECTOR, ONE), Subroutine((), (Assign(VECTOR, ONE),))], "assigns register 'vector' of its caller"),
        ([For(ITEM, ZERO, Index.of(2), ())], "bound already"),
        ([For(STEP, ZERO, FOUR + ITEM.index, ())], r"leaves \[0, 4\)"),
        ([For(STEP, ZERO, lane(4), ())], "bound of loop 'step' is a vector"),
        ([If((lane(4) - 1,), ())], "condition of an If is a vector"),
        ([Store(DATA, ex.data_index(Load(DATA, ZERO), 8, "bad"), ONE)], "'bad' is not declared"),
        ([Assign(VECTOR, ONE), Store(DATA, ex.data_index(VECTOR, 8, "bad"), ONE)], "comes from 4 lanes"),
    ],
)
def test_faults_in_a_function(body, message):
    with pytest.raises(LuthierError, match=f"function 'f' is malformed: .*{message}"):
        verify_function(function(*body))


def test_a_global_buffer_is_no_scratch():
    with pytest.raises(LuthierError, match="declared as scratch"):
        verify_function(replace(function(), scratch=(OTHER,)))
