"""Softmax a block of keys at a time. Each row keeps its largest score so far, and its sum of weights against that."""

from dataclasses import dataclass
from functools import reduce
from math import inf

from luthier.ir.builder import Builder
from luthier.ir.elementary.exponential import exp_of_negative
from luthier.ir.expressions import ZERO, Expr, MultiplyAdd, maximum
from luthier.ir.index import lane
from luthier.ir.loops import Across, Buffer, Load
from luthier.ir.types import FLOAT32
from luthier.schedules.attention import LEAST_PEAK, Attention
from luthier.schedules.cpu.attention.blocks import Keys, Rows
from luthier.schedules.splitting import pieces


@dataclass(frozen=True)
class Softmax:
    attention: Attention
    scores: Buffer  # [key][row], which the weights replace
    stride: int  # 1 for a sole row
    lanes: int
    peaks: Buffer
    totals: Buffer
    decays: Buffer  # what the earlier blocks' sums are multiplied by, since the peak has risen
    factors: Buffer

    @staticmethod
    def of(attention: Attention, scores: Buffer, stride: int, lanes: int) -> "Softmax":
        by_row = (Buffer(name, FLOAT32, stride, "scratch") for name in ("peaks", "totals", "decays", "factors"))
        return Softmax(attention, scores, stride, lanes, *by_row)

    def start(self, builder: Builder, rows: Rows) -> None:
        for vector in rows.vector_loop(builder):
            builder.store(self.peaks, vector, LEAST_PEAK)
            builder.store(self.totals, vector, ZERO)

    def exponentiate(self, builder: Builder, rows: Rows, keys: Keys) -> None:
        count, stride = keys.count, max(self.stride, self.lanes)
        if is_sole := self.stride == 1:  # a vector holds several keys, and those past the last get no weight
            builder.store(self.scores, count + lane(self.lanes), ZERO.like(-inf))
            count = (count + self.lanes - 1) // self.lanes
        for vector in rows.vector_loop(builder):
            earlier, first = builder.let(Load(self.peaks, vector)), lane(self.lanes) if is_sole else vector
            peaks, totals = builder.variable(earlier, self.lanes), builder.variable(ZERO, self.lanes)
            for start, size in pieces(builder, count, 4):
                scores: list[Expr] = [Load(self.scores, (start + key) * stride + first) for key in range(size)]
                builder.assign(peaks, maximum(reduce(maximum, scores), peaks))
            peak = builder.let(Across("max", peaks)) if is_sole else peaks
            for start, size in pieces(builder, count, 2):
                for offset in ((start + key) * stride + first for key in range(size)):
                    weight = builder.let(exp_of_negative(Load(self.scores, offset) - peak))
                    builder.store(self.scores, offset, self.attention.cleared(weight))
                    builder.assign(totals, totals + weight)
            total = Across("add", totals) if is_sole else totals
            decay = builder.let(exp_of_negative(earlier - peak))
            builder.store(self.decays, vector, self.attention.cleared(decay))
            builder.store(self.totals, vector, MultiplyAdd(Load(self.totals, vector), decay, total))
            builder.store(self.peaks, vector, peak)

    def finish(self, builder: Builder, rows: Rows) -> None:
        for vector in rows.vector_loop(builder):
            peak, total = Load(self.peaks, vector), Load(self.totals, vector)
            builder.store(self.factors, vector, self.attention.factor(rows.place(self.attention, vector), peak, total))
