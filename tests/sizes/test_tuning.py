"""Tuning a model whose sizes vary, and building from those records."""

import numpy as np
import pytest

import luthier
from luthier.api.inputs import graph_inputs
from luthier.compiler.pipeline import choose, read_model
from luthier.compiler.select.costs import Costs, Option
from luthier.compiler.select.packings import packing_of
from luthier.compiler.select.selection import select
from luthier.errors import UsageError
from luthier.ir.extents import Dim
from luthier.schedules.catalogue import SPACES
from luthier.schedules.space import adapt
from luthier.target import parse_target
from luthier.target.extensions import with_extensions
from luthier.tuning.size_classes import group_weights
from tests.cli.commands import succeeds
from tests.frontend.models import assert_same, run_reference
from tests.sizes.harness import RangedNet


def layer():
    net = RangedNet(n=(1, 64, (2, 40)))
    return net, net.model(net.Relu(net.MatMul(net.ranged("n", 32), net.constant(net.normal(32, 48)))))


def test_a_tuned_range_is_right_and_its_records_carry_over(tmp_path):
    net, model = layer()
    shapes = [(2, 32), (Dim(*net.dims["n"]), 32)]  # the exact plan takes the first class's usual size
    tuned = luthier.tune(model, tmp_path / "a.so", shapes=shapes, trials=6, threads=1, input=net.inputs_at(n=33))
    assert tuned.tuned_ms and not tuned.failures and tuned.tasks["tuned"] == 2
    with luthier.load(tuned.library) as library:
        for size in (64, 1, 2, 7, 40):
            inputs = net.inputs_at(n=size)
            assert_same(library.run(inputs), run_reference(model, inputs), 2e-5)

    succeeds("report", tuned.records, "-o", tmp_path / "report.html")
    assert "n=1..64@2,40" in (tmp_path / "report.html").read_text()

    def build(**sizes):
        return luthier.compile(model, tmp_path / "b.so", records=tuned.records, threads=1, **sizes)

    again = build(shapes=shapes)
    assert luthier.runtime.describe(again.library)["variants"] == library.description["variants"]
    assert build(dims={"n": (1, 500, (40, 200))}).tasks == {"tuned": 1, "transferred": 1, "default": 0}


def test_real_inputs_go_to_the_class_that_runs_them():
    net, model = layer()
    graphs = read_model(model, dims={"n": Dim(*net.dims["n"])}).graphs
    for size, expected in ((3, [3, 40]), (50, [2, 50])):
        inputs, real = graph_inputs(graphs, net.inputs_at(n=size))
        assert real == 1 and [len(*arrays.values()) for arrays in inputs] == expected
    with pytest.raises(UsageError, match=r"expected shape \[n=1..64, 32\], got \[65, 32\]"):
        graph_inputs(graphs, net.inputs_at(n=65))


def test_size_classes_count_alike_however_long_they_take():
    net, model = layer()
    partition = read_model(model, dims={"n": Dim(*net.dims["n"])})
    seconds = dict(zip(partition.groups, (1.0, 19.0), strict=True))
    weights = group_weights(partition, seconds)
    assert np.allclose([weights[group] * own for group, own in seconds.items()], 10)


@pytest.mark.parametrize(("slowdown", "packings"), [(1.02, 1), (1.2, 2)])
def test_classes_share_a_packing_if_it_costs_little(slowdown, packings):
    net = RangedNet(n=(1, 64, (2, 40)))
    model = net.model(net.Conv(net.ranged(1, 32, 1, "n"), net.constant(net.normal(48, 32, 1, 1))))
    partition, target = read_model(model, dims={"n": Dim(*net.dims["n"])}), parse_target("x86-64-v3", 1)
    measured = {}
    for task, tiles in zip(partition.tasks, (("2x3", "2x2"), ("5x2", "4x3")), strict=True):
        best, rival = (adapt(SPACES["direct"], task, target, {"tile": tile}) for tile in tiles)
        measured[task] = [Option(best, 1e-9, lambda rival=rival: [Option(rival, 1e-9 * slowdown)])]
    chosen = choose(partition, Costs(target).derived(measured)).selection.instances.values()
    assert len(set(map(packing_of, chosen))) == packings


def test_one_row_shares_the_packing_of_a_matrix_instruction():
    net = RangedNet(n=(1, 64, (1, 40)))
    model = net.model(net.MatMul(net.ranged("n", 512), net.constant(net.normal(512, 512))))
    partition = read_model(model, dims={"n": Dim(*net.dims["n"])})
    costs = Costs(with_extensions(parse_target("aarch64-linux", 1), {"bf16"}))
    alone, together = select(partition, costs), choose(partition, costs).selection
    assert [found.schedule.algorithm for found in alone.instances.values()] == ["matmul bf16", "matmul bf16 bfmmla"]
    assert [found.schedule.algorithm for found in together.instances.values()] == ["matmul bf16 bfmmla"] * 2


@pytest.mark.slow
def test_a_fleet_tunes_a_range(tmp_path):
    net, model = layer()
    devices = ["local:threads=1,isa=v2", "local:threads=1,isa=v3"]
    tuned = luthier.tune(model, tmp_path / "a.so", dims=net.dims, devices=devices, trials=8)
    assert len(tuned.fleet["devices"]) == 2 and not tuned.failures
    inputs = net.inputs_at(n=11)
    for variant in tuned.variants:
        with luthier.load(tuned.library, variant=variant) as library:
            assert_same(library.run(inputs), run_reference(model, inputs))
