"""The ONNX model that a library is compared with, as ONNX Runtime runs it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from luthier.api.arrays import Arrays
from luthier.checking.comparing.reference import EXACT_BYTES, SIDE_FILES, TAKING_TURNS, import_onnxruntime, open_session
from luthier.errors import ModelError, install_command
from luthier.frontend.files import read_onnx
from luthier.frontend.ordering import needed_nodes, subgraphs
from luthier.frontend.wording import node_name, plain

_RANDOM = re.compile(r"Random\w+|Bernoulli|Multinomial|Dropout")
_ROUNDING = re.compile(r"(Dynamic)?Quantize\w+|QLinear\w+|QGemm|QAttention")
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_DRAWS = 16  # runs, in which even a single random bit all but surely changes
_NUDGES, _NUDGE, _MOST_NUDGED = 3, 2e-4, 1 << 14
_ALONE = "`luthier run` and `luthier bench` work without it"


class Original:
    def __init__(self, path: Path) -> None:
        self.path, self.name = path, plain(path.name)
        model, _ = read_onnx(path)  # without its large tensors
        self.graph = model.graph
        self.nodes = list(_all_nodes([*model.graph.node, *(x for function in model.functions for x in function.node)]))

    @cached_property
    def is_quantised(self) -> bool:
        """Whether it rounds what it computes to integers."""
        return any(_ROUNDING.fullmatch(x.op_type) or _number(x, "accuracy_level") == 4 for x in self.nodes)

    @property
    def has_halves(self) -> bool:
        """Whether it computes in 16-bit floats. Weights that are only stored so, and cast at once, do not count."""
        ends = (info.type.tensor_type.elem_type for info in (*self.graph.input, *self.graph.output))
        stored = {tensor.name for tensor in self.graph.initializer if tensor.data_type in _HALVES}
        return (
            any(kind in _HALVES for kind in ends)
            or any(_number(x, "to") in _HALVES for x in self.nodes)
            or any(x.op_type != "Cast" and not stored.isdisjoint(x.input) for x in self.nodes)
        )

    def open(self, threads: int, exact: bool) -> Any:
        """Return a session. Unless it is `exact`, it is as fast as a user's would be."""
        newer = f"a newer one may take it: {install_command('--upgrade', 'onnxruntime')}; {_ALONE}"
        with _explaining(f"ONNX Runtime {import_onnxruntime().__version__} refuses {self.name}", newer):
            return (self._exact_session if exact else open_session)(self.path, threads, TAKING_TURNS)

    def _exact_session(self, model: Path | bytes, threads: int, settings: Mapping[str, str]) -> Any:
        """Return a session that is optimised only where that keeps products of bytes from saturating."""
        if self.is_quantised:
            with suppress(Exception):  # it fails on weights that several nodes read
                return open_session(model, threads, {**settings, **EXACT_BYTES})
        return open_session(model, threads, settings, optimised=False)

    def run(self, session: Any, feeds: Arrays) -> Arrays:
        hint = "check that the library was built from this model, and give inputs that the model takes with --input"
        with _explaining(f"ONNX Runtime cannot run {self.name} on these inputs", hint):
            return dict(zip((x.name for x in session.get_outputs()), session.run(None, feeds), strict=True))

    def random_outputs(self, session: Any, feeds: Arrays, first: Arrays) -> set[str]:
        """Return the outputs that change from run to run. One whose noise the inputs turn off does not."""
        # A Dropout draws only in training, which is its third input.
        draws = any(_RANDOM.fullmatch(x.op_type) and (x.op_type != "Dropout" or x.input[2:]) for x in self.nodes)
        found: set[str] = set()
        for _ in range(_DRAWS * draws):
            found |= {name for name, x in self.run(session, feeds).items() if x.tobytes() != first[name].tobytes()}
            if len(found) == len(first):
                break
        return found

    def nudged_outputs(self, feeds: Arrays, threads: int) -> Iterator[Arrays]:
        """Yield the outputs of a few runs in which scales, biases and inputs are slightly off, as by rounding."""
        random, folder = np.random.default_rng(0), str(self.path.absolute().parent)

        def nudged(array: NDArray[Any]) -> NDArray[Any]:
            if array.dtype != np.float32:
                return array
            with np.errstate(all="ignore"):
                is_round = array * 16 == np.round(array * 16)  # as an exponent or a zoom is, which must stay
                return np.where(is_round, array, array * (1 + _NUDGE * random.random(array.shape))).astype(array.dtype)

        model = onnx.ModelProto.FromString(self.path.read_bytes())
        small = [
            x for x in model.graph.initializer if x.data_type == TensorProto.FLOAT and prod(x.dims) <= _MOST_NUDGED
        ]
        with _explaining(f"cannot read the weights of {self.name}", "put its side files beside it"):
            arrays = [numpy_helper.to_array(tensor, folder) for tensor in small]
        for _ in range(_NUDGES):
            for tensor, array in zip(small, arrays, strict=True):
                tensor.CopyFrom(numpy_helper.from_array(nudged(array), tensor.name))
            with suppress(Exception):  # one of those numbers had to be exact
                session = self._exact_session(model.SerializeToString(), threads, {SIDE_FILES: folder})
                yield self.run(session, {name: nudged(array) for name, array in feeds.items()})

    def layers(self, feeds: Arrays, threads: int) -> tuple[list[NodeProto], Arrays]:
        """Return the nodes that run on these inputs, in order, and their results. An If gives way to its branch."""
        with _explaining("ONNX Runtime does not give the results of its layers", None):
            model = onnx.ModelProto.FromString(self.path.read_bytes())
            model = onnx.inliner.inline_local_functions(model) if model.functions else model
            outputs = [onnx.ValueInfoProto(name=info.name) for info in model.graph.output]
            while True:
                nodes = [NodeProto.FromString(x.SerializeToString()) for x in needed_nodes(model.graph, self.name)]
                known = feeds | self._results(model, nodes, feeds, threads)
                opened = [inner for node in nodes for inner in _taken(node, nodes, model.graph, known)]
                if opened == nodes:
                    return nodes, known
                _replace(model.graph, opened, outputs)

    def _results(self, model: onnx.ModelProto, nodes: Sequence[NodeProto], feeds: Arrays, threads: int) -> Arrays:
        names = [name for node in nodes for name in node.output if name]
        _replace(model.graph, nodes, [onnx.ValueInfoProto(name=name) for name in names])
        for node in model.graph.node:
            node.name = ""  # two branches may use the same
        folder = str(self.path.absolute().parent)
        session = self._exact_session(model.SerializeToString(), threads, {SIDE_FILES: folder})
        wrap = import_onnxruntime().OrtValue.ortvalue_from_numpy
        given = {name: wrap(array.copy()) for name, array in feeds.items()}
        results: Arrays = {}
        for name, value in zip(names, session.run_with_ort_values(names, given), strict=True):
            with suppress(Exception):  # a sequence, or a type that NumPy lacks
                results[name] = value.numpy().copy()
        return results


def _all_nodes(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from _all_nodes(graph.node)


def _number(node: NodeProto, name: str) -> int | None:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), None)


def _replace(graph: onnx.GraphProto, nodes: Sequence[NodeProto], outputs: Sequence[onnx.ValueInfoProto]) -> None:
    del graph.node[:], graph.output[:], graph.value_info[:]
    graph.node.extend(nodes)
    graph.output.extend(outputs)


def _taken(
    node: NodeProto, nodes: Sequence[NodeProto], graph: onnx.GraphProto, known: Mapping[str, Any]
) -> list[NodeProto]:
    """Return the nodes of the branch that an If takes, whose weights join the graph's, or else the node itself."""
    if node.op_type != "If" or node.input[0] not in known:
        return [node]
    side = "then_branch" if known[node.input[0]].any() else "else_branch"
    branch = next(attribute.g for attribute in node.attribute if attribute.name == side)
    own = {name for inner in branch.node for name in inner.output} | {tensor.name for tensor in branch.initializer}
    others = {name for other in _all_nodes([x for x in nodes if x is not node]) for name in other.output}
    if own & others - {""}:
        return [node]
    graph.initializer.extend(branch.initializer)
    pairs = [(info.name, name) for info, name in zip(branch.output, node.output, strict=True) if info.name != name]
    return [*branch.node, *(helper.make_node("Identity", [old], [new], node_name(node)) for old, new in pairs)]


@contextmanager
def _explaining(cause: str, hint: str | None) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's own have no common base
        words = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
        raise ModelError(f"{cause}: {words}", hint) from None
