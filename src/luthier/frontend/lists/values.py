"""What a name can stand for besides a tensor. An optional that is present is simply its content."""

from collections.abc import Iterable
from dataclasses import dataclass

from luthier.frontend.refusals import Refusal
from luthier.graph.nodes import Value
from luthier.ir.extents import larger
from luthier.ir.tensors import Shape

JOIN_LISTS = "join the sequence with ConcatFromSequence (torch.stack or torch.cat), or pick its tensors with SequenceAt"


@dataclass(frozen=True)
class Cut:
    """Consecutive items of a list, as one tensor that is cut along an axis. So their count may vary."""

    tensor: Value
    axis: int = 0
    width: int = 1  # the last item may be narrower
    keeps_axis: bool = False  # if not, the width is 1

    @property
    def extent(self) -> int:
        return self.tensor.shape[self.axis]

    @property
    def count(self) -> int:
        return (self.extent + self.width - 1) // larger(self.width, 1)

    def item_shape(self, width: int) -> Shape:
        shape = self.tensor.shape
        return (*shape[: self.axis], *[width] * self.keeps_axis, *shape[self.axis + 1 :])


@dataclass(frozen=True, eq=False)
class Listed(Value):
    """A sequence, with the type of its items. Its shape means nothing."""

    own_cuts: tuple[Cut, ...] = ()
    earlier: "Listed | None" = None  # in a loop's body, stands for the items from before this turn

    @property
    def cuts(self) -> tuple[Cut, ...]:
        if self.earlier is not None:
            raise ReadsEarlierTurns
        return self.own_cuts

    @property
    def count(self) -> int:
        return sum(cut.count for cut in self.cuts)


@dataclass(frozen=True, eq=False)
class Absent(Value):
    """An optional without content. Its shape and type mean nothing."""


class ReadsEarlierTurns(Exception):
    """A loop's body does more to a list than append to it, so the loop has to be written out."""


def is_tensor(value: Value | None) -> bool:
    return not isinstance(value, Listed | Absent)


def kind_of(value: Value) -> str:
    return (
        "a sequence" if isinstance(value, Listed) else "an empty optional" if isinstance(value, Absent) else "a tensor"
    )


def require_tensors(values: Iterable[Value | None], role: str) -> None:
    for value in filter(None, values):
        if not is_tensor(value):
            hint = JOIN_LISTS if isinstance(value, Listed) else "export the model with a tensor in its place"
            raise Refusal(f"{role} is {kind_of(value)}, and must be a tensor", hint)
