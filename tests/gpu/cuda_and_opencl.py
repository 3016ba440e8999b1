"""gpu.h from Python, for both of its drivers."""

import ctypes
import functools
from ctypes import CFUNCTYPE, byref, c_char, c_char_p, c_int, c_size_t, c_uint32, c_void_p

import numpy as np

from luthier.codegen import emit_kernels, nvrtc
from luthier.library.program import Module
from luthier.target import host_platform
from luthier.toolchain.cache import cached
from luthier.toolchain.linking import link_objects
from luthier.toolchain.sources import GPU_SOURCES, RUNTIME_FOLDER
from tests.schedules.opencl import groups_of
from tests.toolchain.objects import compile_c

NO_RESOURCES, NO_GPU, GPU_FAILED = 3, 6, 7
BUFFER, IMAGE, ADDRESS, INTEGER = range(4)


class Facts(ctypes.Structure):
    _fields_ = (
        *(("name", c_char * 128), ("vendor", c_char * 64), ("driver", c_char * 128)),
        *(("is_processor", ctypes.c_bool), ("has_half", ctypes.c_bool), ("architecture", c_int), ("units", c_int)),
        *((name, c_size_t) for name in ("most_threads", "shared_bytes", "image_extent", "largest_size")),
    )


class _Module(ctypes.Structure):
    _fields_ = (("text", c_char_p), ("binary", c_char_p), ("size", c_size_t))


class _Argument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p), ("number", c_uint32))


_FUNCTIONS = "open close build find_kernel release_program allocate release upload download copy launch finish"


class Failure(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


@functools.cache
def library_path():
    objects = compile_c([RUNTIME_FOLDER / name for name in (*GPU_SOURCES, "os/files.c")], host_platform())
    return cached("drivers.so", objects, lambda output: output.write_bytes(link_objects(objects, host_platform())))


class Driver:
    def __init__(self, api, index=0, path=None):
        self.library = ctypes.CDLL(str(path or library_path()))
        table = (c_void_p * 13).in_dll(self.library, f"luthier_{api}")
        self._addresses = dict(zip(_FUNCTIONS.split(), table[1:], strict=True))
        self.gpu, self.facts, self.log = c_void_p(), Facts(), ctypes.create_string_buffer(1 << 16)
        self._call("open", index, byref(self.gpu), byref(self.facts))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.call("close")

    def _call(self, name, *arguments):
        """Every parameter is an integer or a pointer, so each can go as a word."""
        error = ctypes.create_string_buffer(512)
        status = CFUNCTYPE(c_int, *[c_void_p] * (len(arguments) + 1))(self._addresses[name])(*arguments, error)
        if name not in ("close", "release", "release_program") and status:
            raise Failure(status, error.value.decode())

    def call(self, name, *arguments):
        self._call(name, self.gpu, *arguments)

    def build(self, *modules, cache=None):
        listed = (_Module * len(modules))(*((each.text, each.binary, len(each.binary)) for each in modules))
        program, folder = c_void_p(), cache and bytes(cache)
        self.call("build", listed, len(modules), folder, byref(program), self.log, len(self.log))
        return program

    def find(self, program, symbol):
        kernel, limit = c_void_p(), c_size_t()
        self.call("find_kernel", program, symbol.encode(), byref(kernel), byref(limit))
        return kernel

    def put(self, array, width=0):
        self.call("allocate", array.nbytes, width, byref(memory := c_void_p()))
        self.call("upload", memory, 0, array.ctypes.data, array.nbytes)
        return memory

    def take(self, memory, array):
        self.call("download", array.ctypes.data, memory, 0, array.nbytes)
        self.call("release", memory)
        return array

    def launch(self, kernel, groups, threads, *arguments, seconds=None):
        self.call("launch", kernel, groups, threads, (_Argument * len(arguments))(*arguments), len(arguments), seconds)


def module_of(text, api, architecture=61):
    if api == "opencl":
        return Module(text.encode())
    compiled, cubins = nvrtc.compile_for_cards(text, architecture)
    return Module(compiled.ptx, cubins)


def call_through_driver(functions, memory, gpu):
    """`memory` has an array for each buffer. They are changed in place."""
    used = {buffer for function in functions.values() for buffer in function.parameters}
    with Driver(gpu.api) as driver:
        program = driver.build(module_of(emit_kernels(functions, gpu, used), gpu.api, gpu.architecture))
        copies = {each: driver.put(np.ascontiguousarray(memory[each])) for each in used}
        for symbol, function in functions.items():
            arguments = [(BUFFER, copies[each], 0) for each in function.parameters]
            driver.launch(driver.find(program, symbol), groups_of(function, memory), function.threads, *arguments)
        for buffer, copy in copies.items():
            driver.take(copy, memory[buffer])
        driver.call("release_program", program)
