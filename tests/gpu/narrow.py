"""Random GPU kernels of bytes, of float16 arithmetic and of tensor cores, at fixed sizes and at sizes that vary."""

from contextlib import suppress
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from luthier.graph.layouts import IMAGE
from luthier.ir.evaluate import evaluate
from luthier.ir.extents import extent_of
from luthier.ir.index import Size
from luthier.schedules.catalogue import SPACES
from luthier.schedules.gpu import layouts, tensor_cores
from luthier.schedules.lowering import lower
from luthier.schedules.space import Rejected, instantiate
from tests.gpu.cuda_and_opencl import call_through_driver
from tests.schedules import gpus, harness
from tests.schedules import test_spaces as cpu
from tests.schedules.test_narrow_spaces import ByteTracer
from tests.schedules.test_spaces import pick

MMA = tensor_cores.SPACE


def _extent(random, number, is_ranged, *options, fewest=1):
    most = pick(random, *options)
    return extent_of(Size(number, f"size{number}", fewest, most)) if is_ranged else most


def matmul(t, random, is_ranged):
    batch, is_constant, transposed = pick(random, (), (), (2,)), random.random() < 0.7, pick(random, False, True)
    rows = _extent(random, 0, is_ranged, 2, 9, 16, 37)
    depth = _extent(random, 1, is_ranged and not is_constant, 3, 16, 37, 64, 160, 384, fewest=0)
    columns = _extent(random, 2, is_ranged and not is_constant, 2, 7, 16, 24, 72)
    shape = (*pick(random, (), batch), *((columns, depth) if transposed else (depth, columns)))
    right = (t.constant if is_constant else t.input)(*shape)
    value = t.matmul(t.input(*batch, rows, depth), right, transposed=transposed)
    if is_constant or not is_ranged:
        cpu.with_epilogue(t, value, random, len(value.shape) - 1)


def _convolution(t, random, is_ranged, channels, filters, groups):
    sizes = (_extent(random, n, is_ranged, *options) for n, options in enumerate([(1, 2), (2, 5), (3, 7, 11)]))
    images, height, width = sizes
    window = [pick(random, 1, 2, 3, 3) for _ in range(2)]
    weight = (t.constant if random.random() < 0.85 else t.input)(filters, channels // groups, *window)
    pads = (*(size // 2 for size in window), *((size - 1) // 2 for size in window))
    geometry = {"strides": (pick(random, 1, 1, 2),) * 2, "pads": pads, "dilations": (1, 1), "groups": groups}
    cpu.with_epilogue(t, t.conv(t.input(images, channels, height, width), weight, **geometry), random, 1)


def direct(t, random, is_ranged):
    groups = pick(random, 1, 1, 2)
    _convolution(
        t, random, is_ranged, groups * pick(random, 3, 8, 18, 32, 48), groups * pick(random, 5, 12, 40), groups
    )


def depthwise(t, random, is_ranged):
    channels = pick(random, 5, 8, 16)
    _convolution(t, random, is_ranged, channels, channels, channels)


MAKERS = {make.__name__: make for make in (matmul, direct, depthwise)}


def target_for(device, seed, half):
    """`device` is "opencl", which gives each family in turn, or a CUDA architecture."""
    if device == "opencl":
        target = gpus.gpu_target(pick(np.random.default_rng(seed), 0, 1, 2, 3) if half else seed, half=half)
        return replace(target, gpu=replace(target.gpu, shared_bytes=16 << 10, image_extent=0))
    target = gpus.gpu_target(6, "cuda", half)
    return replace(target, gpu=replace(target.gpu, architecture=device, shared_bytes=48 << 10))


def random_kernel(form, element, target, random, is_ranged, most_flops):
    """`form` names a maker, after "mma " for tensor cores. `element` is "int8", "uint8" or "float16"."""
    name = form.removeprefix("mma ")
    space = SPACES[f"gpu-{name}"] if name == form else MMA

    def answer(question, options):
        # Halves need all of their operands in 16 bits, which chance alone would seldom give.
        is_needed = space is not MMA and (question != "output_layout")
        halves = [option for option in options if is_needed and str(option).endswith(("f16", "halves"))]
        return pick(random, *halves or options)

    while True:
        MAKERS[name](tracer := harness.Tracer() if element == "float16" else ByteTracer(element), random, is_ranged)
        ranged = tracer.task()
        usual = ranged.at(harness.valid_sizes(ranged, random, 3)[-1]) if is_ranged else ranged
        if usual.flops > most_flops:
            continue
        with suppress(Rejected), patch.object(layouts, "FEWEST_HALVED", 0):
            instance = instantiate(space, usual, target, {}, answer)
            if instance.schedule.algorithm.endswith(("int8", "f16")) and IMAGE not in instance.schedule.layouts:
                views = harness.ranged_views(instance, ranged)
                odd = harness.awkward_views(instance, random, ranged) if random.integers(2) else views
                views = [view if other.halo else other for view, other in zip(views, odd, strict=True)]
                kernel = lower(instance, views, ranged)
                assert not kernel.is_fallback
                return ranged, instance, kernel


def check_bytes(task, kernel, target, random, note, sizes):
    def draw(operand):
        if operand.dtype.is_float:
            return (random.standard_normal(operand.shape) * (1 if operand.shape else 1e-3)).astype(np.float32)
        return random.integers(*operand.dtype.limits, operand.shape, operand.dtype.numpy, endpoint=True)

    task = task.at(sizes)
    inputs = [*map(draw, task.inputs)]
    expected = evaluate(task.output, dict(zip(task.tensors, inputs, strict=False)))
    actual = harness.run_kernel(kernel, target, inputs, random, sizes)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max(), err_msg=f"{note} {sizes}")


def check(device, form, element, seed, most_flops=4e5):
    """An odd seed has sizes that vary. Kernels go through the runtime's driver, which sets the build's options."""
    random, is_ranged = np.random.default_rng(seed), seed % 2
    target = target_for(device, seed // 2, int(element == "float16"))
    task, instance, kernel = random_kernel(form, element, target, random, is_ranged, most_flops)
    note = f"{task.signature} {instance.candidate} {[operand.view for operand in kernel.operands]}"
    with patch.object(harness, "call_on_gpu", call_through_driver):
        for sizes in harness.valid_sizes(task, random, 3) if is_ranged else [None]:
            if element == "float16":
                # Tensor cores sum in float32, so they round only their factors and the result.
                harness.check_kernel(task, kernel, target, random, 2e-3 if "mma" in form else 6e-3, note, sizes)
            else:
                check_bytes(task, kernel, target, random, note, sizes)


def check_all(cases, most_flops=4e5):
    for case in cases:
        check(*case, most_flops)
        print("checked", case, flush=True)
