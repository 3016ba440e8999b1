"""Threefry-2x32 with 20 rounds, the counter-based generator of Salmon et al. (2011).

It needs only sums, rotations and exclusive ors of 32 bits, which every target has for vectors.
"""

from luthier.ir.expressions import Binary, Expr

Words = tuple[Expr, Expr]  # of uint32

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def shifted_right(word: Expr, count: int) -> Expr:
    return Binary("shift_right", word, word.like(count))


def _rotated(word: Expr, count: int) -> Expr:
    return Binary("or", Binary("shift_left", word, word.like(count)), shifted_right(word, 32 - count))


def threefry(key: Words, counter: Words) -> Words:
    keys = (*key, Binary("xor", Binary("xor", *key), key[0].like(_PARITY)))
    first, second = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(1, 6):
        for count in _ROTATIONS[(group - 1) % 2]:
            first = first + second
            second = Binary("xor", _rotated(second, count), first)
        first, second = first + keys[group % 3], second + (keys[(group + 1) % 3] + group)
    return first, second
