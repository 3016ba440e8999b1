"""Runs the node tests of ONNX's own backend suite through `luthier.backend`."""

import re
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

import luthier
from luthier.ir.types import BY_ONNX_NUMBER

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
# The suite's own expected values are at fault here. `test_suite.py` holds these to ONNX Runtime's instead.
DISPUTED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "counts the part of a window that overhangs the padding, which ONNX Runtime does not"
    ),
    **dict.fromkeys(
        ("test_dft_inverse", "test_dft_inverse_opset19"), "expects its own rounding error, 2e-7, where the answer is 0"
    ),
}
# These expect the numbers that NumPy's generator happened to draw, so only their shapes and types are compared.
RANDOM = re.compile(r"test_bernoulli.*|test_training_dropout(_default)?(_mask)?")


@dataclass(frozen=True)
class Outcome:
    kind: str  # passed, refused, random, disputed, wrong or crashed
    message: str = ""


@cache
def node_tests():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the overflows that some tests make on purpose
        return {test.name: test for test in load_model_tests(kind="node")}


def has_supported_types(test):
    graph = test.model.graph
    return all(each.type.tensor_type.elem_type in BY_ONNX_NUMBER for each in (*graph.input, *graph.output))


def cause(message):
    """Without the node's name."""
    if operators := re.findall(r"\n  (\S+): \d+ node", message):
        return "No " + ", ".join(operators)
    text = re.sub(r'^node ".*?" \((\w+)\)', r"\1", message.splitlines()[0])
    return re.sub(r'^(the result of node|tensor) ".*?"', "A tensor", text)


def is_documented(refusal):
    """Whether the manual lists the cause of this message, among those for which tests of the suite are refused."""
    return f"| {cause(refusal)} |" in PAGE.read_text()


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def run(name):
    test = node_tests()[name]
    try:
        prepared = luthier.backend.prepare(test.model, threads=2)
        for inputs, expected in test.data_sets:
            outputs = prepared.run(list(map(as_array, inputs)))
            for actual, wanted in zip(outputs, (np.asarray(as_array(each)) for each in expected), strict=True):
                np.testing.assert_equal((actual.shape, actual.dtype), (wanted.shape, wanted.dtype))
                if RANDOM.fullmatch(name):
                    continue
                if wanted.dtype.kind == "f":
                    np.testing.assert_allclose(actual, wanted, rtol=test.rtol, atol=test.atol)
                elif wanted.dtype.name == "bfloat16":  # with the tolerance that ONNX's own runner gives it
                    wide = (array.astype(np.float32) for array in (actual, wanted))
                    np.testing.assert_allclose(*wide, rtol=max(test.rtol, 2**-6), atol=test.atol)
                else:
                    np.testing.assert_array_equal(actual, wanted)
    except luthier.LuthierError as error:
        return Outcome("refused" if error.exit_status == 2 else "crashed", error.message)
    except AssertionError as error:
        return Outcome("disputed" if name in DISPUTED else "wrong", str(error))
    except Exception as error:
        return Outcome("crashed", repr(error))
    return Outcome("random" if RANDOM.fullmatch(name) else "passed")
