"""A damaged attribute or weight gives an error that names the node, or else what ONNX Runtime gives."""

import re
from random import Random

import numpy as np
import pytest

from luthier.errors import ModelError
from luthier.frontend import import_model
from luthier.graph.evaluate import evaluate_graph
from tests.frontend.catalogue import CASES, FAMILIES
from tests.frontend.damage import damaged
from tests.frontend.models import assert_same, run_reference

# ONNX Runtime refuses these, although each has one meaning, which Luthier computes.
_HARMLESS = re.compile(
    # What ONNX allows.
    "NOT_IMPLEMENTED|Batchwise recurrent|hidden_size|min_ <= max_|(alpha|beta)_ > 0|size_ % 2|scale must be greater"
    "|Pad should be smaller|No valid axes|num_indices = 0|Expected input size|Tensor::Reshape|fmod attribute must"
    # A scalar for a list of one, or the reverse.
    "|be scalar|be a scalar\\.|K input must|valid input shape|must be a vector|FillVectorsFromInput"
    # An attribute that is not needed, and an empty tensor in a Concat, which PyTorch allows in any shape.
    "|Neither 'split'|anti-aliasing|with auto_pad|both 'auto_pad'|activation_func_names|activations_.size"
    "|output_shape has incorrect size|Op \\(Concat\\)"
)
# Where the two may differ on a valid model: in the order of unsorted results, and in 0 * inf.
_OPEN = re.compile("sorted = 0|= -?inf")


def fault(case, model, damage):
    """What is wrong with how the model is treated, or None."""
    try:
        graph = import_model(model)
    except ModelError as error:
        return None if re.search(r'node ".+" \(\w+\)|of node "', error.message) else f"no node in: {error.message}"
    if re.search(r"\d{10}", damage):  # ONNX Runtime may crash or run out of memory
        return None
    try:
        with np.errstate(all="ignore"):
            actual = evaluate_graph(graph, case.inputs)
    except IndexError:  # an index in the data, which fails the run
        return None
    try:
        expected = run_reference(model, case.inputs)
    except Exception as error:
        return None if _HARMLESS.search(str(error)) else f"it is accepted, unlike in ONNX Runtime: {error}"
    try:
        if not _OPEN.search(damage):
            assert_same(actual, expected, 1e-3)
    except AssertionError as error:
        return f"it differs: {error}"
    return None


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 16))])
def test_damage_is_named_or_means_what_it_does_in_onnx_runtime(seed):
    cases, faults = (
        CASES | {f"{name}{n}": make(n) for name, make in FAMILIES.items() for n in (10 + seed, 30 + seed)},
        [],
    )
    for name, case in cases.items():
        model, damage = damaged(case, Random(f"{name} {seed}"))
        if damage and (found := fault(case, model, damage)):
            faults.append(f"{name}, {damage}: {found[-160:]}")
    assert not faults, "\n".join(faults)
