"""The rotary embedding of attention's queries.

It turns pairs of each head's leading elements, as many as the tables are wide. A pair is two neighbours if the form is
"interleaved", and has an element in each half if it is "halves". The tables broadcast against the queries.
"""

from luthier.graph.operators.broadcasting import broadcast_indices
from luthier.ir.expressions import Expr, guarded
from luthier.ir.index import Index, Indices, least
from luthier.ir.tensors import Tensor, compute


def pair_at(pair: Index, width: int, form: str) -> tuple[Index, Index]:
    """Return the positions of a pair's two elements."""
    return (2 * pair, 2 * pair + 1) if form == "interleaved" else (pair, pair + width // 2)


def rotated(x: Tensor, cosines: Tensor, sines: Tensor, form: str) -> Tensor:
    width = cosines.shape[-1]

    def element(at: Indices) -> Expr:
        row, step = at[:-1], least(at[-1], width - 1)
        pair, side = (step // 2, step % 2) if form == "interleaved" else (step % (width // 2), step // (width // 2))
        first, second = (x[*row, position] for position in pair_at(pair, width, form))
        cosine, sine = (table[broadcast_indices(table.shape, (*row, step))] for table in (cosines, sines))
        turned = guarded([side - 1], second * cosine + first * sine, first * cosine - second * sine)
        return guarded([at[-1] - width], x[at], turned)

    return compute("rotated", x.shape, element)
