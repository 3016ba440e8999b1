"""Small models for the tests of the public functions and the commands."""

import numpy as np
import onnx
from onnx import helper

from tests.frontend.models import Net

# Markup for rich, HTML and matplotlib, a terminal's escape, a new line, and every separator that flags use.
ODD_NAME = '[bold]/a:0=é层 <script>alert(1)</script> $x_$ "q" \x1b[2J\nz'


def small_net(seed=0, declared=None):
    """Two tasks that are tuned, and a reshape that is not."""
    net = Net(seed=seed)
    x = net.Relu(net.Conv(net.input(1, 4, 6, 6), net.normal(8, 4, 3, 3), pads=[1, 1, 1, 1]))
    net.MatMul(net.Flatten(x), net.normal(288, 5))
    return net.case(declared=declared and {"x0": declared})


def two_inputs():
    net = Net()
    total = net.Add(net.input(2, 3), net.input(1))
    return net.case(total, net.Relu(total))


def embedding(rows):
    net = Net()
    net.Gather(net.normal(rows, 4), net.feed(np.zeros((1, 16), np.int64)))
    return net.case()


def named_relu(source, node, result, shape=(2, 3)):
    def info(name):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    graph = helper.make_graph([helper.make_node("Relu", [source], [result], node)], "g", [info(source)], [info(result)])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def saved(model, path):
    onnx.save(model, path)
    return path
