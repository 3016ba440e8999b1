"""State whose rows are written at places that data gives: TensorScatter, GroupQueryAttention and index_copy."""

import os
import signal
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import luthier
from luthier.errors import LuthierError
from tests.frontend.models import Net
from tests.platforms.machines import machine_for
from tests.state.small_decoders import BATCHED, Decoder, check_steps

SLOW_KINDS = (pytest.param(kind, marks=pytest.mark.slow) for kind in ("scatter", "indexed", "fixed", "reread"))


@pytest.mark.parametrize("kind", ["ring", "grouped", *SLOW_KINDS])
def test_rows_are_written_in_place_and_put_back_after_a_failure(kind, tmp_path):
    plans = check_steps([kind] * 2, tmp_path)["variants"][0]["plans"]
    assert {state.get("in_place", False) for plan in plans for state in plan["state"]} == {kind != "reread"}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_run_that_is_stopped_puts_its_rows_back(dtype, tmp_path):
    net = Net(opset=24)
    cache, row = net.input(1, 3, 1, dtype=dtype), net.input(1, 1, 1, dtype=dtype)
    start, turns = net.feed([0]), net.feed(0)
    written = net.TensorScatter(cache, row, start)
    body = net.graph(lambda _, go, x: (go, net.Neg(x)), np.int64(0), np.True_, net.inputs[cache])
    result = net.Loop(turns, None, written, body=body)
    luthier.compile(net.case(result, written).model, tmp_path / "rows.so", state={cache: written})
    with luthier.load(tmp_path / "rows.so") as library:

        def run(value, place, count=0):
            inputs = {row: np.full((1, 1, 1), value, dtype), start: np.array([place]), turns: np.array(count)}
            return library.run(inputs)[result].ravel().tolist()

        assert library.description["variants"][0]["plans"][0]["state"][0]["in_place"]
        assert run(1, 0) == [1, 0, 0]
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            run(2, 0, 2**62)
        assert run(3, 2) == [1, 0, 3]


@pytest.mark.slow
def test_on_aarch64_under_qemu(tmp_path):
    decoder, machine = Decoder("ring", "fixed", "grouped", "indexed"), machine_for("aarch64-linux", tmp_path, None)
    decoder.compile(tmp_path, machine.platform)
    command = machine.link(Path(__file__).with_name("serving.c"), tmp_path, "decoder.so")
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:

        def run(inputs):
            for array in (inputs[name] for name in decoder.net.inputs if name in inputs):
                program.stdin.write(np.int64(array.shape).tobytes().ljust(64) + array.tobytes().ljust(4096))
            program.stdin.flush()
            message, data, like = program.stdout.read(512).rstrip(b"\0"), program.stdout.read(4096), inputs[decoder.x]
            if message:
                raise LuthierError(message.decode())
            return {decoder.result: np.frombuffer(data, np.float32, like.size).reshape(like.shape)}

        assert len(list(decoder.steps(SimpleNamespace(run=run), BATCHED))) == len(BATCHED)
    assert program.returncode == 0
