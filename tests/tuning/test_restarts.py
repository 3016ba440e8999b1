"""Restarts reach schedules that the estimate would not choose."""

from random import Random

from luthier.compiler.pipeline import read_model
from luthier.schedules.cpu.winograd import SPACE
from luthier.schedules.defaults import descend
from luthier.tuning.search.tuners.moves import sample
from luthier.tuning.search.tuners.restarts import restart
from tests.tuning.replay import TARGET, convolutions


def test_restarts_give_good_schedules_of_every_form_in_the_same_layouts():
    (task,), random = read_model(convolutions(channels=256, size=7).model).tasks, Random(0)
    default = descend(SPACE, task, TARGET, {})
    found = [restart(default, random) for _ in range(10)]
    assert {instance.schedule.layouts for instance in found} == {default.schedule.layouts}
    assert {dict(instance.candidate.choices)["late_weights"] for instance in found} == {False, True}
    drawn = [sample(default, TARGET, random) for _ in found]
    assert sum(each.schedule.seconds for each in found) < 0.8 * sum(each.schedule.seconds for each in drawn)
