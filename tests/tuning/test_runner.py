"""Real builds, and real runs on this machine."""

import os
import time
from contextlib import closing
from dataclasses import replace

import pytest

from luthier.compiler.emit.objects import KernelSpec
from luthier.compiler.pipeline import read_model
from luthier.compiler.select.costs import Costs
from luthier.devices import Timing, open_device
from luthier.schedules.space import Candidate
from luthier.tuning.measure.builder import KernelBuilder, build
from luthier.tuning.measure.runner import KernelRunner
from luthier.tuning.measure.workers import Workers
from luthier.tuning.search.tuners.moves import neighbours
from tests.frontend.models import Net
from tests.toolchain.objects import compile_c
from tests.tuning.replay import products


@pytest.fixture(scope="module")
def device():
    with open_device() as opened:
        yield opened


@pytest.fixture(scope="module")
def builder():
    with closing(KernelBuilder()) as opened:
        yield opened


def first_default(task, target):
    return next(iter(Costs(target).defaults(task).values()))


def test_a_crash_a_hang_and_a_short_sum_are_named_and_spare_the_rest(device, builder, tmp_path):
    target, (task,) = device.target(), read_model(products().model).tasks
    default = first_default(task, target)
    crashes, spins, skips, sound = list(
        {each.candidate: each for each in neighbours(default, target) if each}.values()
    )[:4]

    def with_body(built, body):
        source = tmp_path / "kernel.c"
        symbols = {function: f"{symbol}_{len(body)}" for function, symbol in built.symbols.items()}  # its own
        source.write_text(
            "".join(
                f"int {symbol}(void) {{ {'return 0;' if function in built.outline.prepare else body} }}\n"
                for function, symbol in symbols.items()
            )
        )
        return replace(built, symbols=symbols, objects=tuple(compile_c([source], target.platform)))

    def without_last_term(spec):
        (rows, depth), columns = task.inputs[0].shape, task.output.shape[1]
        shapes = ((rows, depth - 1), (depth - 1, columns), (rows, columns))
        inputs = tuple(replace(each, shape=shape) for each, shape in zip(task.inputs, shapes, strict=False))
        views = tuple(replace(view, shape=shape) for view, shape in zip(spec.views, shapes, strict=True))
        return build(KernelSpec(replace(task, inputs=inputs), target, None, views))

    class Saboteur:
        def build(self, specs, quiet):
            results = builder.build(specs)
            for spec in specs:
                if spec.candidate == crashes.candidate:
                    results[spec] = with_body(results[spec], "__builtin_trap();")
                elif spec.candidate == spins.candidate:
                    results[spec] = with_body(results[spec], 'for (;;) __asm__ volatile("");')
                elif spec.candidate == skips.candidate:
                    results[spec] = without_last_term(spec)
            return results

    runner, timing = KernelRunner(device, Saboteur(), target), Timing(target.threads, timeout=1.0)
    results = runner.measure([default, crashes, spins, skips, sound], timing)
    assert [result.failure for result in results] == [None, "crashed", "timeout", "wrong_result", None]
    assert [bool(result.samples) for result in results] == [True, False, False, False, True]
    assert "largest error" in results[3].message
    assert runner.measure([sound], timing)[0].samples


def test_an_illegal_candidate_is_invalid_with_the_reason(device, builder):
    target, (task,) = device.target(), read_model(products().model).tasks
    default = first_default(task, target)
    bad = replace(default, candidate=Candidate.of(default.candidate.space, {}))
    good, refused = KernelRunner(device, builder, target).measure([default, bad], Timing(1))
    assert (good.failure, refused.failure) == (None, "invalid")
    assert "is missing" in refused.message


def test_defaults_pass_their_check_whatever_their_inputs_must_be(device, builder):
    net = Net()
    x = net.input(2, 16, 6, 6)
    results = [
        net.Log(x),
        net.Div(x, net.Sqrt(net.input(2, 16, 6, 6))),
        net.Pow(x, 2.0),
        net.Softmax(x, axis=1),
        net.ReduceMean(x, axes=[2, 3]),
        net.Clip(net.Conv(x, net.normal(16, 1, 3, 3), group=16), 0.0, 6.0),
        net.MaxPool(x, kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
        net.Gather(net.normal(5, 8), net.feed([1, 2, 4])),
        net.LayerNormalization(x, net.normal(6), net.normal(6)),
    ]
    target = device.target()
    runner = KernelRunner(device, builder, target)
    for task in read_model(net.case(*results).model).tasks:
        measured = runner.measure(list(Costs(target).defaults(task).values())[:3], Timing(target.threads, repeat=1))
        assert not any(result.failure for result in measured), (task.summary, measured)


def test_a_builder_that_hangs_dies_or_raises_costs_one_call():
    with closing(Workers(1)) as workers:
        calls = [(time.sleep, 600, 0.2), (os._exit, 7, 60), (int, "x", 60), (abs, -3, 60)]
        hung, died, raised, fine = [future.result() for future in [workers.submit(*call) for call in calls]]
    assert (hung.kind, died.kind, raised.kind, fine) == ("build_timeout", "build_failed", "build_failed", 3)
    assert "--build-timeout" in hung.message
    assert "status 7" in died.message
    assert "ValueError" in raised.message
