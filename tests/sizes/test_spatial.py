"""Windows, resizing, padding and normalisation along axes that vary. Each model is imported once, for all its sizes."""

from functools import partial

import numpy as np
import pytest
from onnx import TensorProto

import luthier
from luthier.frontend import import_model, import_ranges, parse_model
from luthier.graph.evaluate import evaluate_graph
from luthier.graph.passes import simplify
from luthier.ir.extents import Dim
from tests.frontend.models import assert_same, run_reference
from tests.sizes.harness import RangedNet, check_sizes


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def ranged_graph(net, model):
    """The first size class. It must serve the whole of each range."""
    dims = {name: Dim(*ends, usual=ends[1:]) for name, ends in net.dims.items()}
    (graph, *_) = import_ranges(parse_model(model), {}, None, dims)
    assert all((size.low, size.high) == net.dims[size.name] for size in graph.usual if not size.from_data)
    return simplify(graph)


def check_evaluated(net, *outputs, sizes=6, tolerance=2e-5):
    model = net.model(*outputs)
    graph = ranged_graph(net, model)
    for chosen in net.some_sizes(sizes) if isinstance(sizes, int) else sizes:
        inputs = net.inputs_at(**chosen)
        try:
            assert_same(evaluate_graph(graph, inputs), run_reference(model, inputs), tolerance)
        except AssertionError as error:
            error.add_note(f"at the sizes {chosen}")
            raise
    return graph


def image(opset=19, least=1):
    net = RangedNet(opset, n=(1, 2), h=(least, 13), w=(least, 18))
    return net, net.ranged("n", 4, "h", "w")


def sides(net, x):
    return net.Slice(net.Shape(x), [2], [4])


def with_sides(net, x, new):
    return net.Concat(net.Slice(net.Shape(x), [0], [2]), new, axis=0)


def pools(net, x):
    window = {"kernel_shape": [3, 2], "strides": [2, 3]}
    for geometry in ({"pads": [1, 1, 1, 0]}, {"pads": [1, 0, 0, 1], "ceil_mode": 1}, {"auto_pad": "SAME_LOWER"}):
        window["strides"] = [2, 2] if "auto_pad" in geometry else [2, 3]
        yield net.MaxPool(x, **window, **geometry)
        yield from (net.AveragePool(x, **window, **geometry, count_include_pad=counts) for counts in (0, 1))
    yield from net.MaxPool(x, **window, pads=[1, 1, 1, 1], storage_order=1, outputs=2)
    yield net.LpPool(x, **window, pads=[1, 1, 1, 1], p=3)
    yield from (net.GlobalAveragePool(x), net.GlobalMaxPool(x), net.GlobalLpPool(x))


def convolutions(net, x):
    for auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        yield net.Conv(x, net.normal(3, 4, 3, 4), net.normal(3), strides=[2, 3], auto_pad=auto_pad)
        yield net.ConvTranspose(x, net.normal(4, 2, 3, 4), strides=[2, 3], auto_pad=auto_pad)
    yield net.ConvTranspose(x, net.normal(4, 3, 2, 2), net.normal(3), strides=[2, 2])
    yield net.ConvTranspose(x, net.normal(4, 1, 3, 3), strides=[2, 1], dilations=[1, 2], pads=[1, 1, 1, 0], group=2)
    yield net.Conv(net.Reshape(x, [0, 0, -1]), net.normal(2, 4, 3), strides=[2], pads=[1, 1])


def samples(net, x):
    grid = net.Transpose(net.Slice(x, [0], [2], [1]), perm=[0, 3, 2, 1])
    for mode, padding, corners in (("linear", "zeros", 0), ("nearest", "border", 1), ("cubic", "reflection", 0)):
        yield net.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=corners)
    regions = np.float32([[0, 0, 5, 4], [2.5, 1, 16, 12]])
    yield net.RoiAlign(x, regions, [0, 0], output_height=2, output_width=3)
    yield net.MaxRoiPool(x, np.pad(regions, ((0, 0), (1, 0))), pooled_shape=[2, 2])
    offsets = net.Conv(x, net.normal(8, 4, 1, 1))
    yield net.DeformConv(x, net.normal(3, 4, 2, 2), offsets, pads=[1, 0, 0, 1])
    yield net.Col2Im(net.Reshape(x, [0, 0, -1]), net.Add(sides(net, x), 1), [2, 2])


def resizes_by_scales(net, x):
    for scales in ([1.0, 1, 2, 3], [1.0, 1, 1.5, 1.25]):
        yield net.Resize(x, None, scales, mode="nearest", coordinate_transformation_mode="asymmetric")
        for mapping in ("half_pixel", "pytorch_half_pixel", "align_corners", "half_pixel_symmetric"):
            for mode in ("linear", "cubic"):
                yield net.Resize(x, None, scales, mode=mode, coordinate_transformation_mode=mapping)


def resizes_by_sizes(net, x):
    # ONNX Runtime finds positions in float32, so the nearest is compared only where there are no ties.
    yield net.Resize(x, None, None, with_sides(net, x, net.Mul(sides(net, x), 2)), mode="nearest")
    yield net.Resize(x, None, None, with_sides(net, x, [32, 32]), mode="nearest", nearest_mode="floor",
                     coordinate_transformation_mode="asymmetric")  # fmt: skip
    for wanted in ([7, 5], net.Gather(net.Shape(x), [3, 2])):
        resize = partial(net.Resize, x, None, None, with_sides(net, x, wanted))
        for mapping in ("asymmetric", "pytorch_half_pixel", "align_corners"):
            yield resize(mode="linear", coordinate_transformation_mode=mapping)
        yield from (resize(mode="cubic", exclude_outside=exclude) for exclude in (0, 1))
        yield from (resize(mode=mode, antialias=1) for mode in ("linear", "cubic"))
    yield net.Resize(x, [0, 0, -0.26, 0.11, 1, 1, 0.83, 1.31], None, with_sides(net, x, [19, 23]), mode="linear",
                     coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=3.0)  # fmt: skip


def rearrangements(net, x):
    for mode in ("constant", "edge", "wrap"):
        yield net.Pad(x, [0, 0, 1, 0, 0, 0, 0, 1], mode=mode)
    even = net.Pad(x, net.Concat([0] * 6, net.Mod(sides(net, x), 2), axis=0), mode="edge")
    yield net.Pad(even, [0, 0, 1, 1, 0, 0, 1, 0], mode="reflect")
    yield from (net.SpaceToDepth(even, blocksize=2), net.DepthToSpace(x, blocksize=2, mode="CRD"))
    yield from net.Split(even, axis=3, num_outputs=2, outputs=2)
    yield from net.Split(x, net.Concat([1], net.Sub(net.Shape(x, start=3), 1), axis=0), axis=3, outputs=2)
    yield from (net.Tile(x, [2, 1, 1, 3]), net.Tile(net.normal(2, 3), sides(net, x)))
    yield from (net.Reshape(x, [0, -1, 2]), net.Reshape(x, [-1, 4]), net.Flatten(x, axis=3))


def normalisations(net, x):
    scale, bias = net.normal(4), net.normal(4)
    yield from (net.InstanceNormalization(x, scale, bias), net.GroupNormalization(x, scale, bias, num_groups=2))
    yield from (net.BatchNormalization(x, scale, bias, bias, abs(scale)), net.LRN(x, size=3))
    yield from (net.Softmax(x, axis=2), net.LogSoftmax(x), net.Hardmax(x), net.LpNormalization(x))
    yield from (net.ArgMax(x, axis=2), net.ArgMin(x, axis=3, select_last_index=1))
    for operator in ("ReduceMean", "ReduceMax", "ReduceL2", "ReduceLogSumExp"):
        yield net.node(operator, x, [0, 3])
    yield net.ReduceMean(net.Cast(net.Mul(x, 50.0), to=TensorProto.INT32), [2])


FAMILIES = [pools, convolutions, samples, resizes_by_scales, resizes_by_sizes, rearrangements, normalisations]


@pytest.mark.parametrize(
    "family", [family for family in FAMILIES if family is not samples]
)  # its loops are interpreted
def test_operators_are_right_at_every_size(family):
    net, x = image(opset=21)
    check_evaluated(net, *family(net, x), tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_operators_compile_for_every_size(family, tmp_path):
    net, x = image(opset=21)
    outputs = list(family(net, x))
    net.dims = {name: Dim(*ends, usual=ends[1:]) for name, ends in net.dims.items()}  # one class
    sizes = [{"n": n, "h": h, "w": w} for n, h, w in ((2, 13, 18), (1, 1, 1), (2, 2, 17), (1, 7, 5), (1, 12, 3))]
    check_sizes(net, tmp_path, *outputs, sizes=sizes, tolerance=1e-4)


@pytest.mark.parametrize("opset", [11, 19])
def test_a_window_may_overhang_a_small_input(opset):
    net = RangedNet(opset, w=(1, 40))
    x = net.ranged(1, 2, "w")
    outputs = (
        net.MaxPool(x, kernel_shape=[3], strides=[3]),
        net.AveragePool(x, kernel_shape=[4], strides=[4], count_include_pad=1),
    )
    check_evaluated(net, *outputs, sizes=[{"w": w} for w in range(1, 10)])


def test_a_pool_ahead_of_its_convolution_keeps_the_bias_where_it_overhangs():
    net = RangedNet(19, w=(1, 40))
    x = net.ranged(1, 2, 2, "w")
    y = net.Add(x, net.Conv(x, net.normal(2, 2, 1, 1), net.normal(2)))
    pooled = net.AveragePool(y, kernel_shape=[2, 4], strides=[2, 4], count_include_pad=1)
    check_evaluated(net, pooled, sizes=[{"w": w} for w in range(1, 10)])


def test_an_empty_batch_gives_empty_results(tmp_path):
    net = RangedNet(19, n=(0, 2), w=(2, 9))
    x = net.ranged("n", 4, 3, "w")
    outputs = (
        net.MaxPool(net.Conv(x, net.normal(2, 4, 1, 2)), kernel_shape=[2, 1]),
        net.Resize(x, None, [1.0, 1, 2, 2]),
        net.Pad(x, [0, 0, 1, 1, 0, 0, 1, 0], mode="reflect"),
        net.ReduceSum(x, [0]),
        *net.Split(x, axis=1, num_outputs=2, outputs=2),
    )
    check_sizes(net, tmp_path, *outputs, sizes=3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda net, x: net.MaxPool(x, kernel_shape=[5]), "larger than the padded input"),
        (lambda net, x: net.Pad(x, [0, 0, 1, 0, 0, 1], mode="edge"), "has no edge padding"),
        (lambda net, x: net.Resize(x, None, None, [1, 2, 8]), "positive sizes"),
        (lambda net, x: net.Split(x, [2, 7], axis=2, outputs=2)[0], "cannot be split"),
        (lambda net, x: net.ArgMax(x, axis=2), "is empty"),
    ],
)
def test_an_invalid_size_fails_alone(build, message):
    net = RangedNet(w=(0, 9))
    graph = check_evaluated(net, build(net, net.ranged(1, 2, "w")), sizes=[{"w": 9}])
    with pytest.raises(IndexError, match=message):
        evaluate_graph(graph, net.inputs_at(w=0))


def test_regions_of_an_empty_image_are_refused(tmp_path):
    net = RangedNet(h=(0, 5), w=(0, 5), n=(0, 2))
    images = net.ranged("n", make=lambda _, shape: np.zeros(shape, np.int64))
    regions = net.ranged("n", 4, make=lambda random, shape: np.sort(random.random(shape, np.float32)))
    model = net.model(net.RoiAlign(net.ranged(1, 3, "h", "w"), regions, images))
    with luthier.load(luthier.compile(model, tmp_path / "m.so", dims=net.dims).library) as library:
        for h, w in ((0, 4), (4, 0)):
            with pytest.raises(luthier.LuthierError, match="image is empty"):
                library.run(net.inputs_at(h=h, w=w, n=2))
        assert [result.shape for result in library.run(net.inputs_at(h=0, w=0, n=0)).values()] == [(0, 3, 1, 1)]
        inputs = net.inputs_at(h=1, w=1, n=2)
        assert_same(library.run(inputs), run_reference(model, inputs))


def test_a_resize_keeps_the_aspect_ratio():
    net, x = image(least=3)
    resize = partial(net.Resize, x, None, None, [12, 16], axes=[2, 3], mode="linear")
    outputs = [resize(keep_aspect_ratio_policy=policy) for policy in ("not_larger", "not_smaller")]
    check_evaluated(net, *outputs, tolerance=1e-4)


@pytest.mark.parametrize("mapping", ["half_pixel", "tf_half_pixel_for_nn", "align_corners"])
@pytest.mark.parametrize("longest", [40, 1 << 30])
def test_nearest_resizing_breaks_ties_as_at_a_fixed_size(mapping, longest):
    """The longer range's positions do not fit an index, and come from a table."""
    net = RangedNet(11, w=(1, longest))
    resize = partial(net.Resize, net.ranged("w"), np.float32([]), np.float32([]), [12])
    ways = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    model = net.model(*(resize(coordinate_transformation_mode=mapping, nearest_mode=way) for way in ways))
    graph = ranged_graph(net, model)
    for w in (1, 2, 6, 8, 12, 18, 23, 24):
        inputs = net.inputs_at(w=w)
        assert_same(evaluate_graph(graph, inputs), evaluate_graph(import_model(model, {"x0": (w,)}), inputs))


def test_sides_that_are_padded_to_whole_windows_divide_exactly():
    net = RangedNet(n=(1, 3), h=(1, 600), w=(1, 600))
    x = net.ranged("n", 2, "h", "w")
    more = net.Mod(net.Sub(4, net.Mod(sides(net, x), 4)), 4)
    padded = net.Pad(x, net.Concat([0] * 6, more, axis=0))
    windows = net.SpaceToDepth(padded, blocksize=4)
    joined = net.Reshape(windows, net.Concat([0, -1], sides(net, padded), axis=0))
    strided = net.Add(
        *(net.MaxPool(x, kernel_shape=[size] * 2, strides=[4, 4], auto_pad="SAME_UPPER") for size in (4, 7))
    )
    sizes = [{"n": 2, "h": h, "w": w} for h, w in ((1, 4), (6, 11), (8, 5))]
    graph = check_evaluated(net, joined, strided, windows, sizes=sizes)
    joined, strided, windows = (value.shape for value in graph.outputs.values())
    assert (joined[1], strided[2:], graph.requirements) == (2, windows[2:], ())
