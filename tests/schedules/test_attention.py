"""The attention kernel in all of its forms, with masks that hide keys, against NumPy in float64."""

from dataclasses import replace

import numpy as np
import pytest

from luthier.ir.evaluate import evaluate
from luthier.ir.extents import extent_of
from luthier.ir.index import Size
from luthier.schedules.cpu.attention import SPACE
from luthier.schedules.gpu import automatic
from luthier.schedules.lowering import lower
from luthier.schedules.space import adapt
from luthier.target import parse_target
from tests.schedules.gpus import gpu_target
from tests.schedules.harness import TARGETS, Tracer, random_ranged_kernel, ranged_views, run_kernel, valid_sizes
from tests.schedules.test_spaces import pick

LOWEST = np.finfo(np.float32).min


def seeds(quick, total):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, total))]


def random_task(random, is_ranged):
    batch, groups, members = pick(random, 1, 2), pick(random, 1, 1, 3), pick(random, 1, 2, 3, 7)
    queries, keys = pick(random, 1, 1, 2, 5, 23, 70), pick(random, 1, 9, 67, 131, 300)
    if is_ranged:
        queries = pick(random, queries, extent_of(Size(0, "queries", 1, pick(random, 3, 70))))
        keys = extent_of(Size(1, "past", 0, 300)) + queries
    depth, width, heads, t = pick(random, 3, 16, 37, 64), pick(random, 1, 16, 37, 64), groups * members, Tracer()
    shapes = [(batch, heads, queries, depth), (batch, groups, keys, depth), (batch, groups, keys, width)]
    if random.integers(6):
        shapes.append(
            pick(random, (queries, keys), (batch, 1, 1, keys), (batch, pick(random, 1, heads), queries, keys))
        )
        shapes += [(heads, 1, 1)] * pick(random, 0, 0, 0, 1)
    clears = pick(random, "", "hidden", "nan") if len(shapes) < 5 else "hidden"
    if rotary := pick(random, "", "halves", "interleaved"):
        shapes += [(pick(random, 1, batch), 1, queries, pick(random, depth // 2, depth // 3) * 2)] * 2
    cached = pick(random, "float32", "float32", "float16", "bfloat16")
    inputs = (t.input(*shape, dtype=cached if number in (1, 2) else "float32") for number, shape in enumerate(shapes))
    t.attention(*inputs, scale=0.4, softcap=pick(random, 0.0, 0.0, 2.5), clears=clears, rotary=rotary)
    return t.task()


def random_mask(shape, random, hidden):
    """A causal mask with a window and padding at either end. Some have a bias, holes, or rows that see nothing."""
    queries, keys = shape[-2:]
    begins, ends = np.sort(random.integers(keys + 1, size=(2, *shape[:-2], 1, 1)), axis=0)
    distances = np.arange(keys) - np.arange(queries)[:, None] - (ends - queries)
    seen = (distances <= 0) & (distances > -pick(random, 3, 50, 999)) & (np.arange(keys) >= begins * random.integers(2))
    seen &= random.random(shape) < pick(random, 1, 1, 0.8)
    return np.where(seen, random.standard_normal(shape) * pick(random, 0, 0, 3), hidden).astype(np.float32)


def rotated(x, cosines, sines, form):
    width, x = cosines.shape[-1], x.astype(np.float64)
    firsts, seconds = (
        (np.s_[0:width:2], np.s_[1:width:2])
        if form == "interleaved"
        else (np.s_[: width // 2], np.s_[width // 2 : width])
    )
    turned = np.zeros_like(x)
    turned[..., firsts], turned[..., seconds] = -x[..., seconds], x[..., firsts]
    x[..., :width] = x[..., :width] * cosines + turned[..., :width] * sines
    return x


def reference(query, key, value, mask=0, sinks=-np.inf, *, scale, softcap, clears):
    key, value = (np.repeat(x, query.shape[1] // key.shape[1], axis=1).astype(np.float64) for x in (key, value))
    scores = query @ key.swapaxes(2, 3) * scale
    scores = (np.tanh(scores / softcap) * softcap if softcap else scores) + mask
    peak = scores.max(axis=3, keepdims=True)
    with np.errstate(all="ignore"):
        weights = np.exp(scores - peak)
        weights /= weights.sum(axis=3, keepdims=True) + np.exp(sinks - peak)
    return (np.nan_to_num(weights) if clears else weights) @ value


def check(random, target, is_ranged, space=SPACE):
    ranged = random_task(random, is_ranged)
    check_kernel(random, target, ranged, *random_ranged_kernel(space, ranged, target, random), 4 if is_ranged else 2)


def check_kernel(random, target, ranged, instance, kernel, runs):
    assert not kernel.is_fallback
    for sizes in valid_sizes(ranged, random, runs):
        task, hidden = ranged.at(sizes), pick(random, -np.inf, -np.inf, LOWEST)
        attributes = dict(task.steps[0].attributes)
        inputs = [random.standard_normal(operand.shape).astype(operand.dtype.numpy) for operand in task.inputs]
        rotary = attributes.pop("rotary")
        tables = [np.cos(inputs.pop()) for _ in range(2 * bool(rotary))]
        if len(inputs) > 3:
            inputs[3] = random_mask(inputs[3].shape, random, hidden)
        if attributes["clears"] == "nan" and hidden == -np.inf:
            inputs[0][0, 0, 0, 0] = np.nan
        expected = reference(rotated(inputs[0], *tables, rotary) if rotary else inputs[0], *inputs[1:], **attributes)
        if attributes["clears"] == "hidden" and len(inputs) > 3:
            seen = (np.broadcast_to(inputs[3], (*inputs[0].shape[:3], inputs[1].shape[2])) > -np.inf).any(axis=(1, 2))
            is_stale = ~(np.maximum.accumulate(seen, axis=1) & np.maximum.accumulate(seen[:, ::-1], axis=1)[:, ::-1])
            inputs[1:3] = (np.where(is_stale[:, None, :, None], x.dtype.type("nan"), x) for x in inputs[1:3])
        inputs += tables
        note = f"{task.signature} {instance.candidate}"
        np.testing.assert_allclose(run_kernel(kernel, target, inputs, random, sizes), expected, 0, 2e-5, err_msg=note)
    defined = evaluate(task.output, dict(zip(task.tensors, inputs, strict=False)), precise=True)
    np.testing.assert_allclose(defined, expected, 0, 2e-6, err_msg=note)


@pytest.mark.parametrize("seed", seeds(4, 28))
def test_random_schedules(seed):
    random = np.random.default_rng(seed)
    check(random, replace(TARGETS[seed % len(TARGETS)], threads=pick(random, 1, 2, 4)), is_ranged=seed % 2 == 1)


@pytest.mark.parametrize("seed", seeds(2, 8))
def test_interleaved_heads_are_gathered_by_each_thread_that_comes_to_them(seed):
    random, t, target = np.random.default_rng(seed), Tracer(), TARGETS[seed % len(TARGETS)]
    queries = extent_of(Size(0, "queries", 200, 290)) if seed % 2 else 261
    keys, depth, width = queries - pick(random, 0, 150), pick(random, 5, 16), pick(random, 8, 37)
    shapes = (2, 3, queries, depth), (2, 3, keys, depth), (2, 3, keys, width), (queries, keys)
    t.attention(*(t.input(*shape) for shape in shapes), scale=0.4, softcap=0.0, clears="hidden", rotary="")
    ranged = t.task()
    instance = adapt(SPACE, ranged.at(valid_sizes(ranged, random, 3)[-1]), target, {})
    kernel = lower(instance, ranged_views(instance, ranged), ranged)
    assert {"head_keys", "head_values"} <= {buffer.name for buffer in kernel.phases[-1].scratch}
    check_kernel(random, target, ranged, instance, kernel, 2)


@pytest.mark.parametrize("seed", seeds(1, 4))
@pytest.mark.parametrize("platform", ["aarch64-linux", "armv7-linux"])
def test_random_schedules_under_emulation(platform, seed):
    random = np.random.default_rng([seed, len(platform)])
    check(random, parse_target(platform, 1 + seed % 3), is_ranged=seed % 2 == 0)


@pytest.mark.parametrize("seed", seeds(0, 3))
def test_the_definition_on_a_gpu(seed):
    target = gpu_target(seed)
    roomy = replace(target, gpu=replace(target.gpu, most_threads=1024))  # so that no random answer is rejected
    check(np.random.default_rng(seed), roomy, is_ranged=False, space=automatic.SPACE)
