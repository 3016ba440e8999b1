"""A way to run each platform's code here. ARM is emulated, Windows is Wine, and Android is glibc in bionic's place."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from luthier.target import host_features
from luthier.toolchain import build_executable
from luthier.toolchain.compiling import compile_once
from luthier.toolchain.linking import link_shared
from tests.devices.phone import Phone
from tests.emulation import emulator
from tests.toolchain.wine import WINDOWS, link_program

_EMULATED_CPUS = {"aarch64-linux": "cortex-a76", "armv7-linux": "cortex-a7"}
_PHONES = {"aarch64-android": "aarch64", "armv7-android": "armv7", "x86-64-android": "x86_64"}


@dataclass(frozen=True)
class Machine:
    platform: str
    start: Sequence[str]  # of a command that runs a program
    device: str | None  # that has its agent
    environment: dict = field(default_factory=dict)

    def lacks(self, target):
        """Only this machine's own processor is excused: an emulated one must have every feature."""
        return target.features - host_features() if self.platform.startswith("x86-64") else set()

    def link(self, source, folder, *inputs):
        """The command that runs a C file in `folder`, linked with libraries or objects there."""
        if self.platform == WINDOWS:
            return [*self.start, link_program(source, folder, *inputs)]
        (folder / "main.c").write_text(source.read_text())
        main = compile_once(folder / "main.c", self.platform)
        wrapper = link_shared(folder, [], ["--fatal-warnings", "-rpath=$ORIGIN", main, *inputs], self.platform)
        return [*self.start, build_executable([str(Path(__file__).with_name("launcher.c"))], self.platform), wrapper]


def machine_for(platform, folder, start_wine, form=None):
    core = "max" if form and form.matrix_instructions else None
    if platform == "x86-64-linux":
        return Machine(platform, [], "local")
    if platform == WINDOWS:
        return Machine(platform, start_wine(), None)
    if cpu := _EMULATED_CPUS.get(platform):
        return Machine(platform, emulator(core or cpu), f"qemu:{core or cpu}")
    assert platform in _PHONES, f"Luthier builds for {platform}, and no test can run its code"
    root = Phone(folder, _PHONES[platform], core).root
    environment = {"PHONE_ROOT": str(root), "PATH": f"{root}/host{os.pathsep}{os.environ['PATH']}"}
    return Machine(platform, [str(root / "emulator")], "adb", environment)
