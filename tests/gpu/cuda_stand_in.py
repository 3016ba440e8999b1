"""A stand-in for NVIDIA's driver. It shows that kernels and driver calls are right, and says nothing of a real GPU.

The driver is given only PTX or a cubin. So in a test's processes, each text that goes to NVRTC also goes to g++, and
the results are filed under the kernels' names, where cuda_driver.cpp finds them.
"""

import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from luthier.codegen import nvrtc

HERE = Path(__file__).parent
_COMPILE = ("g++", "-std=c++20", "-shared", "-fPIC", f"-I{HERE}")
_CHECKS = ("-fsanitize=alignment,bounds,shift,integer-divide-by-zero", "-fno-sanitize-recover=all")
_ASSEMBLY = re.compile(r'asm(?: volatile)?\("([\w.]+) ([^"]*);" : (.*)\);')
_OPERAND = re.compile(r'"[=+]?(\w)"\((.*?)\)(?=, "| : "|$)')


def without_assembly(text):
    """Each PTX instruction becomes a call in cuda_device.h, with its operands as the instruction's text orders them."""

    def call(found):
        opcode, (constraints, values) = found[1], zip(*_OPERAND.findall(found[3]), strict=True)

        def filled(operands, prefix=""):
            return re.sub(r"%(\d+)", lambda number: prefix + values[int(number[1])], operands)

        result, given = re.fullmatch(r"(\{.*?\}|%\d+), (.*)", found[2]).groups()
        if opcode.startswith("mma."):
            return f'mma("{opcode}", __COUNTER__, {filled(result, "&")}, {filled(given)});'
        name = f"{opcode.replace('.', '_')}_{''.join(constraints)}"
        if result.startswith("{"):
            return f"{name}({filled(result, '&')}, {filled(given)});"
        return f"{filled(result)} = {name}({filled(given)});"

    return _ASSEMBLY.sub(call, text)


def need_nvrtc():
    if not nvrtc.find_nvrtc():
        pytest.skip("NVRTC is not installed")


def record_kernels():
    """From now on, in this process."""
    real, folder = nvrtc.compile_cuda, Path(os.environ["CUDA_STAND_IN"])

    def recording(text, architecture):
        compiled, names = real(text, architecture), re.findall(r"__global__ void\s+(?:__launch.*?\)\s+)?(\w+)\(", text)
        source = '#include "cuda_device.h"\n' + without_assembly(text)
        source += "".join(f"STAND_IN_ENTRY({name})\n" for name in names)
        # A folder of its own, because a name may come again with other code, and the loader goes by paths.
        own = Path(tempfile.mkdtemp(dir=folder))
        for suffix, contents in (("cu", source.encode()), ("ptx", compiled.ptx), ("cubin", compiled.cubin)):
            (own / f"kernels.{suffix}").write_bytes(contents)
        flags = [*_CHECKS, f"-D__CUDA_ARCH__={10 * architecture}"]
        subprocess.run([*_COMPILE, *flags, "-xc++", own / "kernels.cu", "-o", own / "kernels.so"], check=True)
        for name in names:
            (own / "link").symlink_to(own)
            (own / "link").replace(folder / f"{name}.sm{architecture}")
        return compiled

    nvrtc.compile_cuda = recording


def build_driver():
    from luthier.toolchain.cache import cached
    from tests.emulation import program

    need_nvrtc()
    program("g++")
    sources = [HERE / "cuda_driver.cpp", *sorted(HERE.glob("cuda_*.h"))]
    command = [*_COMPILE, "-Wall", "-Wextra", "-Werror", sources[0], "-o"]
    keys = [each.read_bytes() for each in sources]
    return cached("libcuda.so.1", keys, lambda output: subprocess.run([*command, output], check=True))


@dataclass
class StandIn:
    """Runs Python in a process of its own, which the stand-in may end."""

    folder: Path

    def __post_init__(self):
        self.folder.mkdir(exist_ok=True)
        # So that the builder's processes record too.
        (self.folder / "sitecustomize.py").write_text(f"import {__name__} as module\nmodule.record_kernels()\n")
        self.environment = os.environ | {
            "CUDA_STAND_IN": str(self.folder),
            "LUTHIER_CUDA_LIBRARY": str(build_driver()),
            "PYTHONPATH": os.pathsep.join([str(self.folder), str(HERE.parents[1]), *sys.path]),
        }

    def attempt(self, *arguments, cards="61", **variables):
        environment = self.environment | {"CUDA_STAND_IN_CARDS": cards} | variables
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)

    def run(self, *arguments, **settings):
        done = self.attempt(*arguments, **settings)
        assert done.returncode == 0 and not self.take("violations"), done.stdout + done.stderr
        return done.stdout

    def call(self, function, *arguments, **settings):
        """A function of a test's module, on arguments that are literals."""
        name = function.__name__
        return self.run("-c", f"from {function.__module__} import {name}; {name}(*{arguments!r})", **settings)

    def take(self, name):
        """The lines that the driver has added to "violations" or "loads" since the last time."""
        (path := self.folder / name).touch()
        lines = path.read_text().splitlines()
        path.unlink()
        return lines
