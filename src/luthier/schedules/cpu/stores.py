"""Shortens runs of stores, such as a tile's epilogue, for NEON.

A load or a store there takes a slot of its own, and after a short sum the epilogue can cost more than the products.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from luthier.ir.elementary.rare import Rarely
from luthier.ir.expressions import Binary, Cast, Const, Expr, Guarded, MultiplyAdd, Unary, variables_of, walk
from luthier.ir.index import lane
from luthier.ir.loops import Assign, Block, Buffer, For, Function, If, Load, Register, Shuffle, Statement, Store
from luthier.ir.types import FLOAT16
from luthier.schedules.cpu.half_stores import in_halves
from luthier.target.hardware import Target

_Run = list[Store | Assign]


def shorten_stores(function: Function, target: Target, constants: Collection[Buffer]) -> Function:
    """Return the function with float16 clamps, whole vectors of bytes, and repeated constants held in registers."""

    def shortened(block: Block, loop: For | None, before: list[Statement]) -> Block:
        result: list[Statement] = []
        for is_straight, group in groupby(block, _is_straight):
            statements = list(group)
            run = [statement for statement in statements if isinstance(statement, Store | Assign)]
            if is_straight and any(isinstance(statement, Store) for statement in run):
                if target.half == "f16":
                    run = [_halved(statement, constants) for statement in run]
                # Other loops may need all the registers for their sums.
                around = loop if len(run) == len(block) or function.places_loads else None
                sharing = _Sharing(constants, target.registers // 4, around)
                result += sharing.apply(_joined(run, target.vector_bytes), before)
                continue
            for statement in statements:
                if isinstance(statement, For | If):
                    inner = statement if isinstance(statement, For) and _always_runs(statement) else None
                    statement = replace(statement, body=shortened(statement.body, inner, result))
                result.append(statement)
        return tuple(result)

    return replace(function, body=shortened(function.body, None, []))


def _always_runs(loop: For) -> bool:
    return loop.mask is None and (loop.end - loop.begin).low > 0


def _is_straight(statement: Statement) -> bool:
    return isinstance(statement, Store) or (isinstance(statement, Assign) and not statement.register.mutable)


def _halved(statement: Store | Assign, constants: Collection[Buffer]) -> Store | Assign:
    is_half = isinstance(statement, Store) and statement.buffer.dtype == FLOAT16
    return replace(statement, value=in_halves(statement.value, constants)) if is_half else statement


def _joined(run: _Run, most: int) -> _Run:
    """Join stores of rounded bytes that lie side by side, two equal ones at a time, into vectors of up to `most`."""
    result: _Run = []
    for statement in run:
        result.append(statement)
        while len(result) > 1 and (both := _join(result[-2], result[-1], most)):
            result[-2:] = [both]
    return result


def _join(first: Store | Assign, second: Store | Assign, most: int) -> Store | None:
    if not (isinstance(first, Store) and isinstance(second, Store) and _rounds_to_bytes(first)):
        return None
    start, lanes = first.offset.run_start, first.offset.lanes
    if start is None or second.buffer is not first.buffer or second.offset != first.offset + lanes:
        return None
    reads_result = any(isinstance(part, Load) and part.buffer is first.buffer for part in walk(second.value))
    if lanes not in (most // 4, most // 2) or reads_result or not _rounds_to_bytes(second):
        return None
    return Store(first.buffer, start + lane(2 * lanes), _side_by_side(first.value, second.value))


def _rounds_to_bytes(store: Store) -> bool:
    match store.value:
        case Cast(operands=(Unary(operation="round"),)):
            return store.buffer.dtype.bytes == 1 and store.value.lanes == store.offset.lanes
    return False


def _side_by_side(first: Expr, second: Expr) -> Expr:
    """Return one vector with the lanes of both. The steps that they end with alike are done after the join."""
    if isinstance(first, Cast | Unary | Binary) and _step(first) == _step(second):
        bounds = zip(first.operands[1:], second.operands[1:], strict=True)
        if all(isinstance(ours, Const) and _step(ours) == _step(theirs) for ours, theirs in bounds):
            return first.rebuild([_side_by_side(first.operands[0], second.operands[0]), *first.operands[1:]], ())
    return Shuffle(first, second, [(side, number) for side in (0, 1) for number in range(first.lanes)])


def _step(value: Expr) -> Hashable:
    """Return what tells an operation or a constant from others, whatever its operands' values are."""
    detail = repr(value.value) if isinstance(value, Const) else getattr(value, "operation", None)
    return type(value).__name__, detail, value.dtype, tuple(operand.dtype for operand in value.operands)


class _Sharing:
    """Computes once what a run works out from constants several times. LLVM cannot, as a store might change them."""

    def __init__(self, constants: Collection[Buffer], most: int, loop: For | None) -> None:
        self._constants, self._most, self._loop = constants, most, loop
        self._keys: dict[Expr, Hashable | None] = {}

    def _key(self, value: Expr) -> Hashable | None:
        """Return what is equal for equal values, or None unless the value comes from constants alone."""
        if value not in self._keys:
            key: Hashable | None = None
            if isinstance(value, Load) and value.buffer in self._constants and not value.indices[0].reads_data:
                key = value.buffer, value.indices[0]
            elif isinstance(value, Const | Cast | Unary | Binary):
                parts = tuple(map(self._key, value.operands))
                key = None if None in parts else (_step(value), parts)
            self._keys[value] = key
        return self._keys[value]

    def _candidates(self, value: Expr, seen: set[Expr]) -> Iterator[Expr]:
        if value in seen or isinstance(value, Const | Guarded | Rarely):
            return
        seen.add(value)
        if self._key(value) is not None:
            yield value
            return
        # A multiply-add overwrites its addend, so holding that would only turn a load into a copy.
        is_loaded = isinstance(value, MultiplyAdd) and isinstance(value.operands[2], Load)
        for operand in value.operands[:2] if is_loaded else value.operands:
            yield from self._candidates(operand, seen)

    def _is_invariant(self, value: Expr) -> bool:
        return self._loop is not None and self._loop.variable not in variables_of(value)

    def apply(self, run: _Run, before_loop: list[Statement]) -> Sequence[Statement]:
        """Return the run with the commonest values in registers. Those that its loop never changes go before that."""
        found = [list(self._candidates(statement.value, set())) for statement in run]
        uses = Counter[Hashable]()
        for value in (value for values in found for value in values):
            uses[self._key(value)] += 1 + self._is_invariant(value)
        chosen = {key for key, count in uses.most_common(self._most) if count > 1}
        held: dict[Hashable, Register] = {}
        result: list[Statement] = []
        for statement, values in zip(run, found, strict=True):
            changed: dict[Expr, Expr] = {}
            for value in (value for value in values if self._key(value) in chosen):
                if (key := self._key(value)) not in held:
                    held[key] = Register(f"shared{len(held)}", value.dtype, value.lanes, mutable=False)
                    (before_loop if self._is_invariant(value) else result).append(Assign(held[key], value))
                changed[value] = held[key]
            result.append(replace(statement, value=_with(statement.value, changed)) if changed else statement)
        return result


def _with(value: Expr, changed: dict[Expr, Expr]) -> Expr:
    if value not in changed:
        operands = tuple(_with(operand, changed) for operand in value.operands)
        changed[value] = value if operands == value.operands else value.rebuild(operands, value.indices)
    return changed[value]
