"""New rows in a cache that is a plain input and output."""

from collections import Counter

import numpy as np
import pytest

import luthier
from luthier.compiler.pipeline import read_model
from luthier.errors import LuthierError
from luthier.ir.extents import Dim
from tests.emulation import opencl
from tests.frontend.microsoft.nets import MicrosoftNet, whole_numbers
from tests.sizes.harness import RangedNet, check_sizes


def scatters(dtype=np.float32):
    """Each mode along a middle axis and along the last, with lines that are no whole vectors."""
    net = RangedNet(opset=24, n=(1, 3, (2,)), t=(0, 4, (1,)), width=(1, 300, (19,)))

    def numbers(*shape):
        return net.ranged(*shape, make=lambda random, shape: (9 * random.standard_normal(shape)).astype(dtype))

    near, anywhere = (net.ranged("n", make=whole_numbers(0, high, np.int64)) for high in (8, 40))
    pairs = [(numbers("n", 3, 11, "width"), numbers("n", 3, "t", "width"), -2)]
    pairs += [(numbers("n", 2, 11), numbers("n", 2, "t"), -1), (numbers("n", 11, 2, 9), numbers("n", "t", 2, 9), 1)]
    for cache, rows, axis in pairs:
        yield net, net.TensorScatter(cache, rows, near, axis=axis)
        yield net, net.TensorScatter(cache, rows, anywhere, axis=axis, mode="circular")
    yield net, net.TensorScatter(cache, rows, axis=1)


@pytest.mark.parametrize(
    ("dtype", "target"),
    [
        (np.float32, None),
        *(pytest.param(dtype, "opencl", marks=pytest.mark.slow) for dtype in (np.float32, np.float64)),
    ],
)
def test_rows_go_to_each_sequence_s_own_start(dtype, target, tmp_path):
    if target:
        opencl()
    (net, *_), outputs = zip(*scatters(dtype), strict=True)
    description = check_sizes(net, tmp_path, *outputs, tolerance=0, targets=target and [target])
    if target:
        assert not any(kernel["on_host"] for plan in description["variants"][0]["plans"] for kernel in plan["kernels"])


def test_rows_outside_the_cache_are_refused(tmp_path):
    net = RangedNet(opset=24)
    starts = net.feed(np.int64([0, 3]))
    net.TensorScatter(net.input(2, 5, 3), net.input(2, 2, 3), starts)
    luthier.compile(net.model(), tmp_path / "rows.so")
    with luthier.load(tmp_path / "rows.so") as library:
        library.run(net.inputs)
        for start in (-1, 4):
            with pytest.raises(LuthierError, match="an update lies outside the cache"):
                library.run(net.inputs | {starts: np.int64([0, start])})


def test_layers_share_their_checks_and_positions():
    def integer_tasks(layers):
        net = MicrosoftNet()
        last, total = net.ranged("n", make=whole_numbers(0, 1)), net.ranged(make=whole_numbers(1, 2))
        x, outputs = net.ranged("n", 1, 32), []
        for _ in range(layers):
            past = (net.ranged("n", 2, "p", 16) for _ in range(2))
            x, *present = net.own("GroupQueryAttention", x, x, x, *past, last, total, outputs=3, **heads)
            outputs += present
        groups = read_model(net.model(x, *outputs), dims={"n": Dim(1, 2, (1,)), "p": Dim(0, 9, (4,))}).groups
        return Counter(group.task for group in groups if not group.output.dtype.is_float)

    heads = {"num_heads": 2, "kv_num_heads": 2}
    assert integer_tasks(3) == integer_tasks(1) != Counter()
