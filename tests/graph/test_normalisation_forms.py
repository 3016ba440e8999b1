"""Normalisations between convolutions, in the forms that exporters give them: one kernel, and no copy around it."""

from itertools import product

import numpy as np
import pytest

from luthier.compiler.pipeline import choose, read_model
from luthier.compiler.select.choice import placements_of
from luthier.compiler.select.costs import Costs
from luthier.target import parse_target
from tests.frontend.models import Net, check, operators
from tests.sizes.harness import RangedNet, check_sizes


def by_channel(net, channels, rank):
    return net.normal(channels, *[1] * (rank - 2))


def affine(net, x, channels, rank):
    return net.Add(net.Mul(x, by_channel(net, channels, rank)), by_channel(net, channels, rank))


def group_operator(net, x, channels, rank):
    return net.GroupNormalization(x, net.normal(channels), net.normal(channels), num_groups=4)


def exported_groups(net, x, channels, rank, groups=8):
    grouped = net.InstanceNormalization(net.Reshape(x, [0, groups, -1]), net.normal(groups), net.normal(groups))
    return affine(net, net.Reshape(grouped, net.Shape(x)), channels, rank)


def one_group(net, x, channels, rank):
    return exported_groups(net, x, channels, rank, groups=1)


def instance(net, x, channels, rank):
    return net.InstanceNormalization(x, net.normal(channels), net.normal(channels))


def global_by_axes(net, x, channels, rank):
    def mean(value):
        return net.ReduceMean(net.ReduceMean(value, [1]), list(range(2, rank)))

    deviation = net.Pow(net.Add(mean(net.Pow(net.Sub(x, centre := mean(x)), 2.0)), 1e-8), 0.5)
    scaled = net.Mul(by_channel(net, channels, rank), net.Sub(x, centre))
    return net.Add(net.Div(scaled, deviation), by_channel(net, channels, rank))


def global_with_transposes(net, x, channels, rank):
    axes, swap = list(range(1, rank)), [0, rank - 1, *range(2, rank - 1), 1]
    centred = net.Sub(x, net.ReduceMean(x, axes))
    normal = net.Div(centred, net.Sqrt(net.Add(net.ReduceMean(net.Mul(centred, centred), axes), 1e-8)))
    return net.Transpose(affine(net, net.Transpose(normal, perm=swap), channels, 2), perm=swap)


def layer_with_transposes(net, x, channels, rank):
    last = net.Transpose(x, perm=[0, *range(2, rank), 1])
    normal = net.LayerNormalization(last, net.normal(channels), net.normal(channels))
    return net.Transpose(normal, perm=[0, rank - 1, *range(1, rank - 1)])


def layer_spelt_out(net, x, channels, rank):
    mean = net.ReduceMean(x, [1])
    variance = net.ReduceMean(net.Pow(net.Sub(x, mean), 2.0), [1])
    return affine(net, net.Div(net.Sub(x, mean), net.Sqrt(net.Add(variance, 1e-6))), channels, rank)


def l2_operator(net, x, channels, rank):
    return net.LpNormalization(x, axis=1, p=2)


def l2_exported(net, x, channels, rank):
    return net.Div(x, net.Expand(net.Clip(net.ReduceL2(x, [1]), 1e-12), net.Shape(x)))


def softmax(net, x, channels, rank):
    return net.Softmax(x, axis=1)


def log_softmax(net, x, channels, rank):
    return net.LogSoftmax(x, axis=1)


FORMS = [
    *(group_operator, exported_groups, one_group, instance, global_by_axes, global_with_transposes),
    *(layer_with_transposes, layer_spelt_out, l2_operator, l2_exported, softmax, log_softmax),
]


def between_convolutions(net, x, form, rank, channels=32):
    window = [1] * (rank - 2)
    y = form(net, net.Conv(x, net.normal(channels, 8, *window), net.normal(channels)), channels, rank)
    return net.Conv(net.Mul(y, net.Sigmoid(y)), net.normal(16, channels, *window))


def assert_one_kernel_between(summaries):
    first, last = (number for number, summary in enumerate(summaries) if "conv" in summary)
    assert last == first + 2, summaries


QUICK = [(exported_groups, 4), (global_by_axes, 3), (layer_with_transposes, 3), (l2_exported, 3)]
CASES = [pytest.param(*case, marks=[] if case in QUICK else pytest.mark.slow) for case in product(FORMS, (3, 4, 5))]


@pytest.mark.parametrize(("form", "rank"), CASES)
def test_a_normalisation_and_its_activation_are_one_kernel_with_no_copies(form, rank):
    net = Net(opset=21)
    between_convolutions(net, net.input(2, 8, *{3: [150], 4: [9, 14], 5: [3, 5, 9]}[rank]), form, rank)
    check(case := net.case())
    model = read_model(case.model)
    (placement,) = placements_of(model, choose(model, Costs(parse_target("x86-64-v4", 1))).selection)
    assert_one_kernel_between([launch.task.summary for launch in placement.all_launches])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "shape"),
    [
        (exported_groups, (1, 8, "h", "w")),
        (global_by_axes, (1, 8, "w")),
        (l2_exported, ("n", 8, "w")),
    ],
)
def test_it_follows_sizes_that_vary(form, shape, tmp_path):
    ranges = {"n": (1, 3), "h": (1, 20), "w": (1, 150)}
    net = RangedNet(opset=21, **{name: ends for name, ends in ranges.items() if name in shape})
    between_convolutions(net, net.ranged(*shape), form, len(shape))
    for plan in check_sizes(net, tmp_path, sizes=4, tolerance=1e-4)["variants"][0]["plans"]:
        assert_one_kernel_between([kernel["summary"] for kernel in plan["kernels"]])


def test_a_reshape_to_other_channels_is_no_group_norm():
    net = Net()
    grouped = net.InstanceNormalization(net.Reshape(net.input(2, 6, 4), [2, 4, 6]), net.normal(4), net.normal(4))
    net.Reshape(grouped, [2, 6, 4])
    assert "group_norm" not in operators(check(net.case()))


def test_a_scale_for_each_position_is_no_group_norm():
    net = Net()
    grouped = net.LayerNormalization(net.Reshape(net.input(2, 4, 3), [2, 2, 6]), np.arange(6, dtype=np.float32))
    net.Reshape(grouped, [2, 4, 3])
    assert "group_norm" not in operators(check(net.case()))
