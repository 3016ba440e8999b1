"""Builds small ONNX models, and compares what Luthier makes of them with ONNX Runtime."""

import os
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from luthier.frontend import import_model
from luthier.graph.evaluate import evaluate_graph
from luthier.graph.passes import simplify

SHARED_MODELS = Path(os.environ.get("LUTHIER_MODELS", Path(__file__).parents[3] / "shared" / "models"))


def shared_model(name):
    path = SHARED_MODELS / name
    if not path.is_file():
        pytest.skip(f"{path} is absent")
    return path


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    inputs: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Fed:
    """An array that is an input of the model, where a bare one would be a constant."""

    array: np.ndarray


def as_array(content):
    """Python's floats become float32, and its integers int64."""
    array = np.asarray(content)
    return array.astype(np.float32) if array.dtype == np.float64 and not hasattr(content, "dtype") else array


class Net:
    """`net.Relu(net.input(2, 3))` adds a node and gives its output's name.

    An operand is a name, None for one left out, a `Fed` array, or the content of a constant.
    """

    def __init__(self, opset=17, seed=0):
        self.opset, self.random = opset, np.random.default_rng(seed)
        self.nodes, self.initializers, self.inputs, self._numbers = [], [], {}, count()

    def normal(self, *shape, dtype=np.float32):
        return np.asarray(self.random.standard_normal(shape), dtype)

    def input(self, *shape, dtype=np.float32):
        return self.feed(self.normal(*shape, dtype=dtype))

    def feed(self, content):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = as_array(content)
        return name

    def constant(self, content):
        self.initializers.append(numpy_helper.from_array(as_array(content), f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def _name(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        return self.feed(operand.array) if isinstance(operand, Fed) else self.constant(operand)

    def node(self, operator, *operands, outputs=1, **attributes):
        name = f"{operator}{next(self._numbers)}"
        results = [f"{name}_{number}" for number in range(outputs)]
        self.nodes.append(helper.make_node(operator, list(map(self._name, operands)), results, name, **attributes))
        return results[0] if outputs == 1 else results

    def graph(self, build, *examples, open_shapes=False):
        """A subgraph of the nodes that `build` adds, given the names of inputs like these arrays, or lists of them."""
        inputs = [
            helper.make_tensor_sequence_value_info(
                f"formal{next(self._numbers)}", helper.np_dtype_to_tensor_dtype(each[0].dtype), None
            )
            if isinstance(each, list)
            else helper.make_tensor_value_info(
                f"formal{next(self._numbers)}",
                helper.np_dtype_to_tensor_dtype(each.dtype),
                [None] * each.ndim if open_shapes else each.shape,
            )
            for each in examples
        ]
        outer, self.nodes = self.nodes, []
        results = build(*(each.name for each in inputs))
        names = [self.Identity(name) for name in ([results] if isinstance(results, str) else results)]
        inner, self.nodes = self.nodes, outer
        return helper.make_graph(inner, "body", inputs, [onnx.ValueInfoProto(name=name) for name in names])

    def __getattr__(self, operator):
        if not operator[0].isupper():
            raise AttributeError(operator)
        return lambda *operands, **attributes: self.node(operator, *operands, **attributes)

    def case(self, *outputs, declared=None):
        """`declared` replaces the shapes that inputs are declared with."""
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(array.dtype), (declared or {}).get(name, array.shape)
            )
            for name, array in self.inputs.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in outputs or self.nodes[-1].output]
        graph = helper.make_graph(self.nodes, "net", inputs, results, self.initializers)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)
        return Case(model, dict(self.inputs))


def single(operator, *operands, opset=17, **attributes):
    net = Net(opset)
    net.node(operator, *operands, **attributes)
    return net.case()


def run_reference(model, inputs):
    """ONNX Runtime's outputs by name, for a model or its path."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, inputs), strict=True))


def assert_same(actual, expected, tolerance=2e-5):
    """Floats may differ by the tolerance, as a share of the output's largest finite value."""
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (wanted.shape, wanted.dtype), name
        if wanted.dtype.kind == "f":
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(actual[name], wanted, rtol=0, atol=tolerance * largest, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], wanted, err_msg=name)


def evaluated(case):
    """The first output, as imported."""
    return next(iter(evaluate_graph(import_model(case.model), case.inputs).values()))


def check(case):
    """Compares the graph with ONNX Runtime, as imported and as simplified, and gives the simplified one."""
    expected, imported = run_reference(case.model, case.inputs), import_model(case.model)
    simplified = simplify(imported)
    for graph in (imported, simplified):
        assert_same(evaluate_graph(graph, case.inputs), expected)
    return simplified


def operators(graph):
    return [node.operator for node in graph.nodes]
