"""Loops. An innermost one steps its pointers itself, because LLVM takes half of a build's time to work that out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from luthier.codegen.llvm_text import Text

_MOST_WEIGHT = 1 << 20  # of a branch
# More pointers than this with one stride share an index, which is one addition for all of them.
_MOST_STEPPED = 2


@dataclass
class LoopVariable:
    name: str
    depth: int
    is_innermost: bool = False
    is_read: bool = False
    # The name of each pointer that moves evenly with an innermost loop, by its element, its base and its stride.
    walkers: dict[tuple[str, str, int], str] = field(default_factory=dict)


class CountedLoop:
    def __init__(self, text: Text, begin: str, end: str, is_innermost: bool) -> None:
        self._text, self._begin, self._end = text, begin, end
        self.before, self.head, self.latch, self.after, self._following = (text.name() for _ in range(5))
        self.counter = LoopVariable(text.name(), text.depth, is_innermost)
        self.phis: list[str] = []
        self.derived: list[str] = []  # pointers from a shared index, which must follow every phi

    def previous(self, first: str) -> LoopVariable:
        """Return a counter that holds the previous iteration's plus one, or `first` in the first iteration."""
        name, self.counter.is_read = self._text.name(), True
        self._phi(name, self._text.index, first, self._following)
        return LoopVariable(name, self.counter.depth)

    def step(self) -> str:
        """Advance the counter and the pointers, and return the condition for another iteration."""
        text, integer, outside = self._text, self._text.index, self.counter.depth - 1
        strides: dict[tuple[str, int], dict[str, str]] = {}
        for (element, base, stride), name in self.counter.walkers.items():
            strides.setdefault((element, stride), {})[name] = base
        ends = []
        for (element, stride), bases in strides.items():
            first, last = (text.once(f"mul {integer} {bound}, {stride}", outside) for bound in (self._begin, self._end))
            advance = f"getelementptr {element}, ptr {{}}, {integer} {{}}".format
            if len(bases) > _MOST_STEPPED:
                index = text.name()
                moved = text.compute(f"add {integer} {index}, {stride}")
                self._phi(index, integer, first, moved)
                self.derived += [f"{name} = {advance(base, index)}" for name, base in bases.items()]
                ends.append(f"{integer} {moved}, {last}")
                continue
            for name, base in bases.items():
                start, stop = (text.once(advance(base, offset), outside) for offset in (first, last))
                moved = text.compute(advance(name, stride))
                self._phi(name, "ptr", start, moved)
                ends.append(f"ptr {moved}, {stop}")
        if self.counter.is_read or not ends:
            text.line(f"{self._following} = add nuw nsw {integer} {self.counter.name}, 1")
            self._phi(self.counter.name, integer, self._begin, self._following)
            ends.insert(0, f"{integer} {self._following}, {self._end}")
        return text.compute(f"icmp ne {ends[0]}")

    def _phi(self, name: str, kind: str, first: str, following: str) -> None:
        self.phis.append(f"{name} = phi {kind} [{first}, {self.before}], [{following}, {self.latch}]")


@contextmanager
def bit_loop(text: Text, mask: str) -> Iterator[LoopVariable]:
    """Emit a loop over the numbers of an i64's set bits, from the lowest."""
    with text.scope():
        before, head, latch, after, left, rest = (text.name() for _ in range(6))
        text.label(before)
        text.line(f"br i1 {text.compute(f'icmp ne i64 {mask}, 0')}, label {head}, label {after}", f"{head[1:]}:")
        text.line(f"{left} = phi i64 [{mask}, {before}], [{rest}, {latch}]")
        number = text.call("i64", "llvm.cttz.i64", ("i64", left), ("i1", "true"))
        yield LoopVariable(text.as_index(number), text.depth)
        text.label(latch)
        text.line(f"{rest} = and i64 {left}, {text.compute(f'add i64 {left}, -1')}")
        _branch_back(text, text.compute(f"icmp ne i64 {rest}, 0"), head, after, (0, 64))


@contextmanager
def counted_loop(text: Text, begin: str, end: str, trips: tuple[int, int], is_innermost: bool) -> Iterator[CountedLoop]:
    """Emit a loop from `begin` up to `end` around the block. `trips` is the fewest and the most iterations."""
    with text.scope():
        loop = CountedLoop(text, begin, end, is_innermost)
        text.label(loop.before)
        if trips[0] <= 0:
            runs = text.compute(f"icmp slt {text.index} {begin}, {end}")
            text.line(f"br i1 {runs}, label {loop.head}, label {loop.after}")
        else:
            text.line(f"br label {loop.head}")
        text.line(f"{loop.head[1:]}:")
        lines = text.scopes[-1].lines
        top = len(lines)
        yield loop
        text.label(loop.latch)
        goes_on = loop.step()
        lines[top:top] = loop.phis + loop.derived
        _branch_back(text, goes_on, loop.head, loop.after, trips)


def _branch_back(text: Text, goes_on: str, head: str, after: str, trips: tuple[int, int]) -> None:
    # Left to guess, LLVM takes the deepest nest for the hottest, and may spill a tile's sums in its favour.
    again = min(_MOST_WEIGHT, max(1, (max(trips[0], 0) + trips[1]) // 2 - 1))
    weights = f'!prof !{{!"branch_weights", i32 {again}, i32 1}}'
    text.line(f"br i1 {goes_on}, label {head}, label {after}, {weights}", f"{after[1:]}:")
