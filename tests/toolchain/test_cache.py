import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from luthier.folders import cache_folder
from luthier.toolchain import build_executable
from luthier.toolchain.cache import cached
from tests.emulation import wait_until
from tests.runtime.programs import PLATFORM, affine, write

# Compiles, links a program against zig's C library, and links a library: all the ways in which a first run uses zig.
FIRST_RUN = """
import pathlib, subprocess
from luthier.toolchain import build_executable
from tests.runtime.programs import PLATFORM, affine, write
pathlib.Path("main.c").write_text("int main(void) { return 41; }")
assert subprocess.run([build_executable([str(pathlib.Path("main.c").absolute())], PLATFORM)]).returncode == 41
write(pathlib.Path(), affine([1, 2]))
"""


@pytest.fixture
def empty(tmp_path, monkeypatch):
    """Where the cache would be, and where it would move to."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "cache/luthier/toolchain", tmp_path / f"luthier-cache-{os.getuid()}/toolchain"


@pytest.mark.slow
def test_two_first_runs_at_once_after_one_that_was_killed(tmp_path):
    cache, *folders = (tmp_path / name for name in ("100% caché", "killed", "a", "longer name"))
    environment = {**os.environ, "XDG_CACHE_HOME": str(cache), "PYTHONPATH": os.pathsep.join(sys.path)}

    def start(folder):
        folder.mkdir()
        return subprocess.Popen([sys.executable, "-c", FIRST_RUN], cwd=folder, env=environment)

    with start(folders.pop(0)) as killed:
        wait_until(lambda: any("crt1.o" in files or "start-2.33.o" in files for _, _, files in os.walk(cache)))
        killed.kill()
    assert killed.returncode == -signal.SIGKILL
    assert [run.wait() for run in [*map(start, folders)]] == [0, 0]
    expected = write(tmp_path, affine([1, 2])).read_bytes()
    assert [(folder / "model.so").read_bytes() for folder in folders] == [expected, expected]


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: os.truncate(file, file.stat().st_size // 2),
        lambda file: file.write_bytes(bytes(file.stat().st_size)),
        lambda file: file.chmod(0o644),
    ],
    ids=["cut", "zeroed", "not executable"],
)
def test_a_cache_in_which_every_file_is_damaged_heals(empty, tmp_path, damage):
    (source := tmp_path / "main.c").write_text("int main(void) { return 41; }")
    whole = build_executable([str(source)], PLATFORM).read_bytes()
    for file in filter(Path.is_file, empty[0].rglob("*")):
        damage(file)
    program = build_executable([str(source)], PLATFORM)
    assert program.read_bytes() == whole and subprocess.run([program]).returncode == 41


def test_a_damaged_file_is_built_again_and_a_whole_one_is_not(empty):
    builds = []

    def answer():
        return cached("answer", ["question"], lambda output: builds.append(output.write_text("42")))

    answer().write_text("43")
    assert (answer().read_text(), answer().read_text(), len(builds)) == ("42", "42", 2)


@pytest.mark.parametrize("level", ["cache/luthier", "cache/luthier/toolchain"])
def test_a_cache_that_anyone_can_write_is_not_used(empty, tmp_path, level):
    usual, fallback = empty
    assert cache_folder() == usual
    (tmp_path / level).chmod(0o777)
    assert cache_folder() == fallback and fallback.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("flaw", ["open", "a link", "a file", "another user's"])
def test_a_fallback_that_someone_else_prepared_is_not_used(empty, tmp_path, monkeypatch, flaw):
    (tmp_path / "cache").touch()
    if flaw == "another user's":
        monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    named = tmp_path / f"luthier-cache-{os.getuid()}"
    if flaw == "a link":
        named.symlink_to(tempfile.mkdtemp())
    elif flaw == "a file":
        named.touch(0o700)
    else:
        named.mkdir()
        named.chmod(0o770 if flaw == "open" else 0o700)
    folder = cache_folder().parent
    assert folder.resolve() != named.resolve() and folder.parent == tmp_path
    assert folder.stat().st_mode & 0o777 == 0o700 and cache_folder().parent == folder


def test_a_user_without_a_home_gets_the_fallback(empty, tmp_path, monkeypatch):
    def unknown(user):
        raise KeyError(user)

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", unknown)
    assert cache_folder() == empty[1] and [*tmp_path.iterdir()] == [empty[1].parent]
