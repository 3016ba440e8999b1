"""Choosing among whole plans, on made-up profiles."""

import time
from dataclasses import replace

import pytest

from luthier.compiler.pipeline import read_model
from luthier.compiler.select.choice import Choice
from luthier.compiler.select.costs import Costs
from luthier.compiler.select.selection import select
from luthier.devices import ModelTiming
from luthier.options.tuning import TuneOptions
from luthier.tuning.confirm import confirmer as confirming
from luthier.tuning.confirm import plan_timing
from luthier.tuning.search.tuners.moves import neighbours
from luthier.tuning.session import Session
from tests.frontend.models import Net
from tests.tuning.replay import TARGET


class Bench:
    """Stands in for the assembler and the device. A kernel takes 1 ms unless `seconds` says otherwise."""

    weights = ()

    def __init__(self, model, seconds):
        self.model, self._seconds = model, seconds

    def unbuilt(self, choice):
        return 1

    def program(self, choices):
        self._choices = choices
        return self

    def time_model(self, *arguments, **keywords):
        plans = [choice.selection.instances.values() for choice in self._choices]
        profiles = [tuple(self._seconds.get(instance, 1e-3) for instance in plan) for plan in plans]
        return [ModelTiming((sum(profile),) * 3, profile, profile) for profile in profiles]


@pytest.mark.parametrize(
    ("first", "second", "taken", "total"),
    [(0.8, 0.9, [True, True], 1.7), (1.2, 1.1, [False, False], 2), (0.8, 1.5, [True, False], 1.8)],
)
def test_a_kernel_ships_only_if_it_is_faster_in_the_model(monkeypatch, tmp_path, first, second, taken, total):
    monkeypatch.setattr(plan_timing, "build_library", lambda assembler, choices, path: assembler.program(choices))
    net = Net()
    net.MatMul(net.MatMul(net.input(24, 48), net.normal(48, 64)), net.normal(64, 32))
    partition, costs = read_model(net.case().model), Costs(TARGET)
    untuned = Choice("plan", select(partition, costs), costs)
    rivals = {
        group: next(filter(None, neighbours(each, TARGET))) for group, each in untuned.selection.instances.items()
    }
    bench = Bench(partition, dict(zip(rivals.values(), (first * 1e-3, second * 1e-3), strict=True)))
    session = Session(TuneOptions(), [tmp_path / "records"], None, 0)
    confirmer = confirming.Confirmer(bench, bench, session, untuned)
    confirmer.build_untuned()
    confirmer.time_untuned()
    tuned = replace(untuned, selection=replace(untuned.selection, instances=rivals))
    verdict = confirmer.confirm([tuned], untuned, time.monotonic() + 1e6)
    assert [verdict.choice.selection.instances[group] is rival for group, rival in rivals.items()] == taken
    assert (verdict.untuned_seconds, verdict.tuned_seconds) == pytest.approx((2e-3, total * 1e-3))
