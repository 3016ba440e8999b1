"""The loop IR as OpenCL C or CUDA C, in one dimension: a work-group for each item.

A kernel takes each image as one parameter, and each buffer as its memory and an offset in bytes. If it can report
errors, an int in a buffer and a number follow: it raises the int to that number plus the error's, counted from 1.
"""

from collections.abc import Collection, Mapping

from luthier.codegen.c_arithmetic import literal, operation
from luthier.codegen.c_dialects import DIALECTS
from luthier.codegen.c_memory import KernelSource, Value
from luthier.codegen.indices import TooWide, each_lane, guards_by_lane
from luthier.codegen.opencl_maths import definitions
from luthier.ir import expressions as ex
from luthier.ir import loops
from luthier.ir.elementary import expand_elementary
from luthier.ir.index import Index
from luthier.ir.types import FLOAT32, INT64, DType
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
    return definitions(kernels) + kernels


class _CEmitter:
    def __init__(self, function: loops.Function, gpu: Gpu, integer: str, aligned: Collection[loops.Buffer]) -> None:
        self._function, self._dialect = function, DIALECTS[gpu.api]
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
            name = source.names[buffer] = source.name("s")
            array = f"{dialect.type(buffer.dtype)} {name}[{max(buffer.size, 1)}]"
            source.line(f"{dialect.shared_array.format(array) if buffer.scope == 'shared' else array};")
        self._block(function.body)
        arrays = (f"{dialect.type(dtype)} {name}[{function.threads}]" for dtype, name in self._mailboxes.items())
        mailboxes = [f"  {dialect.shared_array.format(array)};" for array in arrays]
        head = [dialect.kernel]
        if function.is_cooperative or not dialect.has_vectors:
            head.append(dialect.bounds.format(function.threads))
        if self._subgroup and self._mailboxes and dialect.subgroups_exist:
            head += [f"#if {dialect.subgroups_exist}", dialect.subgroup_size.format(self._subgroup), "#endif"]
        return "\n".join([*head, f"{symbol}({', '.join(parameters)}) {{", *mailboxes, *source.lines, "}", ""])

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
            self._set(self._registers[register], value, register.lanes)

    def _variable(self, dtype: DType, lanes: int) -> Value:
        source = self._source
        if source.is_vector(dtype, lanes):
            source.line(f"float{lanes} {(name := source.name('t'))};")
            return name
        names = tuple(source.name("t") for _ in range(lanes))
        source.line(f"{self._dialect.type(dtype)} {', '.join(names)};")
        return names

    def _set(self, variable: Value, value: Value, lanes: int) -> None:
        source = self._source
        if isinstance(variable, str):
            source.line(f"{variable} = {source.vector(value, lanes)};")
        else:
            source.line(" ".join(f"{a} = {b};" for a, b in zip(variable, source.lanes(value, lanes), strict=True)))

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
                return source.let(f"float{lanes}", held) if isinstance(held, str) else self._let_all(kind, held)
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
        if isinstance(expr, ex.Cast) and expr.dtype.is_float and expr.operands[0].dtype.is_float:
            return operands[0]
        if isinstance(expr, loops.Pick | loops.Narrow | loops.Across | loops.Exchange):
            return self._across_lanes(expr, source.lanes(operands[0], expr.operands[0].lanes))
        is_power = isinstance(expr, ex.Binary) and expr.operation == "power"  # which has no form for vectors
        if source.is_vector(expr.dtype, lanes) and isinstance(expr, _ARITHMETIC) and not is_power:
            vectors = [source.vector(operand, lanes) for operand in operands]
            return source.let(f"float{lanes}", operation(expr, vectors, self._dialect, lanes))
        by_lane = zip(*(source.lanes(operand, lanes) for operand in operands), strict=True)
        return self._let_all(kind, [operation(expr, scalars, self._dialect) for scalars in by_lane])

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
                self._set(result, self._value(side, dict(values)), lanes)
        return result
