"""The CUDA side of gpu.h with its commands gathered and staged, against NumPy. On a stand-in, never on a GPU."""

import ctypes
import re

import numpy as np

from luthier.toolchain.sources import INCLUDE_FOLDER
from tests.gpu.cuda_and_opencl import BUFFER, INTEGER, Driver, module_of
from tests.gpu.cuda_stand_in import StandIn
from tests.gpu.cuda_tensors import Device

# No two launches with different steps commute.
SOURCE = """extern "C" __global__ void mix(char *memory, unsigned offset, int step) {
    unsigned *word = (unsigned *)(memory + offset) + threadIdx.x; *word = *word * 3 + step; }"""
WORDS, STAGE, MOST_GRAPHS = 512, 512, 64


class CudaDriver(Driver):
    """With the functions that only CUDA has."""

    def __init__(self):
        super().__init__("cuda")
        header = (INCLUDE_FOLDER / "gpu.h").read_text()
        names = ["api", *re.findall(r"\(\*(\w+)\)\(", header)]
        table = (ctypes.c_void_p * len(names)).in_dll(self.library, "luthier_cuda")
        self._addresses = dict(zip(names, table, strict=True))

    def tell(self, name, *arguments):
        """Calls one that returns nothing."""
        ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (len(arguments) + 1))(self._addresses[name])(self.gpu, *arguments)


class Machine:
    """Does each command on the device and in an array."""

    def __init__(self, driver):
        self.driver, self.words, self.fetched = driver, np.arange(WORDS, dtype=np.uint32), []
        self.program = driver.build(module_of(SOURCE, "cuda"))
        self.kernel, self.memory = driver.find(self.program, "mix"), driver.put(self.words)
        driver.tell("reserve", STAGE, 0)

    def mix(self, start, count):
        self.driver.launch(self.kernel, 1, count, (BUFFER, self.memory, 4 * start), (INTEGER, None, start))
        self.words[start : start + count] = self.words[start : start + count] * 3 + start

    def copy(self, start, count):
        count = min(count, WORDS // 2 - start)
        self.driver.call("copy", self.memory, 4 * (WORDS - count), self.memory, 4 * start, 4 * count)
        self.words[WORDS - count :] = self.words[start : start + count]

    def upload(self, start, count):
        self.words[start : start + count] = data = self.words[:count] + 1
        self.driver.call("upload", self.memory, 4 * start, data.ctypes.data, data.nbytes)
        data[:] = 0

    def fetch(self, start, count):
        self.fetched.append((data := np.zeros(count, np.uint32), self.words[start : start + count].copy()))
        self.driver.call("fetch", data.ctypes.data, self.memory, 4 * start, data.nbytes)

    def run(self, commands, seconds=None):
        for command, *operands in commands:
            self.driver.tell("gather")
            command(*operands)
        self.driver.call("submit", seconds)
        self.fetch(0, WORDS)
        self.driver.call("finish")
        while self.fetched:
            np.testing.assert_array_equal(*self.fetched.pop())

    def launches(self, number, count=3):
        """A sequence that no other number gives."""
        return [(self.mix, number % 256, 1 + number // 256)] * count


def check_random_commands(machine, device):
    """Some transfers fill the stage, and some are larger."""
    random, kinds = np.random.default_rng(0), [machine.mix] * 3 + [machine.copy, machine.upload, machine.fetch]
    sequences = [
        [(random.choice(kinds), int(random.integers(256)), int(random.choice([1, 5, 40, 200]))) for _ in range(length)]
        for length in random.integers(1, 12, 20)
    ]
    with device.counting() as counts:
        for number in random.integers(len(sequences), size=150):
            machine.run(sequences[number])
    assert counts["cuGraphLaunch"] > 50


def check_the_cache(machine, device):
    with device.counting() as counts:
        for number in [*range(300, 300 + MOST_GRAPHS)] * 3:
            machine.run(machine.launches(number))
    assert (counts["cuGraphInstantiateWithFlags"], counts["cuGraphLaunch"]) == (MOST_GRAPHS, 2 * MOST_GRAPHS)
    # Graphs that would be used only once or twice soon stop being built.
    with device.counting() as counts:
        for number in np.random.default_rng(0).integers(4 * MOST_GRAPHS, size=1000):
            machine.run(machine.launches(int(number)))
            assert device.driver.stand_in_live(b"executable graph") <= MOST_GRAPHS
    assert counts["cuGraphInstantiateWithFlags"] < 10
    with device.counting() as counts:
        for _ in range(100):
            machine.run(machine.launches(1000))
    assert counts["cuGraphLaunch"] > 30


def check_long_and_timed_sequences(machine, device):
    with device.counting() as counts:
        machine.run(machine.launches(7, 7000))
    assert counts["kernels"] == 7000
    with device.counting() as counts:
        machine.run(machine.launches(2000), ctypes.byref(seconds := ctypes.c_double()))
    assert (counts["cuGraphLaunch"], counts["cuLaunchKernel"]) == (1, 0) and seconds.value > 0


def check_all():
    with Device() as device, CudaDriver() as driver:
        machine = Machine(driver)
        for check in (check_random_commands, check_long_and_timed_sequences):
            check(machine, device)
        driver.call("release", driver.put(np.zeros(1)))
        assert not device.driver.stand_in_live(b"executable graph")
        check_the_cache(machine, device)
        driver.call("release", machine.memory)
        driver.call("release_program", machine.program)


def test_gathered_commands(tmp_path):
    StandIn(tmp_path).call(check_all)
