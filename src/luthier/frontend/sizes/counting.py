"""Counts a loop's turns from its condition, where that compares a counter with a constant or a size."""

from collections.abc import Mapping
from dataclasses import dataclass

from luthier.frontend.sizes.bounds import holds, is_integer_cast
from luthier.frontend.sizes.sizing import SizingBuilder
from luthier.graph.nodes import Value
from luthier.ir.extents import fewest, larger, most, smaller, varies
from luthier.ir.types import DType


@dataclass(frozen=True)
class Count:
    turns: int  # the most that a loop takes once it is entered
    is_exact: bool  # if not, data can end it sooner


@dataclass(frozen=True)
class _Line:
    """A whole number that is `first + stride * turn`."""

    first: int
    stride: int = 0


def counted_turns(
    body: SizingBuilder, goes_on: Value, counter: Value, carried: Mapping[Value, tuple[Value, Value]]
) -> Count | None:
    """`carried` has, for each input of the body, its value before the loop and its value after a turn."""
    node = body.producers.get(goes_on)
    if node and node.operator in ("reshape", "copy"):
        return counted_turns(body, node.inputs[0], counter, carried)
    if node and node.operator == "and":
        open_sides = [x for x in node.inputs if x.constant is None or not x.constant.all()]
        counts = [counted_turns(body, side, counter, carried) for side in open_sides]
        if not (found := [count for count in counts if count]):
            return None
        is_exact = len(found) == len(counts) and all(count.is_exact for count in found)
        return Count(smaller(found[0].turns, found[-1].turns), is_exact)
    if is_negated := bool(node and node.operator == "not"):
        node = node and body.producers.get(node.inputs[0])
    if not node or node.operator not in ("less", "less_or_equal", "equal"):
        return None
    lines = _Lines(body, counter, carried)
    low, high = (lines.of(x) for x in (node.inputs[::-1] if is_negated else node.inputs))
    if low is None or high is None:
        return None
    gap, closing = high.first - low.first, low.stride - high.stride  # it goes on while the gap is positive
    if node.operator == "equal":
        gap, closing = (gap, closing) if closing > 0 else (-gap, -closing)
        if not is_negated or not closing or fewest(gap) < 0 or gap % closing != 0:
            return None
    elif (node.operator == "less") == is_negated:
        gap += 1
    if closing <= 0:
        return None
    last = larger((gap + closing - 1) // closing, 0)
    return Count(last + 1, True) if lines.are_exact_until(last) else None


class _Lines:
    """Follows the scalars of a loop's body that change by a constant in each turn."""

    def __init__(self, body: SizingBuilder, counter: Value, carried: Mapping[Value, tuple[Value, Value]]) -> None:
        self._body, self._counter, self._carried = body, counter, carried
        self._seen: list[tuple[DType, _Line]] = []

    def of(self, value: Value) -> _Line | None:
        path = self._path(value)
        source, offset = path[-1]
        if (line := self._source(source)) is None:
            return None
        self._seen += [(x.dtype, _Line(line.first + offset - added, line.stride)) for x, added in path]
        return _Line(line.first + offset, line.stride)

    def are_exact_until(self, last: int) -> bool:
        """Whether no number that was followed wraps around or is rounded, up to this turn."""
        ends = [(dtype, line.first + line.stride * turn) for dtype, line in self._seen for turn in (0, last)]
        return all(holds(dtype, fewest(end), most(end)) for dtype, end in ends)

    def _source(self, value: Value) -> _Line | None:
        if value is self._counter:
            return _Line(0, 1)
        before, after = self._carried.get(value, (value, value))
        first, path = self._number(before), self._path(after)
        if first is None or path[-1][0] is not value or varies(stride := path[-1][1]):
            return None
        self._seen += [(x.dtype, _Line(first + stride - added, stride)) for x, added in path]
        return _Line(first, stride)

    def _path(self, value: Value) -> list[tuple[Value, int]]:
        """Return the values that this one is computed from by adding constants, each with what is added to it."""
        path = [(value, 0)]
        while (node := self._body.producers.get(value)) and self._number(value) is None:
            numbers, added = [self._number(x) for x in node.inputs], path[-1][1]
            if node.operator in ("reshape", "copy") or is_integer_cast(node):
                value = node.inputs[0]
            elif node.operator in ("add", "subtract") and numbers[1] is not None:
                value, added = node.inputs[0], added + (numbers[1] if node.operator == "add" else -numbers[1])
            elif node.operator == "add" and numbers[0] is not None:
                value, added = node.inputs[1], added + numbers[0]
            else:
                break
            path.append((value, added))
        return path

    def _number(self, value: Value) -> int | None:
        if value.size != 1 or (numbers := self._body.numbers(value)) is None:
            return None
        number = numbers.item()
        return number if varies(number) else int(number) if number % 1 == 0 else None
