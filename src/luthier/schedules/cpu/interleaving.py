"""Computes several long expressions side by side.

A polynomial is one chain of dependent instructions. Written one after another, a few such chains fill the processor's
queue of waiting instructions, and leave its multipliers idle.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import zip_longest

from luthier.ir.builder import Builder
from luthier.ir.elementary import expand_elementary, has_expansion
from luthier.ir.elementary.rare import Rarely
from luthier.ir.expressions import Binary, Expr, Guarded, MultiplyAdd, Unary, walk
from luthier.ir.index import Index
from luthier.ir.loops import Load, Statement, Store
from luthier.schedules.splitting import divisors

_MOST_CHAINS = 8
_MOST_NEON_LANES = 12  # of all the chains together. NEON takes no operand from memory, so coefficients need registers


def interleaved_loop(
    builder: Builder, name: str, count: int, body: Callable[[Index], None], is_neon: bool = False
) -> None:
    """Emit a loop around `body`. If that only stores polynomials, a few turns go together, a step of each at a time."""
    with builder.captured() as sample:
        body(Index.of(0))
    if not _are_chains(sample):
        with builder.loop(name, count) as turn:
            body(turn)
        return
    lanes = max(4, *(store.offset.lanes for store in sample if isinstance(store, Store)))
    most = max(_MOST_NEON_LANES // lanes, 1) if is_neon else _MOST_CHAINS
    together = max(turns for turns in divisors(count) if turns == 1 or turns * len(sample) <= most)
    with builder.loop(name, count // together) as group:
        with builder.captured() as block:
            for number in range(together):
                body(group * together + number)
        if not _are_chains(block):  # only some turns have branches
            builder.extend(block)
            return
        stores = [store for store in block if isinstance(store, Store)]
        for first in range(0, len(stores), most):
            _interleave(builder, stores[first : first + most], is_neon)


def _interleave(builder: Builder, stores: Sequence[Store], holds_shared: bool) -> None:
    """With `holds_shared`, a value that is used twice stays in a register, and is not computed again after a store."""
    uses = Counter(operand for part in walk(*(store.value for store in stores)) for operand in part.operands)
    shared, done = {value for value, count in uses.items() if count > 1 and holds_shared}, dict[Expr, Expr]()
    for _ in zip_longest(*(_steps(builder, store.value, done, shared) for store in stores)):
        pass
    for store in stores:
        builder.store(store.buffer, store.offset, done[store.value])


def _are_chains(block: Sequence[Statement]) -> bool:
    """Whether the block is stores of polynomials, none of which reads what another may write."""
    stores = [store for store in block if isinstance(store, Store)]
    parts, written = list(walk(*(store.value for store in stores))), {store.buffer for store in stores}
    is_dependent = any(isinstance(part, Load) and part.buffer in written for part in parts)
    return len(stores) == len(block) and not is_dependent and any(map(_is_step, parts))


def _is_step(value: Expr) -> bool:
    return isinstance(value, MultiplyAdd) or (isinstance(value, Unary | Binary) and has_expansion(value))


def _steps(builder: Builder, value: Expr, done: dict[Expr, Expr], shared: Collection[Expr]) -> Iterator[None]:
    """Put what is left of the value in `done`, and pause after each multiply-add.

    Clamps and conversions stay whole, since the emitter has short forms for them.
    """
    if value in done:
        return
    if isinstance(value, Guarded) or not value.operands:
        done[value] = value
        return
    for number, operand in enumerate(value.operands):
        if not (isinstance(value, Rarely) and number == 1):
            yield from _steps(builder, operand, done, shared)
        if _is_step(value) or (operand in shared and operand in done):
            done[operand] = builder.let(done[operand])
    operands = [done.get(operand, operand) for operand in value.operands]
    if isinstance(value, Unary | Binary) and has_expansion(value):
        expansion = expand_elementary(value.operation, *operands)
        yield from _steps(builder, expansion, done, shared)
        done[value] = done[expansion]
    elif isinstance(value, MultiplyAdd):
        done[value] = builder.let(MultiplyAdd(*operands))
        yield
    else:
        done[value] = value.rebuild(operands, value.indices)
