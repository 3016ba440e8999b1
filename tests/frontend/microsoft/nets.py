"""Builds models with ONNX Runtime's own operators, and compares them with it."""

import numpy as np
from onnx import helper, numpy_helper

from luthier.frontend import import_model
from luthier.graph.evaluate import evaluate_graph
from luthier.graph.passes import simplify
from tests.frontend.models import assert_same, run_reference
from tests.sizes.harness import RangedNet


class MicrosoftNet(RangedNet):
    """`net.own("Gelu", x)` adds a node of com.microsoft."""

    def __init__(self, *arguments, **dims):
        super().__init__(*arguments, **dims)
        self.typed = []  # results whose types ONNX Runtime cannot infer

    def own(self, operator, *operands, **attributes):
        return self.node(operator, *operands, domain="com.microsoft", **attributes)

    def without(self, *positions):
        """Leaves out these outputs of the last node, and gives the others."""
        for position in positions:
            self.nodes[-1].output[position] = ""
        return [name for name in self.nodes[-1].output if name]

    def weights(self, *shape):
        return self.normal(*shape) / np.float32(np.sqrt(shape[0]))

    def bytes(self, *shape, dtype=np.int8):
        """Of seven bits, with which ONNX Runtime's products do not saturate on any CPU."""
        return self.random.integers(*((-64, 64) if dtype == np.int8 else (0, 128)), shape).astype(dtype)

    def to_float16(self):
        """Turns the float32 constants and inputs so far into float16."""

        def narrowed(array):
            return array.astype(np.float16) if array.dtype == np.float32 else array

        for tensor in self.initializers:
            tensor.CopyFrom(numpy_helper.from_array(narrowed(numpy_helper.to_array(tensor)), tensor.name))
        for name, make in self._makers.items():
            self._makers[name] = lambda random, shape, make=make: narrowed(make(random, shape))

    def case(self, *outputs, declared=None):
        case = super().case(*outputs, declared=declared)
        case.model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        case.model.graph.value_info.extend(self.typed)
        return case


def whole_numbers(low, high, dtype=np.int32):
    return lambda random, shape: random.integers(low, high, shape).astype(dtype)


def check_at(net, *outputs, tolerance=2e-5, reference=None, **sizes):
    """Compares the graph, as imported and as simplified, at these sizes. `reference` names spelt-out results."""
    net.inputs = net.inputs_at(**sizes)
    case = net.case(*outputs)
    if reference:
        spelt = net.case(*reference).model
        del spelt.graph.node[:]
        spelt.graph.node.extend(node for node in net.nodes if not node.domain)
        expected = dict(zip(outputs, run_reference(spelt, case.inputs).values(), strict=True))
    else:
        expected = run_reference(case.model, case.inputs)
    imported = import_model(case.model, {name: array.shape for name, array in case.inputs.items()})
    for graph in (imported, simplified := simplify(imported)):
        assert_same(evaluate_graph(graph, case.inputs), expected, tolerance)
    return simplified
