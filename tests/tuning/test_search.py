"""The search, on made-up timings."""

import gc
import json
import sys
from collections import Counter
from itertools import count
from statistics import geometric_mean
from unittest.mock import patch
from weakref import WeakSet

import pytest

from luthier.compiler.pipeline import read_model
from luthier.compiler.select.selection import select
from luthier.errors import ToolchainError
from luthier.records import read_records
from luthier.records.autotvm import import_logs
from luthier.tuning.measure.runner import Result
from luthier.tuning.search.cost_model import CostModel
from luthier.tuning.search.tuners import TUNERS
from luthier.tuning.search.tuners.learned import LearnedTuner
from luthier.tuning.search.tuners.posterior import Posterior
from tests.frontend.models import Net
from tests.tuning.replay import MadeUp, Tuned, convolutions, products, true_seconds

PRODUCT = products(rows=96, size=192).model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "records.jsonl"


def default_of(tuned):
    return next(iter(select(tuned.partition, tuned.defaults).instances.values()))


def test_a_repeated_layer_is_tuned_once_and_gets_most_trials(path):
    tuned = Tuned(convolutions(8, 64, 56, gemm=True).model, path, 60)
    convolution, gemm = tuned.search.progress()
    assert (convolution.count, gemm.count) == (8, 1)
    assert convolution.trials + gemm.trials == 60
    assert 1 <= gemm.trials <= 6


@pytest.mark.parametrize("tuner", TUNERS)
def test_every_tuner_keeps_to_its_budget_repeats_nothing_and_picks_its_fastest(path, tuner):
    tuned = Tuned(PRODUCT, path, 40, tuner=tuner)
    assert len({trial.setting for trial in tuned.trials}) == len(tuned.trials) == 40
    assert true_seconds(tuned.chosen()[0]) <= 1.02 * min(tuned.device.seen.values())


def test_only_the_learned_tuner_needs_xgboost(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    with pytest.raises(ToolchainError, match="use --tuner ga"):
        Tuned(PRODUCT, path, 20, tuner="xgb")
    assert len(Tuned(PRODUCT, path, 20, tuner="ga").trials) == 20


def test_a_seed_decides_the_search(tmp_path):
    def settings(name, seed):
        return [trial.setting for trial in Tuned(PRODUCT, tmp_path / name, 20, seed=seed).trials]

    assert settings("a", 1) == settings("b", 1) != settings("c", 2)


def test_the_cost_model_learns_where_the_estimate_is_wrong(tmp_path):
    def late_trials(name, tuner="xgb"):
        runs = (Tuned(PRODUCT, tmp_path / f"{name}{seed}", 60, tuner=tuner, seed=seed) for seed in range(3))
        return geometric_mean(trial.samples[0] for run in runs for trial in run.trials[30:45])

    guided = late_trials("guided")
    with patch.object(LearnedTuner, "_posterior", lambda *_: Posterior([], [], seed=0)):
        trees_alone = late_trials("trees")
        with patch.object(CostModel, "update"):
            unguided = late_trials("unguided")
    assert max(guided, trees_alone) < 0.95 * min(unguided, late_trials("random", "random"))


def test_a_second_run_goes_on_where_the_first_stopped(path):
    Tuned(PRODUCT, path, 15)
    again = Tuned(PRODUCT, path, 15)
    assert len({trial.setting for trial in again.trials}) == len(again.trials) == 30


def test_a_small_space_is_exhausted_and_the_search_ends(path):
    net = Net()
    net.Relu(net.input(4, 4))
    tuned = Tuned(net.case().model, path, 10_000, early_stopping=0)
    assert tuned.search.progress()[0].stopped == "every candidate has been tried"
    assert len({trial.setting for trial in tuned.trials}) == len(tuned.trials) < 10_000


def test_early_stopping_leaves_a_task_without_gain(path):
    tuned = Tuned(PRODUCT, path, 1000, MadeUp(lambda _: 1e-3), early_stopping=10)
    assert len(tuned.trials) == 1 + 10
    assert tuned.search.progress()[0].stopped == "no gain in 10 trials"


def test_a_task_at_the_roofline_is_left_unless_early_stopping_is_off(tmp_path):
    device = MadeUp(lambda instance: instance.task.flops / 1e11)
    device.peak = lambda: (1.01e11, 1e15)
    assert Tuned(PRODUCT, tmp_path / "a", 70, device).search.progress()[0].stopped == "it runs at the device's peak"
    assert len(Tuned(PRODUCT, tmp_path / "b", 70, device, early_stopping=0).trials) == 70


def test_only_the_tasks_asked_for_are_measured(path):
    tuned = Tuned(convolutions(gemm=True).model, path, 8, only=(1,))
    assert set(read_records([path]).trials) == {list(tuned.partition.tasks)[1].signature}


def test_winograd_is_never_tried_when_it_is_barred(tmp_path):
    def spaces(allowed):
        tuned = Tuned(convolutions(1, 64, 28).model, tmp_path / str(allowed), 12, winograd=allowed)
        return {trial.setting.space for trial in tuned.trials}

    assert "winograd" in spaces(True) - spaces(False)


def test_the_timeout_follows_a_slow_default(path):
    tuned = Tuned(PRODUCT, path, 10, MadeUp(lambda _: 30.0))
    assert not tuned.session.failures
    assert all(30 < timing.timeout <= 400 for timing in tuned.device.timings)


def test_a_timeout_that_is_too_short_names_the_layer_and_the_flag(path):
    tuned = Tuned(PRODUCT, path, 10, MadeUp(lambda _: 30.0), timeout=5)
    assert any('"MatMul0"' in note and "--timeout 5" in note for note in tuned.session.notes)
    assert not Tuned(PRODUCT, path, 5, MadeUp(lambda _: 30.0)).session.failures
    assert tuned.look_up().counts["tuned"] == 1


@pytest.mark.parametrize("kind", ["build_failed", "crashed", "wrong_result"])
def test_a_task_whose_candidates_all_fail_stops_early_and_keeps_its_default(path, kind):
    tuned = Tuned(PRODUCT, path, 500, MadeUp(lambda _: Result(failure=kind, message="the cause")))
    assert len(tuned.trials) < 15
    assert f"{kind}: the cause" in tuned.session.notes[-1]
    assert tuned.chosen()[0].candidate == default_of(tuned).candidate
    assert "every trial failed" in tuned.look_up().summary


@pytest.mark.parametrize("trials", [1, 2, 4, 40])
def test_the_default_is_measured_first_and_is_not_lost_to_noise(path, trials):
    tuned = Tuned(PRODUCT, path, trials, MadeUp(lambda _: 1e-3, noise=0.05))
    assert tuned.trials[0].default
    assert tuned.chosen()[0].candidate == default_of(tuned).candidate


def test_drift_is_reported_and_does_not_hide_a_later_winner(path):
    numbers, winners = count(1), []

    def seconds(instance):
        number = next(numbers)
        if number == 40:
            winners.append(instance.candidate)
        return {1: 1e-3, 10: 0.9e-3, 40: 0.8e-3}.get(number, 1.1e-3)

    tuned = Tuned(PRODUCT, path, 60, MadeUp(seconds, lambda trials: 2.5 if trials >= 30 else 1, noise=0.02))
    assert [instance.candidate for instance in tuned.chosen()] == winners
    assert any("drift" in note and "2.5 times" in note for note in tuned.session.notes)


def test_what_wins_on_a_layer_is_tried_on_its_twin(path):
    net = Net()
    net.MatMul(net.Relu(net.MatMul(net.input(96, 192), net.normal(192, 192))), net.normal(192, 192))
    Tuned(net.case().model, path, 40, only=(0,))
    winner = Tuned(net.case().model, path, 0).chosen()[0].candidate
    tuned = Tuned(net.case().model, path, 7, only=(1,))
    assert winner != default_of(tuned).candidate
    assert winner.choices in [trial.setting.choices for trial in tuned.trials[40:]]


@pytest.mark.parametrize("seed", range(3))
def test_one_of_two_twins_searches_and_the_other_keeps_up(path, seed):
    net = Net()
    twins = net.MatMul(net.Relu(net.MatMul(net.input(96, 192), net.normal(192, 192))), net.normal(192, 192))
    tuned = Tuned(net.case(twins, net.MatMul(net.input(48, 512), net.normal(512, 256))).model, path, 70, seed=seed)
    follower, leader = sorted([*tuned.search.histories.values()][:2], key=lambda history: history.trials)
    assert 1 < follower.trials < leader.trials / 2
    assert follower.speed_up > 1.1


def test_another_layout_wins_when_it_measures_faster(tmp_path):
    for layout in ("blocked16", "channels-last"):

        def seconds(instance, layout=layout):
            is_copy = instance.task.steps[0].operator == "copy"
            return 1e-6 if is_copy else 1e-3 if instance.schedule.layouts[-1] == layout else 2e-3

        tuned = Tuned(convolutions(3, 32).model, tmp_path / layout, 20, MadeUp(seconds))
        assert {instance.schedule.layouts[-1] for instance in tuned.chosen()} == {layout}
        assert Counter(entry.kind for entry in read_records([tuned.path]).entries)["conversion"] >= 2


def test_a_lead_within_noise_does_not_change_a_layout(path):
    model = convolutions(1, 32).model
    usual = default_of(Tuned(model, path, 0)).schedule.layouts

    def outcome(instance):
        if instance.task.steps[0].operator == "copy":
            return 1e-7
        return 1e-3 if instance.schedule.layouts == usual else Result((0.98e-3, 0.98e-3))

    tuned = Tuned(model, path, 12, MadeUp(outcome))
    assert {trial.samples for trial in tuned.trials} > {(0.98e-3, 0.98e-3)}
    assert tuned.chosen()[0].schedule.layouts == usual


@pytest.mark.parametrize("whole_seconds", [1e-3, 5e-3])
def test_a_block_runs_whole_only_if_that_measures_faster(path, whole_seconds):
    net = Net()
    expanded = net.Conv(net.input(1, 16, 14, 14), net.normal(64, 16, 1, 1))
    net.Conv(net.Conv(expanded, net.normal(64, 1, 3, 3), group=64, pads=[1, 1, 1, 1]), net.normal(16, 64, 1, 1))
    (block,) = read_model(net.case().model).blocks
    device = MadeUp(lambda instance: whole_seconds if instance.task == block.whole.task else 1e-3)
    assert len(Tuned(net.case().model, path, 10, device).chosen()) == (1 if whole_seconds < 3e-3 else 3)


def test_an_imported_hint_is_tried_early_and_compile_ignores_it(path, tmp_path):
    tensors = [["TENSOR", [1, 32, 20, 20], "float32"], ["TENSOR", [32, 32, 3, 3], "float32"]]
    line = {
        "input": ["llvm -mcpu=core-avx2", "conv2d_NCHWc.x86", [*tensors, [1, 1], [1, 1, 1, 1], [1, 1], "NCHW"], {}],
        "config": {"entity": [["tile_oc", "sp", [-1, 8]], ["tile_ow", "sp", [-1, 10]]]},
        "result": [[0.001], 0, 1.0, 0.0],
    }
    (tmp_path / "log").write_text(json.dumps(line))
    import_logs([tmp_path / "log"], path)
    model = convolutions(1, 32, 20).model
    assert Tuned(model, path, 0).look_up().counts["default"] == 1

    def tiles(records):
        trials = Tuned(model, records, 4, tuner="descent", winograd=False).trials
        return {dict(trial.setting.choices)["tile"] for trial in trials}

    assert "10x1" in tiles(path) - tiles(tmp_path / "unhinted")


def test_a_long_history_lets_go_of_slow_schedules_and_keeps_the_fastest(tmp_path):
    alive = WeakSet()

    class Watched(MadeUp):
        def measure(self, instances, timing):
            alive.update(instances)
            return super().measure(instances, timing)

    with patch.multiple("luthier.tuning.search.history", _FASTEST_RESTORED=5, _OTHERS_RESTORED=5):
        tuned = Tuned(PRODUCT, tmp_path / "r", 80, Watched(), tuner="random", early_stopping=0)
    gc.collect()
    (history,) = (each for each in tuned.search.histories.values() if each.trials >= 80)
    assert len(alive) < 30
    fastest = min(seconds for (task, _), seconds in tuned.device.seen.items() if task == history.task)
    assert min(each.score.seconds for each in history.measured) == pytest.approx(fastest, rel=0.01)
