"""Tiles of an extent that varies, at every size."""

import pytest

from luthier.ir.builder import Builder
from luthier.ir.extents import at_sizes, extent_of, smaller
from luthier.ir.index import Index, Size
from luthier.ir.loops import Buffer, For, If
from luthier.ir.types import FLOAT32
from luthier.schedules.splitting import even_tiles

MARKS = Buffer("marks", FLOAT32, 1, "scratch")
SIZE, NARROW = Size(0, "n", 0, 33), Size(0, "n", 3, 9)
N, M = extent_of(SIZE), extent_of(NARROW)
EXTENTS = N, N + 2, 4 * N, 6 * N + 1, 49 * M, (N + 1) // 2, 33 - N, smaller(N, 5), M, M * M


def marks_of(block, sizes, positions):
    """Run the loops, and yield the offset of each prefetch."""

    def value(index):
        return int(index.substitute(positions).at(sizes))

    for statement in block:
        if isinstance(statement, For):
            for step in range(value(statement.begin), value(statement.end)):
                assert 0 <= step <= statement.variable.bound(True).at(sizes)
                yield from marks_of(statement.body, sizes, positions | {statement.variable: Index.of(step)})
        elif not isinstance(statement, If):
            yield value(statement.offset)
        elif all(value(condition) >= 0 for condition in statement.conditions):
            yield from marks_of(statement.body, sizes, positions)


@pytest.mark.parametrize("most", [1, 2, 6, 7, 8, 12, 14, 28])
def test_tiles_cover_each_row_once_however_they_are_shared_out(most):
    for extent in EXTENTS:
        builder, middle = Builder("tiles", 1), (extent + most - 1) // most * 2 // 3
        for begin, end in ((0, middle), (middle, None)):
            for number, start, rows in even_tiles(builder, extent, most, begin, end):
                for index in (number, start, start + rows):
                    builder.prefetch(MARKS, index)
        body, (size,) = builder.finish().body, extent.index.sizes
        for sizes in ({size: number} for number in range(size.low, size.high + 1)):
            marks, length = list(marks_of(body, sizes, {})), at_sizes(extent, sizes)
            assert marks[::3] == list(range(-(-length // most))), (extent, sizes)
            assert [*marks[1::3], length] == [0, *marks[2::3]], (extent, sizes)
