"""A candidate's limit lets through what rounding does, and not a lost term."""

import numpy as np

from luthier.ir.evaluate import evaluate
from luthier.tuning.measure.checking import seeded_inputs, tolerance
from tests.schedules.harness import Tracer


def test_a_block_that_quantises_its_float_sums_may_round_to_the_next_step():
    t, geometry = Tracer(), {"strides": (1, 1), "dilations": (1, 1)}
    floats = t.conv(t.input(1, 16, 12, 12), t.constant(16, 1, 3, 3), pads=(1,) * 4, groups=16, **geometry)
    rounded = t.quantise(floats, t.constant(dtype="int32"), t.constant(), to="int8")
    sums = t.conv(rounded, t.constant(32, 16, 1, 1, dtype="int8"), pads=(0,) * 4, groups=1, **geometry)
    t.scale_shift(sums, t.constant(), t.constant(32, 1, 1), borders=())
    task, random = t.task(), np.random.default_rng(0)
    pixels, taps, *rest = (
        random.uniform(seed.low, seed.high, tensor.shape).astype(tensor.dtype.numpy)
        for seed, tensor in zip(seeded_inputs(task), task.input_tensors, strict=True)
    )

    def result(*changed):
        return evaluate(task.output, dict(zip(task.input_tensors, (*changed, *rest), strict=True)))

    def error(*changed):
        return np.abs(result(*changed) - expected).max() / np.abs(expected).max()

    expected, lacking = result(pixels, taps), taps.copy()
    lacking[0, 0, 1] = 0
    rounding = error(*(array.astype(np.float16).astype(np.float32) for array in (pixels, taps)))
    assert 0 < rounding < tolerance(task, "f16") / 2 < error(pixels, lacking) / 2
    # In float32 too, a sum in another order may fall on the other side of a tie.
    assert 0 < error(pixels * np.float32(1.0001), taps) < tolerance(task)
