"""Runs kernels between guard pages, and compares them with the evaluator in float64."""

import contextlib
import ctypes
import functools
import mmap
import subprocess
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import ml_dtypes
import numpy as np

from luthier.codegen import compile_functions
from luthier.graph.builder import GraphBuilder
from luthier.graph.layouts import View, block_width, storage_of
from luthier.graph.nodes import Value
from luthier.graph.tasks import Group
from luthier.ir.evaluate import evaluate
from luthier.ir.extents import at_sizes, sizes_in
from luthier.ir.loops import SIZES
from luthier.ir.types import BY_NAME
from luthier.ir.verifier import verify_function
from luthier.schedules.lowering import lower, preferred_views
from luthier.schedules.space import instantiate
from luthier.target import Target, host_features, host_platform, parse_target
from luthier.toolchain import build_executable, link_objects
from tests.devices.frames import integers, listed, string
from tests.emulation import CPUS, emulator
from tests.schedules.opencl import call_on_gpu

_LIBC = ctypes.CDLL(None)


class StandIn(Target):
    """AVX-512's shapes and masked accesses, which LLVM then splits into the instructions that this machine has."""

    has_lane_masks = True


def _targets():
    """Each level that this machine runs. Without AVX-512, its shapes run as a stand-in on narrower instructions."""
    levels = [parse_target(f"x86-64-{level}", 2) for level in ("v2", "v3", "v4")]
    runnable = [level for level in levels if level.features <= host_features()]
    if levels[-1] not in runnable:
        runnable.append(StandIn(**asdict(levels[-1]) | {"name": "v4-stand-in", "features": runnable[-1].features}))
    return runnable


TARGETS = _targets()


def arm_target(cpu):
    if cpu == "max":
        target = parse_target("aarch64-linux", 2)
        return replace(target, features=target.features | {"dotprod", "i8mm", "bf16"})
    target = parse_target(f"{CPUS[cpu]} -mcpu={cpu}", 2)
    return replace(target, features=target.features | {"dotprod", "fullfp16"}) if cpu == "cortex-a76" else target


class Tracer:
    """Builds one task from calls such as `tracer.conv(x, w, ...)`."""

    def __init__(self):
        self.builder, self._rectified = GraphBuilder(), set()

    def input(self, *shape, dtype="float32"):
        return Value("input", shape, BY_NAME[dtype])

    def constant(self, *shape, dtype="float32"):
        return Value("constant", shape, BY_NAME[dtype], np.zeros(shape, dtype))

    def rectified(self, value):
        """The input, as if a ReLU had made it."""
        self._rectified.add(value)
        return value

    def __getattr__(self, operator):
        return lambda *values, **attributes: self.builder.apply(operator, *values, name=operator, **attributes)

    def task(self):
        return Group.of(list(self.builder.producers.values()), rectified=self._rectified).task


def fenced(count, dtype, at_start):
    """An array of 0xFF bytes with an inaccessible page right before it, or right after it."""
    size = count * np.dtype(dtype).itemsize
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF
    for offset in (0, pages + mmap.PAGESIZE):
        assert _LIBC.mprotect(ctypes.c_void_p(memory.ctypes.data + offset), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (0 if at_start else pages - size)
    return memory[start : start + size].view(dtype)


def offsets(view, with_halo=False):
    margins = [view.margin(axis) if with_halo else (0, 0) for axis in range(len(view.shape))]
    grid = np.ix_(
        *(np.arange(-before, extent + after) for extent, (before, after) in zip(view.shape, margins, strict=True))
    )
    width, total = block_width(view.layout), np.asarray(view.offset)
    for axis, (index, stride) in enumerate(zip(grid, view.strides, strict=True)):
        total = total + (index // width * stride + index % width if width and axis == 1 else index * stride)
    return total


def random_ranges(items, random):
    """(begin, end, done) of each call. Where `done` is 0 the scratch is new."""
    cuts, done, ranges = sorted({0, items, *map(int, random.integers(items + 1, size=6))}), 0, []
    for number in random.permutation(len(cuts) - 1):
        ranges.append((cuts[number], cuts[number + 1], done if done and random.integers(3) else 0))
        done = cuts[number + 1]
    return ranges


def call_here(path, functions, ranges, memory, at_start):
    library = ctypes.CDLL(path)
    for (symbol, function), calls in zip(functions.items(), ranges, strict=True):
        addresses = [memory[each].ctypes.data for each in function.parameters]
        arguments, scratch = (
            (ctypes.c_void_p * len(addresses))(*addresses),
            fenced(function.scratch_size, np.uint8, at_start),
        )
        for call in calls:
            if call[2] == 0:
                scratch[:] = 0xFF
            begin, end, done = map(ctypes.c_int64, call)
            assert library[symbol](arguments, begin, end, ctypes.c_void_p(scratch.ctypes.data), done) == 0


@functools.cache
def caller(platform, cpu=None):
    """On the oldest core that will do, so that an instruction which the target lacks is an error."""
    cpu = cpu or next(cpu for cpu in CPUS if CPUS[cpu] == platform)
    return [*emulator(cpu), build_executable([str(Path(__file__).with_name("call_kernels.c"))], platform)]


def call_emulated(path, functions, ranges, memory, at_start, target):
    request = integers(at_start) + listed([each.tobytes() for each in memory.values()], string) + integers(len(ranges))
    for function, calls in zip(functions.values(), ranges, strict=True):
        request += integers(function.scratch_size) + listed([*map([*memory].index, function.parameters)], integers)
        request += listed(calls, lambda call: integers(*call))
    cpu = "max" if target.matrix_instructions else "cortex-a76" if target.has_byte_products or target.half else None
    done = subprocess.run([*caller(target.platform, cpu), path], input=request, capture_output=True)
    assert done.returncode == 0, done.stderr
    start = 0
    for array in memory.values():
        array[:] = np.frombuffer(done.stdout, array.dtype, array.size, start)
        start += array.nbytes


def as_stored(array, view):
    if storage_of(view.layout) == "u16":
        return array.astype(np.uint16)
    if storage_of(view.layout) == "f16":
        return array.astype(np.float16)
    return array.astype(ml_dtypes.bfloat16).view(np.uint16) if storage_of(view.layout) else array


def as_float32(stored, view):
    if storage_of(view.layout) == "u16":
        assert stored.max(initial=0) < 256
        return stored.astype(np.uint8)
    if storage_of(view.layout) == "f16":
        return stored.astype(np.float32)
    return stored.view(ml_dtypes.bfloat16).astype(np.float32) if storage_of(view.layout) else stored


@functools.lru_cache(maxsize=1)
def linked(functions, target):
    return link_objects([compile_functions(dict(functions), target)], target.platform)


def view_at(view, sizes):
    shape, strides, offset = at_sizes((view.shape, view.strides, view.offset), sizes)
    return replace(view, shape=shape, strides=strides, offset=offset)


def run_kernel(kernel, target, inputs, random, sizes=None):
    """The result. Ranges of work items run in a random order, some on scratch full of NaN, as on a new thread.

    `sizes` maps each `Size` of a ranged kernel to its number. The operands' buffers then end at their true sizes.
    """
    at_start = bool(random.integers(2))
    buffers = [operand.buffer for operand in kernel.operands] + [*kernel.packed, *kernel.workspace]
    views = {operand.buffer: view_at(operand.view, sizes) for operand in kernel.operands}
    spans = {operand.buffer: at_sizes(operand.view.span, sizes) for operand in kernel.operands} if sizes else {}
    memory = {buffer: fenced(spans.get(buffer, buffer.size), buffer.dtype.numpy, at_start) for buffer in buffers}
    if sizes:
        memory[SIZES] = np.zeros(max(size.number for size in sizes) + 1, np.int64)
        memory[SIZES][[size.number for size in sizes]] = [*sizes.values()]
    for buffer in kernel.packed:
        memory[buffer][:] = 0
    for operand, array in zip(kernel.operands, inputs, strict=False):
        memory[operand.buffer][offsets(views[operand.buffer], with_halo=True)] = 0
        memory[operand.buffer][offsets(views[operand.buffer])] = as_stored(array, operand.view)
    functions = {f"function{number}": each for number, each in enumerate(kernel.prepare + kernel.phases)}
    for function in functions.values():
        verify_function(function)
    on_gpu = {symbol: functions.pop(symbol) for symbol in [*functions] if functions[symbol].thread}
    ranges = [random_ranges(at_sizes(function.items, sizes), random) for function in functions.values()]
    with tempfile.NamedTemporaryFile(suffix=".so", buffering=0) as file:
        file.write(linked(tuple(functions.items()), target))
        if target.platform == host_platform():
            call_here(file.name, functions, ranges, memory, at_start)
        else:
            call_emulated(file.name, functions, ranges, memory, at_start, target)
    if on_gpu:
        call_on_gpu(on_gpu, memory, target.gpu)
    result = replace(kernel.operands[-1], view=views[kernel.operands[-1].buffer])
    stored = memory[result.buffer].copy()
    values = stored[offsets(result.view)]
    stored[offsets(result.view)] = 0
    assert not stored[offsets(result.view, with_halo=True)].any(), "the halo is not zero"
    outside = np.delete(stored, offsets(result.view, with_halo=True).ravel())
    assert (outside.view(np.uint8) == 0xFF).all(), "memory outside the result was written"
    return as_float32(values, result.view)


def ranged_views(instance, ranged):
    """Like `preferred_views`, for the task whose sizes vary."""
    halos, tensors = instance.schedule.halos_for(ranged), (*ranged.inputs, ranged.output)
    return [
        View.dense(tensors[n].shape, layout, halos.get(n, ())) for n, layout in enumerate(instance.schedule.layouts)
    ]


def awkward_views(instance, random, ranged=None):
    """What the memory plan may give instead: no halo, another halo, or a part of a larger tensor."""
    views, preferred = [], ranged_views(instance, ranged) if ranged else preferred_views(instance)
    for view, constant in zip(preferred, [*(each.constant for each in instance.task.inputs), False], strict=True):
        kind, rank = 0 if constant or len(view.shape) < 2 else random.integers(4), len(view.shape)
        if kind == 1:
            view = View.dense(view.shape, view.layout)
        elif kind == 2:
            halo = ((0, 0), (0, 0), *(tuple(map(int, random.integers(4, size=2))) for _ in range(rank - 2)))
            view = View.dense(view.shape, view.layout, halo)
        elif kind == 3:
            axis, extra = int(random.integers(1, rank)), block_width(view.layout) or 3
            larger = tuple(extent + extra * (each == axis) for each, extent in enumerate(view.shape))
            view = View.dense(larger, view.layout).part(
                tuple(extra * int(each == axis) for each in range(rank)), view.shape
            )
        views.append(view)
    return views


def random_array(shape, dtype, random):
    return (
        random.integers(256, size=shape, dtype=dtype)
        if dtype == np.uint8
        else random.standard_normal(shape).astype(dtype)
    )


def check_kernel(task, kernel, target, random, tolerance=1e-5, note="", sizes=None):
    task = task.at(sizes)
    inputs = [random_array(operand.shape, operand.dtype.numpy, random) for operand in task.inputs]
    for array in (array for array, operand in zip(inputs, task.inputs, strict=True) if operand.rectified):
        array *= random.random(array.shape) < random.choice([0.05, 0.6, 1])
    views = [operand.view for operand in kernel.operands]
    inputs = [as_float32(as_stored(array, view), view) for array, view in zip(inputs, views, strict=False)]
    expected = evaluate(task.output, dict(zip(task.tensors, inputs, strict=False)), precise=True)
    actual = run_kernel(kernel, target, inputs, random, sizes)
    largest = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest, err_msg=f"{note} {sizes or ''}")


def check_random_schedule(space, task, target, random, tolerance=1e-5):
    assert space.applies(task), task.summary
    instance = instantiate(space, task, target, {}, lambda _, options: options[random.integers(len(options))])
    assert 0 <= instance.schedule.seconds < 1
    views = awkward_views(instance, random) if random.integers(2) else preferred_views(instance)
    check_kernel(
        task, lower(instance, views), target, random, tolerance, f"{task.signature} {instance.candidate} {views}"
    )


def valid_sizes(ranged, random, count):
    """Sizes at which the task is valid: the least and the most if it is, and then random ones."""
    sizes = sorted(sizes_in(tuple(operand.shape for operand in ranged.inputs)), key=lambda size: size.number)
    ends, found = [{size: size.low for size in sizes}, {size: size.high for size in sizes}], []
    while len(found) < count:
        chosen = ends.pop(0) if ends else {size: int(random.integers(size.low, size.high + 1)) for size in sizes}
        with contextlib.suppress(ValueError):
            found += [chosen] * bool(ranged.at(chosen).tensors)
    return found


def random_ranged_kernel(space, ranged, target, random, wanted=lambda instance: True):
    """Random answers at random usual sizes, lowered for all sizes. Returns (instance, kernel), or None if unwanted."""
    usual = ranged.at(valid_sizes(ranged, random, 3)[-1])
    if not space.applies(usual):
        return None
    instance = instantiate(space, usual, target, {}, lambda _, options: options[random.integers(len(options))])
    if not wanted(instance):
        return None
    views = awkward_views(instance, random, ranged) if random.integers(2) else ranged_views(instance, ranged)
    return instance, lower(instance, views, ranged)
