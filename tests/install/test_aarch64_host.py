"""Luthier itself on AArch64 Linux: an AArch64 Python with AArch64 wheels, under qemu."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.api.models import saved, small_net
from tests.emulation import program
from tests.frontend.models import assert_same, run_reference
from tests.install.environments import clean_copy, output_of, without_checkout

pytestmark = pytest.mark.slow

CASE = small_net()
PYTHON = "3.11"
# This qemu would show the host's own file. These are the lines of a Raspberry Pi 5's core.
CORE = """\
processor\t: {}
Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU part\t: 0xd0b

"""
# Luthier starts zig, its builders and its agent, so qemu must run every AArch64 program, and not just the first.
# Linux keeps the rule within the namespace. It matches an ELF header's machine, at byte 18.
WITH_QEMU = r"""
mount -t binfmt_misc none /proc/sys/fs/binfmt_misc &&
printf %s ":aarch64:M:18:\xb7\x00::$1:" > /proc/sys/fs/binfmt_misc/register &&
mount --bind "$2" /proc/cpuinfo && shift 2 && exec "$@"
"""
# The runtime's C takes minutes to compile under qemu. The AArch64 zig still compiles each library's tables, and links.
FILL_CACHE = """\
from luthier.toolchain.compiling import object_file
from luthier.toolchain.sources import AGENT_SOURCES, RUNTIME_FOLDER, RUNTIME_SOURCES

for name in (*RUNTIME_SOURCES, *AGENT_SOURCES):
    object_file(RUNTIME_FOLDER / name, "aarch64-linux")
"""
BUILD = """\
import json
import platform

import luthier

luthier.compile("net.onnx", "untuned.so")
result = luthier.tune("net.onnx", "tuned.so", trials=4, threads=2, timeout=60, build_timeout=300)
print(json.dumps([platform.machine(), result.trials, result.failures]))
"""


@pytest.fixture
def python(tmp_path):
    """A function that runs Python with Luthier installed, on a Cortex-A76."""
    (tmp_path / "cpuinfo").write_text("".join(map(CORE.format, range(os.cpu_count()))))
    start = [program("unshare"), "--map-root-user", "--mount", program("sh"), "-c", WITH_QEMU, "sh"]
    start += [program("qemu-aarch64"), tmp_path / "cpuinfo"]
    if subprocess.run([*start, "true"], capture_output=True).returncode:
        pytest.skip("binfmt_misc in a namespace needs Linux 6.7, and permission to make one")
    prefix = tmp_path / "python"
    create = [program("micromamba"), "create", "--yes", "--prefix", prefix, "--platform", "linux-aarch64"]
    output_of(*create, "--override-channels", "--channel", "conda-forge", f"python={PYTHON}")
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 37)]
    install = [sys.executable, "-m", "pip", "install", "--no-compile", "--only-binary=:all:", *platforms]
    packages = f"--target={prefix}/lib/python{PYTHON}/site-packages"
    output_of(*install, f"--python-version={PYTHON}", packages, clean_copy(tmp_path / "source"), env=without_checkout())
    cache = {"XDG_CACHE_HOME": f"{tmp_path}/cache"}
    output_of(sys.executable, "-c", FILL_CACHE, env=os.environ | cache)
    settings = without_checkout() | cache | {"QEMU_LD_PREFIX": "/usr/aarch64-linux-gnu", "QEMU_CPU": "cortex-a76"}
    yield lambda *words, **more: output_of(*start, prefix / "bin/python", *words, cwd=tmp_path, env=settings | more)
    shutil.rmtree(prefix)  # pytest would keep it, and it is large


def test_compile_and_tune_on_aarch64(python, tmp_path):
    saved(CASE.model, tmp_path / "net.onnx")
    np.savez(tmp_path / "in.npz", **CASE.inputs)
    assert json.loads(python("-c", BUILD)) == ["aarch64", 4, {}]
    assert "Cortex-A76" in (tmp_path / "tuned.records.jsonl").read_text()
    # A Raspberry Pi 5 has pages of 16 KiB, and some servers of 64. With those, qemu now and then refuses zig memory.
    for name, page in (("untuned", "16384"), ("tuned", "65536")):
        run = f"-m luthier run {name}.so --input in.npz --output out.npz --json"
        assert json.loads(python(*run.split(), QEMU_PAGESIZE=page))["variant"] == "aarch64-linux"
        assert_same(dict(np.load(tmp_path / "out.npz")), run_reference(CASE.model, CASE.inputs))
