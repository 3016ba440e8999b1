import onnx
import pytest

from luthier.errors import UsageError
from luthier.records import read_records
from luthier.tuning.stepwise import Builder, Runner, extract_tasks, tune_tasks
from tests.tuning.replay import convolutions, products


def test_the_tasks_given_share_the_trials_and_each_trial_reaches_the_callbacks(tmp_path):
    convolution, gemm = extract_tasks(convolutions(3, gemm=True).model, threads=1)
    (product,) = extract_tasks(products().model, threads=1)
    assert (convolution.count, gemm.number, product.flops) == (3, 1, 2 * 24 * 48 * 48)
    seen, runner = [], Runner(repeat=2, cache="flush")
    result = tune_tasks(
        [gemm, product], tuner="random", trials=6, runner=runner, records=tmp_path / "r", callbacks=[seen.append]
    )
    assert result.trials == len(seen) == 6
    assert {trial.task for trial in seen} == {gemm, product}
    assert all(trial.seconds > 0 and trial.failure is None for trial in seen)
    entries = read_records([result.records]).entries
    assert {(entry.cache, entry.machine.threads) for entry in entries} == {("flush", 1)}
    assert max(len(entry.samples) for entry in entries) == 2


def test_mistakes_are_named(tmp_path):
    tasks = extract_tasks(products().model)
    for words, mistake in {
        "timeout": lambda: Builder(timeout=0),
        "repeat": lambda: Runner(repeat=0),
        "not a task": lambda: tune_tasks(["conv"], records=tmp_path / "r"),
        "tuner": lambda: tune_tasks(tasks, records=tmp_path / "r", tuner="xgboost"),
        "callback": lambda: tune_tasks(tasks, records=tmp_path / "r", callbacks=[3]),
        "unknown device": lambda: tune_tasks(tasks, records=tmp_path / "r", runner=Runner("pixel")),
        "priority": lambda: Runner("key:pixel", priority="high"),
    }.items():
        with pytest.raises(UsageError, match=words):
            mistake()


@pytest.mark.slow
def test_a_tilde_is_the_home_folder_only_where_a_shell_would_take_it_so(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    onnx.save(products().model, tmp_path / "m.onnx")
    tune_tasks(extract_tasks("~/m.onnx"), records="~old.jsonl", trials=0)
    assert (tmp_path / "~old.jsonl").exists()
