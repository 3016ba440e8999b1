"""Programs from PyPI give the same results with `luthier.InferenceSession` in place of ONNX Runtime's class."""

import numpy as np
import pytest

from benchmarks.programs import inputs
from benchmarks.programs.__main__ import difference, main, measure
from benchmarks.programs.catalogue import PROGRAMS
from benchmarks.programs.hosting import refuse_network

pytestmark = pytest.mark.slow


def results_of(name, models):
    """Return what the program finds, which must be the same before a tune and after it."""
    outcome = measure(name, threads=1, seconds=2, rounds=0)
    assert outcome.error <= PROGRAMS[name].tolerance
    assert len(outcome.first.seconds) == outcome.first.builds == models
    assert outcome.later.builds == 0
    return outcome.later.results


def test_rapidocr_reads_a_page():
    lines, _ = results_of("rapidocr", models=3)
    assert [text for text, _ in lines] == inputs.page_lines()


def test_magika_identifies_a_folder():
    labels = dict(results_of("magika", models=1)[0])
    assert len(set(labels.values())) > 30
    assert (labels["words.py"], labels["page.png"], labels["words.tar.gz"]) == ("python", "png", "gzip")


def test_faster_whisper_finds_speech_between_pauses():
    recordings, _ = results_of("faster-whisper", models=1)
    assert all(recordings)
    assert sum(map(len, recordings)) > 3 * len(recordings)


def test_piper_speaks_a_paragraph():
    _, sentences = results_of("piper", models=1)
    assert len(sentences) == len(inputs.SENTENCES)
    assert min(map(np.std, sentences)) > 0.01


def test_the_benchmark_prints_its_table(capsys):
    assert main(["--programs", "magika", "--threads", "2", "--time", "1", "--rounds", "2"]) == 0
    assert "| Magika" in capsys.readouterr().out


def test_other_results_are_an_error():
    expected = ["text"], [[3.0, 4.0]]
    assert difference((["test"], [[3.0, 4.0]]), expected) == np.inf
    assert difference((["text"], [[3.0, 4.5]]), expected) == pytest.approx(0.1)
    assert difference((["text"], [[3.0, np.nan]]), expected) == np.inf


def test_programs_are_refused_the_network():
    refuse_network("socket.connect", (None, "/a/local/socket"))
    with pytest.raises(PermissionError):
        refuse_network("socket.connect", (None, ("127.0.0.1", 9)))
