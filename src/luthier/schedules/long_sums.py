"""Cuts long sums of floats into blocks, in the loops of any schedule.

A running total rounds each term to its own last place, so its error grows with the count of terms. Here a block of
turns sums from zero while the total waits outside, and the loop over the blocks is cut again if it is long itself.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from luthier.ir.expressions import Binary, Const, Expr, IndexValue, MultiplyAdd, walk
from luthier.ir.fragments import MatrixAdd
from luthier.ir.index import Index, Var, least
from luthier.ir.loops import Assign, Block, DotAdd, For, Function, If, Register, Statement, parts_of, statements
from luthier.schedules.splitting import ceil_divide

# A sum's length counts a product as 1 and any other term as this many. Products fill the registers with totals, which
# must be spilled to wait, so those of ordinary layers (up to 512 channels of 3x3) are left whole.
_PLAIN_TERM = 20
LONGEST_SUM, _LONGEST_BLOCK = 5120, 1280


def block_long_sums(function: Function) -> Function:
    return replace(function, body=_blocked(function.body)[0])


def _addition(statement: Statement) -> tuple[tuple[Expr, ...], int] | None:
    """Return the term's factors and its weight in the sum's length, if the statement adds to a float register."""
    if not isinstance(statement, Assign) or not statement.register.dtype.is_float:
        return None
    total, value = statement.register, statement.value
    if isinstance(value, MultiplyAdd | DotAdd | MatrixAdd) and value.operands[2] is total:
        factors = value.operands[:2]
    elif isinstance(value, Binary) and value.operation == "add" and total in value.operands:
        term = value.operands[value.operands[0] is total]
        factors = term.operands if isinstance(term, Binary) and term.operation == "multiply" else (term,)
    else:
        return None
    return factors, 1 if len(set(factors)) == 2 else _PLAIN_TERM


def _otherwise_used(block: Block) -> set[Expr]:
    """Return everything that the block reads or assigns, except registers that it only adds to."""
    roots: list[Expr] = []
    for statement in statements(block):
        if addition := _addition(statement):
            roots += addition[0]
            continue
        values, indices = parts_of(statement)
        roots += (*values, *(IndexValue(index) for index in indices if index.reads_data))
        if isinstance(statement, Assign):
            roots.append(statement.register)
    return set(walk(*roots))


def _blocked(block: Block) -> tuple[Block, Counter[Register]]:
    """Return the block with its long sums cut, and the length of the sum that it adds to each register."""
    result: list[Statement] = []
    lengths: Counter[Register] = Counter()
    for statement in block:
        if isinstance(statement, For | If):
            body, inner = _blocked(statement.body)
            statement = replace(statement, body=body)
            if isinstance(statement, For):
                statement, inner = _blocked_loop(statement, inner)
            lengths.update(inner)
        elif isinstance(statement, Assign) and (addition := _addition(statement)):
            lengths[statement.register] += addition[1]
        result.append(statement)
    for statement in block:
        if isinstance(statement, Assign) and not _addition(statement):
            del lengths[statement.register]  # its sum starts here, so the loops outside do not lengthen it
    return tuple(result), lengths


def _blocked_loop(loop: For, each_turn: Counter[Register]) -> tuple[For, Counter[Register]]:
    count = loop.end - loop.begin
    lengths = Counter({total: length * count.range[1] for total, length in each_turn.items()})
    totals = [total for total, length in lengths.items() if length > LONGEST_SUM]
    if totals:
        used = _otherwise_used((loop,))
        totals = [total for total in totals if total not in used]
    if not totals or count.high < 2 or count.reads_data:
        return loop, lengths
    turns = max(1, _LONGEST_BLOCK // max(each_turn[total] for total in totals))
    loop = _cut(loop, turns, totals) if turns > 1 else replace(loop, body=_apart(loop.body, totals))
    while (blocks := (loop.end - loop.begin).high) * _PLAIN_TERM > LONGEST_SUM:
        loop = _cut(loop, _LONGEST_BLOCK // _PLAIN_TERM, totals)
    # Any loop outside sets these totals apart in turn, if it adds enough of their blocks.
    return loop, Counter({**lengths, **dict.fromkeys(totals, blocks * _PLAIN_TERM)})


def _cut(loop: For, turns: int, totals: Sequence[Register]) -> For:
    """Split the loop into an outer loop over blocks of `turns` iterations."""
    count = loop.end - loop.begin
    number = Var("summed_block", ceil_divide(count.high, turns))
    begin = loop.begin + number.index * turns
    inner = replace(loop, begin=begin, end=least(begin + turns, loop.end))
    return For(number, Index.of(0), (count + turns - 1) // turns, _apart((inner,), totals))


def _apart(block: Block, totals: Sequence[Register]) -> Block:
    """Wrap the block so that it sums from zero, and adds the earlier totals afterwards."""
    waiting = {total: Register("waiting", total.dtype, total.lanes, False) for total in totals}
    return (
        *(Assign(earlier, total) for total, earlier in waiting.items()),
        *(Assign(total, Const(0, total.dtype)) for total in totals),
        *block,
        *(Assign(total, earlier + total) for total, earlier in waiting.items()),
    )
