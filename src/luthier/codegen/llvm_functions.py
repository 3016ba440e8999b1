"""The loop IR as LLVM text, with the signature that `library.program` describes."""

from collections.abc import Mapping

from luthier.codegen.indices import TooWide, each_lane, guards_by_lane
from luthier.codegen.llvm_addresses import Addresses
from luthier.codegen.llvm_arithmetic import Arithmetic
from luthier.codegen.llvm_dots import Dots
from luthier.codegen.llvm_loops import bit_loop, counted_loop
from luthier.codegen.llvm_narrowing import Narrowing
from luthier.codegen.llvm_subroutines import CalleeAddresses, Definition, module_of, name_for
from luthier.codegen.llvm_text import (
    Text,
    constant,
    lane_list,
    lane_mask,
    mangled,
    register_lanes,
    scalar_type,
    value_type,
    vector_of,
)
from luthier.ir import expressions as ex
from luthier.ir import loops
from luthier.ir.elementary import expand_elementary, has_expansion
from luthier.ir.elementary.floats import widen_float16
from luthier.ir.elementary.rare import Rarely
from luthier.ir.extents import most, varies
from luthier.ir.fragments import MatrixAdd
from luthier.ir.index import Index, Var
from luthier.ir.lanes import lane_distances
from luthier.ir.tensors import identity
from luthier.ir.types import BOOL, FLOAT16, FLOAT32, INT32
from luthier.target.hardware import Target

_PARAMETERS = "ptr %arguments, i64 %begin, i64 %end, ptr %scratch, i64 %done"
_Values = dict[ex.Expr, str]


def emit_module(functions: Mapping[str, loops.Function], target: Target) -> str:
    definitions = (define(symbol, function, target) for symbol, function in functions.items())
    return module_of([part for definition in definitions for part in definition.with_callees], target)


def define(symbol: str, function: loops.Function, target: Target) -> Definition:
    try:
        return _LlvmEmitter(function, target, f"i{target.address_bits}").definition(symbol)
    except TooWide:
        return _LlvmEmitter(function, target, "i64").definition(symbol)


class _LlvmEmitter:
    def __init__(self, function: loops.Function, target: Target, index: str, kind: type[Addresses] = Addresses) -> None:
        self._intrinsics: dict[str, None] = {}
        self._function, self._text, self._target = function, Text(self._intrinsics, index), target
        self._addresses = kind(self._text, target, self._checked)
        self._registers: dict[loops.Register, str] = {}
        self._callees: list[Definition] = []
        self._text.line("%status = alloca i32", "store i32 0, ptr %status")

    def definition(self, symbol: str) -> Definition:
        text, function = self._text, self._function
        for number, buffer in enumerate(function.parameters):
            slot = text.compute(f"getelementptr ptr, ptr %arguments, i64 {number}")
            self._addresses.buffers[buffer] = text.compute(f"load ptr, ptr {slot}")
        for buffer, offset in zip(function.scratch, function.scratch_offsets, strict=False):
            self._addresses.buffers[buffer] = text.compute(f"getelementptr i8, ptr %scratch, i64 {offset}")
        begin, end, self._done = map(text.as_index, ("%begin", "%end", "%done"))
        self._loop(function.item, begin, end, function.body, (0, most(function.items)))
        return Definition(symbol, _PARAMETERS, self._finish(), tuple(self._intrinsics), tuple(self._callees))

    def _finish(self) -> str:
        self._text.line(f"ret i32 {self._text.compute('load i32, ptr %status')}")
        return "\n".join(self._text.scopes[0].lines)

    def _call(self, block: loops.Block) -> None:
        text, inner = self._text, _LlvmEmitter(self._function, self._target, self._text.index, CalleeAddresses)
        with inner._text.scope():
            inner._block(block)
        body, given = inner._finish(), inner._addresses
        assert isinstance(given, CalleeAddresses)
        symbol = name_for(f"{given.parameters} {body}".encode())
        callee = Definition(
            symbol, given.parameters, body, tuple(inner._intrinsics), tuple(inner._callees), is_hidden=True
        )
        self._callees.append(callee)
        status = text.compute(f"call i32 @{symbol}({given.arguments_in(self._addresses)})")
        if self._function.errors:
            failed, so_far = text.compute(f"icmp ne i32 {status}, 0"), text.compute("load i32, ptr %status")
            text.line(f"store i32 {text.compute(f'select i1 {failed}, i32 {status}, i32 {so_far}')}, ptr %status")

    def _as_int64(self, index: str) -> str:
        return index if self._text.index == "i64" else self._text.compute(f"sext {self._text.index} {index} to i64")

    def _loop(self, variable: Var, begin: str, end: str, body: loops.Block, trips: tuple[int, int]) -> None:
        is_innermost = not any(isinstance(statement, loops.For) for statement in loops.statements(body))
        with counted_loop(self._text, begin, end, trips, is_innermost) as loop:
            self._addresses.variables[variable] = loop.counter
            if variable is self._function.item and self._function.done:
                self._addresses.variables[self._function.done] = loop.previous(self._done)
            self._block(body)

    def _block(self, block: loops.Block) -> None:
        text, addresses = self._text, self._addresses
        for statement in block:
            match statement:
                case loops.Assign(register, value):
                    self._assign(register, self._value(value, register.lanes, {}))
                case loops.Store(buffer, offset, value):
                    lanes = offset.lanes
                    stored = self._value(value, lanes, {})
                    if buffer.dtype == BOOL:
                        stored = text.compute(f"zext {value_type(BOOL, lanes)} {stored} to {vector_of('i8', lanes)}")
                    addresses.store(buffer, offset, stored)
                case loops.Prefetch(buffer, offset, level):
                    hints = (("i32", str(number)) for number in (0, 4 - level, 1))  # read, locality, data
                    text.call("void", "llvm.prefetch.p0", ("ptr", addresses.pointer(buffer, offset)), *hints)
                case loops.For(variable, body=body, mask=mask) if mask is not None:
                    with bit_loop(text, self._value(mask, 1, {})) as addresses.variables[variable]:
                        self._block(body)
                case loops.For(variable, begin, end, body):
                    trips = ((end - begin).low, (end - begin).high)
                    self._loop(variable, addresses.index(begin), addresses.index(end), body, trips)
                case loops.Subroutine(body=body):
                    self._call(body)
                case loops.If(conditions, body):
                    holds, then, after = addresses.holds(conditions), text.name(), text.name()
                    with text.scope():
                        text.line(f"br i1 {holds}, label {then}, label {after}", f"{then[1:]}:")
                        self._block(body)
                        text.label(after)

    def _assign(self, register: loops.Register, value: str) -> None:
        if not register.mutable:
            self._registers[register] = value
            return
        kind = value_type(register.dtype, register.lanes)
        if register not in self._registers:
            self._registers[register] = self._text.compute(f"alloca {kind}", depth=0)
        self._text.line(f"store {kind} {value}, ptr {self._registers[register]}")

    def _checked(self, index: ex.DataIndex) -> str:
        """Emit a bounds check. An index out of range sets the status and becomes 0."""
        text, value = self._text, self._value(index.value, 1, {})
        if not index.message:
            return text.as_index(value)
        extent = self._as_int64(self._addresses.index(Index.of(index.extent))) if varies(index.extent) else index.extent
        fits, so_far = text.compute(f"icmp ult i64 {value}, {extent}"), text.compute("load i32, ptr %status")
        status = text.compute(f"select i1 {fits}, i32 {so_far}, i32 {self._function.errors.index(index.message) + 1}")
        text.line(f"store i32 {status}, ptr %status")
        return text.as_index(text.compute(f"select i1 {fits}, i64 {value}, i64 0"))

    def _value(self, expr: ex.Expr, lanes: int, values: _Values) -> str:
        if isinstance(expr, ex.Const):
            return constant(expr.value, expr.dtype, lanes)
        if expr not in values:
            values[expr] = self._compute(expr, values)
        return values[expr] if expr.lanes == lanes else self._text.splat(values[expr], scalar_type(expr.dtype), lanes)

    def _compute(self, expr: ex.Expr, values: _Values) -> str:
        text, lanes = self._text, expr.lanes
        if self._target.has_lane_products and isinstance(expr, ex.Cast | ex.Unary | ex.Binary):
            narrowing = Narrowing(text, self._target, lanes, lambda part: self._value(part, lanes, values))
            if short := narrowing.emit(expr):
                return short
        match expr:
            case loops.Register():
                name = self._registers[expr]
                return text.compute(f"load {value_type(expr.dtype, lanes)}, ptr {name}") if expr.mutable else name
            case loops.Load():
                loaded = self._addresses.load(expr.buffer, expr.indices[0])
                if expr.dtype == BOOL:
                    return text.compute(f"icmp ne {vector_of('i8', lanes)} {loaded}, zeroinitializer")
                return loaded
            case ex.MultiplyAdd():
                factors = [self._value(operand, lanes, values) for operand in expr.operands]
                return Arithmetic(text, expr.dtype, lanes).intrinsic("fmuladd", *factors)
            case ex.IndexValue():
                return self._index_value(expr.indices[0], lanes)
            case ex.Guarded():
                return self._guarded(expr, values)
            case loops.Pick(operands=(vector,)):
                whole = f"{value_type(vector.dtype, vector.lanes)} {self._value(vector, vector.lanes, values)}"
                return text.compute(f"extractelement {whole}, i64 {expr.number}")
            case loops.Rotate(operands=(vector,)):
                width = register_lanes(lanes)
                order = (expr.source(number) % width for number in range(width))
                return text.shuffle(self._value(vector, lanes, values), scalar_type(expr.dtype), width, order)
            case loops.Shuffle():
                width = max(2, *(side.lanes for side in expr.operands))
                first, second = (self._value(side, width, values) for side in expr.operands)
                picks = [side * register_lanes(width) + slot for side, slot in expr.picks]
                return text.mix(first, second, scalar_type(expr.dtype), width, picks)
            case loops.LaneBits(operands=(condition,)):
                return text.lane_bits(self._value(condition, condition.lanes, values), condition.lanes)
            case loops.Narrow() | loops.Across():
                return self._fewer_lanes(expr, self._value(expr.operands[0], expr.operands[0].lanes, values))
            case loops.Word(operands=(loops.Load() as parts,)) if self._is_loaded_whole(parts):
                pointer = self._addresses.pointer(parts.buffer, parts.indices[0])
                return text.compute(f"load {vector_of('i32', lanes)}, ptr {pointer}, align 1")
            case loops.Word(operands=(parts,)):
                whole = self._value(parts, parts.lanes, values)
                return Dots(text, self._target, lanes).word(whole, scalar_type(parts.dtype), parts.lanes)
            case ex.Cast(operands=(ex.Unary(operation="round", operands=(real,)),)) if self._rounds_at_once(expr, real):
                floats = (value_type(FLOAT32, lanes), self._value(real, lanes, values))
                name = f"llvm.lrint.{mangled(INT32, lanes)}.{mangled(FLOAT32, lanes)}"
                nearest = text.call(value_type(INT32, lanes), name, floats)
                return Arithmetic(text, INT32, lanes).cast(nearest, expr.dtype)
            case ex.Cast(operands=(half,)) if half.dtype == FLOAT16 and not self._target.converts_float16:
                return self._value(ex.cast(widen_float16(half), expr.dtype), lanes, values)
            case ex.Unary() | ex.Binary() if has_expansion(expr):
                return self._value(expand_elementary(expr.operation, *expr.operands), lanes, values)
            case Rarely(operands=(condition, rare, usual)):
                holds, otherwise = self._value(condition, lanes, values), self._value(usual, lanes, values)
                arithmetic = Arithmetic(text, expr.dtype, lanes)
                return arithmetic.select_rarely(holds, lambda: self._value(rare, lanes, dict(values)), otherwise)
        operands = [self._value(operand, lanes, values) for operand in expr.operands]
        arithmetic = Arithmetic(text, expr.operands[-1].dtype, lanes)
        match expr:
            case loops.DotAdd():
                return Dots(text, self._target, lanes).add(expr.element, *operands)
            case MatrixAdd():
                return Dots(text, self._target, lanes).add_matrices(expr.instruction, *operands)
            case loops.Halve():
                return Dots(text, self._target, lanes).halve(*operands)
            case ex.Binary():
                return arithmetic.binary(expr.operation, *operands)
            case ex.Unary():
                return arithmetic.unary(expr.operation, *operands)
            case ex.Compare():
                return arithmetic.compare(expr.operation, *operands)
            case ex.Select():
                return arithmetic.select(*operands)
            case ex.Cast():
                return arithmetic.cast(operands[0], expr.dtype)
        assert isinstance(expr, ex.Reinterpret), f"{type(expr).__name__} has no place in a function"
        source, result = (value_type(dtype, lanes) for dtype in (expr.operands[0].dtype, expr.dtype))
        return text.compute(f"bitcast {source} {operands[0]} to {result}")

    def _is_loaded_whole(self, parts: loops.Load) -> bool:
        """Whether to load words as i32s. NEON has no 32-bit vector, and LLVM shuffles longer ones badly as bytes."""
        is_run = parts.indices[0].run_start is not None
        return self._target.has_lane_products and is_run and parts.lanes * parts.dtype.bytes in (4, 8, 16)

    def _rounds_at_once(self, cast: ex.Cast, real: ex.Expr) -> bool:
        """Whether rounding and casting can be x86's one instruction that converts to the nearest integer."""
        is_byte = cast.dtype.bytes == 1 and cast.dtype != BOOL
        return is_byte and real.dtype == FLOAT32 and real.lanes > 2 and "sse2" in self._target.features

    def _index_value(self, index: Index, lanes: int) -> str:
        text, places = self._text, each_lane(index, lanes)
        if index.lane and (distances := lane_distances(index)):
            first = text.splat(self._index_value(places[0], 1), "i64", lanes)
            steps = lane_list("i64", distances + [0] * (register_lanes(lanes) - lanes))
            return text.compute(f"add {steps}, {first}")
        parts = [self._as_int64(self._addresses.index(place)) for place in places]
        return text.gather(parts, "i64") if lanes > 1 else parts[0]

    def _guarded(self, expr: ex.Guarded, values: _Values) -> str:
        text = self._text
        if singles := guards_by_lane(expr):
            return text.gather([self._value(single, 1, {}) for single in singles], scalar_type(expr.dtype))
        holds, after = self._addresses.holds(expr.indices), text.name()
        starts, arrivals = (text.name(), text.name()), []
        # The outer scope keeps what the sides hoist from landing between them.
        with text.scope():
            text.line(f"br i1 {holds}, label {starts[0]}, label {starts[1]}")
            for side, start in zip(expr.operands, starts, strict=True):
                with text.scope():
                    text.line(f"{start[1:]}:")
                    value, last = self._value(side, expr.lanes, dict(values)), text.name()
                    text.label(last)
                    text.line(f"br label {after}")
                arrivals.append(f"[{value}, {last}]")
            text.line(f"{after[1:]}:")
        return text.compute(f"phi {value_type(expr.dtype, expr.lanes)} {', '.join(arrivals)}")

    def _fewer_lanes(self, expr: loops.Narrow | loops.Across, value: str) -> str:
        text, element, lanes = self._text, scalar_type(expr.dtype), expr.operands[0].lanes
        width = register_lanes(lanes)
        if isinstance(expr, loops.Across):
            if lanes < width:
                neutral = constant(identity(expr.reducer, expr.dtype).value, expr.dtype, lanes)
                value = Arithmetic(text, expr.dtype, lanes).select(lane_mask(lanes), value, neutral)
            while width > 2:
                halves = (text.shuffle(value, element, width, range(at, at + width // 2)) for at in (0, width // 2))
                value = Arithmetic(text, expr.dtype, width // 2).binary(expr.reducer, *halves)
                width //= 2
            if width == 2:
                pair = (text.compute(f"extractelement <2 x {element}> {value}, i64 {number}") for number in (0, 1))
                value = Arithmetic(text, expr.dtype, 1).binary(expr.reducer, *pair)
            return value
        if register_lanes(expr.lanes) == width:
            return value
        if expr.lanes == 1:
            return text.compute(f"extractelement {vector_of(element, lanes)} {value}, i64 0")
        return text.shuffle(value, element, width, range(register_lanes(expr.lanes)))
