"""The example that exports a PyTorch module and tunes it."""

import runpy
import sys

import numpy as np
import pytest

import luthier
from luthier.records import read_records
from tests.cli.commands import as_json
from tests.docs.pages import CHECKOUT


@pytest.mark.slow
def test_the_tuned_library_gives_what_pytorch_does_at_any_length(tmp_path, monkeypatch, capsys):
    import torch

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["from_pytorch.py", "12"])
    module = runpy.run_path(str(CHECKOUT / "examples" / "from_pytorch.py"), run_name="__main__")["module"]
    assert "640 frames: [1, 640, 10]" in capsys.readouterr().out
    assert read_records([tmp_path / "tagger.records.jsonl"]).trials
    with luthier.load("tagger.so") as library, torch.no_grad():
        assert library.dims == {"frames": (1, 1000)}
        for frames in (1, 2, 31, 100, 257, 1000):
            audio = torch.randn(1, 40, frames)
            np.testing.assert_allclose(library.run({"audio": audio})["scores"], module(audio), rtol=0, atol=2e-5)
    assert as_json("compare", "tagger.onnx", "tagger.so", "--dim", "frames=300", "--time", 0)["agrees"]
