"""Products of float32 with weights of 8 or 16 bits: every template and kind of target, against the evaluator."""

import numpy as np
import pytest

from luthier.graph.nodes import Value
from luthier.ir.evaluate import evaluate
from luthier.ir.types import BY_NAME
from luthier.schedules.defaults import default_schedules
from luthier.schedules.lowering import lower, preferred_views
from luthier.schedules.weights import narrow_steps
from tests.emulation import CPUS, opencl
from tests.schedules import gpus
from tests.schedules.harness import TARGETS, Tracer, arm_target, as_float32, as_stored, awkward_views, run_kernel
from tests.schedules.test_narrow_spaces import HALF_TARGETS, random_instance, seeds

FORMS = (("float16", False), ("uint8", True), ("bfloat16", False), ("int8", False), ("int8", True))
NAMES = ("matmul", "direct", "depthwise", "bands")


class NarrowTracer(Tracer):
    """Makes the float tests' tasks with narrow weights."""

    def __init__(self, dtype, has_zero):
        super().__init__()
        self._dtype, self._has_zero = BY_NAME[dtype], has_zero

    def stored(self, *shape):
        return Value("weight", shape, self._dtype, np.zeros(shape, self._dtype.numpy))

    def _product(self, operator, x, weight, columns, **attributes):
        zeros = [self.stored(columns)] * self._has_zero
        return self.builder.apply(operator, x, self.stored(*weight.shape), *zeros, **attributes)

    def conv(self, x, weight, **attributes):
        return self._product("conv", x, weight, weight.shape[0], **attributes)

    def matmul(self, x, weight, transposed):
        return self._product("matmul", x, weight, weight.shape[-1 - transposed], transposed=transposed)


def check(instance, random, tolerance=2e-5):
    task = instance.task
    assert narrow_steps(task)
    views = awkward_views(instance, random) if random.integers(2) else preferred_views(instance)

    def values(operand, view):
        if operand.dtype.bytes == 1:
            return random.integers(*operand.dtype.limits, operand.shape, operand.dtype.numpy, endpoint=True)
        return as_float32(as_stored(random.standard_normal(operand.shape).astype(operand.dtype.numpy), view), view)

    inputs = list(map(values, task.inputs, views))
    expected = evaluate(task.output, dict(zip(task.tensors, inputs, strict=False)), precise=True)
    actual = run_kernel(lower(instance, views), instance.target, inputs, random)
    largest = max(np.abs(evaluate(task.tensors[len(inputs)], dict(zip(task.tensors, inputs, strict=False)))).max(), 1)
    note = f"{task.signature} {instance.candidate}"
    atol = tolerance * max(largest, np.abs(expected).max())
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, err_msg=note)


def check_random(name, form, target, random, tolerance=2e-5):
    check(random_instance(name, lambda: NarrowTracer(*form), target, random)[0], random, tolerance)


@pytest.mark.parametrize("seed", seeds(3, 15))
@pytest.mark.parametrize("name", NAMES)
def test_random_choices_match_the_evaluator(name, seed):
    check_random(name, FORMS[seed % len(FORMS)], TARGETS[seed % len(TARGETS)], np.random.default_rng(seed))


@pytest.mark.parametrize("seed", seeds(0, 4))
@pytest.mark.parametrize("name", ["winograd", "winograd_rows"])
def test_winograd_widens_weights_as_it_transforms(name, seed):
    check_random(name, FORMS[seed], TARGETS[-1], np.random.default_rng(seed), 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS[:4])
@pytest.mark.parametrize("cpu", [*CPUS, "bf16"])
def test_arm_and_lower_precisions(cpu, form):
    target = HALF_TARGETS[0] if cpu == "bf16" else arm_target(cpu)
    random = np.random.default_rng([len(cpu), FORMS.index(form)])
    check_random(NAMES[FORMS.index(form) % 2 ^ len(cpu) % 2], form, target, random, 2e-2 if target.half else 2e-5)


@pytest.mark.parametrize("target", [TARGETS[0], pytest.param("cortex-a7", marks=pytest.mark.slow)], ids=["x86", "arm"])
def test_every_float16_is_widened_exactly_without_an_instruction(target):
    target = arm_target(target) if isinstance(target, str) else target
    assert not target.converts_float16
    tracer, every = Tracer(), np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    tracer.cast(tracer.input(every.size, dtype="float16"), to="float32")
    instance = next(iter(default_schedules(tracer.task(), target).values()))
    actual = run_kernel(lower(instance, preferred_views(instance)), target, [every], np.random.default_rng(0))
    np.testing.assert_array_equal(actual, every.astype(np.float32))
    assert (np.signbit(actual) == np.signbit(every)).all()


@pytest.mark.parametrize("rows", [1, 256])
@pytest.mark.parametrize("form", FORMS[:4])
def test_panels_are_as_small_as_the_weights(form, rows):
    tracer = NarrowTracer(*form)
    tracer.matmul(tracer.input(rows, 256), tracer.constant(256, 384), transposed=False)
    (instance,) = default_schedules(tracer.task(), TARGETS[-1]).values()
    (packed,) = lower(instance, preferred_views(instance)).packed
    assert packed.size * packed.dtype.bytes <= 261 * 384 * BY_NAME[form[0]].bytes
    assert rows > 1 or not dict(instance.candidate.choices)["widen_panels"]


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS[:3])
@pytest.mark.parametrize("name", ["matmul", "direct", "depthwise"])
def test_gpu_templates(name, form, monkeypatch):
    opencl()
    random = np.random.default_rng([len(name), FORMS.index(form)])
    monkeypatch.setattr(gpus, "Tracer", lambda: NarrowTracer(*form))
    check(gpus.random_instance(f"gpu-{name}", gpus.gpu_target(FORMS.index(form)), random, 1e6), random)
