"""Matrix instructions' fragments, against the layouts in Arm's and NVIDIA's manuals."""

import pickle

import pytest

from luthier.errors import LuthierError
from luthier.ir.builder import Builder
from luthier.ir.expressions import Const
from luthier.ir.fragments import INSTRUCTIONS, MMA_F16, MMA_S8, SMMLA, MatrixAdd
from luthier.ir.index import Index
from luthier.ir.loops import Buffer, Load, Pick
from luthier.ir.printer import format_function
from luthier.ir.types import UINT32
from luthier.ir.verifier import verify_function


def terms_of(fragment, thread):
    """Return (row or column, position in the sum) for each element that a thread holds, in order."""
    buffer = Buffer("matrix", SMMLA.element, 1 << 16)
    (offset,) = fragment.load_terms(lambda line, term: Load(buffer, line * 256 + term), thread).operands[0].indices
    return [divmod(offset.substitute({offset.lane: Index.of(slot)}).constant, 256) for slot in range(offset.lanes)]


def places_of(fragment, thread):
    return [(first.constant, second.constant) for first, second in fragment.places(thread)]


@pytest.mark.parametrize("instruction", INSTRUCTIONS.values(), ids=str)
def test_fragments_hold_each_place_once(instruction):
    rows, columns, depth = instruction.rows, instruction.columns, instruction.depth
    shapes = {instruction.left: (rows, depth), instruction.right: (columns, depth), instruction.totals: (rows, columns)}
    for fragment, (down, across) in shapes.items():
        held = sorted(place for thread in range(instruction.threads) for place in places_of(fragment, thread))
        assert held == [divmod(number, across) for number in range(down * across)]
    assert pickle.loads(pickle.dumps(instruction)) == instruction


def test_a_warps_fragments_are_those_of_ptx():
    for thread in range(32):
        group, member = divmod(thread, 4)
        assert terms_of(MMA_F16.left, thread) == [
            (group + 8 * (i in (2, 3, 6, 7)), member * 2 + (i & 1) + 8 * (i >= 4)) for i in range(8)
        ]
        assert terms_of(MMA_F16.right, thread) == [(group, member * 2 + (i & 1) + 8 * (i >= 2)) for i in range(4)]
        assert terms_of(MMA_S8.left, thread) == [
            (group + 8 * (4 <= i < 8 or i >= 12), member * 4 + (i & 3) + 16 * (i >= 8)) for i in range(16)
        ]
        assert terms_of(MMA_S8.right, thread) == [(group, member * 4 + (i & 3) + 16 * (i >= 4)) for i in range(8)]
        assert places_of(MMA_S8.totals, thread) == [(group + 8 * (i >= 2), member * 2 + (i & 1)) for i in range(4)]


def product(instruction, threads, taking_part=1024, swapped=False):
    builder, words = Builder("product", 1, threads=threads), Buffer("words", UINT32, 128)
    out, thread = Buffer("out", instruction.total, 128), builder.thread % instruction.threads
    sides = [
        side.load(lambda line, word: Load(words, line * 8 + word), thread)
        for side in (instruction.left, instruction.right)
    ]
    total = builder.variable(Const(0, instruction.total), instruction.totals.lanes)
    with builder.when(taking_part - 1 - builder.thread):
        builder.assign(total, MatrixAdd(instruction, *sides[:: -1 if swapped else 1], total))
    for number, (row, column) in enumerate(instruction.totals.places(thread)):
        builder.store(out, row * 8 + column, Pick(total, number))
    return builder.finish()


def test_a_product_is_verified_and_printed():
    function = product(MMA_F16, 64)
    verify_function(function)
    assert function.is_cooperative
    assert "matrixadd<m16n8k16>(" in format_function(function)


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [((48,), "a multiple of 32 threads"), ((32, 16), "every thread"), ((32, 32, True), "takes 4 uint32, not 2")],
)
def test_a_malformed_product_is_refused(arguments, fault):
    with pytest.raises(LuthierError, match=fault):
        verify_function(product(MMA_S8, *arguments))
