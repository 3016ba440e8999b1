"""Small programs that between them use every construct of both IRs."""

from luthier.ir import expressions as ex
from luthier.ir.builder import Builder
from luthier.ir.index import greatest, lane, least, within
from luthier.ir.loops import Across, Buffer, Load, Narrow
from luthier.ir.tensors import compute, placeholder, reduce
from luthier.ir.types import FLOAT32, INT32


def padded_convolution():
    x, w = placeholder("x", (2, 7), FLOAT32), placeholder("w", (3, 2, 3), FLOAT32)

    def term(at, over):
        column = 2 * at[1] + over[1] - 1
        return ex.guarded(within(column, 0, 7), x[over[0], column], 0.0) * w[at[0], *over]

    total = reduce("total", "add", (3, 4), (2, 3), term)

    def swish(at):
        value = total[at[0] // 4, at[0] % 4]
        return value / (1.0 + ex.Unary("exp", -value))

    return compute("y", (12,), swish), x, w


def gather():
    table, rows = placeholder("input.1", (5, 3), FLOAT32), placeholder("input.1", (4,), INT32)

    def element(at):
        row = rows[at[0]]
        wrapped = ex.data_index(ex.Select(row < 0, row + 5, row), 5, "no such row")
        return table[wrapped, greatest(at[1] - 1, 0)] - (ex.Cast(ex.IndexValue(at[1]), FLOAT32) - 0.5)

    return compute("picked\n\x1b[0m", (4, 3), element), table, rows


def row_norms():
    """Squares of the ten elements in each of three rows, summed four at a time, with a masked tail."""
    x, y = Buffer("x", FLOAT32, 30), Buffer("y", FLOAT32, 3)
    builder = Builder("row_norms", 3)
    (row,) = builder.item
    total = builder.variable(ex.Const(0.0, FLOAT32), 4)
    with builder.loop("step", 3) as step:
        builder.prefetch(x, 10 * row + 4 * step + 64)
        column = 4 * step + lane(4)
        value = ex.guarded([9 - column], Load(x, 10 * row + column), 0.0)
        builder.assign(total, ex.MultiplyAdd(value, value, total))
    builder.store(y, row, ex.Unary("sqrt", Across("add", total)))
    return builder.finish(), x, y


def reversed_tiles():
    """Reverses each tile of four among ten elements, through scratch, and keeps the bits of each full tile's head."""
    x, y, heads = Buffer("x", FLOAT32, 10), Buffer("y", FLOAT32, 10), Buffer("heads", INT32, 4)
    tile = Buffer("tile", FLOAT32, 4, "scratch")
    builder = Builder("reversed_tiles", 3)
    start = 4 * builder.item[0]
    count = least(4, 10 - start)
    with builder.loop("i", count) as i:
        builder.store(tile, i, Load(x, start + i))
    with builder.loop("i", count) as i:
        builder.store(y, start + i, Load(tile, count - 1 - i))
    with builder.when(6 - start):
        whole = builder.let(Load(tile, lane(4)))
        builder.store(heads, 2 * builder.item[0] + lane(2), ex.Reinterpret(Narrow(whole, 2), INT32))
    return builder.finish(), x, y, heads
