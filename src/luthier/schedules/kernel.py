"""A task lowered to functions of the loop IR."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from luthier.graph.operands import Operand
from luthier.ir.expressions import Expr
from luthier.ir.index import Indices
from luthier.ir.loops import SIZES, Buffer, Function


@dataclass(frozen=True, eq=False)
class Kernel:
    operands: tuple[Operand, ...]  # the task's inputs, then its result
    phases: tuple[Function, ...]  # one after the other, in every inference
    prepare: tuple[Function, ...] = ()  # once, at open, in order: each works on one packed buffer, at first zeros
    is_fallback: bool = False  # plain vector loops, in place of a schedule that cannot follow an extent that varies
    # Its time goes on reading weights once. In a loop, every other turn then does its work items backwards.
    streams_weights: bool = False
    # If `prepare` loses nothing: for each operand that it reads, by number, what loads an element from the packing.
    unpackers: Mapping[int, Callable[[Indices], Expr]] = field(default_factory=dict)
    # It overwrites state. Its last phase puts that back, and runs only if the inference fails later.
    has_undo: bool = False
    keeps_workspace: bool = False  # from one turn of a loop to the next

    @staticmethod
    def packing(operands: tuple[Operand, ...], pack: Function, phase: Function, is_constant: bool) -> "Kernel":
        """Return a kernel that runs `pack` at open if the weights are constant, and otherwise in every inference."""
        return Kernel(operands, (phase,), (pack,)) if is_constant else Kernel(operands, (pack, phase))

    def _own(self, functions: Sequence[Function]) -> tuple[Buffer, ...]:
        given = {SIZES, *(operand.buffer for operand in self.operands)}
        used = dict.fromkeys(buffer for function in functions for buffer in function.parameters)
        return tuple(buffer for buffer in used if buffer not in given)

    @property
    def packed(self) -> tuple[Buffer, ...]:
        return self._own(self.prepare)

    @property
    def packers(self) -> dict[Buffer, list[Function]]:
        """The functions of `prepare`, by the buffer that each writes."""
        found: dict[Buffer, list[Function]] = {buffer: [] for buffer in self.packed}
        for function in self.prepare:
            found[max(self._own([function]), key=self.packed.index)].append(function)
        return found

    @property
    def workspace(self) -> tuple[Buffer, ...]:
        """Buffers that pass results from one phase to the next."""
        return tuple(buffer for buffer in self._own(self.phases) if buffer not in self.packed)

    @property
    def scratch_size(self) -> int:
        return max((function.scratch_size for function in self.prepare + self.phases), default=0)
