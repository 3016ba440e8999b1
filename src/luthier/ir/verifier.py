"""Checks that loop functions are well formed. A fault here is a fault of Luthier's own."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from luthier.errors import LuthierError
from luthier.ir import expressions as ex
from luthier.ir import loops
from luthier.ir.fragments import MatrixAdd
from luthier.ir.index import Index, Indices, Var
from luthier.ir.tensors import Read
from luthier.ir.types import BOOL, INT64, UINT32, DType

_FLOATS = frozenset({"float"})
_INTEGERS = frozenset({"int", "uint"})
_KINDS = {
    operation: kinds
    for operations, kinds in (
        (("sqrt", "floor", "ceil", "round", "exp", "log", "tanh", "erf", "multiply_add"), _FLOATS),
        (("sin", "cos", "asin", "acos", "atan"), _FLOATS),
        (("negate", "abs", "add", "subtract", "multiply", "divide", "remainder", "power"), _FLOATS | _INTEGERS),
        (("shift_left", "shift_right"), _INTEGERS),
        (("not", "and", "or", "xor"), _INTEGERS | {"bool"}),
        (("min", "max", "<", "<=", "==", "!="), _FLOATS | _INTEGERS | {"bool"}),
    )
    for operation in operations
}


class _FaultError(Exception):
    """A fault in the IR. `verify_function` adds where it is."""


@dataclass(frozen=True)
class _Scope:
    variables: frozenset[Var]
    # Those that are sure to take every value in their range here, whatever values the others have.
    sweeping: frozenset[Var]
    function: loops.Function
    registers: frozenset[loops.Register] = frozenset()
    is_conditional: bool = False

    def restricted(self, conditions: Indices) -> _Scope:
        sweeping = self.sweeping.difference(*(condition.variables for condition in conditions))
        if data := [ex.IndexValue(condition) for condition in conditions if condition.reads_data]:
            # What all threads load from one place lets all of them through, or none.
            sweeping &= frozenset() if any(map(_is_private, ex.walk(*data))) else {self.function.thread}
        return replace(self, sweeping=sweeping, is_conditional=True)


def _is_private(part: ex.Expr) -> bool:
    is_scratch = isinstance(part, loops.Load) and part.buffer.scope == "scratch"
    return is_scratch or isinstance(part, loops.Register)


def verify_function(function: loops.Function) -> None:
    """Raise a LuthierError that names the first fault."""
    parts = [loops.parts_of(statement) for statement in loops.statements(function.body)]
    indices = [index for _, own in parts for index in own]
    indices += [index for values, _ in parts for part in ex.walk(*values) for index in part.indices]
    lanes = (index.lane for index in indices)
    variables = frozenset(filter(None, (function.item, function.done, function.thread, *lanes)))
    declared = {"global": function.parameters, "scratch": function.scratch, "shared": function.shared}
    try:
        for scope, buffers in declared.items():
            for buffer in buffers:
                if buffer.scope.replace("image", "global") != scope:
                    raise _FaultError(f"{buffer.scope} buffer {buffer.name!r} is declared as {scope}")
        _check_block(function.body, _Scope(variables, variables, function), set())
    except _FaultError as fault:
        raise LuthierError(f"function {function.name!r} is malformed: {fault}") from None


def _check_block(block: loops.Block, scope: _Scope, assigned: set[loops.Register]) -> None:
    for statement in block:
        _check_parts(*loops.parts_of(statement), scope)
        match statement:
            case loops.Assign(register, value):
                if register in assigned and not register.mutable:
                    raise _FaultError(f"immutable register {register.name!r} is assigned twice")
                _check_destination(f"register {register.name!r}", register.dtype, register.lanes, value)
                assigned.add(register)
                if register not in scope.registers:
                    scope = replace(scope, registers=scope.registers | {register})
            case loops.Store(buffer, offset, value):
                _check_destination(f"the store to {buffer.name!r}", buffer.dtype, offset.lanes, value)
                _check_bounds(buffer, offset, scope)
            case loops.Prefetch(buffer, offset):
                _check_declared(buffer, scope)
                _check_scalar("the offset of a prefetch", (offset,))
            case loops.For():
                _check_block(statement.body, _loop_scope(statement, scope), assigned)
            case loops.Subroutine(body=body):
                own: set[loops.Register] = set()
                _check_block(body, replace(scope, registers=frozenset()), own)
                if shared := own & scope.registers:
                    raise _FaultError(f"a subroutine assigns register {shared.pop().name!r} of its caller")
            case loops.If(conditions, body):
                _check_scalar("the condition of an If", conditions)
                _check_block(body, scope.restricted(conditions), assigned)
            case loops.Barrier():
                _check_together("a barrier", scope)


def _loop_scope(loop: loops.For, scope: _Scope) -> _Scope:
    variable = loop.variable
    _check_scalar(f"a bound of loop {variable.name!r}", (loop.begin, loop.end))
    if variable.is_lane or variable in scope.variables:
        raise _FaultError(f"a loop is over {variable.name!r}, which is a lane or is bound already")
    if _reach(loop.begin, scope)[0] < 0 or _reach(loop.end, scope)[1] > variable.extent:
        raise _FaultError(f"loop {variable.name!r} from {loop.begin} to {loop.end} leaves [0, {variable.extent})")
    inner = replace(scope, variables=scope.variables | {variable})
    if loop.mask is None and loop.begin == Index.of(0) and loop.end == Index.of(variable.extent):
        return replace(inner, sweeping=scope.sweeping | {variable})
    return inner.restricted((loop.begin, loop.end))


def _check_parts(values: Iterable[ex.Expr], indices: Indices, scope: _Scope) -> None:
    pending = [(value, scope) for value in (*values, *_check_indices(indices, scope))]
    seen = set()
    while pending:
        entry = expr, scope = pending.pop()
        if entry not in seen:
            seen.add(entry)
            pending += [(value, scope) for value in _check_indices(expr.indices, scope)]
            _check_types(expr)
            _check_lanes(expr)
            _check_access(expr, scope)
            inner = scope.restricted(expr.indices) if isinstance(expr, ex.Guarded) else scope
            pending += [(operand, inner) for operand in expr.operands]


def _check_indices(indices: Indices, scope: _Scope) -> list[ex.Expr]:
    """Check the indices, and return the data values that they are computed from, which remain to be checked."""
    for index in indices:
        unknown = index.variables - scope.variables
        if names := sorted(variable.name for variable in unknown if not variable.is_lane):
            raise _FaultError(f"variable {names[0]!r} is not in scope")
        if len({variable.extent for variable in index.variables if variable.is_lane}) > 1:
            raise _FaultError(f"index {index} mixes lanes of different widths")
    atoms = [atom for index in indices for atom in ex.data_indices(index)]
    for atom in atoms:
        _check_same_type("an index and the data that it comes from", INT64, atom.value.dtype)
        if atom.value.lanes not in (1, Index.of(atom).lanes):
            raise _FaultError(f"an index with no lane variable comes from {atom.value.lanes} lanes of data")
        if atom.message and atom.message not in scope.function.errors:
            raise _FaultError(f"the error {atom.message!r} is not declared")
    return [atom.value for atom in atoms]


def _check_types(expr: ex.Expr) -> None:
    types = [operand.dtype for operand in expr.operands]
    match expr:
        case ex.Const() if not expr.dtype.is_float:
            low, high = expr.dtype.limits
            if not (low <= expr.value <= high and expr.value == int(expr.value)):
                raise _FaultError(f"the constant {expr.value} is no {expr.dtype}")
        case ex.Unary() | ex.Binary() | ex.Compare() | ex.MultiplyAdd():
            operation = "multiply_add" if isinstance(expr, ex.MultiplyAdd) else expr.operation
            _check_same_type(f"the operands of {operation}", *types)
            _check_fits(operation, types[0])
        case ex.Reinterpret() if types[0].bytes != expr.dtype.bytes:
            raise _FaultError(f"{types[0]} is reinterpreted as {expr.dtype}, which has another size")
        case ex.Select() | ex.Guarded():
            if isinstance(expr, ex.Select) and types[0] != BOOL:
                raise _FaultError(f"the condition of a Select is {types[0]}, not bool")
            _check_same_type(f"the sides of a {type(expr).__name__}", *types[-2:])
        case loops.Shuffle():
            _check_same_type("the sides of a Shuffle", *types)
        case loops.Across():
            _check_fits(expr.reducer, expr.dtype)


def _check_fragments(product: MatrixAdd) -> None:
    instruction = product.instruction
    fragments, types = (instruction.left, instruction.right, instruction.totals), (UINT32, UINT32, instruction.total)
    for operand, fragment, dtype in zip(product.operands, fragments, types, strict=True):
        if (operand.lanes, operand.dtype) != (fragment.lanes, dtype):
            raise _FaultError(f"{instruction} takes {fragment.lanes} {dtype}, not {operand.lanes} {operand.dtype}")


def _check_lanes(expr: ex.Expr) -> None:
    if isinstance(expr, MatrixAdd):
        _check_fragments(expr)
        return
    widths = {operand.lanes for operand in expr.operands} | {index.lanes for index in expr.indices}
    if len(widths - {1}) > 1:
        raise _FaultError(f"a {type(expr).__name__} mixes vectors of {sorted(widths - {1})} lanes")
    if isinstance(expr, loops.Narrow) and not 1 <= expr.lanes <= expr.operands[0].lanes:
        raise _FaultError(f"{expr.operands[0].lanes} lanes are narrowed to {expr.lanes}")
    if isinstance(expr, loops.Pick) and not (0 <= expr.number < expr.operands[0].lanes > 1):
        raise _FaultError(f"lane {expr.number} is picked from {expr.operands[0].lanes}")
    if isinstance(expr, loops.Shuffle) and any(slot >= expr.operands[side].lanes for side, slot in expr.picks):
        raise _FaultError(f"a Shuffle picks {expr.picks}, which its values lack")
    if isinstance(expr, loops.Rotate) and expr.lanes % expr.group:
        raise _FaultError(f"{expr.lanes} lanes are rotated in groups of {expr.group}")


def _check_access(expr: ex.Expr, scope: _Scope) -> None:
    match expr:
        case Read(tensor=tensor):
            raise _FaultError(f"tensor {tensor.name!r} is read in a loop function")
        case loops.Exchange():
            _check_together("an exchange", scope)
        case MatrixAdd(instruction=instruction) if instruction.threads > 1:
            _check_together(instruction.name, scope)
            if scope.function.threads % instruction.threads:
                raise _FaultError(f"{instruction} needs a multiple of {instruction.threads} threads")
        case loops.Load(buffer=buffer):
            _check_bounds(buffer, expr.indices[0], scope)
        case loops.Register() if expr not in scope.registers:
            raise _FaultError(f"register {expr.name!r} is not in scope")


def _reach(index: Index, scope: _Scope) -> tuple[int, int]:
    """Return (low, high) such that the index is sure to fall to `low` or below, and to rise to `high` or above."""
    swept = Index({atom: weight for atom, weight in index.terms.items() if atom in scope.sweeping})
    rest = Index({atom: weight for atom, weight in index.terms.items() if atom not in swept.terms}, index.constant)
    return swept.low + rest.high, swept.high + rest.low


def _check_bounds(buffer: loops.Buffer, index: Index, scope: _Scope) -> None:
    _check_declared(buffer, scope)
    never_runs = any(variable.extent == 0 for variable in scope.variables)
    # Nothing is within an empty extent, but a guard or a check of data may well keep every run from getting here.
    if never_runs or (buffer.size == 0 and (scope.is_conditional or index.reads_data)):
        return
    low, high = _reach(index, scope)
    if low < 0 or high >= buffer.size:
        raise _FaultError(f"buffer {buffer.name!r} is accessed out of bounds: {index} leaves [0, {buffer.size})")


def _check_together(what: str, scope: _Scope) -> None:
    if scope.function.thread not in scope.sweeping:
        raise _FaultError(f"{what} may not be reached by every thread of a work-group")


def _check_declared(buffer: loops.Buffer, scope: _Scope) -> None:
    if buffer not in (*scope.function.parameters, *scope.function.scratch, *scope.function.shared):
        raise _FaultError(f"buffer {buffer.name!r} is not declared")


def _check_destination(what: str, dtype: DType, lanes: int, value: ex.Expr) -> None:
    _check_same_type(f"{what} and its value", dtype, value.dtype)
    if value.lanes not in (1, lanes):
        raise _FaultError(f"{what} has {lanes} lanes, and its value has {value.lanes}")


def _check_scalar(what: str, indices: Indices) -> None:
    if any(index.lane for index in indices):
        raise _FaultError(f"{what} is a vector")


def _check_same_type(what: str, *types: DType) -> None:
    if len(set(types)) > 1:
        raise _FaultError(f"{what} differ in type: {', '.join(map(str, types))}")


def _check_fits(operation: str, dtype: DType) -> None:
    if dtype.kind not in _KINDS.get(operation, ()):
        raise _FaultError(f"there is no {operation} on {dtype}")
