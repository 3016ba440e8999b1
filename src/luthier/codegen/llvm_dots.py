"""Dot products of words, and rounding to bfloat16. Each has a plain form, for targets without the instruction."""

from luthier.codegen.llvm_text import Text, lane_list, register_lanes, vector_of
from luthier.ir.fragments import BFMMLA, SMMLA, MatrixInstruction
from luthier.target.hardware import Target

_PAIRED = {128: "llvm.x86.sse2.pmadd.wd", 256: "llvm.x86.avx2.pmadd.wd", 512: "llvm.x86.avx512.pmaddw.d.512"}
# The intrinsic, the type of its factors' elements, and that of its totals.
_MATRICES = {
    SMMLA: ("llvm.aarch64.neon.smmla.v4i32.v16i8", "i8", "<4 x i32>"),
    BFMMLA: ("llvm.aarch64.neon.bfmmla", "bfloat", "<4 x float>"),
}


class Dots:
    """Emits dot products and bfloat16 conversions on vectors of `lanes` 32-bit words."""

    def __init__(self, text: Text, target: Target, lanes: int) -> None:
        self._text, self._features, self._lanes = text, target.features, register_lanes(lanes)
        self._words, self._floats, self._bits = vector_of("i32", lanes), vector_of("float", lanes), 32 * self._lanes
        self._is_register = 128 <= self._bits <= 8 * target.vector_bytes

    def _has(self, *features: str) -> bool:
        return self._is_register and not self._features.isdisjoint(features)

    def _as(self, element: str, parts: int, words: str) -> tuple[str, str]:
        kind = f"<{parts * self._lanes} x {element}>"
        return kind, self._text.once(f"bitcast {self._words} {words} to {kind}")

    def _with(self, instruction: str, kind: str, value: str, number: int) -> str:
        element = kind.rpartition(" ")[2].removesuffix(">")
        return self._text.once(
            f"{instruction} {kind} {value}, {f'splat ({element} {number})' if '<' in kind else number}"
        )

    def add(self, element: str, left: str, right: str, total: str) -> str:
        if element == "bfloat16":
            return self._halves(left, right, total)
        if element == "uint4":
            return self._pairs(left, right, total)
        if element == "uint16":
            return self._add_in_order(total, self._paired_product(left, self._spread(right)))
        if element == "int16 pairs":
            return self._add_in_order(total, self._paired_product(left, right))
        if element == "int16":
            return self._text.compute(f"add {self._words} {total}, {self._long_product(right, left)}")
        text, words = self._text, self._words
        if element == "uint8" and self._has("avx512vnni", "avxvnni"):
            operands = (words, total), self._as("i8", 4, left), self._as("i8", 4, right)
            return text.call(words, f"llvm.x86.avx512.vpdpbusd.{self._bits}", *operands)
        if element == "int8" and self._has("dotprod"):
            operands = (words, total), self._as("i8", 4, right), self._as("i8", 4, left)
            return text.call(words, "llvm.aarch64.neon.sdot.v4i32.v16i8", *operands)
        if self._has({128: "sse2", 256: "avx2", 512: "avx512bw"}.get(self._bits, "")):
            for odd in (False, True):
                pair = self._widened(left, element == "int8", odd), self._widened(right, True, odd)
                total = self._add_in_order(total, text.call(words, _PAIRED[self._bits], *pair))
            return total
        for number in range(4):
            first, second = self._byte(left, element == "int8", number), self._byte(right, True, number)
            total = text.compute(f"add {words} {total}, {text.compute(f'mul {words} {first}, {second}')}")
        return total

    def _add_in_order(self, total: str, term: str) -> str:
        """Add behind a fence. LLVM would regroup a tile's sums into trees, which need twice the registers."""
        text, words, floats = self._text, self._words, self._floats
        total = text.compute(f"add {words} {total}, {term}")
        if not self._has("sse2"):
            return total
        bits = floats, text.compute(f"bitcast {words} {total} to {floats}")
        fenced = text.call(floats, f"llvm.arithmetic.fence.v{self._lanes}f32", bits)
        return text.compute(f"bitcast {floats} {fenced} to {words}")

    def add_matrices(self, instruction: MatrixInstruction, left: str, right: str, total: str) -> str:
        name, element, totals = _MATRICES[instruction]
        factors = (self._as(element, instruction.group, side) for side in (left, right))
        return self._text.call(totals, name, (totals, total), *factors)

    def _pairs(self, left: str, right: str, total: str) -> str:
        """Add the products of neighbouring bytes to int16s. x86's instruction saturates, which these cannot reach."""
        text, (kind, total) = self._text, self._as("i16", 2, total)
        if self._has({128: "ssse3", 256: "avx2", 512: "avx512bw"}.get(self._bits, "")):
            name = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}[self._bits]
            terms = [text.call(kind, f"llvm.x86.{name}", self._as("i8", 4, left), self._as("i8", 4, right))]
        else:
            sides = ((self._widened(left, False, odd), self._widened(right, True, odd)) for odd in (False, True))
            terms = [text.compute(f"mul {kind} {first}, {second}") for (_, first), (_, second) in sides]
        for term in terms:
            total = text.compute(f"add {kind} {total}, {term}")
        return text.compute(f"bitcast {kind} {total} to {self._words}")

    def _spread(self, pairs: str) -> str:
        """Widen the two int8s in each lane of 16 bits to a word of two int16s."""
        text, narrow, wide = self._text, f"<{2 * self._lanes} x i8>", f"<{2 * self._lanes} x i16>"
        split = text.once(f"bitcast {vector_of('i16', self._lanes)} {pairs} to {narrow}")
        return text.once(f"bitcast {wide} {text.once(f'sext {narrow} {split} to {wide}')} to {self._words}")

    def _paired_product(self, left: str, right: str) -> str:
        """Multiply the two int16s of each word by those of the other, and add the two products."""
        text, words = self._text, self._words
        if self._has({128: "sse2", 256: "avx2", 512: "avx512bw"}.get(self._bits, "")):
            return text.call(words, _PAIRED[self._bits], self._as("i16", 2, left), self._as("i16", 2, right))
        products = []
        for shift in (16, 0):
            halves = (self._with("ashr", words, self._with("shl", words, side, shift), 16) for side in (left, right))
            products.append(text.compute(f"mul {words} {', '.join(halves)}"))
        return text.compute(f"add {words} {', '.join(products)}")

    def _long_product(self, first: str, second: str) -> str:
        """Multiply int16s into int32s. From a plain widening, LLVM would multiply 32-bit lanes instead."""
        text, lanes, four = self._text, self._lanes, "<4 x i32>"
        if "neon" not in self._features or lanes not in (4, 8):
            wide = (
                text.once(f"sext {vector_of('i16', lanes)} {factor} to {self._words}") for factor in (first, second)
            )
            return text.compute(f"mul {self._words} {', '.join(wide)}")
        name = "llvm.aarch64.neon.smull.v4i32" if "fp-armv8" in self._features else "llvm.arm.neon.vmulls.v4i32"
        products = []
        for start in range(0, lanes, 4):
            parts = (text.shuffle(factor, "i16", lanes, range(start, start + 4)) for factor in (first, second))
            products.append(text.call(four, name, *(("<4 x i16>", part) for part in parts)))
        if lanes == 4:
            return products[0]
        return text.compute(f"shufflevector {four} {products[0]}, {four} {products[1]}, {lane_list('i32', range(8))}")

    def _widened(self, words: str, signed: bool, odd: bool) -> tuple[str, str]:
        kind, value = self._as("i16", 2, words)
        if not (odd or signed):
            return kind, self._with("and", kind, value, 255)
        return kind, self._with(
            "ashr" if signed else "lshr", kind, value if odd else self._with("shl", kind, value, 8), 8
        )

    def _byte(self, words: str, signed: bool, number: int) -> str:
        raised = self._with("shl", self._words, words, 24 - 8 * number)
        return self._with("ashr" if signed else "lshr", self._words, raised, 24)

    def _halves(self, left: str, right: str, total: str) -> str:
        text, words, floats = self._text, self._words, self._floats
        if self._has("avx512bf16"):
            operands = (floats, total), self._as("bfloat", 2, left), self._as("bfloat", 2, right)
            return text.call(floats, f"llvm.x86.avx512bf16.dpbf16ps.{self._bits}", *operands)
        if self._has("bf16"):
            operands = (floats, total), self._as("bfloat", 2, right), self._as("bfloat", 2, left)
            return text.call(floats, "llvm.aarch64.neon.bfdot.v4f32.v8bf16", *operands)
        for instruction, number in (("and", -65536), ("shl", 16)):
            bits = (self._with(instruction, words, side, number) for side in (left, right))
            factors = [(floats, text.once(f"bitcast {words} {word} to {floats}")) for word in bits]
            name = f"llvm.fmuladd.{f'v{self._lanes}' * (self._lanes > 1)}f32"
            total = text.call(floats, name, *factors, (floats, total))
        return total

    def halve(self, value: str) -> str:
        """Return the bits of the nearest bfloat16, with ties to even."""
        text, words, lanes = self._text, self._words, self._lanes
        halves, brains = vector_of("i16", lanes), vector_of("bfloat", lanes)
        if "bf16" in self._features:
            rounded = text.compute(f"fptrunc {self._floats} {value} to {brains}")
            return text.compute(f"bitcast {brains} {rounded} to {halves}")
        if self._has("avx512bf16") and self._bits >= 256:
            rounded = text.call(brains, f"llvm.x86.avx512bf16.cvtneps2bf16.{self._bits}", (self._floats, value))
            return text.compute(f"bitcast {brains} {rounded} to {halves}")
        bits = text.compute(f"bitcast {self._floats} {value} to {words}")
        odd = self._with("and", words, self._with("lshr", words, bits, 16), 1)
        raised = text.compute(f"add {words} {self._with('add', words, bits, 0x7FFF)}, {odd}")
        is_nan = text.compute(f"fcmp uno {self._floats} {value}, {value}")
        quiet = self._with("or", words, bits, 1 << 22)
        chosen = text.compute(f"select {vector_of('i1', lanes)} {is_nan}, {words} {quiet}, {words} {raised}")
        return text.compute(f"trunc {words} {self._with('lshr', words, chosen, 16)} to {halves}")

    def word(self, value: str, element: str, count: int) -> str:
        """Pack `count` elements into 32-bit words, padded with zeros."""
        text, whole = self._text, 32 // int(element[1:])
        if count == 1:
            return text.compute(f"zext {element} {value} to i32")
        if count < whole:
            kind, width = vector_of(element, count), register_lanes(count)
            picks = lane_list("i32", (number if number < count else width for number in range(whole)))
            value = text.compute(f"shufflevector {kind} {value}, {kind} zeroinitializer, {picks}")
        return text.compute(f"bitcast {vector_of(element, max(count, whole))} {value} to {self._words}")
