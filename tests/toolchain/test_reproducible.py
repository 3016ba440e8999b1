"""The same inputs give the same bytes, wherever and whenever they are built."""

import os
import shutil
import subprocess
import sys

import onnx
import pytest

import luthier
from tests.api.models import small_net
from tests.toolchain.deployed import cases

BUILD = """
import sys, luthier
for target, name in zip(sys.argv[1::2], sys.argv[2::2]):
    luthier.compile("model.onnx", "out/" + name, targets=[target], weights="separate" if "apart" in name else "embed")
"""


@pytest.mark.parametrize(
    "builds",
    [
        "x86-64-windows a.dll x86-64-v2 b.a",
        pytest.param("x86-64 a.so x86-64-windows b.lib x86-64-android apart.so", marks=pytest.mark.slow),
        pytest.param(
            "aarch64-android a.so armv7-android b.a aarch64-linux c.a armv7-linux d.so", marks=pytest.mark.slow
        ),
    ],
)
def test_another_folder_cache_installation_and_hash_seed(builds, tmp_path):
    elsewhere = tmp_path / "another installation"
    shutil.copytree(os.path.dirname(luthier.__file__), elsewhere / "luthier")
    settings = {
        "here": {"PYTHONHASHSEED": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
        "far away": {
            "PYTHONHASHSEED": "2",
            "PYTHONPATH": os.pathsep.join([str(elsewhere), *sys.path]),
            "XDG_CACHE_HOME": str(tmp_path / "cache"),
            "TZ": "Asia/Tokyo",
        },
    }
    results = []
    for name, environment in settings.items():
        (tmp_path / name / "out").mkdir(parents=True)
        onnx.save(cases()["one"].model, tmp_path / name / "model.onnx")
        command = [sys.executable, "-c", BUILD, *builds.split()]
        subprocess.run(command, cwd=tmp_path / name, env=os.environ | environment, check=True)
        results.append({file.name: file.read_bytes() for file in (tmp_path / name / "out").iterdir()})
    first, second = results
    assert first.keys() == second.keys() >= set(builds.split()[1::2])
    assert [name for name in first if first[name] != second[name]] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "name"),
    [("x86-64-v2", "m.a"), ("x86-64-windows -mcpu=nehalem", "m.dll"), ("x86-64-windows -mcpu=nehalem", "m.lib")],
)
def test_compile_repeats_what_tune_wrote(target, name, tmp_path):
    (tmp_path / "again").mkdir()
    tuned = luthier.tune(small_net().model, tmp_path / name, targets=[target], trials=6)
    luthier.compile(
        small_net().model, tmp_path / "again" / name, targets=[target], records=[tuned.records], strict=True
    )
    assert (tmp_path / "again" / name).read_bytes() == (tmp_path / name).read_bytes()
