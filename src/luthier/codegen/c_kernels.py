"""The loop IR as OpenCL C or CUDA C, in one dimension: a work-group for each item.

A kernel takes each image as one parameter, and each buffer as its memory and an offset in bytes. If it can report
errors, an int in a buffer and a number follow: it raises the int to that number plus the error's, counted from 1.
"""

from collections.abc import Collection, Mapping, Sequence

from luthier.codegen.c_arithmetic import literal, operation
from luthier.codegen.c_dialects import DIALECTS, OPENCL_WITH_HALVES, Dialect
from luthier.codegen.c_memory import KernelSource, Value
from luthier.codegen.c_products import HELPERS, matrix_assembly
from luthier.codegen.indices import TooWide, each_lane, guards_by_lane
from luthier.codegen.opencl_maths import FUNCTIONS, definitions
from luthier.ir import expressions as ex
from luthier.ir import loops
from luthier.ir.elementary import expand_elementary
from luthier.ir.fragments import MatrixAdd
from luthier.ir.index import Index
from luthier.ir.types import FLOAT16, FLOAT32, INT64, DType
from luthier.target.gpus import Gpu

_SAMPLER = "const sampler_t sampler = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_NONE | CLK_FILTER_NEAREST;"
_ARITHMETIC = (ex.Unary, ex.Binary, ex.MultiplyAdd)
_Values = dict[ex.Expr, Value]


def emit_kernels(functions: Mapping[str, loops.Function], gpu: Gpu, aligned: Collection[loops.Buffer] = ()) -> str:
    """Return the kernels' source, with their helpers. Sources can be joined. `aligned` buffers start on 16 bytes."""
    texts = []
    for symbol, function in functions.items():
        try:
            texts.append(_CEmitter(function, gpu, "int", aligned).text(symbol))
        except TooWide:
            texts.append(_CEmitter(function, gpu, DIALECTS[gpu.api].types["int64"], aligned).text(symbol))
    kernels = "".join(texts)
    return definitions(kernels, FUNCTIONS | HELPERS[gpu.api]) + kernels


def _dialect_for(function: loops.Function, gpu: Gpu) -> Dialect:
    values = (value for statement in loops.statements(function.body) for value in loops.parts_of(statement)[0])
    has_halves = any(isinstance(value, ex.MultiplyAdd) and value.dtype == FLOAT16 for value in values)
    return OPENCL_WITH_HALVES if has_halves and gpu.api == "opencl" else DIALECTS[gpu.api]


class _CEmitter:
    def __init__(self, function: loops.Function, gpu: Gpu, integer: str, aligned: Collection[loops.Buffer]) -> None:
        self._function, self._dialect = function, _dialect_for(function, gpu)
        self._source = KernelSource(self._dialect, integer, {*aligned, *function.shared}, self._checked)
        self._registers: dict[loops.Register, Value] = {}
        self._mailboxes: dict[DType, str] = {}
        # OpenCL's subgroups are Intel's. Part of one would have idle lanes.
        size = gpu.family.subgroup if gpu.api == "cuda" or gpu.family.name == "intel_graphics" else 0
        self._subgroup = size if size and function.threads % size == 0 else 0

    def text(self, symbol: str) -> str:
        function, dialect, source = self._function, self._dialect, self._source
        parameters = self._parameters()
        assert function.thread
        source.names |= {function.item: "item", function.thread: "thread"}
        # Threads that never meet may be launched in smaller groups, if the driver demands it.
        position = f"({source.integer})({dialect.position} {{}} {function.threads})"
        place = (dialect.group, dialect.thread) if function.is_cooperative else map(position.format, "/%")
        source.line("const {} item = {}, thread = {};".format(source.integer, *place))
        for buffer in (*function.shared, *function.scratch):
            self._declare(buffer)
        self._block(function.body)
        arrays = (f"{dialect.type(dtype)} {name}[{function.threads}]" for dtype, name in self._mailboxes.items())
        mailboxes = [f"  {dialect.shared_array.format(array)};" for array in arrays]
        head = [dialect.kernel]
        if function.is_cooperative or not dialect.has_vectors:
            head.append(dialect.bounds.format(function.threads))
        if self._subgroup and self._mailboxes and dialect.subgroups_exist:
            head += [f"#if {dialect.subgroups_exist}", dialect.subgroup_size.format(self._subgroup), "#endif"]
        return "\n".join([*head, f"{symbol}({', '.join(parameters)}) {{", *mailboxes, *source.lines, "}", ""])

    def _declare(self, buffer: loops.Buffer) -> None:
        dialect, source, is_shared = self._dialect, self._source, buffer.scope == "shared"
        # Without an extension, OpenCL has pointers to halves but no arrays of them.
        is_half = buffer.dtype == FLOAT16 and dialect.has_vectors
        name = source.names[buffer] = source.name("s")
        array = f"ushort {name}_bits" if is_half else f"{dialect.type(buffer.dtype)} {name}"
        array += f"[{max(buffer.size, 1)}]"
        source.line(f"{dialect.shared_array.format(array) if is_shared else array};")
        if is_half:
            pointer = f"{dialect.shared_space * is_shared}half *"
            source.line(f"{pointer}{name} = ({pointer}){name}_bits;")

    def _parameters(self) -> list[str]:
        function, source, space = self._function, self._source, self._dialect.global_space
        written = {
            statement.buffer for statement in loops.statements(function.body) if isinstance(statement, loops.Store)
        }
        parameters = []
        for buffer in function.parameters:
            name = source.names[buffer] = source.name("b")
            if buffer.scope == "image":
                parameters.append(f"{'__write_only' if buffer in written else '__read_only'} image2d_t {name}")
                continue
            kind = f"{space}{'' if buffer in written else 'const '}"
            parameters.append(f"{kind}char *{name}_memory, unsigned {name}_offset")
            pointer = f"{kind}{self._dialect.element(buffer.dtype)} *"
            source.line(f"{pointer}{self._dialect.restrict} {name} = ({pointer})({name}_memory + {name}_offset);")
        if any(buffer.scope == "image" and buffer not in written for buffer in function.parameters):
            source.line(_SAMPLER)
        return parameters + [f"{space}int *status, int first_error"] * bool(function.errors)

    def _block(self, block: loops.Block) -> None:
        source = self._source
        for statement in block:
            match statement:
                case loops.Assign(register, value):
                    self._assign(register, self._value(value, {}))
                case loops.Store(buffer, offset, value):
                    source.store(buffer, offset, self._value(value, {}))
                case loops.Barrier():
                    source.line(self._dialect.barrier)
                case loops.For(variable, begin, end, body):
                    name, first, last = source.name("i"), source.index(begin), source.index(end)
                    source.names[variable] = name
                    with source.block(f"for ({source.integer} {name} = {first}; {name} < {last}; {name}++)"):
                        self._block(body)
                case loops.If(conditions, body):
                    with source.block(f"if ({source.holds(conditions)})"):
                        self._block(body)

    def _assign(self, register: loops.Register, value: Value) -> None:
        if register not in self._registers:
            self._registers[register] = self._variable(register.dtype, register.lanes) if register.mutable else value
        if register.mutable:
            self._set(self._registers[register], value, register)

    def _variable(self, dtype: DType, lanes: int) -> Value:
        source, kind = self._source, self._dialect.type(dtype)
        if source.is_vector(dtype, lanes):
            source.line(f"{kind}{lanes} {(name := source.name('t'))};")
            return name
        in_words = source.fills_words(dtype, lanes)
        names = tuple(source.name("t") for _ in range(lanes * dtype.bytes // 4 if in_words else lanes))
        source.line(f"{'unsigned' if in_words else kind} {', '.join(names)};")
        return source.unpacked(names, dtype) if in_words else names

    def _set(self, variable: Value, value: Value, like: ex.Expr) -> None:
        source, dtype, lanes = self._source, like.dtype, like.lanes
        if isinstance(variable, str):
            source.line(f"{variable} = {source.vector(value, lanes, dtype)};")
            return
        parts = source.lanes(value, lanes)
        if source.fills_words(dtype, lanes):
            variable, parts = source.words(variable, dtype), source.words(parts, dtype)
        source.line(" ".join(f"{a} = {b};" for a, b in zip(variable, parts, strict=True)))

    def _checked(self, index: ex.DataIndex) -> str:
        """Emit a bounds check. An index out of range sets the status and becomes 0."""
        source, value = self._source, self._value(index.value, {})[0]
        if not index.message:
            return source.let(source.integer, value)
        fits = f"({self._dialect.types['uint64']}){value} < {source.index(Index.of(index.extent))}"
        number = self._function.errors.index(index.message) + 1
        source.line(f"if (!({fits})) {self._dialect.atomic_max}(status, first_error + {number});")
        return source.let(source.integer, f"{fits} ? {value} : 0")

    def _value(self, expr: ex.Expr, values: _Values) -> Value:
        if expr not in values:
            values[expr] = self._compute(expr, values)
        return values[expr]

    def _compute(self, expr: ex.Expr, values: _Values) -> Value:
        source, lanes, kind = self._source, expr.lanes, self._dialect.type(expr.dtype)
        match expr:
            case ex.Const():
                return (literal(expr.value, expr.dtype, self._dialect),)
            case loops.Register():
                # A copy, because it may be assigned again while this value is still in use.
                held = self._registers[expr]
                if not expr.mutable:
                    return held
                if isinstance(held, str):
                    return source.let(f"{kind}{lanes}", held)
                if source.fills_words(expr.dtype, lanes):
                    return source.unpacked(self._let_all("unsigned", source.words(held, expr.dtype)), expr.dtype)
                return self._let_all(kind, held)
            case loops.Load():
                return source.load(expr.buffer, expr.indices[0])
            case ex.IndexValue():
                return self._let_all(self._dialect.type(INT64), [*map(source.index, each_lane(expr.indices[0], lanes))])
            case ex.Guarded():
                return self._guarded(expr, values)
            case ex.Unary(operation="log"):
                # The processor's own, so that floor(log(8) / log(2)) does not depend on the driver.
                return self._value(expand_elementary("log", ex.cast(expr.operands[0], FLOAT32)), values)
        operands = [self._value(operand, values) for operand in expr.operands]
        if isinstance(expr, ex.Cast) and FLOAT16 in (expr.dtype, expr.operands[0].dtype):
            return self._half_cast(expr, operands[0])
        if isinstance(expr, ex.MultiplyAdd) and expr.dtype == FLOAT16:
            return self._half_products(operands, lanes)
        if isinstance(expr, loops.Word | loops.DotAdd | MatrixAdd):
            return self._on_words(expr, [*map(source.lanes, operands, (part.lanes for part in expr.operands))])
        if isinstance(expr, loops.Pick | loops.Narrow | loops.Across | loops.Exchange):
            return self._across_lanes(expr, source.lanes(operands[0], expr.operands[0].lanes))
        is_power = isinstance(expr, ex.Binary) and expr.operation == "power"  # which has no form for vectors
        if source.is_vector(expr.dtype, lanes) and isinstance(expr, _ARITHMETIC) and not is_power:
            vectors = [source.vector(operand, lanes) for operand in operands]
            return source.let(f"float{lanes}", operation(expr, vectors, self._dialect, lanes))
        by_lane = zip(*(source.lanes(operand, lanes) for operand in operands), strict=True)
        return self._let_all(kind, [operation(expr, scalars, self._dialect) for scalars in by_lane])

    def _half_cast(self, cast: ex.Cast, value: Value) -> Value:
        """Convert to or from float16, by way of float32."""
        source, dialect, lanes, given = self._source, self._dialect, cast.lanes, cast.operands[0].dtype
        parts = source.lanes(value, lanes)
        if given == FLOAT16 and not dialect.has_vectors:
            value = tuple(source.instruction("cvt.f32.f16 %0, %1", "fh", part) for part in parts)
        elif not dialect.has_vectors:
            value = tuple(source.instruction("cvt.rn.f16.f32 %0, %1", "hf", f"(float){part}") for part in parts)
        elif isinstance(value, tuple):
            value = self._let_all(dialect.half_value if cast.dtype == FLOAT16 else "float", parts)
        elif dialect is OPENCL_WITH_HALVES:
            kind, function = ("float", "convert_float") if given == FLOAT16 else ("luthier_half", "luthier_round")
            value = source.let(f"{kind}{lanes}", f"{function}{lanes}({value})")
        if cast.dtype.is_float:
            return value
        return self._let_all(
            dialect.type(cast.dtype), [operation(cast, [x], dialect) for x in source.lanes(value, lanes)]
        )

    def _half_products(self, operands: Sequence[Value], lanes: int) -> Value:
        source = self._source
        if source.is_vector(FLOAT16, lanes):
            vectors = ", ".join(source.vector(operand, lanes, FLOAT16) for operand in operands)
            return source.let(f"luthier_half{lanes}", f"luthier_fma{lanes}({vectors})")
        parts = [source.lanes(operand, lanes) for operand in operands]
        if self._dialect.has_vectors:
            return self._let_all("luthier_half", [f"luthier_fma({', '.join(own)})" for own in zip(*parts, strict=True)])
        pairs = zip(*(source.words(own, FLOAT16) for own in parts), strict=True)
        sums = [source.instruction("fma.rn.f16x2 %0, %1, %2, %3", "rrrr", *words) for words in pairs]
        return source.unpacked(sums, FLOAT16)[:lanes]

    def _on_words(self, expr: ex.Expr, operands: Sequence[tuple[str, ...]]) -> Value:
        source = self._source
        if isinstance(expr, loops.DotAdd):
            by_lane = zip(*(source.lanes(operand, expr.lanes) for operand in operands), strict=True)
            return self._let_all("int", [f"luthier_dot_{expr.element}({', '.join(words)})" for words in by_lane])
        if isinstance(expr, MatrixAdd):
            (left, right, earlier), totals = operands, self._variable(expr.dtype, expr.lanes)
            self._set(totals, earlier, expr)
            source.line(matrix_assembly(expr.instruction, totals, left, right))
            return totals
        return source.words(operands[0], expr.operands[0].dtype)

    def _let_all(self, kind: str, texts: Collection[str]) -> tuple[str, ...]:
        return tuple(self._source.let(kind, text) for text in texts)

    def _across_lanes(self, expr: ex.Expr, parts: tuple[str, ...]) -> Value:
        if isinstance(expr, loops.Pick):
            return (parts[expr.number],)
        if isinstance(expr, loops.Exchange):
            return tuple(self._exchanged(part, expr.dtype, expr.distance) for part in parts)
        if not isinstance(expr, loops.Across):
            return parts[: expr.lanes]
        pair, total = ex.Binary(expr.reducer, expr, expr), parts[0]
        for part in parts[1:]:
            total = self._source.let(self._dialect.type(expr.dtype), operation(pair, (total, part), self._dialect))
        return (total,)

    def _exchanged(self, value: str, dtype: DType, distance: int) -> str:
        source, dialect = self._source, self._dialect
        result = self._variable(dtype, 1)[0]
        shuffle = f"{result} = {dialect.shuffle.format(value, distance)};"
        may_shuffle = distance < self._subgroup and dtype == FLOAT32
        if may_shuffle and not dialect.subgroups_exist:
            source.line(shuffle)
            return result
        box = self._mailboxes.setdefault(dtype, f"mail_{dtype.name}")
        posted = f"{box}[thread] = {value}; {dialect.barrier} {result} = {box}[thread ^ {distance}]; {dialect.barrier}"
        for line in [f"#if {dialect.subgroups_exist}", shuffle, "#else", posted, "#endif"] if may_shuffle else [posted]:
            source.line(line)
        return result

    def _guarded(self, expr: ex.Guarded, values: _Values) -> Value:
        source, lanes = self._source, expr.lanes
        if singles := guards_by_lane(expr):
            return tuple(self._value(single, {})[0] for single in singles)
        holds, result = source.holds(expr.indices), self._variable(expr.dtype, lanes)
        for head, side in zip((f"if ({holds})", "else"), expr.operands, strict=True):
            with source.block(head):
                self._set(result, self._value(side, dict(values)), expr)
        return result
