"""LLVM functions as text, and the arguments of those that are called by others."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from luthier.codegen.llvm_addresses import Addresses
from luthier.codegen.llvm_loops import LoopVariable
from luthier.codegen.llvm_text import Text
from luthier.ir.expressions import DataIndex
from luthier.ir.index import Atom, Index, Var
from luthier.ir.loops import Buffer
from luthier.target.hardware import Target

UNNAMED = "kernel_" + "x" * 24
_OUTSIDE = LoopVariable("", 0)


def name_for(contents: bytes) -> str:
    """Return a hash as long as UNNAMED, so that one can take the other's place in an object file."""
    return f"kernel_{hashlib.sha256(contents).hexdigest()}"[: len(UNNAMED)]


@dataclass(frozen=True)
class Definition:
    symbol: str
    parameters: str
    body: str
    intrinsics: tuple[str, ...]  # their declarations
    callees: tuple["Definition", ...]
    is_hidden: bool = False

    @property
    def signature(self) -> str:
        return f"{'hidden ' * self.is_hidden}i32 @{self.symbol}({self.parameters})"

    @property
    def with_callees(self) -> list["Definition"]:
        return [self, *(definition for callee in self.callees for definition in callee.with_callees)]


def module_of(definitions: Sequence[Definition], target: Target) -> str:
    """Return a module with these functions. Any other that they call is only declared."""
    own = dict.fromkeys(definitions)
    lines = [f'target triple = "{target.triple}"']
    lines += (f"define {definition.signature} #0 {{\n{definition.body}\n}}" for definition in own)
    lines += dict.fromkeys(line for definition in own for line in definition.intrinsics)
    callees = (callee for definition in own for callee in definition.callees if callee not in own)
    lines += dict.fromkeys(f"declare {callee.signature}" for callee in callees)
    width = 8 * target.vector_bytes
    # Windows walks a stack by tables alone, and demands them of every function that has a frame.
    unwinding = "nounwind uwtable" if "windows" in target.triple else "nounwind"
    attributes = f'attributes #0 = {{ {unwinding} "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}" }}'
    return "\n".join([*lines, attributes, ""])


class _Variables(dict[Var, LoopVariable]):
    def __missing__(self, variable: Var) -> LoopVariable:
        return _OUTSIDE


class CalleeAddresses(Addresses):
    """A subroutine's addresses. It takes each buffer as an argument, and each sum of the caller's variables.

    So its text is the same whatever loops it is called from.
    """

    def __init__(self, text: Text, target: Target, checked: Callable[[DataIndex], str]) -> None:
        super().__init__(text, target, checked)
        self.variables = _Variables()
        self._arguments: dict[Buffer | Index, str] = {}

    def _argument(self, value: Buffer | Index) -> str:
        return self._arguments.setdefault(value, f"%a{len(self._arguments)}")

    def base(self, buffer: Buffer) -> str:
        return self._argument(buffer)

    def _by_depth(self, terms: Iterable[tuple[Atom, int]]) -> list[tuple[int, str]]:
        own = dict(terms)
        given = {atom: own.pop(atom) for atom in list(own) if not atom.reads_data and self._depth(atom) == 0}
        return [(0, self._argument(Index(given)))] * bool(given) + super()._by_depth(own.items())

    def _type(self, value: Buffer | Index) -> str:
        return "ptr" if isinstance(value, Buffer) else self._integer

    @property
    def parameters(self) -> str:
        return ", ".join(f"{self._type(value)} {name}" for value, name in self._arguments.items())

    def arguments_in(self, caller: Addresses) -> str:
        return ", ".join(
            f"{self._type(value)} {caller.base(value) if isinstance(value, Buffer) else caller.index(value)}"
            for value in self._arguments
        )
