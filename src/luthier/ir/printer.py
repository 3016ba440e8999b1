"""The loop IR as text for people to read. A subexpression that a statement uses twice gets a line of its own."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator

from luthier.ir import expressions as ex
from luthier.ir import loops
from luthier.ir.fragments import MatrixAdd
from luthier.ir.index import Atom, Greatest, Index, Indices, Least, Quotient, Remainder, Scaled, Size, Var
from luthier.ir.types import FLOAT32, INT64

_INDENT = "    "
# How tightly text binds. Looser text is bracketed inside tighter.
_COMPARISON, _SUM, _PRODUCT, _PRIMARY = range(4)
_INFIX = {"add": ("+", _SUM), "subtract": ("-", _SUM), "multiply": ("*", _PRODUCT), "divide": ("/", _PRODUCT)}
# The attribute that is shown after an operation's name.
_DETAILS: dict[type, str] = {
    ex.Cast: "dtype",
    ex.Reinterpret: "dtype",
    loops.Narrow: "lanes",
    loops.Pick: "number",
    loops.Rotate: "group",
    loops.Shuffle: "picks",
    loops.Exchange: "distance",
    loops.Across: "reducer",
    MatrixAdd: "instruction",
}


def format_function(function: loops.Function) -> str:
    return "\n".join(_Printer().function(function)) + "\n"


def _quoted(name: str) -> str:
    """Quote a name unless it is a plain identifier. Names come from users' models, and may hold anything."""
    return name if name.isascii() and name.isidentifier() else json.dumps(name)


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (_INDENT + line for line in lines)


def _shared(values: Iterable[ex.Expr], indices: Indices) -> set[ex.Expr]:
    def within(some: Indices) -> list[ex.Expr]:
        return [atom.value for index in some for atom in ex.data_indices(index)]

    roots = [*values, *within(indices)]
    uses = Counter(roots)
    for part in {part for root in roots for part in ex.walk(root)}:
        uses.update([*part.operands, *within(part.indices)])
    return {part for part, count in uses.items() if count > 1 and not isinstance(part, ex.Const | loops.Register)}


class _Printer:
    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._namesakes: Counter[str] = Counter()
        self._temporaries = 0
        # These three belong to the statement being printed.
        self._shared: set[ex.Expr] = set()
        self._defined: dict[ex.Expr, str] = {}
        self._definitions: list[str] = []

    def name(self, named: Var | loops.Buffer | loops.Register) -> str:
        """Return the name to print, with a number if something else has the same name."""
        if named not in self._names:
            self._namesakes[named.name] += 1
            number = self._namesakes[named.name]
            self._names[named] = _quoted(named.name) + (f"#{number}" if number > 1 else "")
        return self._names[named]

    def function(self, function: loops.Function) -> Iterator[str]:
        def declared(buffer: loops.Buffer) -> str:
            return f"{self.name(buffer)}: {buffer.dtype}[{buffer.size}]"

        yield f"function {_quoted(function.name)}({', '.join(map(declared, function.parameters))}):"
        ranges = (f"{self.name(axis)} < {axis.extent}" for axis in (function.item, function.thread) if axis)
        yield f"{_INDENT}parallel {', '.join(ranges)}:"
        own = (f"{buffer.scope} {declared(buffer)}" for buffer in (*function.scratch, *function.shared))
        body = [*own, *self._block(function.body)]
        yield from _indented(_indented(body))

    def _block(self, block: loops.Block) -> Iterator[str]:
        for statement in block:
            self._shared, self._defined, self._definitions = _shared(*loops.parts_of(statement)), {}, []
            text = self._statement(statement)
            yield from (*self._definitions, text)
            if isinstance(statement, loops.For | loops.If):
                yield from _indented(self._block(statement.body))

    def _statement(self, statement: loops.Statement) -> str:
        match statement:
            case loops.Assign(register, value):
                if register in self._names:
                    return f"{self.name(register)} = {self._value(value)}"
                keyword, lanes = "var" if register.mutable else "let", f"x{register.lanes}" * (register.lanes > 1)
                return f"{keyword} {self.name(register)}: {register.dtype}{lanes} = {self._value(value)}"
            case loops.Store(buffer, offset, value):
                return f"{self.name(buffer)}[{self._index(offset)}] = {self._value(value)}"
            case loops.Prefetch(buffer, offset, level):
                return f"prefetch {self.name(buffer)}[{self._index(offset)}] to level {level}"
            case loops.For(variable, mask=mask) if mask is not None:
                return f"for {self.name(variable)} in bits of {self._value(mask)}:"
            case loops.For(variable, begin, end):
                return f"for {self.name(variable)} in [{self._index(begin)}, {self._index(end)}):"
            case loops.Subroutine():
                return "subroutine:"
            case loops.If(conditions):
                return f"if {self._conditions(conditions)}:"
            case loops.Barrier():
                return "barrier"

    def _conditions(self, conditions: Indices) -> str:
        def compared(condition: Index) -> str:
            terms = condition - condition.constant
            if terms.terms and all(weight < 0 for weight in terms.terms.values()):
                return f"{self._index(-terms)} < {condition.constant + 1}"
            return f"{self._index(terms)} >= {-condition.constant}"

        return " and ".join(map(compared, conditions))

    def _index(self, index: Index) -> str:
        if atom := index.lone_atom():
            return self._atom(atom)
        text = ""
        for atom, weight in index.terms.items():
            term = f"({self._atom(atom)})" if isinstance(atom, Quotient | Remainder) else self._atom(atom)
            sign = (" - " if text else "-") if weight < 0 else " + " if text else ""
            text += sign + (term if abs(weight) == 1 else f"{abs(weight)}*{term}")
        if text and index.constant:
            return f"{text} {'-' if index.constant < 0 else '+'} {abs(index.constant)}"
        return text or str(index.constant)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return self.name(atom)
        if isinstance(atom, ex.DataIndex):
            return f"checked({self._value(atom.value)}, {atom.extent})"
        if isinstance(atom, Size):
            return f"sizes[{atom.number}]"
        if isinstance(atom, Scaled):
            return "*".join(map(self._operand, atom.factors))
        assert isinstance(atom, Quotient | Remainder | Least | Greatest)
        if isinstance(atom, Least | Greatest):
            return (
                f"{'min' if isinstance(atom, Least) else 'max'}({self._index(atom.first)}, {self._index(atom.second)})"
            )
        return f"{self._operand(atom.first)} {'//' if isinstance(atom, Quotient) else '%'} {self._operand(atom.second)}"

    def _operand(self, index: Index) -> str:
        is_bare = not index.terms or isinstance(index.lone_atom(), Var | Size)
        return self._index(index) if is_bare else f"({self._index(index)})"

    def _value(self, expr: ex.Expr, context: int = _COMPARISON) -> str:
        if expr not in self._defined:
            text, binding = self._operation(expr)
            if expr not in self._shared:
                return f"({text})" if binding < context else text
            self._temporaries += 1
            self._defined[expr] = f"${self._temporaries}"
            self._definitions.append(f"{self._defined[expr]} = {text}")
        return self._defined[expr]

    def _operation(self, expr: ex.Expr) -> tuple[str, int]:
        if isinstance(expr, ex.Binary) and expr.operation in _INFIX:
            symbol, binding = _INFIX[expr.operation]
            first, second = expr.operands
            return f"{self._value(first, binding)} {symbol} {self._value(second, binding + 1)}", binding
        if isinstance(expr, ex.Compare):
            return f" {expr.operation} ".join(self._value(operand, _SUM) for operand in expr.operands), _COMPARISON
        return self._primary(expr), _PRIMARY

    def _primary(self, expr: ex.Expr) -> str:
        operands = ", ".join(map(self._value, expr.operands))
        match expr:
            case ex.Const():
                number = repr(float(expr.value)) if expr.dtype.is_float else str(int(expr.value))
                return number if expr.dtype in (FLOAT32, INT64) else f"{expr.dtype}({number})"
            case loops.Register():
                return self.name(expr)
            case loops.Load():
                return f"{self.name(expr.buffer)}[{self._index(expr.indices[0])}]"
            case ex.IndexValue():
                return f"index({self._index(expr.indices[0])})"
            case ex.Guarded():
                return f"guarded({self._conditions(expr.indices)}, {operands})"
            case ex.Unary() | ex.Binary():
                return f"{expr.operation}({operands})"
            case ex.MultiplyAdd():
                return f"multiply_add({operands})"
        detail = f"<{getattr(expr, _DETAILS[type(expr)])}>" if type(expr) in _DETAILS else ""
        return f"{type(expr).__name__.lower()}{detail}({operands})"
