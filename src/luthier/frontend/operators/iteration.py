"""What Loop, Scan and the recurrent layers share: a step that is compiled once, or else unrolled."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from luthier.frontend.builder import ImportBuilder
from luthier.frontend.calls import NodeCall
from luthier.frontend.data_sizes import size_range
from luthier.frontend.lists.turns import appended, entering, leaving
from luthier.frontend.lists.values import ReadsEarlierTurns, is_tensor
from luthier.frontend.refusals import NotKnown, Refusal, Unbounded, Unbuildable, UndecidedShape, Unsupported
from luthier.frontend.sizes.counting import Count, counted_turns
from luthier.graph.builder import MOST_ELEMENTS, empty
from luthier.graph.control import Body, branch, loop
from luthier.graph.nodes import Value
from luthier.ir.extents import fewest, larger, most, sizes_in, smaller
from luthier.ir.types import BOOL, INT64

MOST_UNROLLED = 1024


@dataclass(frozen=True)
class Iteration:
    state: Sequence[Value]
    pieces: Sequence[Value]  # of one turn. After the last, those of all turns along a new first axis
    goes_on: Value | None = None  # None for always


# From the number of the turn and the state.
Step = Callable[[NodeCall, Value, Sequence[Value]], Iteration]


def pick(call: NodeCall, x: Value, number: Value, axis: int) -> Value:
    if number.constant is None:
        return call.apply("gather", x, number, axis=axis)
    one = call.slice(x, {axis: range(int(number.constant), int(number.constant) + 1)})
    return call.reshape(one, x.shape[:axis] + x.shape[axis + 1 :])


def backwards(call: NodeCall, x: Value, axis: int) -> Value:
    return call.part(x, {axis: (x.shape[axis] - 1, x.shape[axis], -1)})


def failing(call: NodeCall, condition: Value, models: Sequence[Value], part: str, cause: Unbuildable) -> list[Value]:
    """Return `fail` nodes shaped like `models`, for a branch or body that cannot be built. Running one ends the run."""
    message = f"its {part} cannot be built at these shapes, so a run that takes it fails: {cause.message}"
    return [
        call.apply("fail", condition, shape=model.shape, dtype=model.dtype.name, message=message) for model in models
    ]


def repeat(call: NodeCall, times: int, state: Sequence[Value], step: Step) -> Iteration:
    return iterate(call, call.constant(times, INT64), call.constant(True, BOOL), state, step)


def iterate(call: NodeCall, limit: Value, condition: Value, state: Sequence[Value], step: Step) -> Iteration:
    turns = None if limit.constant is None else max(0, int(limit.constant))
    turns = 0 if condition.constant is not None and not condition.constant else turns
    if turns == 1 and condition.constant is not None:
        return _unrolled(call, limit, condition, state, step)
    inner = replace(call, builder=ImportBuilder(call.builder))
    counter = inner.builder.input(call.name, (), INT64)
    table, outer = call.builder.table, set(call.builder.table.sizes)
    table.counters[counter] = 0, max(call.builder.bounds.of(limit)[1] - 1, 0)

    def written_out() -> Iteration:
        del table.sizes[len(outer) :]  # those of the body that is given up
        return _unrolled(call, limit, condition, state, step)

    try:
        given = [entering(inner, value) for value in state]
        turn = step(inner, counter, given)
        added = appended(inner, given, turn.state)
    except ReadsEarlierTurns:
        return written_out()
    except (NotKnown, UndecidedShape) as error:
        needs = error.inputs if isinstance(error, UndecidedShape) else inner.builder.inputs_behind(error.value)
        if needs:
            raise
        if isinstance(error, UndecidedShape) and error.unbounded and call.builder.numbers(limit) is None:
            error.inputs = tuple(value.name for value in call.builder.inputs_behind(limit))  # to write the loop out
            raise
        return written_out()
    except Unbuildable as error:
        if turns and len(table.sizes) > len(outer):  # each turn's own numbers may do where their ranges did not
            with suppress(Unbuildable, NotKnown):
                return written_out()
        if call.outputs > len(state):  # only the body could tell the shapes of its scan outputs
            raise
        if turns != 0 and not all(map(is_tensor, state)):  # or how long its lists get
            raise
        return Iteration(state if turns == 0 else _unless_entered(call, limit, condition, state, error), [])
    before, after = ([value for value in values if is_tensor(value)] for values in (state, turn.state))
    if [value.dtype for value in after] != [value.dtype for value in before]:
        raise ValueError("its body changes the types of the values that it carries")
    if turns == 0:
        shapes = [[x if sizes_in(x) <= outer else 0 for x in piece.shape] for piece in turn.pieces]
        stacks = zip(shapes, turn.pieces, strict=True)
        return Iteration(state, [empty(call.name, (0, *shape), piece.dtype) for shape, piece in stacks])
    pieces = [*turn.pieces, *added.values()]
    is_regular = [value.shape for value in after] == [value.shape for value in before]
    if not is_regular or any(sizes_in(piece.shape) - outer for piece in pieces):
        return written_out()
    goes_on = turn.goes_on or call.constant(True, BOOL)
    count = counted_turns(
        inner.builder, goes_on, counter, dict(zip(given, zip(state, turn.state, strict=True), strict=True))
    )
    if count and sizes_in(count.turns) <= outer:
        limit, condition, goes_on = _counted(call, limit, condition, goes_on, count)
    body = Body(inner.builder, [goes_on, *after, *pieces])
    if all(value.is_fixed for value in (limit, condition, *before, *body.captured)):
        with suppress(Refusal, NotKnown):
            return _unrolled(call, limit, condition, state, step)
    try:
        done = _compiled(call, limit, condition, before, body)
    except Unbounded:
        with suppress(Refusal, NotKnown):  # constants may yet decide the condition, turn by turn
            return written_out()
        raise
    lists = dict(zip(added, done.pieces[len(turn.pieces) :], strict=True))
    return Iteration(leaving(call, state, done.state, lists), done.pieces[: len(turn.pieces)])


def _counted(
    call: NodeCall, limit: Value, condition: Value, goes_on: Value, count: Count
) -> tuple[Value, Value, Value]:
    """Return a loop's limit, first condition and later condition, with what the count says moved into the limit."""
    turns, always = count.turns, call.constant(True, BOOL)
    if count.is_exact and (enters := call.builder.numbers(condition)) is not None:
        turns, condition = turns * enters.item(), always
    if (known := call.builder.numbers(limit)) is None:
        limit = call.apply("minimum", limit, call.constant(turns, INT64))
    else:
        limit = call.constant(turns if fewest(known.item()) >= most(turns) else smaller(known.item(), turns), INT64)
    return limit, condition, always if count.is_exact else goes_on


def _unless_entered(
    call: NodeCall, limit: Value, condition: Value, state: Sequence[Value], cause: Unbuildable
) -> list[Value]:
    """Return the state unchanged, for a loop whose body cannot be built. The run fails if the loop is entered."""
    enters = call.apply("and", condition, call.apply("less", call.constant(0, INT64), limit))
    if enters.constant is not None:
        raise cause
    inner = replace(call, builder=ImportBuilder(call.builder))
    entered = Body(inner.builder, failing(inner, enters, state, "body", cause))
    return branch(call.builder, call.name, enters, entered, Body(ImportBuilder(call.builder), state))


def _compiled(call: NodeCall, limit: Value, condition: Value, state: Sequence[Value], body: Body) -> Iteration:
    conditional = not all(flag.constant is not None and flag.constant for flag in (condition, body.results[0]))
    stacks, known, span = len(body.results) > 1 + len(state), call.builder.numbers(limit), None
    if known is not None and not conditional and call.builder.bounds.of(limit)[1] <= MOST_ELEMENTS:
        room = larger(known.item(), 0)
    elif stacks:
        name, highest = call.size_name("turns"), max(call.builder.bounds.of(limit)[1], 0)
        is_small = known is not None and highest <= MOST_ELEMENTS and name not in call.builder.table.dims
        if not (span := (0, int(highest)) if is_small else size_range(call, name, (0, highest))):
            raise Unbounded("scan outputs' length", condition if limit.is_fixed else limit, [name])
        room = int(min(highest, span[1] + 1))  # one turn too many ends the loop, and then the run
        if room < highest:
            limit = call.apply("minimum", limit, call.constant(room, INT64))
    else:
        room = 0
    if conditional:
        body.builder.inputs.insert(1, Value(call.name, (), BOOL))
    carried, body = ([condition, *state], body) if conditional else (state, replace(body, results=body.results[1:]))
    count, *results = loop(call.builder, call.name, limit, carried, body, conditional, room)
    stacked = results[len(carried) :]
    if span:
        turns = call.builder.size_from(count, name, *span, call.name, room)
        stacked = [call.part(stack, {0: (0, turns, 1)}) for stack in stacked]
    return Iteration(results[conditional : len(carried)], stacked)


def _unrolled(call: NodeCall, limit: Value, condition: Value, state: Sequence[Value], step: Step) -> Iteration:
    def known(value: Value) -> int:
        if (numbers := call.builder.numbers(value)) is None:
            cause = "its shapes change from turn to turn"
            if not all(map(is_tensor, state)):
                cause += ", or it does more to a sequence than append to it"
            raise NotKnown(f"{cause}, and data decides how many turns there are", value)
        return int(numbers.item())

    turns: list[Sequence[Value]] = []
    while len(turns) < known(limit) and known(condition):
        if len(turns) == MOST_UNROLLED:
            raise Unsupported(f"a loop of over {MOST_UNROLLED} turns whose shapes change from turn to turn")
        turn = step(call, call.constant(len(turns), INT64), state)
        state, condition = turn.state, turn.goes_on or condition
        turns.append([call.reshape(piece, (1, *piece.shape)) for piece in turn.pieces])
    if not turns and call.outputs > len(state):
        raise Unsupported("a scan output whose shape depends on a turn that never comes")
    return Iteration(state, [call.apply("concat", *pieces, axis=0) for pieces in zip(*turns, strict=True)])
