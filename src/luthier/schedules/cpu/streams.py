"""Reading weights from memory at full speed, for products with few rows.

One core's bandwidth is limited by the misses that it has under way, and its prefetcher follows each page apart. So
weights lie in strips of one vector of columns, and a wide tile reads several strips side by side.
"""

from dataclasses import dataclass

from luthier.ir.builder import Builder
from luthier.ir.extents import larger, smaller
from luthier.ir.index import Index, greatest, least
from luthier.ir.loops import Buffer
from luthier.schedules.estimate import LINE_BYTES
from luthier.schedules.splitting import ceil_divide

AHEAD_BYTES = 1024  # in each strip
_ENOUGH = 6  # streams


def mean_slowdown(strips: int, together: int) -> float:
    """Return the time to read the strips so many at a time, over the least time. One stream takes 1.4."""
    rest = strips % together
    panels = ((strips - rest, together), (rest, max(rest, 1)))
    return sum(count * (0.72 + 0.68 / min(streams, _ENOUGH) ** 0.5) for count, streams in panels) / strips


@dataclass(frozen=True)
class Progress:
    """Where a product is within a panel. Each part of the depth is read by `turns` tiles, one after the other."""

    part: Index
    turn: Index
    turns: int
    iteration: Index


@dataclass(frozen=True)
class Streams:
    """The strips of one panel. Sizes are in elements."""

    buffer: Buffer
    start: Index
    strips: int
    stride: int  # from strip to strip, and so on into the next panel
    length: int
    parts: int = 1

    def prefetch(self, builder: Builder, at: Progress, size: int, ahead: int) -> None:
        """Prefetch for an iteration that reads `size` elements of each strip.

        A tile that is alone keeps `ahead` iterations in front of itself. Several share the fetching of the next part,
        so that memory is busy during them all.
        """
        part = self.length // self.parts
        is_alone = larger(2 - at.turns, 0)
        first = at.part * part + part + at.turn * ceil_divide(part, at.turns) + (ahead * size - part) * is_alone
        place = first + at.iteration * ceil_divide(size, at.turns)
        is_past = least(greatest(place - self.length + 1, 0), 1)
        place += self.start + is_past * (self.strips * self.stride - self.length)
        for offset in range(0, size, LINE_BYTES // self.buffer.dtype.bytes):
            for strip in range(self.strips):
                builder.prefetch(self.buffer, place + strip * self.stride + offset, level=1)


def prefetch_share(
    builder: Builder, buffer: Buffer, start: Index, size: int, step: Index, steps: int, usual_steps: int = 0
) -> None:
    """Prefetch this step's share of `size` elements. Spread over every step of several tiles, memory never idles.

    If the number of steps varies, each asks for as many lines as with `usual_steps`, and neighbours may overlap.
    """
    share = ceil_divide(size, usual_steps or steps)
    stride = smaller(share, ceil_divide(size, steps))
    for offset in range(0, share, LINE_BYTES // buffer.dtype.bytes):
        builder.prefetch(buffer, start + step * stride + offset)
