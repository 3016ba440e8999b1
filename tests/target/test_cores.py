"""Which cores are the slow ones: the C runtime and Python must agree."""

import ctypes
import functools
import os
import tempfile
from pathlib import Path
from random import Random

import pytest

from luthier.target import host_platform
from luthier.target.processors import CPU_FOLDER, read_processors, slow_cores
from luthier.toolchain import compile_c, link_objects
from luthier.toolchain.compiling import RUNTIME_FOLDER


class CoreSet(ctypes.Structure):
    _fields_ = (("words", ctypes.c_uint64 * 128),)


@functools.cache
def runtime_function():
    with tempfile.NamedTemporaryFile(suffix=".so", buffering=0) as file:
        file.write(link_objects(compile_c([RUNTIME_FOLDER / "cores.c"], host_platform()), host_platform()))
        function = ctypes.CDLL(file.name).luthier_slow_cores
    function.restype = CoreSet
    return function


def both_answers(folder, speeds, capacities=()):
    """0 stands for a core that is offline."""
    for name, values in (("cpufreq/cpuinfo_max_freq", speeds), ("cpu_capacity", capacities)):
        for core, value in enumerate(values):
            (folder / f"cpu{core}/cpufreq").mkdir(parents=True, exist_ok=True)
            if value:
                (folder / f"cpu{core}" / name).write_text(f"{value}\n")

    def read(paths):
        return [
            each.read_text() if each.exists() else ""
            for each in (Path(str(folder) + p[len(CPU_FOLDER) :]) for p in paths)
        ]

    bits = runtime_function()(os.fsencode(folder)).words[0]
    return slow_cores(read, len(speeds)), {core for core in range(64) if bits >> core & 1}


@pytest.mark.parametrize(
    ("speeds", "capacities", "slow"),
    [
        ([1800] * 4 + [2400] * 3 + [3000], [], {0, 1, 2, 3}),
        ([3000, 2400, 2400, 2400, 1800, 0, 1800, 1800], [], {4, 6, 7}),
        ([1800] * 4 + [2000] * 4, [560] * 4 + [1024] * 4, {0, 1, 2, 3}),
        ([1400] * 4 + [1800] * 2, [1024] * 6, {0, 1, 2, 3}),
        ([4700, 4900, 5100, 5500], [], set()),
        ([1500] * 4, [], set()),
        ([0, 0], [], set()),
    ],
)
def test_known_chips(tmp_path, speeds, capacities, slow):
    assert both_answers(tmp_path, speeds, capacities) == (slow, slow)


@pytest.mark.parametrize("seed", range(30))
def test_random_chips(tmp_path, seed):
    random = Random(seed)
    kinds = [0, *(random.randrange(1500, 2600) for _ in range(random.randint(1, 4)))]
    ours, runtime = both_answers(tmp_path, random.choices(kinds, k=random.randint(1, 8)))
    assert ours == runtime


def test_an_old_kernel_describes_all_cores_at_once():
    listing = "Processor\t: ARMv7\nprocessor\t: 0\nprocessor\t: 1\nCPU implementer\t: 0x41\nCPU part\t: 0xc07\n"
    found = read_processors(lambda paths: [listing * (path == "/proc/cpuinfo") for path in paths], [0, 1], "armv7")
    assert (found.identity(), found.in_order) == ("Cortex-A7 x2", True)
