"""Tensors that are alive together never share memory, and others do."""

from itertools import combinations

import numpy as np
import pytest

from luthier.graph.arena import Lifetime, plan_arena


@pytest.mark.parametrize("seed", range(20))
def test_tensors_alive_together_do_not_overlap(seed):
    random = np.random.default_rng(seed)
    lifetimes = [Lifetime(int(random.integers(1, 9999)), *sorted(random.integers(12, size=2))) for _ in range(20)]
    offsets, size = plan_arena(lifetimes)
    placed = list(zip(offsets, lifetimes, strict=True))
    assert all(offset % 64 == 0 and offset + each.size <= size for offset, each in placed)
    for (a, first), (b, second) in combinations(placed, 2):
        if first.first <= second.last and second.first <= first.last:
            assert a + first.size <= b or b + second.size <= a


def test_a_chain_needs_room_for_two():
    assert plan_arena([Lifetime(1 << 20, step, step + 1) for step in range(30)])[1] < 2.1 * (1 << 20)
