"""Collects the source of one GPU kernel, and emits its indices, loads and stores."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from luthier.codegen.c_dialects import Dialect
from luthier.codegen.indices import each_lane, lifted_division, require_32_bits
from luthier.ir.expressions import DataIndex
from luthier.ir.index import Atom, Greatest, Index, Indices, Least, Quotient, Remainder, Scaled, Size, Var
from luthier.ir.loops import SIZES, TEXEL, Buffer
from luthier.ir.types import FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT32, DType

# A value's lanes, each a name or a part of one; or for a vector of the dialect's own, its one name.
Value = tuple[str, ...] | str


class KernelSource:
    def __init__(self, dialect: Dialect, integer: str, aligned: set[Buffer], checked: Callable[[DataIndex], str]):
        """`integer` is the type of indices, and the `aligned` buffers start on 16 bytes."""
        self.dialect, self.integer, self._aligned, self._checked = dialect, integer, aligned, checked
        self.lines: list[str] = []
        self.names: dict[Var | Buffer, str] = {}
        self._known: ChainMap[object, str] = ChainMap()
        self._count = 0
        self._wholes: dict[tuple[str, ...], str] = {}  # the word that each run of small lanes is taken from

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

    def vector(self, value: Value, count: int, dtype: DType = FLOAT32) -> str:
        return value if isinstance(value, str) else f"({self.dialect.type(dtype)}{count})({', '.join(value)})"

    def fills_words(self, dtype: DType, lanes: int) -> bool:
        """Whether a vector has small lanes that are best kept together, in 32-bit words."""
        is_small = dtype in (INT8, UINT8) or (dtype == FLOAT16 and not self.dialect.has_vectors)
        return is_small and lanes * dtype.bytes % 4 == 0

    def unpacked(self, words: Sequence[str], dtype: DType) -> tuple[str, ...]:
        """Return the small lanes of these words. They cost nothing until one of them is used apart."""
        kind, lanes = self.dialect.type(dtype), tuple[str, ...]()
        for word in words:
            parts = tuple(f"(({kind})({word} >> {bit}))" for bit in range(0, 32, 8))
            if dtype == FLOAT16:
                parts = (f"luthier_halves({word}).x", f"luthier_halves({word}).y")
            self._wholes[parts] = word
            lanes += parts
        return lanes

    def words(self, lanes: tuple[str, ...], dtype: DType) -> tuple[str, ...]:
        """Return the words that hold these small lanes, with zeros after the last."""
        group = 4 // dtype.bytes
        runs = (lanes[first : first + group] for first in range(0, len(lanes), group))
        return tuple(self._wholes.get(run) or self._packed(run, dtype) for run in runs)

    def _packed(self, lanes: tuple[str, ...], dtype: DType) -> str:
        if dtype == FLOAT16 and len(lanes) == 2:
            if lanes not in self._known:
                self._known[lanes] = self.instruction("mov.b32 %0, {%1, %2}", "rhh", *lanes)
            return self._known[lanes]
        bits = 8 * dtype.bytes
        parts = (f"((unsigned){lane} & {(1 << bits) - 1}u) << {bits * number}" for number, lane in enumerate(lanes))
        return self.let("unsigned", " | ".join(parts))

    def instruction(self, text: str, registers: str, *operands: str) -> str:
        """Emit PTX, which needs no header. `registers` has a constraint for its result, then one for each operand."""
        name, kind = self.name("v"), {"f": "float", "h": "unsigned short", "r": "unsigned"}[registers[0]]
        given = ", ".join(f'"{letter}"({operand})' for letter, operand in zip(registers[1:], operands, strict=True))
        self.line(f'{kind} {name}; asm("{text};" : "={registers[0]}"({name}) : {given});')
        return name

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
        lanes, start, dtype = offset.lanes, offset.run_start, buffer.dtype
        kind = self.dialect.type(dtype)
        if buffer.scope == "image":
            if start is not None and lanes == TEXEL and _is_multiple(start, TEXEL):
                return self._texel(buffer, start)
            if lanes == 1:
                texel, part = self._texel(buffer, offset), self._once(self.index(offset % TEXEL))
                choices = "".join(f"{part} == {number} ? {texel}.s{number} : " for number in range(TEXEL - 1))
                return (self.let("float", f"{choices}{texel}.s{TEXEL - 1}"),)
        elif start is not None and self.is_vector(dtype, lanes):
            function = self.dialect.load_halves if dtype == FLOAT16 else "vload{}"
            return self.let(f"{kind}{lanes}", f"{function.format(lanes)}(0, {self._pointer(buffer, start)})")
        elif start is not None and (count := self._words_at_once(buffer, start, lanes)):
            words, chunk = list[str](), _chunk_type(dtype, count)
            for first in range(0, lanes, 4 * count // dtype.bytes):
                name = self.let(chunk, self._chunk(buffer, start + first, f"const {chunk}"))
                words += [f"{name}.{letter}" for letter in "xyzw"[:count]] if count > 1 else [name]
            return tuple(words) if dtype.bytes == 4 else self.unpacked(words, dtype)
        elif lanes == 1 and dtype == FLOAT16 and self.dialect.has_vectors:
            return (self.let(kind, f"vload_half(0, {self._pointer(buffer, offset)})"),)
        elif lanes == 1:
            return (self.let(kind, f"{self.names[buffer]}[{self.index(offset)}]"),)
        return tuple(self.load(buffer, place)[0] for place in each_lane(offset, lanes))

    def store(self, buffer: Buffer, offset: Index, value: Value) -> None:
        name, lanes, start, dtype = self.names[buffer], offset.lanes, offset.run_start, buffer.dtype
        if buffer.scope == "image":
            assert start is not None and lanes == TEXEL and _is_multiple(start, TEXEL), "images take whole texels"
            self.line(f"write_imagef({name}, {self._coordinates(buffer, start)}, {self.vector(value, lanes)});")
        elif start is not None and self.is_vector(dtype, lanes):
            function = (self.dialect.store_halves if dtype == FLOAT16 else "vstore{}").format(lanes)
            self.line(f"{function}({self.vector(value, lanes, dtype)}, 0, {self._pointer(buffer, start)});")
        elif start is not None and (count := self._words_at_once(buffer, start, lanes)):
            parts, chunk = self.lanes(value, lanes), _chunk_type(dtype, count)
            words = parts if dtype.bytes == 4 else self.words(parts, dtype)
            for first in range(0, len(words), count):
                whole = self.dialect.vector_of.format(chunk, ", ".join(words[first : first + count]))
                destination = self._chunk(buffer, start + 4 * first // dtype.bytes, chunk)
                self.line(f"{destination} = {whole if count > 1 else words[first]};")
        else:
            for place, part in zip(each_lane(offset, lanes), self.lanes(value, lanes), strict=True):
                if dtype == FLOAT16 and self.dialect.has_vectors:
                    self.line(f"vstore_half_rte((float){part}, 0, {self._pointer(buffer, place)});")
                else:
                    self.line(f"{name}[{self.index(place)}] = {part};")

    def _pointer(self, buffer: Buffer, offset: Index) -> str:
        return f"{self.names[buffer]} + ({self.index(offset)})"

    def _words_at_once(self, buffer: Buffer, start: Index, lanes: int) -> int:
        """Return the words of a run that one access can move, which must be aligned. With 0, elements go singly."""
        dtype = buffer.dtype
        if buffer not in self._aligned or not (dtype in (FLOAT32, INT32, UINT32) or self.fills_words(dtype, lanes)):
            return 0
        fitting = (
            count
            for count in (4, 2, 1)
            if (elements := 4 * count // dtype.bytes) > 1 and lanes % elements == 0 and _is_multiple(start, elements)
        )
        return next(fitting, 0)

    def _chunk(self, buffer: Buffer, offset: Index, kind: str) -> str:
        space = self.dialect.shared_space if buffer.scope == "shared" else self.dialect.global_space
        return f"*({space}{kind} *)({self._pointer(buffer, offset)})"

    def _texel(self, image: Buffer, offset: Index) -> str:
        return self.let("float4", f"read_imagef({self.names[image]}, sampler, {self._coordinates(image, offset)})")

    def _coordinates(self, image: Buffer, offset: Index) -> str:
        texel = offset // TEXEL
        return f"(int2)((int)({self.index(texel % image.width)}), (int)({self.index(texel // image.width)}))"


def _chunk_type(dtype: DType, words: int) -> str:
    return {FLOAT32: "float", INT32: "int"}.get(dtype, "uint") + str(words) if words > 1 else "unsigned"


def _is_multiple(index: Index, factor: int) -> bool:
    return all(number % factor == 0 for number in (index.constant, *index.terms.values()))
