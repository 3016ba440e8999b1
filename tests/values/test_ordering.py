"""TopK by each of its methods, against a stable sort, and scatters of whole rows."""

import numpy as np
import pytest

from luthier.frontend import import_model
from luthier.schedules import procedure
from luthier.schedules.lowering import lower, preferred_views
from luthier.schedules.space import instantiate
from luthier.target import parse_target
from tests.frontend.models import Net, assert_same, run_reference
from tests.schedules.harness import Tracer, run_kernel
from tests.values.engines import outputs

# Counted whole, sifted and then counted, and by tournaments for the groups and for what is left.
SIZES = [(13, 4), (301, 1), (517, 20), (4100, 700)]


def rows_of(dtype, length, random):
    """Distinct numbers, extremes with many ties, one number throughout, and rising numbers."""
    if np.dtype(dtype).kind == "f":
        extremes = [-np.inf, -1, -0.0, 0, np.finfo(dtype).max, np.inf, np.nan, -np.nan]
        mixed = random.standard_normal(length).astype(dtype)
    else:
        extremes = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]
        mixed = random.integers(*extremes[:2], length, dtype)
    extremes = np.array(extremes, dtype)
    return np.stack([mixed, random.choice(extremes, length), np.full(length, extremes[0]), np.sort(mixed)])


def best_positions(row, count, largest):
    _, ranks = np.unique(row, return_inverse=True)  # NaN is the largest
    return np.argsort(-ranks if largest else ranks, kind="stable")[:count]


OTHERS = ("float16", "float64", "int8", "uint8", "int32", "uint32", "uint64")


@pytest.mark.parametrize(
    "dtype", ["float32", "int64", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
def test_top_k_is_the_start_of_a_stable_sort(dtype, tmp_path):
    net, expected = Net(13), {}
    for length, count in SIZES:
        rows = rows_of(dtype, length, net.random)
        for largest in (0, 1):
            _, positions = net.TopK(net.feed(rows), [count], largest=largest, outputs=2)
            expected[positions] = np.stack([best_positions(row, count, largest) for row in rows])
    assert_same(outputs(net.case(*expected), "cpu", tmp_path), expected)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["host", "aarch64-linux", "armv7-linux"])
@pytest.mark.parametrize("length, count", SIZES)
def test_top_k_stays_within_its_buffers(length, count, platform):
    random, tracer, target = np.random.default_rng(length), Tracer(), parse_target(platform, 1)
    rows = rows_of("float32", length, random)
    tracer.top_positions(tracer.input(*rows.shape), count=count, largest=True)
    instance = instantiate(procedure.SPACE, tracer.task(), target, {}, lambda _, options: options[0])
    found = run_kernel(lower(instance, preferred_views(instance)), target, [rows], random)
    np.testing.assert_array_equal(found, [best_positions(row, count, True) for row in rows])


@pytest.mark.parametrize(
    "shape, source, spread, axis, width",
    [
        ((6, 11), (9, 1), (9, 11), 0, 11),
        ((3, 6, 2, 5), (4, 1, 1), (2, 4, 2, 5), 1, 10),
        ((6, 3, 5), (9, 1, 1), (9, 2, 5), 0, 5),
        ((6, 11), (9, 1), (9, 10), 0, 1),
        ((4, 6), (4, 1), (4, 6), 1, 1),
    ],
)
def test_a_scatter_by_expanded_indices_moves_whole_rows(shape, source, spread, axis, width, tmp_path):
    net = Net(18)
    indices = net.Expand(net.feed(net.random.integers(-6, 6, source)), list(spread))
    case = net.case(net.ScatterElements(net.input(*shape), indices, net.input(*spread), axis=axis, reduction="add"))
    assert [node.output.shape[1] for node in import_model(case.model).nodes if node.operator == "scatter"] == [width]
    assert_same(outputs(case, "cpu", tmp_path), run_reference(case.model, case.inputs))
