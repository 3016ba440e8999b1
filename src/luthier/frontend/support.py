"""What is refused before any work is done: operators that are not supported, and models beyond the limits."""

import re
from collections.abc import Iterable, Sequence
from typing import cast

import onnx

from luthier.errors import ModelError, listed
from luthier.frontend.custom import STANDARD_DOMAINS, custom_converter
from luthier.frontend.declarations import declaration_of
from luthier.frontend.files import EXPORT_AGAIN
from luthier.frontend.functions import is_function
from luthier.frontend.operators import CONVERTERS
from luthier.frontend.ordering import subgraphs
from luthier.frontend.wording import node_name, plain

MOST_NODES = 200_000
MOST_NESTING = 24
# By a pattern for operators' names.
_REMEDIES = {
    "ZipMap": "export it without ZipMap, which only pairs scores with labels: in skl2onnx, options={'zipmap': False}",
    "TreeEnsemble": "run the trees in ONNX Runtime, on the outputs of the rest",
    "String|Regex|CastMap|CategoryMapper|DictVectorizer|LabelEncoder": "handle strings and maps outside the model",
}


def is_supported(operator: str) -> bool:
    """Whether an operator of the default domain can be imported."""
    return operator in CONVERTERS or is_function(operator)


def too_many_nodes(model_name: str) -> ModelError:
    return ModelError(
        f"{model_name} is too large: the limit is {MOST_NODES:,} nodes, with functions and unrolled loops written out",
        "split it with onnx.utils.extract_model, or export its repeats as a loop",
    )


def check_names(graph: onnx.GraphProto, model_name: str) -> None:
    """Refuse inputs and outputs whose names are not UTF-8, since a caller could not spell them."""
    for info in (*graph.input, *graph.output):
        if not isinstance(name := cast(object, info.name), str):
            raise ModelError(
                f"{model_name} has an input or output whose name, {name!r:.80}, is not UTF-8", EXPORT_AGAIN
            )


def check_limits(model: onnx.ModelProto, model_name: str) -> None:
    """Refuse a model that is too large or deep. Functions are not inlined, as a few can expand to billions of nodes."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    counted: dict[tuple[object, ...], int] = {}

    def count(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        if depth > MOST_NESTING:
            raise ModelError(
                f"{model_name} nests its branches, loops and functions too deeply: the limit is {MOST_NESTING}",
                "export it with less nesting, and without functions that call themselves",
            )
        total = len(nodes)
        for node in nodes if total <= MOST_NODES else ():
            total += sum(count(graph.node, depth + 1) for graph in subgraphs(node))
            if function := functions.get(key := (node.domain, node.op_type, node.overload)):
                if (key, depth) not in counted:
                    counted[key, depth] = count(function.node, depth + 1)
                total += counted[key, depth]
        return total

    if count(model.graph.node, 0) > MOST_NODES:
        raise too_many_nodes(model_name)


def refuse_unsupported(nodes: Sequence[onnx.NodeProto], model_name: str) -> None:
    found: dict[str, list[str]] = {}

    def visit(some: Iterable[onnx.NodeProto]) -> None:
        for node in some:
            standard = node.domain in STANDARD_DOMAINS
            is_built_in = declaration_of(node) or (standard and is_supported(node.op_type))
            if not is_built_in and not custom_converter(node):
                operator = plain(node.op_type if standard else f"{node.domain}.{node.op_type}")
                found.setdefault(operator, []).append(node_name(node))
            for graph in subgraphs(node):
                visit(graph.node)

    visit(nodes)
    if found:
        lines = (
            f"\n  {operator}: {len(names)} node{'s' * (len(names) > 1)} ({listed(names, 3)})"
            for operator, names in sorted(found.items())
        )
        remedies = [remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, " ".join(found))]
        raise ModelError(
            f"{model_name} uses operators that are not supported:{''.join(lines)}",
            f"{''.join(f'{remedy}. Or ' for remedy in remedies)}"
            "export the model without them, cut them off with onnx.utils.extract_model, or define them with "
            "luthier.te.register; docs/operators.md lists what is supported",
        )
