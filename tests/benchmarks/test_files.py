"""The benchmark of published files runs from end to end, and fails where outputs differ."""

from dataclasses import replace

import onnx
import pytest

from benchmarks import files
from benchmarks.models.log_mel import log_mel


def run(name, folder, *flags):
    return files.main(["--models", name, "--rounds", "1", "--threads", "2", "--folder", str(folder), *flags])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minilm-int8", "minilm-4bit", "piper", "silero"])
def test_a_published_file_matches_onnx_runtime(name, tmp_path, capsys):
    assert run(name, tmp_path) == 0
    assert files.FILES[name].title in capsys.readouterr().out


@pytest.mark.slow
def test_kokoro_matches_onnx_runtime_at_each_stage():
    kokoro = files.FILES["kokoro"]
    assert files.error_by_stages(kokoro) < kokoro.tolerance


@pytest.mark.slow
def test_a_library_with_other_outputs_fails(tmp_path, monkeypatch, capsys):
    name, path = "log-mel-512", tmp_path / "model.onnx"
    monkeypatch.setitem(files.FILES, name, replace(files.FILES[name], path=lambda: path))
    onnx.save(model := log_mel(512, 160), path)
    assert run(name, tmp_path) == 0
    model.graph.node[1].op_type = "Max"
    onnx.save(model, path)
    assert run(name, tmp_path, "--reuse") == 1
    assert "outputs differ" in capsys.readouterr().err
