"""Where the budget is small beside the model: what comes first, what is left out, and what ships."""

import time
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import inf
from unittest.mock import patch

import numpy as np
import pytest

import luthier
from luthier.compiler.lookup import look_up
from luthier.compiler.pipeline import choose, read_model
from luthier.compiler.select.costs import Costs
from luthier.compiler.select.deviation import cautious_plan
from luthier.compiler.select.plans import schedules_of
from luthier.compiler.select.recorded import plain_costs
from luthier.devices import Device
from luthier.errors import UsageError
from luthier.options.tuning import TuneOptions
from luthier.records import read_records
from luthier.target import parse_target
from luthier.tuning.confirm.assembling import PooledAssembler
from luthier.tuning.confirm.confirmer import Confirmer
from luthier.tuning.measure.workers import Workers
from luthier.tuning.progress import Observer
from luthier.tuning.search.batches import Batches
from luthier.tuning.search.model_search import Budget, Search
from luthier.tuning.session import Session
from luthier.tuning.variant import plans_to_confirm
from tests.frontend.models import Net
from tests.tuning.replay import DEVICE, TARGET, MadeUp


def chain(*widths, rows):
    net = Net()
    value = net.input(rows, widths[0])
    for depth, width in pairwise(widths):
        value = net.MatMul(value, net.normal(depth, width))
    return net.case().model


def search_on_a_made_up_clock(model, path, seconds):
    """Return the search and the trials of each task in order. A trial takes a tenth of a second."""
    partition, costs, device = read_model(model), Costs(TARGET), MadeUp()
    session = Session(TuneOptions(tuner="random", early_stopping=0), [path], Observer(), 0.0)
    session.now = lambda: 0.1 * len(device.seen)
    search = Search(partition, costs, costs, Batches(partition, TARGET, DEVICE, device, session), session)
    search.run(Budget(0.0, seconds, inf))
    return search, [task.flops for task, _ in device.seen]


def test_light_tasks_wait_unless_the_budget_has_room_for_all(tmp_path):
    model = chain(*range(4, 44), 512, 1024, rows=256)
    search, trials = search_on_a_made_up_clock(model, tmp_path / "short", 3.0)
    heaviest = 2 * 256 * 512 * 1024
    assert trials[0] == heaviest and trials.count(heaviest) > len(trials) / 2
    assert len(search.unmeasured) > 30

    with patch("luthier.tuning.search.scheduler.first_look_seconds", return_value=0.0):
        search, trials = search_on_a_made_up_clock(model, tmp_path / "ample", 4.5)
    assert trials[0] == heaviest and len(set(trials[:41])) == 41 and not search.unmeasured


def test_the_heaviest_task_has_trials_before_the_model_is_built_and_no_kernel_is_built_twice(tmp_path):
    events, built = [], Counter()
    measure, program, submit = Batches.start, PooledAssembler.program, Workers.submit

    def measured(batches, history, layouts, new, *others, **keywords):
        events.extend([history.task.flops] * len(new))
        measure(batches, history, layouts, new, *others, **keywords)

    def assembled(*arguments):
        events.append("model")
        return program(*arguments)

    def submitted(workers, function, spec, limit):
        built[spec] += 1
        return submit(workers, function, spec, limit)

    with (
        patch.object(Batches, "start", measured),
        patch.object(PooledAssembler, "program", assembled),
        patch.object(Workers, "submit", submitted),
        patch("luthier.compiler.pipeline.build_kernel", side_effect=AssertionError("the builder has every kernel")),
    ):
        result = luthier.tune(chain(8, 16, 96, 64, rows=12), tmp_path / "m.so", trials=5, threads=1, tuner="random")
    assert events[:4] == [2 * 12 * 96 * 64] * 3 + ["model"]
    assert (result.trials, result.unmeasured, set(built.values())) == (5, (), {1})


@pytest.mark.slow
def test_without_time_to_compare_plans_the_untuned_one_ships_and_the_trials_are_kept(tmp_path):
    with (
        patch.object(Confirmer, "least_seconds", 1000.0),
        patch.object(Device, "time_model", autospec=True, side_effect=Device.time_model) as timing,
    ):
        result = luthier.tune(chain(48, 64, rows=12), tmp_path / "m.so", trials=3, threads=1, tuner="random")
    assert (result.trials, timing.call_count, result.tuned_ms) == (3, 1, result.untuned_ms)
    (note,) = (note for note in result.notes if "the untuned plan is kept" in note)
    assert 60 * int(note.partition("--time ")[2].partition("m")[0]) > 1000
    partition, target = read_model(chain(48, 64, rows=12)), parse_target("host", 1)
    shipped = look_up(partition, target, read_records([result.records])).choice
    assert schedules_of(partition, shipped) == schedules_of(partition, choose(partition, Costs(target)))


def amplifier(jumps):
    """Two convolutions, with a jump between them that rounding errors set off. Plain sums of eighths are exact."""
    net = Net()
    x, weights = (np.round(8 * net.normal(*shape)) / 8 for shape in ((1, 32, 28, 28), (32, 32, 3, 3)))
    sums = net.Conv(net.Conv(net.feed(x), weights, pads=[1] * 4), np.round(net.normal(32, 32, 1, 1)))
    net.Conv(net.Floor(sums) if jumps else sums, net.normal(32, 32, 3, 3), pads=[1] * 4)
    return net.case()


@pytest.mark.parametrize("jumps", [False, True])
def test_a_cautious_plan_has_plain_sums_before_a_jump_alone(jumps):
    partition, costs = read_model(amplifier(jumps).model), Costs(TARGET)
    plan = cautious_plan(partition, choose(partition, costs), choose(partition, plain_costs(partition, costs, {})))
    spaces = plan and [instance.candidate.space for instance in plan.selection.instances.values()]
    assert spaces == (["direct", "direct", "winograd"] if jumps else None)


def test_there_is_no_cautious_plan_where_the_early_sums_are_plain_already():
    partition, costs = read_model(amplifier(jumps=True).model), Costs(TARGET)
    plain = choose(partition, plain_costs(partition, costs, {}))
    fast = cautious_plan(partition, choose(partition, costs), plain)
    group, own = next(iter(fast.selection.instances.items()))
    other = next(found for found in plain.costs.defaults(group.task).values() if found.candidate != own.candidate)
    fast = replace(fast, selection=replace(fast.selection, instances={**fast.selection.instances, group: other}))
    assert cautious_plan(partition, fast, plain) is None


@pytest.mark.slow
@pytest.mark.parametrize("trials", [0, 3])
def test_a_model_that_enlarges_early_errors_keeps_winograd_in_its_late_layers(tmp_path, trials):
    case, time_model = amplifier(jumps=True), Device.time_model

    def slow_plain_sums(*arguments, **keywords):
        first, *others = time_model(*arguments, **keywords)
        return [replace(first, quiet_kernel_seconds=(1e3,) * len(first.kernel_seconds)), *others]

    with patch.object(Device, "time_model", slow_plain_sums):
        result = luthier.tune(case.model, tmp_path / "m.so", trials=trials, threads=1, input=case.inputs)
    kernels = luthier.load(result.library).description["variants"][0]["plans"][0]["kernels"]
    assert ["winograd" in kernel["algorithm"] for kernel in kernels if kernel["flops"]] == [False, False, True]
    assert any("moved the outputs" in note for note in result.notes)


@pytest.mark.slow
def test_a_refused_input_leaves_the_recorded_plan_in_force(tmp_path):
    net = Net()
    net.MatMul(net.Gather(net.normal(8, 32), net.feed(np.arange(4))), net.normal(32, 32))
    case = net.case()
    tune = partial(luthier.tune, case.model, tmp_path / "m.so", trials=4, threads=1, tuner="random")
    records = tune(input=case.inputs).records
    with pytest.raises(UsageError):
        tune(input={name: indices + 100 for name, indices in case.inputs.items()})
    assert look_up(read_model(case.model), parse_target("host", 1), read_records([records])).planned


@pytest.mark.parametrize(("trials", "place"), [(0, 0), (5, 1)])
def test_the_recorded_plan_is_among_those_that_there_is_always_room_for(tmp_path, trials, place):
    """Three plans of a large model fit in memory, the untuned one included. A short run builds only two."""
    partition, costs, device = read_model(amplifier(jumps=True).model), Costs(TARGET), MadeUp()
    session = Session(TuneOptions(tuner="random"), [tmp_path / "records"], Observer(), time.monotonic())
    for count in (3, trials):
        search = Search(partition, costs, costs, Batches(partition, TARGET, DEVICE, device, session), session)
        search.run(Budget(session.now(), session.deadline, count))
        session.earlier = read_records(session.paths)
    known = replace(look_up(partition, TARGET, session.earlier, defaults=costs), planned=True)
    with patch("luthier.tuning.variant.cautious_plan", return_value=search.plain_plan()):
        plans = list(plans_to_confirm(partition, search, known, search.plain_plan()))
    assert plans[place] is known.choice
