"""Small models for sessions, and the comparison with ONNX Runtime."""

import numpy as np

from tests.frontend.models import assert_same, run_reference
from tests.sizes.harness import RangedNet


def dense(seed=0, width=5):
    """Its input is x0, of [n, 4]."""
    net = RangedNet(seed=seed)
    return net.model(net.Relu(net.MatMul(net.ranged("n", 4), net.normal(4, width))))


def rows(count):
    return {"x0": np.random.default_rng(count).standard_normal((count, 4), np.float32)}


def check(session, model, feed):
    expected = run_reference(model, feed)
    assert_same(dict(zip(expected, session.run(None, feed), strict=True)), expected)
