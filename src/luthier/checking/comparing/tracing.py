"""Finds the first layer that differs, from the results of the library's own kernels and those of ONNX Runtime's nodes.

Fusion hides some of the model's tensors, and rewrites change others. So a kernel whose result is like none of them
proves nothing alone. It is blamed only if its error can reach a wrong output without passing a tensor that is right.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, permutations

import numpy as np
from onnx import NodeProto

from luthier.checking.comparing.differences import Array, error_of
from luthier.frontend.ordering import reads
from luthier.frontend.wording import node_name
from luthier.library.sizes import Entry

_MOST_ABSORBED = 5  # nodes in a row after a kernel's last, such as a factor, an activation and a quantiser
_MOST_ORDERS = 24
_JUMP = 2.5  # over the errors before it, by which a fault stands out from the noise of a quantised model
_OPAQUE = ("If", "Loop", "Scan", "SequenceMap", "LSTM", "GRU", "RNN")


@dataclass(frozen=True)
class Suspect:
    """A kernel whose result is wrong."""

    kernel: Entry
    found: Array
    error: float
    tensor: str  # that it should have been


@dataclass(frozen=True)
class Trace:
    suspect: Suspect
    expected: Array
    nodes: list[NodeProto]  # that lie between the last tensors that are right and the suspect's, in order

    @property
    def chief(self) -> NodeProto:
        """The node to name. One whose inner steps cannot be seen comes before the kernel's own."""
        own = (node for node in self.nodes if node_name(node) == self.suspect.kernel["name"])
        return next((node for node in self.nodes if node.op_type in _OPAQUE), next(own, self.nodes[-1]))


class Tracer:
    def __init__(self, nodes: Sequence[NodeProto], tensors: Mapping[str, Array], is_quantised: bool) -> None:
        self._nodes, self._tensors, self._is_quantised = nodes, tensors, is_quantised
        self._made: dict[str, list[str]] = {}  # by each node's name
        self._readers: dict[str, list[NodeProto]] = {}
        for node in nodes:
            self._made.setdefault(node_name(node), []).extend(node.output)
            for name in node.input:
                self._readers.setdefault(name, []).append(node)

    def trace(self, results: Sequence[tuple[Entry, Array]], outputs: Collection[str], limit: float) -> Trace | None:
        """Return the first kernel whose error is over the limit, and reaches one of these outputs."""
        right, wrong = self.judge(results, limit)
        reached = {name for node in self._behind(outputs, right) for name in node.output} - right
        suspects = [suspect for suspect in wrong if suspect.tensor in reached]
        if not suspects:
            return None
        first = 0
        if self._is_quantised:
            before = accumulate((suspect.error for suspect in suspects), max, initial=limit)
            first = next(
                (n for n, (x, most) in enumerate(zip(suspects, before, strict=False)) if x.error > _JUMP * most), 0
            )
        suspect = suspects[first]
        right |= {earlier.tensor for earlier in suspects[:first]} - {suspect.tensor}
        return Trace(suspect, self._tensors[suspect.tensor], self._behind([suspect.tensor], right))

    def judge(self, results: Sequence[tuple[Entry, Array]], limit: float) -> tuple[set[str], list[Suspect]]:
        """Return the tensors that the library has right, and the kernels that match none. The last word counts."""
        right: set[str] = set()
        wrong: list[Suspect] = []
        claimed = {name for kernel, _ in results for name in (kernel["name"], kernel["result"]["node"])}
        last = {kernel["result"]["node"]: kernel for kernel, _ in results}
        for kernel, found in results:
            # A node of several kernels may work out numbers, such as a least element, that only look like its outputs.
            is_aside = found.size == 1 and kernel is not last[kernel["result"]["node"]]
            own, errors = self._made.get(kernel["result"]["node"], []), dict[str, float]()
            for name in self._onwards(own, claimed):
                if (error := self._error(found, name)) is None:
                    continue
                if error <= limit:
                    right.add(name)
                    break
                errors[name] = error
            else:
                if errors and not is_aside:  # the first is the likeliest, unless another is far nearer
                    name = next(name for name, error in errors.items() if error <= 2 * min(errors.values()))
                    right.discard(name)
                    wrong.append(Suspect(kernel, found, errors[name], name))
        return right, wrong

    def _onwards(self, names: Sequence[str], claimed: Collection[str]) -> Iterator[str]:
        """Yield the tensors, and then those of the next few nodes that no kernel claims, which it may have absorbed."""
        for _ in range(_MOST_ABSORBED + 1):
            yield from names
            readers = (node for name in names for node in self._readers.get(name, ()) if node_name(node) not in claimed)
            names = list(dict.fromkeys(name for node in readers for name in node.output if name))

    def _error(self, found: Array, name: str) -> float | None:
        """Return the result's error as this tensor, reshaped or transposed, or None if it cannot be this one."""
        wanted = self._tensors.get(name)
        if wanted is None or wanted.size != found.size or _is_float(wanted) != _is_float(found):
            return None
        if {found.dtype.name, wanted.dtype.name} == {"int8", "uint8"}:  # each processor multiplies one of the two
            found = (found.view(np.uint8) ^ np.uint8(128)).view(wanted.dtype)
        found, wanted = found.squeeze(), wanted.squeeze()
        orders = permutations(range(found.ndim)) if sorted(found.shape) == sorted(wanted.shape) else ()
        turned = islice((view for view in map(found.transpose, orders) if view.shape == wanted.shape), _MOST_ORDERS)
        views = turned if found.shape == wanted.shape else (found.reshape(wanted.shape), *turned)
        return min(error_of(view, wanted, self._is_quantised) for view in views)

    def _behind(self, names: Collection[str], right: set[str]) -> list[NodeProto]:
        """Return the nodes whose errors could reach these tensors without passing one that is right."""
        wanted, found = set(names) - right, []
        for node in reversed(self._nodes):
            if node.op_type not in ("Shape", "Size", "Constant") and not wanted.isdisjoint(node.output):
                found.append(node)
                wanted |= set(reads(node)) - right
        return found[::-1]


def _is_float(array: Array) -> bool:
    return array.dtype.kind not in "biu"
