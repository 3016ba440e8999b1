"""Schedules borrowed from other tasks. The times in the records are made up."""

from dataclasses import replace
from random import Random

import pytest

from luthier.compiler.pipeline import read_model
from luthier.compiler.select.costs import Costs
from luthier.compiler.select.transfer import Lenders
from luthier.records import Records, read_records
from luthier.schedules.catalogue import resolve
from luthier.target import parse_target
from tests.tuning.replay import TARGET, MadeUp, Tuned, convolutions, products


def only_task(case):
    (task,) = read_model(case.model).tasks
    return task


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "r"
    Tuned(convolutions(1, 32, 14).model, path, 30, tuner="random")
    return read_records([path])


@pytest.mark.parametrize("seed", range(8))
def test_what_is_borrowed_is_legal_for_any_shape_and_machine(records, seed):
    random = Random(seed)
    task = only_task(convolutions(1, random.choice((3, 17, 64)), random.choice((2, 7, 29)), random.choice((1, 3))))
    costs = Costs(parse_target(f"x86-64-v{random.choice((2, 3, 4))}", random.choice((1, 2, 5))))
    instances = Lenders(records).transfer(task, costs).instances
    assert set(instances) == set(costs.defaults(task))
    for layouts, instance in instances.items():
        assert resolve(task, costs.target, instance.candidate).schedule.layouts == layouts


def test_a_lender_that_kept_its_default_leaves_the_borrowers_alone(tmp_path):
    lender = Tuned(products(rows=7, size=96).model, tmp_path / "r", 10, MadeUp(lambda _: 1e-3))
    task, costs = only_task(products(rows=200, size=96)), Costs(TARGET)
    borrowed = Lenders(read_records([lender.path])).transfer(task, costs).instances
    assert [each.candidate for each in borrowed.values()] == [each.candidate for each in costs.defaults(task).values()]


def test_what_tuning_found_carries_over(tmp_path):
    task, costs = only_task(products(rows=96, size=96)), Costs(TARGET)
    (default,) = costs.defaults(task).values()
    unroll = max(set(default.questions["unroll"]) - {dict(default.candidate.choices)["unroll"]})
    device = MadeUp(lambda instance: 1e-3 if dict(instance.candidate.choices)["unroll"] == unroll else 2e-3)
    lender = Tuned(products(rows=96, size=96).model, tmp_path / "r", 30, device, replace(TARGET, threads=1))
    transfer = Lenders(read_records([lender.path])).transfer(task, costs)
    assert transfer.reason == "another thread count"
    assert [dict(each.candidate.choices)["unroll"] for each in transfer.instances.values()] == [unroll]


def test_a_damaged_signature_lends_nothing(records):
    damaged = Records(tuple(replace(entry, task=entry.task.replace("conv", "what")) for entry in records.entries))
    assert Lenders(damaged).transfer(only_task(convolutions(1, 32, 14)), Costs(TARGET)) is None
