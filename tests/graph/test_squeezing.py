"""A reshape that only adds or drops axes of extent 1 is a view, in any layout and at any sizes."""

from dataclasses import replace
from random import Random

import pytest

from luthier.graph.aliasing import free_layouts
from luthier.graph.builder import GraphBuilder
from luthier.graph.fusion import partition
from luthier.graph.layouts import canonical, common_layouts
from luthier.graph.placement import ScheduledGroup, place
from luthier.ir.extents import extent_of
from luthier.ir.index import Size
from luthier.ir.types import FLOAT32

USUAL = {Size(number, f"size{number}", 1, 40): 3 + number for number in range(4)}


def with_unit_axes(random, leading, extents):
    extents = list(extents)
    for _ in range(random.randrange(3)):
        extents.insert(random.randint(0, len(extents)), 1)
    return (*leading, *extents)


@pytest.mark.parametrize("seed", range(40))
def test_squeezing_between_kernels_copies_nothing(seed):
    random = Random(seed)
    sizes = [extent_of(size) * random.choice((1, 1, 2)) for size in USUAL]
    images, *extents = (random.choice((size, 2, 5)) for size in sizes[: random.randint(2, 4)])
    leading = (random.choice((1, images)), random.choice((3, 32, 48)))
    before, after = (with_unit_axes(random, leading, extents) for _ in range(2))
    is_sliced, is_joined = seed % 2, seed // 2 % 2
    for layout in common_layouts(before):
        builder = GraphBuilder()
        x = builder.apply("relu", builder.input("x", (before[0], before[1] * (1 + is_sliced), *before[2:]), FLOAT32))
        if is_sliced:  # which leaves gaps in what is squeezed
            starts = (0, before[1], *[0] * (len(before) - 2))
            x = builder.apply("slice", x, starts=starts, steps=(1,) * len(before), shape=before)
        y = builder.apply("reshape", x, shape=after)
        if is_joined and not is_sliced:  # which leaves gaps in its result
            y = builder.apply("concat", y, builder.apply("relu", builder.input("other", after, FLOAT32)), axis=1)
        pooled = [builder.apply("reduce_max", value, axes=(1,), keep=False) for value in (y, *[x] * is_sliced)]
        graph = replace(builder.finish({f"y{number}": value for number, value in enumerate(pooled)}), usual=USUAL)
        scheduled = []
        for group in partition(graph).groups:
            layouts = [canonical(layout, value.shape) for value in (*group.inputs, group.output)]
            if group.nodes[0].operator == "reshape":
                assert tuple(layouts) in free_layouts(group.task)
            layouts[0] = "plain" if group.name == "relu" else layouts[0]
            layouts[-1] = "plain" if group.name == "reduce_max" else layouts[-1]
            scheduled.append(ScheduledGroup(group, tuple(layouts), free=group.nodes[0].kind in ("view", "concat")))
        launches = place(graph, scheduled).all_launches
        assert {launch.task.steps[0].operator for launch in launches} == {"relu", "reduce_max"}, (before, after, layout)


def test_a_batch_axis_is_added_and_dropped_around_channels_last():
    for shapes, layouts in (
        (((1, 6, 4, 5), (6, 4, 5)), ("channels-last", "order-1.2.0")),
        (((6, 4, 5), (1, 6, 4, 5)), ("order-1.2.0", "channels-last")),
    ):
        builder = GraphBuilder()
        y = builder.apply("reshape", builder.input("x", shapes[0], FLOAT32), shape=shapes[1])
        (group,) = partition(builder.finish({"y": y})).groups
        assert layouts in free_layouts(group.task)
