import fcntl
import io
import json
import os
import pty
import re
import shlex
import signal
import struct
import subprocess
import sys
import termios
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

import luthier
from luthier.cli.progress import Board, Lines
from luthier.cli.resnet import INPUT, INPUT_SHAPE, resnet18
from luthier.options.tuning import TuneOptions
from luthier.records import read_records
from luthier.tuning.progress import Progress, TaskProgress
from tests.api.models import saved, small_net
from tests.cli.commands import as_json, succeeds
from tests.frontend.models import assert_same, run_reference

CASE = small_net()
TASK = TaskProgress(7, "conv3x3+add+add+relu 1x128x28x28 -> 1x128x28x28", 2, 2e-3, 1.5e-3, 123.4, 40, {}, None)
FAILING = replace(TASK, failures={"crashed": 2, "timeout": 1})


def progress(*tasks, current=7):
    return Progress("searching", "x86-64-v3", 95.0, 40, tasks[0].failures, tasks, current)


def test_the_json_that_scripts_rely_on(tuned):
    result = tuned.result
    assert result["tasks"] == {"tuned": 2, "transferred": 0, "default": 0}
    assert (result["trials"], result["failures"], result["records"]) == (6, {}, str(tuned.records))
    assert 0 < result["search_seconds"] < result["seconds"]
    assert 0 < result["tuned_ms"] <= result["untuned_ms"]


@pytest.mark.slow
def test_the_printed_command_resumes_a_run_that_left_tasks_unmeasured():
    saved(small_net(declared=["n", 4, 6, 6]).model, "it's a model.onnx")
    flags = ("--trials", 1, "--shape", "x0=1x4x6x6", "--device", "local:threads=1,isa=v2", "--tuner", "random")
    ending = succeeds("tune", "it's a model.onnx", "-o", "my net.so", *flags)
    assert "target: x86-64-v2 on 1 thread" in ending.err and "1 task unmeasured" in ending.err
    assert re.search(r"left, task \d \(.*\): best \S+ [um]s, \S+ GFLOP/s, 1 trial\n", ending.err)
    assert "\x1b" not in ending.err and re.search(r"latency: .* untuned, .* tuned", ending.out)
    (resume,) = re.findall(r"luthier (tune .*)", ending.err)
    result = as_json(*shlex.split(resume))
    assert (result["trials"], result["tasks"]["tuned"], result["unmeasured"]) == (1, 2, [])


def test_every_flag_reaches_the_tuner(tuned, monkeypatch):
    seen = []

    def stop(tuner, options, command):
        seen.extend(([path.name for path in tuner._session.paths], tuner._session.options, (options, command({}))))
        assert not tuner._partition.winograd
        raise KeyboardInterrupt

    monkeypatch.setattr("luthier.tuning.model.ModelTuner.run", stop)
    Path("b").touch()
    flags = (
        "--time 1m30s --trials 9 --tuner ga --seed 4 --early-stopping 0 --only 0,2 --number 2 --repeat 3 --no-winograd "
        "--min-repeat-ms 1.5 --timeout 500ms --build-timeout 7 --cache flush --records a --records b --prefix p"
    )
    assert luthier.cli.main(["tune", str(tuned.model), "-o", "m.so", *flags.split()]) == 130
    assert luthier.cli.main(shlex.split(seen[2][1])[1:]) == 130
    expected = TuneOptions(90, 9, "ga", 4, 0, (0, 2), 2, 3, 1.5, 0.5, 7, "flush")
    for records, options, (build, _) in (seen[:3], seen[3:]):
        assert (records, options, build.prefix) == (["a", "b"], expected, "p")


def test_ctrl_c_on_a_terminal_keeps_the_records_and_builds_from_them(tuned):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    words = ["tune", tuned.model, "-o", "m.so", "--threads", "1", "--early-stopping", "0", "--json"]
    with subprocess.Popen(
        [sys.executable, "-m", "luthier", *words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(terminal)
        shown, is_running = b"", True
        try:
            while chunk := os.read(screen, 4096):
                shown += chunk
                if is_running and re.search(rb"searching for \S+ [1-9]", shown):
                    os.killpg(process.pid, signal.SIGINT)
                    is_running = False
        except OSError:  # how a terminal says that the program has left it
            os.close(screen)
        result = json.loads(process.stdout.read())
    assert process.returncode == 130 and result["interrupted"] and result["tasks"]["tuned"] > 0
    assert b"GFLOP/s" in shown and b"Traceback" not in shown
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l"), "the cursor is shown again"
    assert len(read_records(["m.records.jsonl"]).entries) >= result["trials"] > 0
    assert_same(luthier.load("m.so").run(CASE.inputs), run_reference(CASE.model, CASE.inputs))


def test_ctrl_c_in_python_builds_and_then_stops_the_script(tuned, monkeypatch):
    def interrupt(self, trial):
        raise KeyboardInterrupt

    monkeypatch.setattr("luthier.tuning.progress.Observer.trial", interrupt)
    with pytest.raises(KeyboardInterrupt):
        luthier.tune(tuned.model, "m.so", threads=1)
    assert_same(luthier.load("m.so").run(CASE.inputs), run_reference(CASE.model, CASE.inputs))


@pytest.mark.parametrize("width", [80, 200])
def test_the_board_fits_the_terminal_and_shows_the_current_task(width):
    console = Console(file=io.StringIO(), width=width, height=24)
    board = Board(console)
    others = [replace(TASK, number=number, best_seconds=1.0, stopped="at its roofline") for number in range(10, 70)]
    board.progress(progress(FAILING, *others))
    console.print(board)
    lines = console.file.getvalue().splitlines()
    assert len(lines) < 24 and max(map(len, lines)) <= width
    assert re.search(r"^ 7  conv3x3.* 1\.50 ms +123\.4 +40  2 crashed, 1 timeout", lines[1])
    assert lines[-2] == "and 43 more tasks"
    assert re.fullmatch(r"1:\d\d left, searching for x86-64-v3, 40 trials \(failed: 2 crashed, 1 timeout\)", lines[-1])


def test_a_note_on_the_board_is_text_on_one_line():
    console = Console(file=io.StringIO(), width=20)
    Board(console).note("layer [red]a[/red] :smile: \x1b[2J failed")
    assert console.file.getvalue() == "note: layer [red]a[/red] :smile: \\x1b[2J failed\n"


def test_plain_lines_tell_only_news(capsys):
    lines = Lines()
    for task in (TASK, replace(TASK, trials=41), FAILING, replace(FAILING, best_seconds=1e-3)):
        lines.progress(progress(task))
    assert [line.partition("): ")[2] for line in capsys.readouterr().err.splitlines()[1:]] == [
        "best 1.50 ms, 123.4 GFLOP/s, 40 trials",
        "best 1.50 ms, 123.4 GFLOP/s, 40 trials, failed: 2 crashed, 1 timeout",
        "best 1.00 ms, 123.4 GFLOP/s, 40 trials, failed: 2 crashed, 1 timeout",
    ]


def test_the_demos_model_is_resnet18():
    model = resnet18()
    # Torchvision's 11,689,512 parameters, less one of the two that each of 4,800 normalised channels has.
    assert sum(int(np.prod(each.dims)) for each in model.graph.initializer) == 11_689_512 - 4_800
    (scores,) = run_reference(model, {INPUT: np.ones(INPUT_SHAPE, np.float32)}).values()
    assert scores.shape == (1, 1000) and 0.01 < scores.std() < 100


@pytest.mark.parametrize("has_reference", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_demo_with_a_small_model_in_its_place(monkeypatch, has_reference):
    monkeypatch.setattr("luthier.cli.resnet.resnet18", lambda: CASE.model)
    monkeypatch.setattr("luthier.cli.resnet.INPUT", "x0")
    monkeypatch.setattr("luthier.cli.resnet.INPUT_SHAPE", (1, 4, 6, 6))
    if not has_reference:
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    out = succeeds("demo", "--time", "0.5", "--threads", 1).out
    engines = re.findall(r"^(.+?) +[\d.]+ [um]s +[\d.]+x$", out, re.MULTILINE)
    assert engines == ["Luthier, untuned", "Luthier, tuned", "ONNX Runtime"][: 2 + has_reference]
    assert ("pip install onnxruntime" in out) != has_reference and not os.listdir()


@pytest.mark.slow
def test_the_demo():
    result = as_json("demo")
    assert min(result["untuned_ms"], result["tuned_ms"], result["onnxruntime_ms"], result["trials"]) > 0
    assert result["difference"] < 2e-4
