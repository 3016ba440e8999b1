"""Folders that are read-only, full or noexec."""

import os
import subprocess
import sys

import pytest

from luthier.devices.transports.transport import build_agent
from luthier.target import host_platform
from tests.api.models import saved, small_net
from tests.install.environments import output_of, with_mounts

SHOW_CACHE = "from luthier.folders import cache_folder; print(cache_folder())"


@pytest.fixture
def folders(tmp_path):
    for name in ("home", "temporary", "out"):
        (tmp_path / name).mkdir()
    return tmp_path / "home", tmp_path / "temporary", tmp_path / "out"


@pytest.mark.parametrize("options", ["rw", "ro", "size=64k", "noexec"])
def test_the_cache_leaves_a_home_that_will_not_do(folders, options):
    home, temporary, _ = folders
    settings = os.environ | {"HOME": str(home), "TMPDIR": str(temporary), "XDG_CACHE_HOME": ""}
    found = output_of(*with_mounts({home: options}), sys.executable, "-c", SHOW_CACHE, env=settings).strip()
    assert found == f"{home / '.cache/luthier' if options == 'rw' else temporary / 'luthier-cache-0'}/toolchain"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mounts", "refused"),
    [
        ({"temporary": "ro"}, None),
        ({"temporary": "noexec"}, None),
        ({"temporary": "size=16k"}, "temporary"),
        ({"home": "size=16k", "temporary": "size=16k"}, "home"),
        ({"out": "size=32k"}, "out"),
    ],
    ids=str,
)
def test_tuning_works_or_names_the_folder(folders, tmp_path, mounts, refused):
    home, temporary, out = folders
    build_agent(host_platform())
    settings = os.environ | {"TMPDIR": str(temporary)} | ({"XDG_CACHE_HOME": str(home)} if "home" in mounts else {})
    model = saved(small_net().model, tmp_path / "net.onnx")
    start = with_mounts({tmp_path / name: options for name, options in mounts.items()})
    command = [sys.executable, "-m", "luthier", "tune", model, "-o", out / "net.so", "--trials", "2", "--threads", "1"]
    ending = subprocess.run([*start, *command], env=settings, capture_output=True, text=True)
    assert ending.returncode == (3 if refused else 0) and "Traceback" not in ending.stderr, ending.stderr
    if refused:
        assert f"error: cannot write build files in {tmp_path / refused}" in ending.stderr, ending.stderr
        assert "free space" in ending.stderr
