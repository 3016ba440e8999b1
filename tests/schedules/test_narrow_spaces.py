"""The templates on bytes and on 16-bit floats, with each kind of dot product, against the evaluator."""

from dataclasses import asdict, replace

import numpy as np
import pytest

from luthier.graph.layouts import storage_of
from luthier.graph.nodes import Value
from luthier.ir.evaluate import evaluate
from luthier.ir.types import INT8
from luthier.schedules.catalogue import SPACES
from luthier.schedules.lowering import lower, preferred_views
from luthier.schedules.space import adapt, instantiate
from luthier.target import Target, host_features, parse_target
from tests.emulation import CPUS
from tests.schedules import test_spaces as floats
from tests.schedules.harness import TARGETS, Tracer, arm_target, awkward_views, check_kernel, run_kernel

BYTE_SPACES = ("direct", "depthwise", "bands", "matmul")
HALF_SPACES = (*BYTE_SPACES, "winograd", "attention", "normalisation", "automatic", "placing")


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))]


def extended(level, feature):
    target = parse_target(level, 2)
    target = replace(target, features=target.features | {feature})
    return [target] if target.features <= host_features() else []


class PlainHalves(Target):
    """bfloat16's schedules, on the plain forms of its instructions."""

    half = "bf16"


BYTE_TARGETS = [*extended("x86-64-v4", "avx512vnni"), *extended("x86-64-v3", "avxvnni"), *TARGETS]
HALF_TARGETS = [*extended("x86-64-v4", "avx512bf16"), PlainHalves(**asdict(TARGETS[-1]))]


class ByteTracer(Tracer):
    """Makes the float tests' tasks with products of bytes, each requantised as an importer would have it."""

    def __init__(self, activations):
        super().__init__()
        self._activations, self._real = activations, {}

    def _product(self, operator, x, weight, **attributes):
        if x in self.builder.producers:
            x = self.builder.apply("saturate", x, to=self._activations)
        else:
            x = self.input(*x.shape, dtype=self._activations)
        weight = Value(
            "weight", weight.shape, INT8, None if weight.constant is None else np.zeros(weight.shape, np.int8)
        )
        sums = self.builder.apply(operator, x, weight, **attributes)
        return self.builder.apply("scale_shift", sums, self.constant(), self.constant(), borders=())

    def conv(self, *operands, **attributes):
        return self._product("conv", *operands, **attributes)

    def matmul(self, *operands, **attributes):
        return self._product("matmul", *operands, **attributes)


def random_instance(name, make_tracer, target, random, wanted=lambda instance: True):
    while True:
        floats.MAKERS[name](tracer := make_tracer(), random)
        if SPACES[name].applies(task := tracer.task()):
            instance = instantiate(SPACES[name], task, target, {}, lambda _, each: each[random.integers(len(each))])
            if wanted(instance):
                views = awkward_views(instance, random) if random.integers(2) else preferred_views(instance)
                return instance, lower(instance, views)


def check_bytes(name, target, random, wanted=lambda instance: True):
    activations = "int8" if target.has_lane_products else "uint8"
    instance, kernel = random_instance(name, lambda: ByteTracer(activations), target, random, wanted)
    task = instance.task

    def draw(each):
        if each.dtype.is_float:
            return (random.standard_normal(each.shape) * (1 if each.shape else 1e-3)).astype(np.float32)
        low, high = each.dtype.limits
        # The ends of the range are where sixteen-bit sums would saturate.
        return random.choice([low, high, high, *random.integers(low, high, 5)], each.shape).astype(each.dtype.numpy)

    inputs = [draw(each) for each in task.inputs]
    expected = evaluate(task.output, dict(zip(task.tensors, inputs, strict=False)))
    # Between the layers of a block, a tie may round the other way.
    tolerance = 2e-2 if name == "bands" else 1e-5
    np.testing.assert_allclose(
        run_kernel(kernel, target, inputs, random),
        expected,
        rtol=0,
        atol=tolerance * np.abs(expected).max(),
        err_msg=f"{task.signature} {instance.candidate}",
    )


@pytest.mark.parametrize("seed", seeds(15, 150))
@pytest.mark.parametrize("name", BYTE_SPACES)
def test_products_of_bytes_are_exact(name, seed):
    check_bytes(name, BYTE_TARGETS[seed % len(BYTE_TARGETS)], np.random.default_rng(seed))


@pytest.mark.parametrize("seed", seeds(3, 45))
@pytest.mark.parametrize("name", BYTE_SPACES)
def test_products_of_widened_bytes_are_exact(name, seed):
    def is_widened(instance):
        return storage_of(instance.schedule.layouts[instance.task.steps[0].inputs[0]]) == "u16"

    check_bytes(name, TARGETS[seed % len(TARGETS)], np.random.default_rng(seed), is_widened)


@pytest.mark.parametrize("seed", seeds(6, 60))
@pytest.mark.parametrize("name", HALF_SPACES)
def test_bfloat16_is_within_its_rounding(name, seed):
    random, target = np.random.default_rng(seed), HALF_TARGETS[seed % len(HALF_TARGETS)]
    instance, kernel = random_instance(
        name, Tracer, target, random, lambda each: any(map(storage_of, each.schedule.layouts))
    )
    check_kernel(instance.task, kernel, target, random, 2e-2, f"{instance.task.signature} {instance.candidate}")


@pytest.mark.parametrize("seed", seeds(1, 7))
@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("name", BYTE_SPACES)
def test_products_of_bytes_are_exact_on_emulated_arm(name, cpu, seed):
    target = arm_target(cpu)
    target = replace(target, features=target.features - {"fullfp16"})  # which would round the results
    check_bytes(name, target, np.random.default_rng([seed, [*CPUS].index(cpu)]))


@pytest.mark.parametrize("seed", seeds(1, 7))
@pytest.mark.parametrize("name", HALF_SPACES)
def test_float16_is_within_its_rounding_on_emulated_arm(name, seed):
    def is_wanted(instance):
        layouts = instance.schedule.layouts
        return any(map(storage_of, layouts[:-1] if name in BYTE_SPACES else layouts))

    random, target = np.random.default_rng(seed), arm_target("cortex-a76")
    instance, kernel = random_instance(name, Tracer, target, random, is_wanted)
    check_kernel(instance.task, kernel, target, random, 6e-3, f"{instance.task.signature} {instance.candidate}")


def float16_product(left, right, result_layout, **answers):
    t, target = Tracer(), arm_target("cortex-a76")
    t.matmul(t.input(*left.shape), t.constant(*right.shape), transposed=False)
    answers |= {"input_layout": "plain:f16", "output_layout": result_layout}
    instance = adapt(SPACES["matmul"], t.task(), target, answers)
    assert answers.items() <= dict(instance.candidate.choices).items()
    inputs = [left.astype(np.float32), right.astype(np.float32)]
    return run_kernel(lower(instance, preferred_views(instance)), target, inputs, np.random.default_rng(0))


@pytest.mark.parametrize(("depth", "parts"), [(4099, 1), (4096, 2)])
def test_long_sums_of_float16_are_kept_in_float32(depth, parts):
    """In float16 alone, a sum of ones stops at 2048."""
    result = float16_product(np.ones((23, depth)), np.ones((depth, 19)), "plain", depth_parts=parts)
    assert (result == depth).all()


def test_float16_saturates_and_keeps_nans():
    left, right = np.full((3, 256), 6e4), np.zeros((256, 9))
    left[2, 0] = np.nan
    right[:, 0], right[0, 1] = 1, -3e38
    right[:128, 2], right[128:, 2] = 1, -1
    result = float16_product(left, right, "plain:f16")
    assert result[0, :4].tolist() == [65504, -65504, 0, 0] and np.isnan(result[2]).all()
