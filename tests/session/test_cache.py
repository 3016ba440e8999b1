"""The cache of sessions: keyed by content, bounded, private, and shared by processes that may be killed."""

import gc
import os
import shutil
import subprocess
import sys

import onnx
import pytest
from onnx import parser

from luthier import InferenceSession, te
from luthier.errors import ModelError, ToolchainError, UsageError
from luthier.frontend.custom import CUSTOM_CONVERTERS
from luthier.session import libraries, models
from tests.api.models import saved
from tests.session.models import check, dense, rows

PROGRAM = """\
import logging, os, sys
import luthier

logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(message)s")
renames, replace = int(sys.argv[2]), os.replace

def dying(source, destination):
    global renames
    if "sessions" in str(destination) and (renames := renames - 1) == 0:
        os.kill(os.getpid(), 9)
    replace(source, destination)

os.replace = dying
(y,) = luthier.InferenceSession(sys.argv[1]).run(None, {"x0": [[1, 2, 3, 4]]})
print(y.shape, sorted({"onnx", "llvmlite", "onnxruntime"} & sys.modules.keys()))
"""


def start(path, dies_at_rename=0):
    return subprocess.Popen(
        [sys.executable, "-c", PROGRAM, path, str(dies_at_rename)], stdout=subprocess.PIPE, text=True
    )


def used(model, source=None):
    session = InferenceSession(source or model.SerializeToString())
    check(session, model, rows(3))
    return session


def test_the_key_is_the_content_the_processor_and_the_version(tmp_path, builds, monkeypatch):
    model, other = dense(), dense(seed=1)
    for source in (saved(model, tmp_path / "a.onnx"), saved(model, tmp_path / "b c.onnx"), None):
        used(model, source)
    assert len(builds) == 1
    status = os.stat(path := tmp_path / "a.onnx")
    os.utime(saved(other, path), ns=(status.st_atime_ns, status.st_mtime_ns))
    used(other, path)
    monkeypatch.setattr(libraries, "host_features", lambda: {"other"})
    used(model)
    for module in (libraries, models):
        monkeypatch.setattr(module, "source_digest", lambda: "later")
    used(model)
    assert len(builds) == 4


def test_a_registered_operator_s_library_serves_no_other_definition(request):
    model = parser.parse_model(
        '<ir_version: 8, opset_import: ["org.sessions": 1]> g(float[2] x0) => (float[2] y) {y = org.sessions.Scale(x0)}'
    )
    request.addfinalizer(lambda: CUSTOM_CONVERTERS.pop(("org.sessions", "Scale")))
    for factor in (2, 3):
        te.register("Scale", domain="org.sessions")(lambda x, by=factor: te.compute(x.shape, lambda i: x[i] * by))
        (y,) = InferenceSession(model.SerializeToString()).run(None, {"x0": [1, 2]})
        assert y.tolist() == [factor, 2 * factor]


def test_a_session_outlives_its_cache(tmp_path, cache):
    model, path = dense(), tmp_path / "net.onnx"
    session = used(model, saved(model, path))
    shutil.rmtree(cache)
    check(session, model, rows(100))
    shutil.rmtree(cache)
    saved(dense(seed=1), path)
    with pytest.raises(ModelError, match="file has changed"):
        session.run(None, rows(1000))
    check(session, model, rows(5))


def test_a_cache_that_can_no_longer_be_written_is_a_plain_error(cache):
    session = InferenceSession(dense().SerializeToString())
    (next(cache.iterdir()) / "building.lock").mkdir()  # which even root cannot open
    with pytest.raises(ToolchainError, match="XDG_CACHE_HOME"):
        session.run(None, rows(3))


def test_a_model_may_come_through_a_pipe():
    reading, writing = os.pipe()
    with open(reading), open(writing, "wb") as pipe:
        pipe.write(dense().SerializeToString())
        pipe.close()
        assert InferenceSession(f"/dev/fd/{reading}").get_inputs()[0].shape == ["n", 4]


def test_side_files_are_part_of_the_content_and_may_be_deleted(tmp_path):
    sessions = []
    for seed in (0, 1):
        path = tmp_path / "net.onnx"
        onnx.save(dense(seed), path, save_as_external_data=True, location="net.data", size_threshold=0)
        content = path.read_bytes()
        sessions.append(InferenceSession(path))
        (tmp_path / "net.data").unlink()
    with pytest.raises(ModelError, match=r"net\.data"):
        InferenceSession(path)
    with pytest.raises(ModelError, match="pass the model's path"):
        InferenceSession(content)
    path.unlink()
    for seed, session in enumerate(sessions):
        check(session, dense(seed), rows(3))


def test_a_side_file_outside_the_folder_is_not_copied(tmp_path):
    (tmp_path / "secret").write_bytes(bytes(80))
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(tmp_path / "secret")
    for location in ("../secret", str(tmp_path / "secret"), "link"):
        model = dense()
        onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
        model.graph.initializer[0].ClearField("raw_data")
        (folder / "net.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(ModelError, match="outside the model's folder"):
            InferenceSession(folder / "net.onnx")
    # Nor once the same main file has been met with a side file of its own.
    (tmp_path / "link").write_bytes(bytes(range(80)))
    InferenceSession(shutil.copy(folder / "net.onnx", tmp_path))
    with pytest.raises(ModelError, match="outside the model's folder"):
        InferenceSession(folder / "net.onnx")


@pytest.mark.parametrize("pattern", ["*/*.so", "*/*.json"])
def test_a_damaged_file_is_made_again(cache, pattern):
    used(model := dense())
    gc.collect()
    files = list(cache.glob(pattern))
    for file in files:
        content = file.read_bytes()
        file.unlink()
        file.write_bytes(content[: len(content) // 2])
    assert files and used(model).libraries


def test_the_cache_is_private_and_bounded(cache, monkeypatch):
    def size():
        return sum(file.stat().st_size for file in cache.rglob("*") if file.is_file())

    monkeypatch.setenv("LUTHIER_SESSION_CACHE_MB", "1")
    first, *others = (dense(seed, width=12_000) for seed in range(4))  # each takes about 0.45 MB
    live = used(first)
    (records := live.libraries[0].parent / "records.jsonl").touch()
    for model in others:
        newest = used(model).libraries[0]
        gc.collect()
        assert size() <= 1 << 20 and newest.exists()
    assert not live.libraries[0].exists() and records.exists() and cache.stat().st_mode & 0o777 == 0o700
    check(live, first, rows(100))  # whose model was spared
    monkeypatch.setenv("LUTHIER_SESSION_CACHE_MB", "0")
    (last,) = used(dense()).libraries
    assert {*cache.iterdir()} == {last.parent, records.parent}
    monkeypatch.setenv("LUTHIER_SESSION_CACHE_MB", "1 GB")
    with pytest.raises(UsageError, match="megabytes"):
        InferenceSession(first.SerializeToString())


def test_processes_build_once_and_later_ones_import_no_compiler(tmp_path):
    path = saved(dense(), tmp_path / "net.onnx")
    outputs = [process.communicate()[0] for process in [start(path), start(path)]]
    assert all("(1, 5)" in output for output in outputs) and "".join(outputs).count("compiling net.onnx") == 1
    assert start(path).communicate()[0] == "(1, 5) []\n"


@pytest.mark.slow
@pytest.mark.parametrize("rename", range(1, 7))
def test_a_killed_process_leaves_nothing_in_the_way(tmp_path, cache, rename):
    killed = start(path := saved(dense(), tmp_path / "net.onnx"), rename)
    killed.communicate()
    assert killed.returncode == -9
    used(dense(), path)
    assert not list(cache.glob(".*"))
