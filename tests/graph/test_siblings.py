"""Narrow convolutions of one input become one, with the steps that all of them take next."""

import numpy as np
import pytest

from tests.frontend.models import Net, check, operators
from tests.sizes.harness import RangedNet, check_sizes


def head(net, x, filters, steps, rank=4):
    """A pointwise convolution of 32 channels, and a step for each letter."""
    ones, window = (1,) * (rank - 2), (3,) * (rank - 2)
    y = net.Conv(x, net.normal(filters, 32, *ones) / 6, net.normal(filters))
    for step in steps:
        if step in "dD":
            geometry = {"pads": [1] * 2 * len(ones), "strides": [1 + (step == "D")] * len(ones)}
            y = net.Conv(y, net.normal(filters, 1, *window), net.normal(filters), group=filters, **geometry)
        elif step == "p":
            y = net.PRelu(y, net.normal(filters, *ones))
        elif step == "c":
            y = net.Sub(net.normal(filters, *ones), y)
        elif step == "w":  # a constant for each column, as many as there may be channels
            y = net.Add(y, net.normal(4))
        else:
            y = net.LeakyRelu(y, alpha=0.1 + 0.2 * (step == "R"))
    return y


@pytest.mark.parametrize("seed", range(24))
def test_random_heads_keep_their_results(seed):
    net, random = Net(seed=seed), np.random.default_rng(seed)
    rank, shared = int(random.integers(3, 5)), "".join(random.choice([*"ddpr"], random.integers(3)))
    x = net.Relu(net.input(2, 32, *(5, 4)[4 - rank :]))
    counts = random.choice([1, 1, 4, 10, 16], random.integers(2, 5)).tolist()
    heads = [head(net, x, count, shared + random.choice([*"dDpcwrR", ""]), rank) for count in counts]
    graph = check(net.case(*heads))
    dense = [node for node in graph.nodes if node.operator == "conv" and node.inputs[1].shape[1] == 32]
    assert len(dense) == counts.count(16) + (min(counts) < 16)


def test_the_steps_that_all_take_are_merged_too():
    net = Net()
    x = net.input(1, 32, 5, 4)
    found = operators(check(net.case(*(head(net, x, count, "rdp") for count in (1, 4, 10)))))
    assert found == ["conv", "add", "leaky_relu", "conv", "add", "prelu", "slice", "slice", "slice"]


def test_merged_heads_feed_merged_heads():
    net = Net()
    x = net.input(1, 32, 5, 4)
    first, second = head(net, x, 4, "r"), head(net, x, 2, "r")
    later = [net.Conv(first, net.normal(count, 4, 3, 3)) for count in (3, 5)]
    assert operators(check(net.case(first, second, *later))).count("conv") == 2


@pytest.mark.parametrize("weights", ["embed", pytest.param("separate", marks=pytest.mark.slow)])
def test_merged_heads_run_at_every_size(weights, tmp_path):
    net = RangedNet(width=(1, 19))
    x = net.ranged(1, 32, 3, "width")
    heads = [head(net, x, 1, "d"), head(net, x, 4, "dr"), head(net, x, 10, "dd")]
    check_sizes(net, tmp_path, *heads, sizes=2, weights=weights)
