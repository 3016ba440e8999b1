"""Indices and memory accesses. Each part of an address is computed once, in the outermost loop that it depends on."""

from collections.abc import Callable, Iterable

from luthier.codegen.indices import each_lane, lifted_division, require_32_bits
from luthier.codegen.llvm_loops import LoopVariable
from luthier.codegen.llvm_text import Text, lane_list, lane_mask, mangled, memory_type, register_lanes, vector_of
from luthier.ir.expressions import DataIndex
from luthier.ir.index import Atom, Greatest, Index, Indices, Least, Quotient, Remainder, Scaled, Size, Var
from luthier.ir.lanes import MOST_SHUFFLED_STRIDE, lane_distances, shuffled_runs
from luthier.ir.loops import SIZES, Buffer
from luthier.ir.types import INT8, UINT8
from luthier.target.hardware import Target

_DISPLACEMENTS = 4096


class Addresses:
    def __init__(self, text: Text, target: Target, checked: Callable[[DataIndex], str]) -> None:
        self._text, self._target, self._checked = text, target, checked
        self._integer = text.index
        self.variables: dict[Var, LoopVariable] = {}
        self.buffers: dict[Buffer, str] = {}

    def base(self, buffer: Buffer) -> str:
        return self.buffers[buffer]

    def _depth(self, atom: Atom) -> int:
        if atom.reads_data:
            return self._text.depth
        return max((self.variables[variable].depth for variable in atom.variables), default=0)

    def _atom(self, atom: Atom, depth: int) -> str:
        if isinstance(atom, Var):
            counter = self.variables[atom]
            counter.is_read = True
            return counter.name
        known = self._text.scopes[depth].known
        if atom not in known:
            known[atom] = self._checked(atom) if isinstance(atom, DataIndex) else self._compound(atom, depth)
        return known[atom]

    def _compound(self, atom: Atom, depth: int) -> str:
        once = self._text.once
        if isinstance(atom, Size):
            size = once(
                f"load i64, ptr {once(f'getelementptr i64, ptr {self.buffers[SIZES]}, i64 {atom.number}', 0)}", 0
            )
            return size if self._integer == "i64" else once(f"trunc i64 {size} to {self._integer}", 0)
        if isinstance(atom, Scaled):
            return once(f"mul {self._integer} {self.index(atom.first)}, {self.index(atom.second)}", depth)
        if isinstance(atom, Least | Greatest):
            first, second = self.index(atom.first), self.index(atom.second)
            keep = once(f"icmp {'slt' if isinstance(atom, Least) else 'sgt'} {self._integer} {first}, {second}", depth)
            return once(f"select i1 {keep}, {self._integer} {first}, {self._integer} {second}", depth)
        assert isinstance(atom, Quotient | Remainder)
        *operands, periods = lifted_division(atom)
        lifted, divisor = map(self.index, operands)
        if isinstance(atom, Remainder):
            return once(f"urem {self._integer} {lifted}, {divisor}", depth)
        quotient = once(f"udiv {self._integer} {lifted}, {divisor}", depth)
        return once(f"sub {self._integer} {quotient}, {periods}", depth) if periods else quotient

    def _by_depth(self, terms: Iterable[tuple[Atom, int]]) -> list[tuple[int, str]]:
        """Return (loop depth, sum of the terms of that depth), outermost first."""
        sums: dict[int, str] = {}
        for atom, weight in terms:
            depth = self._depth(atom)
            term = self._atom(atom, depth)
            if weight != 1:
                term = self._text.once(f"mul {self._integer} {term}, {weight}", depth)
            if depth in sums:
                term = self._text.once(f"add {self._integer} {sums[depth]}, {term}", depth)
            sums[depth] = term
        return sorted(sums.items())

    def _index(self, index: Index) -> tuple[str, int]:
        if self._integer == "i32":
            require_32_bits(index)
        total, deepest = str(index.constant), 0
        for deepest, part in self._by_depth(index.terms.items()):
            total = part if total == "0" else self._text.once(f"add {self._integer} {part}, {total}", deepest)
        return total, deepest

    def index(self, index: Index) -> str:
        return self._index(index)[0]

    def holds(self, conditions: Indices) -> str:
        result = ""
        for value, depth in sorted(map(self._index, conditions), key=lambda found: found[1]):
            test = self._text.once(f"icmp sge {self._integer} {value}, 0", depth)
            result = self._text.once(f"and i1 {result}, {test}", depth) if result else test
        return result

    def pointer(self, buffer: Buffer, offset: Index) -> str:
        """Return a pointer to the first lane's element. The constant is added last, to become a displacement."""
        element, known, far = memory_type(buffer.dtype), self._text.scopes[-1].known, self._far_part(buffer, offset)
        if (key := (buffer, far, *offset.terms.items())) not in known:
            known[key] = self._moving_part(buffer, element, offset, far)
        if near := offset.constant - far:
            return self._text.compute(f"getelementptr {element}, ptr {known[key]}, {self._integer} {near}")
        return known[key]

    def _far_part(self, buffer: Buffer, offset: Index) -> int:
        """Return the part of the constant that no displacement reaches. Neighbours then share a register for it.

        AArch64's displacements count up from 0, in units of the access.
        """
        if "fp-armv8" not in self._target.features or offset.run_start is None:
            return 0
        reach = _DISPLACEMENTS * min(register_lanes(offset.lanes), self._target.lanes(buffer.dtype.bytes))
        far = (offset.constant + reach // 2) // reach * reach - reach // 2
        is_taken = (buffer, far, *offset.terms.items()) in self._text.scopes[-1].known
        return 0 if 0 <= offset.constant < reach and not is_taken else far

    def _moving_part(self, buffer: Buffer, element: str, offset: Index, far: int) -> str:
        pointer = self.base(buffer)
        terms = {atom: weight for atom, weight in offset.terms.items() if not (isinstance(atom, Var) and atom.is_lane)}
        walked = self._walked(terms)
        parts = self._by_depth(term for term in terms.items() if term[0] is not walked)
        for depth, part in [*parts, *[(parts[-1][0] if parts else 0, str(far))] * bool(far)]:
            pointer = self._text.once(f"getelementptr {element}, ptr {pointer}, {self._integer} {part}", depth)
        if walked is None:
            return pointer
        return self.variables[walked].walkers.setdefault((element, pointer, terms[walked]), self._text.name())

    def _walked(self, terms: dict[Atom, int]) -> Var | None:
        """Return an innermost loop's variable, if nothing else in these terms changes within that loop."""
        for atom in terms:
            if isinstance(atom, Var) and (counter := self.variables[atom]).is_innermost:
                return atom if all(other is atom or self._depth(other) < counter.depth for other in terms) else None
        return None

    def load(self, buffer: Buffer, offset: Index) -> str:
        text, element, align = self._text, memory_type(buffer.dtype), buffer.dtype.bytes
        variable = offset.lane
        if variable is None:
            return text.compute(f"load {element}, ptr {self.pointer(buffer, offset)}, align {align}")
        lanes, stride = variable.extent, offset.stride(variable)
        if stride is None or not 0 < stride <= MOST_SHUFFLED_STRIDE:
            return self._load_scattered(buffer, offset)
        pointer, run, whole = self.pointer(buffer, offset), (lanes - 1) * stride + 1, register_lanes(lanes)
        if stride == 1 and lanes < whole and self._target.has_lane_masks:
            vector, function = vector_of(element, lanes), f"llvm.masked.load.{mangled(buffer.dtype, lanes)}.p0"
            mask = vector_of("i1", lanes), lane_mask(lanes)
            return text.call(vector, function, ("ptr", pointer), mask, (vector, "zeroinitializer"))
        if stride == 1 and lanes == 8 and buffer.dtype in (INT8, UINT8) and self._target.address_bits == 32:
            # For ARMv7, LLVM would copy unaligned bytes that it widens through the stack.
            return text.call("<8 x i8>", "llvm.arm.neon.vld1.v8i8.p0", ("ptr", pointer), ("i32", "1"))
        loaded = text.compute(f"load <{run} x {element}>, ptr {pointer}, align {align}")
        if stride == 1 and lanes == whole:
            return loaded
        return text.shuffle(loaded, element, run, (min(number * stride, run) for number in range(whole)))

    def _load_scattered(self, buffer: Buffer, offset: Index) -> str:
        text, element, places = self._text, memory_type(buffer.dtype), each_lane(offset, offset.lanes)
        distances = lane_distances(offset) or []
        if not (runs := shuffled_runs(distances)):
            return text.gather([self.load(buffer, place) for place in places], element)
        whole, vector, result = register_lanes(len(places)), vector_of(element, len(places)), "zeroinitializer"
        distances += distances[:1] * (whole - len(places))
        for run in runs:
            pointer = self.pointer(buffer, places[0] + run.start)
            loaded = text.compute(f"load <{len(run)} x {element}>, ptr {pointer}, align {buffer.dtype.bytes}")
            picked = text.shuffle(loaded, element, len(run), (run.index(at) if at in run else 0 for at in distances))
            picks = lane_list("i32", (number + whole * (at in run) for number, at in enumerate(distances)))
            result = text.compute(f"shufflevector {vector} {result}, {vector} {picked}, {picks}")
        return result

    def store(self, buffer: Buffer, offset: Index, value: str) -> None:
        text, element, align = self._text, memory_type(buffer.dtype), buffer.dtype.bytes
        variable = offset.lane
        if variable is None:
            text.line(f"store {element} {value}, ptr {self.pointer(buffer, offset)}, align {align}")
            return
        lanes, vector = variable.extent, vector_of(element, variable.extent)
        if offset.stride(variable) != 1:
            for number, place in enumerate(each_lane(offset, lanes)):
                self.store(buffer, place, text.compute(f"extractelement {vector} {value}, i64 {number}"))
            return
        pointer, whole = self.pointer(buffer, offset), register_lanes(lanes)
        if lanes < whole and self._target.has_lane_masks:
            function = f"llvm.masked.store.{mangled(buffer.dtype, lanes)}.p0"
            text.call("void", function, (vector, value), ("ptr", pointer), (vector_of("i1", lanes), lane_mask(lanes)))
            return
        if lanes < whole:
            value = text.shuffle(value, element, whole, range(lanes))
        text.line(f"store <{lanes} x {element}> {value}, ptr {pointer}, align {align}")
