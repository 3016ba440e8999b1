"""A product's kernels for one row and for many read one packing of its weights, whatever their tiles."""

import random
from dataclasses import replace

import numpy as np
import pytest

from luthier.compiler.pipeline import Assembler, choose, read_model
from luthier.compiler.select.costs import Costs, Option
from luthier.ir.extents import Dim, at_sizes, extent_of
from luthier.ir.index import Size
from luthier.schedules.catalogue import SPACES
from luthier.schedules.cpu.products import Extents, choose_product
from luthier.schedules.space import instantiate
from luthier.target import parse_target
from tests.sizes.harness import RangedNet, check_sizes

DEPTH, COLUMNS = 256, 150


def layer(kind, rows):
    net = RangedNet(n=rows)
    x, codes = net.ranged("n", DEPTH), net.random.integers(0, 256, (DEPTH, COLUMNS), dtype=np.uint8)
    if kind == "float32":
        weights = net.constant(net.normal(DEPTH, COLUMNS))
    elif kind == "float16":
        weights = net.Cast(net.constant(net.normal(DEPTH, COLUMNS).astype(np.float16)), to=1)
    else:
        scales = net.constant(np.full(COLUMNS, 0.01, np.float32))
        weights = net.DequantizeLinear(net.constant(codes), scales, net.constant(codes[0]), axis=1)
    return net, net.MatMul(x, weights)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("float32", "x86-64-v4"),
        pytest.param("float16", "x86-64-v3", marks=pytest.mark.slow),
        pytest.param("uint8", "aarch64-linux", marks=pytest.mark.slow),
    ],
)
def test_any_schedules_that_tuning_finds_share_one_packing(kind, name):
    net, output = layer(kind, (1, 40, (1, 32)))
    partition, target = read_model(net.model(output), dims={"n": Dim(*net.dims["n"])}), parse_target(name, 1)
    draw, measured = random.Random(0), {}
    for task, tile in zip(partition.tasks, ("1x6", None), strict=True):
        found = instantiate(SPACES["matmul"], task, target, {"tile": tile}, lambda _, options: draw.choice(options))
        measured[task] = [Option(found, 1e-9)]
    choice = choose(partition, Costs(target).derived(measured))
    assert len({instance.schedule.features["tile_vectors"] for instance in choice.selection.instances.values()}) == 2
    assert len(Assembler(partition).program([choice]).packings) == 1


@pytest.mark.parametrize(
    "kind", ["float32", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("float16", "uint8"))]
)
def test_the_kernel_for_a_step_takes_a_few_rows_too(kind, tmp_path):
    net, output = layer(kind, (1, 10, (1,)))
    check_sizes(net, tmp_path, output, sizes=[{"n": n} for n in range(10, 0, -1)], tolerance=1e-4)


def test_blocks_grow_for_a_longer_prompt_before_they_multiply():
    answers, size = {"tile": "9x3", "blocks": 3}, Size(0, "rows", 1, 1000)
    usual = Extents(1, 1, 76, 576, 576, in_strips=True)
    product = choose_product(lambda name, options: answers.get(name, options[0]), parse_target("x86-64-v4", 2), usual)
    product = product.resized(replace(usual, length=extent_of(size)))
    blocks = {rows: at_sizes(product.blocks, {size: rows}) for rows in range(1, 1001)}
    assert [blocks[rows] for rows in (9, 76, 128, 256, 1000)] == [1, 3, 3, 3, 6]
    # Partial sums have room for the tiles of the largest block.
    assert all(count * product.most_units * 9 >= rows for rows, count in blocks.items())
