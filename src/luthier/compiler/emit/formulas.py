"""Turns extents that vary into the formulas that the runtime works out."""

from collections.abc import Iterator

from luthier.ir.index import Atom, Greatest, Index, IndexLike, Least, Quotient, Remainder, Scaled, Size
from luthier.library.program import Amount, Formula, Operation

_OPERATIONS = {
    Scaled: Operation.MULTIPLY,
    Quotient: Operation.DIVIDE,
    Remainder: Operation.MODULO,
    Least: Operation.LEAST,
    Greatest: Operation.GREATEST,
}


def formula_of(extent: IndexLike) -> Formula:
    index = Index.of(extent)
    return Formula(tuple(_code(index)), repr(index))


def amount_of(extent: int) -> Amount:
    return formula_of(extent) if Index.of(extent).terms else extent


def _code(index: Index) -> Iterator[int]:
    if (atom := index.lone_atom()) is not None:
        yield from _atom_code(atom)
        return
    yield from (Operation.SUM, index.constant, len(index.terms))
    for atom, weight in index.terms.items():
        yield from (weight, *_atom_code(atom))


def _atom_code(atom: Atom) -> tuple[int, ...]:
    if isinstance(atom, Size):
        return Operation.SIZE, atom.number
    assert isinstance(atom, Scaled | Quotient | Remainder | Least | Greatest)
    return _OPERATIONS[type(atom)], *_code(atom.first), *_code(atom.second)
