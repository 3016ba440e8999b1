"""Runs kernels straight through OpenCL, each operand in a buffer of exactly its size, so that Oclgrind sees strays."""

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np

from luthier.codegen import emit_kernels
from luthier.ir.extents import at_sizes, sizes_in
from luthier.ir.loops import SIZES

_ALL_DEVICES, _READ_WRITE, _FROM_HOST, _BUILD_LOG = c_uint64(0xFFFFFFFF), 1, 32, 0x1183
_RGBA, _FLOAT, _IMAGE_2D = 0x10B5, 0x10DE, 0x10F1


class _ImageShape(ctypes.Structure):
    _fields_ = (("kind", c_uint), ("sizes", c_size_t * 6), ("unused", c_uint * 2), ("buffer", c_void_p))


class _Device:
    def __init__(self):
        self.api, platform, self.id = ctypes.CDLL("libOpenCL.so.1"), c_void_p(), c_void_p()
        self.call("clGetPlatformIDs", 1, byref(platform), None)
        self.call("clGetDeviceIDs", platform, _ALL_DEVICES, 1, byref(self.id), None)
        self.context = self.create("clCreateContext", None, 1, byref(self.id), None, None)
        self.queue = self.create("clCreateCommandQueue", self.context, self.id, c_uint64(0))

    def call(self, name, *arguments):
        assert (status := self.api[name](*arguments)) == 0, f"{name} gave {status}"

    def create(self, name, *arguments):
        function, status = self.api[name], c_int()
        function.restype = c_void_p
        handle = function(*arguments, byref(status))
        assert status.value == 0, f"{name} gave {status.value}"
        return c_void_p(handle)

    def build(self, text):
        program = self.create("clCreateProgramWithSource", self.context, 1, byref(c_char_p(text.encode())), None)
        if self.api.clBuildProgram(program, 1, byref(self.id), b"-cl-std=CL1.2", None, None):
            log = ctypes.create_string_buffer(1 << 20)
            self.api.clGetProgramBuildInfo(program, self.id, _BUILD_LOG, c_size_t(len(log)), log, None)
            raise AssertionError(f"{log.value.decode()}\n{text}")
        return program

    def put(self, buffer, array):
        flags, data = c_uint64(_READ_WRITE | _FROM_HOST), c_void_p(array.ctypes.data)
        if buffer.scope == "image":
            shape = _ImageShape(_IMAGE_2D, (buffer.width, buffer.size // 4 // buffer.width))
            return self.create("clCreateImage", self.context, flags, (c_uint * 2)(_RGBA, _FLOAT), byref(shape), data)
        return self.create("clCreateBuffer", self.context, flags, c_size_t(array.nbytes), data)

    def take(self, buffer, memory, array):
        data, zero = c_void_p(array.ctypes.data), c_size_t(0)
        if buffer.scope == "image":
            whole = (c_size_t * 3)(), (c_size_t * 3)(buffer.width, buffer.size // 4 // buffer.width, 1)
            self.call("clEnqueueReadImage", self.queue, memory, 1, *whole, zero, zero, data, 0, None, None)
        else:
            self.call("clEnqueueReadBuffer", self.queue, memory, 1, zero, c_size_t(array.nbytes), data, 0, None, None)
        self.call("clReleaseMemObject", memory)


_device = functools.cache(_Device)


def groups_of(function, memory):
    return at_sizes(function.items, {size: int(memory[SIZES][size.number]) for size in sizes_in(function.items)})


def call_on_gpu(functions, memory, gpu):
    """`memory` has an array for each buffer. They are changed in place."""
    device = _device()
    program = device.build(emit_kernels(functions, gpu))
    used = {buffer for function in functions.values() for buffer in function.parameters}
    copies = {buffer: device.put(buffer, np.ascontiguousarray(memory[buffer])) for buffer in used}
    for symbol, function in functions.items():
        assert function.threads <= gpu.most_threads and not function.errors
        kernel = device.create("clCreateKernel", program, symbol.encode())
        arguments = [
            value for each in function.parameters for value in (copies[each], *[c_uint(0)] * (each.scope != "image"))
        ]
        for number, value in enumerate(arguments):
            device.call("clSetKernelArg", kernel, number, c_size_t(ctypes.sizeof(value)), byref(value))
        sizes = byref(c_size_t(groups_of(function, memory) * function.threads)), byref(c_size_t(function.threads))
        device.call("clEnqueueNDRangeKernel", device.queue, kernel, 1, None, *sizes, 0, None, None)
        device.call("clReleaseKernel", kernel)
    for buffer, copy in copies.items():
        device.take(buffer, copy, memory[buffer])
    device.call("clReleaseProgram", program)
