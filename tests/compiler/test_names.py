"""A node's name stays text in what the compiler says of it."""

import json

import numpy as np
import pytest

from luthier.compiler.emit.descriptions import host_notes
from luthier.compiler.memory.weights import fit_weights, gather_weights
from luthier.compiler.pipeline import read_model
from luthier.compiler.select.narrow import unfused_notes
from luthier.errors import ModelError
from tests.frontend.models import Fed, Net, single
from tests.gpu.libraries import HOST, assemble

NAME = 'a"*/\n%s\x1b[2J'


def named(case):
    case.model.graph.node[-1].name = NAME
    return case.model


def assert_quoted(text):
    assert json.dumps(NAME) in text and text.isprintable()


def test_a_product_that_runs_in_float():
    net = Net()
    net.MatMul(net.DequantizeLinear(np.ones((2, 3), np.int8), 0.5), net.input(3, 4))
    assert_quoted(*unfused_notes(read_model(named(net.case()))))


def test_a_layer_that_runs_on_the_host():
    assert_quoted(*host_notes(assemble(named(single("Neg", Fed(np.ones(3)))))))


def test_an_index_out_of_range():
    model = named(single("Gather", np.ones(3, np.float32), Fed(np.int64([1]))))
    (call,) = assemble(model, HOST).variants[0].plans[0].steps
    assert_quoted(*call.errors)


def test_weights_that_do_not_fit():
    built, other = (read_model(named(single(operator, Fed(np.ones(3))))).graphs for operator in ("Neg", "Abs"))
    with pytest.raises(ModelError) as raised:
        fit_weights(other, gather_weights(built)[1])
    assert_quoted(raised.value.args[0])
