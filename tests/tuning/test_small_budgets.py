"""A budget that allows no trial claims no speed-up, and the command to resume has one that does."""

import re
from pathlib import Path
from unittest.mock import patch

import pytest

from luthier.devices import Device
from luthier.records import read_records
from tests.api.models import saved
from tests.cli.commands import as_json, shell_words, succeeds
from tests.frontend.models import Net


@pytest.mark.parametrize("budget", ["--time 0.01s --trials 3", pytest.param("--trials 0", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_no_trial_claims_no_gain_and_resuming_reaches_every_task(tmp_path, monkeypatch, budget):
    monkeypatch.chdir(tmp_path)
    net = Net()
    x = net.Conv(net.input(1, 16, 6, 6), net.normal(32, 16, 1, 1))
    net.Conv(net.MaxPool(x, kernel_shape=[2, 2]), net.normal(16, 32, 1, 1))
    words = ("tune", saved(net.case().model, "m.onnx"), "-o", "m.so", "--threads", 1, *budget.split())
    with patch.object(Device, "time_model", autospec=True, side_effect=Device.time_model) as timing:
        ending = succeeds(*words)
    assert timing.call_count == 1  # so no other plan had the chance to be lucky
    (plan,) = read_records([Path("m.records.jsonl")]).plans
    assert plan.tuned_seconds == plan.untuned_seconds
    succeeds("report", "m.records.jsonl", "-o", "m.html")
    assert "measured 0 trials" in ending.out and "0 tuned" in ending.out
    assert not re.search(r"\dx\)", ending.out + Path("m.html").read_text())

    (resume,) = re.findall("to resume: luthier (.*)", ending.err)
    result = as_json(*shell_words(resume))
    assert (result["trials"], result["unmeasured"]) == (3, [])
