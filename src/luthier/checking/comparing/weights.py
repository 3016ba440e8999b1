"""Finds the nodes whose weights in a library are not the model's."""

from pathlib import Path

import numpy as np

from luthier.api.arrays import Arrays
from luthier.api.weights import graphs_for
from luthier.checking.comparing.differences import error_of
from luthier.compiler.memory.weights import gather_weights
from luthier.errors import UsageError
from luthier.library.reading import library_file
from luthier.library.weights_file import HEADER_BYTES, aligned
from luthier.options.building import BuildOptions
from luthier.runtime.options import weights_beside

_ROUNDING = 1e-6  # another machine may have folded the constants


def stale_nodes(model: Path, consts: Arrays, library: Path, params: Path | None) -> list[str] | None:
    """Return their names, in order, or None if the model does not even have weights of the library's sizes."""
    with library_file(library) as file:
        description, (start, _) = file.description, file.weights_span
    try:
        graphs = graphs_for(BuildOptions.among({"consts": consts}, model), description, library)
    except UsageError:
        return None
    arrays, _, numbers = gather_weights(graphs)
    if sum(array.nbytes for array in arrays) != description["weight_bytes"]:
        return None
    if params := params or weights_beside(library, description):
        start = HEADER_BYTES
    elif not start:  # the library was stripped of its list of sections
        return []
    stale = set()
    for number, array in enumerate(arrays):
        stored = np.fromfile(params or library, np.uint8, array.nbytes, offset=start)
        if stored.size != array.nbytes:
            return None
        if error_of(stored.view(array.dtype), array.ravel()) > _ROUNDING * (array.dtype.kind not in "biu"):
            stale.add(number)
        start += aligned(array.nbytes)
    nodes = (node for whole in graphs for graph, _ in whole.nested() for node in graph.nodes)
    return list(dict.fromkeys(node.name for node in nodes if not stale.isdisjoint(map(numbers.get, node.inputs))))
