"""Lays buffers out in one arena. Those that are never needed at the same time share memory."""

from collections.abc import Sequence
from dataclasses import dataclass

_ALIGNMENT = 64


@dataclass(frozen=True)
class Lifetime:
    size: int
    first: int  # the steps that use the buffer, both included
    last: int


def plan_arena(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Each buffer's offset, and the arena's size. The largest go first, each into the lowest gap that holds it."""
    offsets = [0] * len(lifetimes)
    placed: list[tuple[int, int, Lifetime]] = []
    for number in sorted(range(len(lifetimes)), key=lambda number: -lifetimes[number].size):
        buffer = lifetimes[number]
        size = -(-buffer.size // _ALIGNMENT) * _ALIGNMENT
        rivals = [
            (start, end) for start, end, other in placed if other.first <= buffer.last and buffer.first <= other.last
        ]
        offset = 0
        for start, end in sorted(rivals):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[number] = offset
        placed.append((offset, offset + size, buffer))
    return offsets, max((end for _, end, _ in placed), default=0)
