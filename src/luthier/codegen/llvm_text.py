"""Collects the text of one LLVM function: nested scopes, names, types and constants."""

import struct
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache

import numpy as np

from luthier.ir.types import BFLOAT16, DType


def register_lanes(lanes: int) -> int:
    """Round up to a power of two, as LLVM splits odd vectors badly. Loads and stores keep the exact count."""
    return 1 << (lanes - 1).bit_length()


@cache
def scalar_type(dtype: DType) -> str:
    if dtype.is_float and dtype != BFLOAT16:
        return {2: "half", 4: "float", 8: "double"}[dtype.bytes]
    return "i1" if dtype.kind == "bool" else f"i{8 * dtype.bytes}"


def memory_type(dtype: DType) -> str:
    return "i8" if dtype.kind == "bool" else scalar_type(dtype)


@cache
def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{register_lanes(lanes)} x {element}>"


@cache
def value_type(dtype: DType, lanes: int) -> str:
    return vector_of(scalar_type(dtype), lanes)


@cache
def mangled(dtype: DType, lanes: int) -> str:
    """Return the type as it is spelled in intrinsics' names."""
    element = f"{'f' if dtype.is_float and dtype != BFLOAT16 else 'i'}{8 * dtype.bytes}"
    return element if lanes == 1 else f"v{register_lanes(lanes)}{element}"


def constant(value: float, dtype: DType, lanes: int = 1) -> str:
    if dtype == BFLOAT16:
        text = str(np.array(value, dtype.numpy).view(np.uint16))
    elif dtype.is_float:
        text = _float_text(struct.pack(">d", value), dtype)
    else:
        text = str(int(bool(value)) if dtype.kind == "bool" else int(value))
    return text if lanes == 1 else f"splat ({scalar_type(dtype)} {text})"


@lru_cache(maxsize=1024)
def _float_text(double: bytes, dtype: DType) -> str:
    """Spell a number, rounded to the type. It comes as bytes, which tell -0.0 from 0.0."""
    with np.errstate(over="ignore"):
        return "0x" + struct.pack(">d", float(dtype.numpy.type(*struct.unpack(">d", double)))).hex()


def lane_list(element: str, values: Iterable[int]) -> str:
    items = [f"{element} {value}" for value in values]
    return f"<{len(items)} x {element}> <{', '.join(items)}>"


def lane_mask(lanes: int) -> str:
    """Return the constant that is true in the first `lanes` lanes of their register."""
    return f"<{', '.join(f'i1 {int(number < lanes)}' for number in range(register_lanes(lanes)))}>"


@dataclass
class _Level:
    lines: list[str] = field(default_factory=list)
    known: dict[Hashable, str] = field(default_factory=dict)


class Text:
    """The lines of a function. A scope joins its parent when it closes, so a line added to an outer one is hoisted."""

    def __init__(self, declarations: dict[str, None], index: str = "i64") -> None:
        self.index = index  # the type of indices
        self.scopes = [_Level()]
        self._declarations = declarations
        self._names = 0

    @property
    def depth(self) -> int:
        return len(self.scopes) - 1

    def name(self) -> str:
        self._names += 1
        return f"%t{self._names}"

    def line(self, *lines: str) -> None:
        self.scopes[-1].lines.extend(lines)

    def label(self, name: str) -> None:
        """Fall through into a new block."""
        self.line(f"br label {name}", f"{name[1:]}:")

    def compute(self, instruction: str, depth: int = -1) -> str:
        self._names += 1
        name = f"%t{self._names}"
        self.scopes[depth].lines.append(f"{name} = {instruction}")
        return name

    def once(self, instruction: str, depth: int = -1) -> str:
        """Emit a pure instruction unless the scope already has it, and return its result."""
        known = self.scopes[depth].known
        if instruction not in known:
            known[instruction] = self.compute(instruction, depth)
        return known[instruction]

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.scopes.append(_Level())
        yield
        closed = self.scopes.pop()
        self.line(*closed.lines)

    def call(self, result: str, function: str, *arguments: tuple[str, str]) -> str:
        self._declarations[f"declare {result} @{function}({', '.join(kind for kind, _ in arguments)})"] = None
        instruction = f"call {result} @{function}({', '.join(' '.join(argument) for argument in arguments)})"
        if result != "void":
            return self.compute(instruction)
        self.line(instruction)
        return ""

    def as_index(self, wide: str) -> str:
        return wide if self.index == "i64" else self.compute(f"trunc i64 {wide} to {self.index}")

    def lane_bits(self, condition: str, lanes: int) -> str:
        """Return an i64 with a bit for each lane of a condition."""
        width = register_lanes(lanes)
        if lanes < width:
            condition = self.compute(f"and <{width} x i1> {condition}, {lane_mask(lanes)}")
        bits = self.compute(f"bitcast {vector_of('i1', lanes)} {condition} to i{width}")
        return bits if width == 64 else self.compute(f"zext i{width} {bits} to i64")

    def splat(self, value: str, element: str, lanes: int) -> str:
        vector = vector_of(element, lanes)
        first = self.once(f"insertelement {vector} poison, {element} {value}, i64 0")
        return self.once(f"shufflevector {vector} {first}, {vector} poison, {vector_of('i32', lanes)} zeroinitializer")

    def shuffle(self, value: str, element: str, width: int, picks: Iterable[int]) -> str:
        """Emit a shuffle of a vector's lanes. Picking lane `width` gives zero."""
        vector = f"<{width} x {element}>"
        return self.compute(f"shufflevector {vector} {value}, {vector} zeroinitializer, {lane_list('i32', picks)}")

    def mix(self, first: str, second: str, element: str, lanes: int, picks: list[int]) -> str:
        """Emit a shuffle of two vectors of `lanes` lanes. The second one's are numbered after the first's register."""
        vector, picks = vector_of(element, lanes), picks + [0] * (register_lanes(len(picks)) - len(picks))
        pairs = [pick // 2 for pick in picks[::2]]
        is_paired = len(pairs) > 1 and picks == [2 * pair + half for pair in pairs for half in (0, 1)]
        if is_paired and element in ("i32", "float") and lanes > 2:
            # As 64-bit lanes, it is one zip on ARM. Otherwise LLVM inserts a half, late, and runs out of registers.
            wide = vector_of("i64", register_lanes(lanes) // 2)
            first, second = (self.compute(f"bitcast {vector} {side} to {wide}") for side in (first, second))
            mixed = self.mix(first, second, "i64", register_lanes(lanes) // 2, pairs)
            return self.compute(f"bitcast {vector_of('i64', len(pairs))} {mixed} to {vector_of(element, len(picks))}")
        return self.compute(f"shufflevector {vector} {first}, {vector} {second}, {lane_list('i32', picks)}")

    def gather(self, values: list[str], element: str) -> str:
        result, vector = "zeroinitializer", vector_of(element, len(values))
        for position, value in enumerate(values):
            result = self.compute(f"insertelement {vector} {result}, {element} {value}, i64 {position}")
        return result
