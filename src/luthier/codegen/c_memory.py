"""Collects the source of one GPU kernel, and emits its indices, loads and stores."""

from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from luthier.codegen.c_dialects import Dialect
from luthier.codegen.indices import each_lane, lifted_division, require_32_bits
from luthier.ir.expressions import DataIndex
from luthier.ir.index import Atom, Greatest, Index, Indices, Least, Quotient, Remainder, Scaled, Size, Var
from luthier.ir.loops import SIZES, TEXEL, Buffer
from luthier.ir.types import FLOAT16, FLOAT32, DType

# A value's lanes, each a name; or for a vector of the dialect's own, its one name.
Value = tuple[str, ...] | str


class KernelSource:
    def __init__(self, dialect: Dialect, integer: str, aligned: set[Buffer], checked: Callable[[DataIndex], str]):
        """`integer` is the type of indices, and the `aligned` buffers start on 16 bytes."""
        self.dialect, self.integer, self._aligned, self._checked = dialect, integer, aligned, checked
        self.lines: list[str] = []
        self.names: dict[Var | Buffer, str] = {}
        self._known: ChainMap[object, str] = ChainMap()
        self._count = 0

    def name(self, letter: str) -> str:
        self._count += 1
        return f"{letter}{self._count}"

    def line(self, text: str) -> None:
        self.lines.append("  " * len(self._known.maps) + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
        self.line("}")

    def let(self, kind: str, text: str) -> str:
        self.line(f"const {kind} {(name := self.name('v'))} = {text};")
        return name

    def is_vector(self, dtype: DType, lanes: int) -> bool:
        return self.dialect.has_vectors and dtype in (FLOAT16, FLOAT32) and lanes in (2, 4, 8, 16)

    def lanes(self, value: Value, count: int) -> tuple[str, ...]:
        if isinstance(value, str):
            return tuple(f"{value}.s{number:x}" for number in range(count))
        return value * count if len(value) == 1 else value

    def vector(self, value: Value, count: int) -> str:
        return value if isinstance(value, str) else f"(float{count})({', '.join(value)})"

    def index(self, index: Index) -> str:
        if self.integer == "int":
            require_32_bits(index)
        terms = [self._atom(atom) + f" * {weight}" * (weight != 1) for atom, weight in index.terms.items()]
        if len(terms) > 1:
            terms = [self._once(" + ".join(terms))]
        return " + ".join(terms + [str(index.constant)] * bool(index.constant or not terms))

    def holds(self, conditions: Indices) -> str:
        return " && ".join(f"{self.index(condition)} >= 0" for condition in conditions)

    def _once(self, text: str) -> str:
        if text not in self._known:
            self._known[text] = self.let(self.integer, text)
        return self._known[text]

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Var):
            return self.names[atom]
        if atom not in self._known:
            self._known[atom] = self._checked(atom) if isinstance(atom, DataIndex) else self._once(self._compound(atom))
        return self._known[atom]

    def _compound(self, atom: Atom) -> str:
        if isinstance(atom, Size):
            return f"({self.integer}){self.names[SIZES]}[{atom.number}]"
        if isinstance(atom, Scaled):
            return f"({self.index(atom.first)}) * ({self.index(atom.second)})"
        if isinstance(atom, Least | Greatest):
            first, second = self.index(atom.first), self.index(atom.second)
            return f"{first} {'<' if isinstance(atom, Least) else '>'} {second} ? {first} : {second}"
        assert isinstance(atom, Quotient | Remainder)
        dividend, by, periods = lifted_division(atom)
        lifted = f"(unsigned {self.integer})({self.index(dividend)})"
        divisor = f"(unsigned {self.integer})({self.index(by)})" if by.terms else by.constant
        if isinstance(atom, Remainder):
            return f"({self.integer})({lifted} % {divisor})"
        return f"({self.integer})({lifted} / {divisor})" + f" - {periods}" * bool(periods)

    def load(self, buffer: Buffer, offset: Index) -> Value:
        """Emit a load. Float16 elements become floats, in a way that needs no extension or header."""
        lanes, start, is_half = offset.lanes, offset.run_start, buffer.dtype == FLOAT16
        if buffer.scope == "image":
            if start is not None and lanes == TEXEL and _is_multiple(start, TEXEL):
                return self._texel(buffer, start)
            if lanes == 1:
                texel, part = self._texel(buffer, offset), self._once(self.index(offset % TEXEL))
                choices = "".join(f"{part} == {number} ? {texel}.s{number} : " for number in range(TEXEL - 1))
                return (self.let("float", f"{choices}{texel}.s{TEXEL - 1}"),)
        elif start is not None and self.is_vector(buffer.dtype, lanes):
            return self.let(f"float{lanes}", f"vload{'_half' * is_half}{lanes}(0, {self._pointer(buffer, start)})")
        elif start is not None and self._is_whole(buffer, start, lanes):
            kind = "ushort4" if is_half else "float4"
            pointers = (self._pointer(buffer, start + first) for first in range(0, lanes, 4))
            fours = [self.let(kind, f"*(const {kind} *)({pointer})") for pointer in pointers]
            parts = (f"{four}.{letter}" for four in fours for letter in "xyzw")
            return tuple(map(self._widened, parts) if is_half else parts)
        elif is_half:
            name, places = self.names[buffer], [self.index(place) for place in each_lane(offset, lanes)]
            if self.dialect.has_vectors:
                return tuple(self.let("float", f"vload_half(0, {name} + ({place}))") for place in places)
            return tuple(self._widened(f"{name}[{place}]") for place in places)
        elif lanes == 1:
            return (self.let(self.dialect.type(buffer.dtype), f"{self.names[buffer]}[{self.index(offset)}]"),)
        return tuple(self.load(buffer, place)[0] for place in each_lane(offset, lanes))

    def store(self, buffer: Buffer, offset: Index, value: Value) -> None:
        name, lanes, start, is_half = self.names[buffer], offset.lanes, offset.run_start, buffer.dtype == FLOAT16
        if buffer.scope == "image":
            assert start is not None and lanes == TEXEL and _is_multiple(start, TEXEL), "images take whole texels"
            self.line(f"write_imagef({name}, {self._coordinates(buffer, start)}, {self.vector(value, lanes)});")
        elif start is not None and self.is_vector(buffer.dtype, lanes):
            function = f"vstore_half{lanes}_rte" if is_half else f"vstore{lanes}"
            self.line(f"{function}({self.vector(value, lanes)}, 0, {self._pointer(buffer, start)});")
        elif start is not None and is_half and self._is_whole(buffer, start, lanes):
            for first in range(0, lanes, 4):
                parts = ", ".join(map(self._rounded, self.lanes(value, lanes)[first : first + 4]))
                self.line(f"*(ushort4 *)({self._pointer(buffer, start + first)}) = ushort4{{{parts}}};")
        else:
            for place, part in zip(each_lane(offset, lanes), self.lanes(value, lanes), strict=True):
                if is_half and self.dialect.has_vectors:
                    self.line(f"vstore_half_rte({part}, 0, {self._pointer(buffer, place)});")
                else:
                    self.line(f"{name}[{self.index(place)}] = {self._rounded(part) if is_half else part};")

    def _pointer(self, buffer: Buffer, offset: Index) -> str:
        return f"{self.names[buffer]} + ({self.index(offset)})"

    def _widened(self, bits: str) -> str:
        name = self.name("v")
        self.line(f'float {name}; asm("cvt.f32.f16 %0, %1;" : "=f"({name}) : "h"({bits}));')
        return name

    def _rounded(self, value: str) -> str:
        name = self.name("v")
        self.line(f'unsigned short {name}; asm("cvt.rn.f16.f32 %0, %1;" : "=h"({name}) : "f"({value}));')
        return name

    def _is_whole(self, buffer: Buffer, start: Index, lanes: int) -> bool:
        """Whether a run can be moved as CUDA's vectors, which must be aligned."""
        fits = buffer.dtype in (FLOAT16, FLOAT32) and lanes % 4 == 0 and not self.dialect.has_vectors
        return fits and buffer in self._aligned and _is_multiple(start, 4)

    def _texel(self, image: Buffer, offset: Index) -> str:
        return self.let("float4", f"read_imagef({self.names[image]}, sampler, {self._coordinates(image, offset)})")

    def _coordinates(self, image: Buffer, offset: Index) -> str:
        texel = offset // TEXEL
        return f"(int2)((int)({self.index(texel % image.width)}), (int)({self.index(texel // image.width)}))"


def _is_multiple(index: Index, factor: int) -> bool:
    return all(number % factor == 0 for number in (index.constant, *index.terms.values()))
