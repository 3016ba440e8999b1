"""A stand-in phone: a folder, a stand-in adb, and qemu over glibc. It tests code and linking, and not bionic's ABI."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest

from luthier.target import host_platform
from luthier.toolchain import link_objects
from luthier.toolchain.cache import cached
from luthier.toolchain.zig import run_zig
from tests.emulation import emulator
from tests.toolchain.objects import compile_c

HERE = Path(__file__).parent
SERIAL = "R5CT20"
# By core: ARM's part number, and kHz.
CORES = [(0xD05, 1_800_000)] * 4 + [(0xD41, 2_400_000)] * 3 + [(0xD44, 3_000_000)]
FAST = "Cortex-X1 3.00 GHz x1 + Cortex-A78 2.40 GHz x3"
ZONE = "sys/class/thermal/thermal_zone3"
# By machine: the ABIs that it lists, and the glibc that passes floats as Android does.
_MACHINES = {
    "aarch64": ("arm64-v8a,armeabi-v7a,armeabi", "aarch64-linux-gnu"),
    "armv7": ("armeabi-v7a,armeabi", "arm-linux-gnueabi"),
    "x86_64": ("x86_64,arm64-v8a", "x86_64-linux-gnu"),
}


def _libc(triple):
    source = HERE / "phone_libc.c"
    command = ["cc", "-target", f"{triple}.2.17", "-O2", "-shared", "-Wl,-soname,libc.so", source, "-o"]
    return cached("libc.so", [triple, source.read_bytes()], lambda output: run_zig([*command, output], output.parent))


class Phone:
    def __init__(self, root, machine="aarch64", core=None):
        """With the machine x86_64, it is Android's emulator, which runs on this machine's own processor."""
        self.root, self.folder = root, root / "data/local/tmp"
        abis, triple = _MACHINES[machine]
        if machine == "x86_64":
            glibc = Path(re.search(r"/\S+/libc\.so\.6", Path("/proc/self/maps").read_text())[0]).parent
            libraries = [glibc / name for name in ("libm.so.6", "libdl.so.2", "ld-linux-x86-64.so.2")]
            start = [f"{root}/system/bin/linker64", "--library-path", f"{root}/lib"]
        else:
            libraries = list(Path("/usr", triple, "lib").glob("*.so.*")) or pytest.skip(f"glibc for {triple} is absent")
            qemu, _, _, *cpu = emulator(core or ("cortex-a76" if machine == "aarch64" else "cortex-a7"))
            start = [qemu, "-L", str(root), *cpu]
        self.folder.mkdir(parents=True)
        for library in libraries:
            self._link(f"lib/{library.name}", library)
        self._link("lib/libc.so", _libc(triple))
        self._link("lib/libm.so", "libm.so.6")
        self._link("lib/libdl.so", "libdl.so.2")
        loader = next(library for library in libraries if library.name.startswith("ld-linux"))
        self._link("system/bin/linker" if machine == "armv7" else "system/bin/linker64", loader)
        preloaded = link_objects(compile_c([HERE / "phone_emulate.c"], host_platform()), host_platform())
        (root / "emulate.so").write_bytes(preloaded)
        self._script("emulator", f'unset LD_PRELOAD; exec {shlex.join(start)} "$@"')
        self._script("host/adb", f'exec {shlex.join([sys.executable, "-IS", str(HERE / "adb.py")])} "$@"')
        self._script("bin/getprop", 'cat "$PHONE_ROOT/properties/$1" 2>/dev/null; echo')
        self._script("bin/dumpsys", 'cat "$PHONE_ROOT/services/$1"')
        self.set_properties("34", abis)
        self.set_cores(CORES)
        self.attach({SERIAL: "device"})
        self.write("proc/sys/kernel/random/boot_id", "another machine")
        self.write("sys/class/kgsl/kgsl-3d0/gpu_model", "Adreno660v2")
        self.write(f"{ZONE}/type", "cpu-1-0-usr")
        self.write(f"{ZONE}/temp", "41000")

    def write(self, name, text):
        """Atomically, since the agent may be reading."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".new").write_text(text)
        path.with_suffix(".new").replace(path)

    def attach(self, phones):
        self.write("phones", "".join(f"{serial}\t{state}\n" for serial, state in phones.items()))

    def unplug(self):
        self.attach({})
        for shell in map(int, self.take("shells")):
            with contextlib.suppress(OSError):
                # Most have ended, and their numbers may be another process's by now.
                if os.fsencode(self.folder) in Path(f"/proc/{shell}/cmdline").read_bytes():
                    os.killpg(shell, signal.SIGKILL)

    def set_properties(self, level, abis):
        self.write("properties/ro.build.version.sdk", level)
        self.write("properties/ro.product.cpu.abilist", abis)
        self.write("properties/ro.product.cpu.abi", abis.split(",")[0])

    def set_cores(self, cores):
        entry = "processor\t: {}\nCPU implementer\t: 0x41\nCPU part\t: {:#x}\n\n"
        self.write("proc/cpuinfo", "".join(entry.format(number, part) for number, (part, _) in enumerate(cores)))
        for number, (_, speed) in enumerate(cores):
            folder = f"sys/devices/system/cpu/cpu{number}"
            self.write(f"{folder}/cpufreq/cpuinfo_max_freq", f"{speed}\n")
            for name, text in {"level": "2", "type": "Unified", "size": "128K" if number < 4 else "512K"}.items():
                self.write(f"{folder}/cache/index2/{name}", f"{text}\n")

    def set_chip(self, chip):
        """One of tests.target.chips, with eight cores."""
        shutil.rmtree(self.root / "sys/devices/system/cpu")
        for name, text in chip.files().items():
            self.write(name, text)

    def idle(self, parked, files=(), wakes=True):
        """Parks some cores, and shows other files, until there is enough work."""
        for name in ("idle", "woken"):
            shutil.rmtree(self.root / name, ignore_errors=True)
        state = dict(files) | {"parked": str(sum(1 << core for core in parked))} | ({"wakes": ""} if wakes else {})
        for name, text in state.items():
            self.write(f"idle/{name}", text)

    def take(self, log):
        """The lines since the last time."""
        path = self.root / log
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return lines

    def files(self):
        return sorted(path for path in self.folder.rglob("*") if path.is_file())

    def _link(self, name, target):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).symlink_to(target)

    def _script(self, name, line):
        self.write(name, f"#!/bin/sh\n{line}\n")
        (self.root / name).chmod(0o755)
