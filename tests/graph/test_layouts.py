"""Views against NumPy's own transposes and slices."""

from itertools import permutations, product
from math import prod
from random import Random

import numpy as np
import pytest

from luthier.graph.layouts import CHANNELS_LAST, PLAIN, View, axis_order, block_width, blocked, canonical
from luthier.ir.evaluate import Evaluator
from luthier.ir.index import Var

SHAPES = [shape for rank in range(4) for shape in product((1, 2, 4, 6), repeat=rank)]
SHAPES += list(product((1, 2), (1, 2, 3, 4, 8), (1, 3), (1, 2)))


def layouts_for(shape):
    orders = ["order-" + ".".join(map(str, order)) for order in permutations(range(len(shape))) if order]
    blocks = [blocked(width) for width in (2, 4) if len(shape) > 1 and shape[1] % width == 0]
    return [PLAIN, CHANNELS_LAST, *orders, *blocks]


def addresses(view, with_halo=False):
    margins = [view.margin(axis) if with_halo else (0, 0) for axis in range(len(view.shape))]
    shape = [extent + sum(margin) for extent, margin in zip(view.shape, margins, strict=True)]
    axes = [Var("i", extent) for extent in shape]
    address = view.address([axis.index - before for axis, (before, _) in zip(axes, margins, strict=True)])
    return np.broadcast_to(Evaluator(dict(zip(axes, np.indices(shape), strict=True)), None).index(address), shape)


def arranged(array, layout):
    """The elements in the order that the layout's name promises."""
    if width := block_width(layout):
        return np.moveaxis(array.reshape(array.shape[0], -1, width, *array.shape[2:]), 2, -1).ravel()
    if layout == CHANNELS_LAST and array.ndim > 1:
        return np.moveaxis(array, 1, -1).ravel()
    return array.transpose(axis_order(layout, array.ndim)).ravel()


def test_dense_views_fill_their_span_in_the_named_order():
    for shape in SHAPES:
        for layout in layouts_for(shape):
            view = View.dense(shape, layout)
            assert view.is_dense and view.span == prod(shape)
            assert arranged(addresses(view), layout).tolist() == list(range(view.span)), view


def test_a_halo_is_laid_out_like_a_larger_tensor():
    random = Random(0)
    for shape in SHAPES:
        for layout in layouts_for(shape):
            whole = {1} if block_width(layout) else set()
            halo = tuple(
                (0, 0) if axis in whole else (random.randrange(3), random.randrange(2)) for axis in range(len(shape))
            )
            view = View.dense(shape, layout, halo)
            assert arranged(addresses(view, with_halo=True), layout).tolist() == list(range(view.span)), view


def test_parts_address_the_elements_of_a_slice():
    random = Random(0)
    for shape in filter(None, SHAPES):
        for layout in layouts_for(shape):
            view = View.dense(shape, layout)
            starts = [random.randrange(extent) for extent in shape]
            slices = [
                slice(a, random.randint(a + 1, b), random.randint(1, 2)) for a, b in zip(starts, shape, strict=True)
            ]
            if width := block_width(layout):
                slices[1] = slice(starts[1] // width * width, shape[1], 1)
            expected = addresses(view)[tuple(slices)]
            part = view.part(tuple(each.start for each in slices), expected.shape, tuple(each.step for each in slices))
            np.testing.assert_array_equal(addresses(part), expected)
            assert part.span == expected.max() + 1
            if part.is_dense:
                assert np.all(np.diff(arranged(expected, layout)) == 1), part


def test_canonical_names_coincide_exactly_when_arrangements_do():
    for shape in SHAPES:
        names = {}
        for layout in layouts_for(shape):
            name, arrangement = canonical(layout, shape), addresses(View.dense(shape, layout)).tolist()
            assert addresses(View.dense(shape, name)).tolist() == arrangement, (shape, layout)
            assert names.setdefault(str(arrangement), name) == name == canonical(name, shape), (shape, layout)


@pytest.mark.parametrize("channels", [3, 8, 24])
def test_a_block_that_does_not_fit_means_channels_last(channels):
    assert canonical(blocked(16), (1, channels, 5, 5)) == CHANNELS_LAST


def test_an_empty_tensor_needs_no_room():
    assert View.dense((2, 0, 3), CHANNELS_LAST).span == 0
