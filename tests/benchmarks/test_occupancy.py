"""The occupancy benchmark's arithmetic, against figures worked out by hand from NVIDIA's limits, and one whole run."""

from dataclasses import replace

import pytest

from benchmarks import occupancy
from benchmarks.gpu_check.models import SMALL_MODELS
from benchmarks.occupancy import Launch
from luthier.compiler.pipeline import Assembler, choose, read_model
from luthier.compiler.select.costs import Costs
from luthier.library.program import Dispatch
from luthier.target import parse_target
from tests.gpu.cuda_stand_in import need_nvrtc


def launch(card, blocks=1000, threads=256, registers=32, shared_bytes=0, **work):
    return Launch(
        parse_target(f"cuda -model={card}").gpu, "layer", "f", blocks, threads, registers, shared_bytes, **work
    )


@pytest.mark.parametrize(
    ("card", "resources", "fitting", "share"),
    [
        ("a100", {}, 8, 1.0),
        ("a100", {"registers": 33}, 6, 0.75),  # 40 registers leave each scheduler 12 warps
        ("a100", {"threads": 32}, 32, 0.5),
        ("a100", {"shared_bytes": 41 << 10}, 3, 0.375),  # with the driver's KiB, a fourth is too much
        ("1080ti", {"shared_bytes": 48 << 10}, 2, 0.25),
        ("1080ti", {"threads": 320, "registers": 97}, 1, 10 / 64),
        ("t4", {}, 4, 1.0),
    ],
)
def test_blocks_that_fit_a_multiprocessor(card, resources, fitting, share):
    assert ((own := launch(card, **resources)).fitting, own.occupancy) == (fitting, share)


def test_each_kind_of_idleness_counts():
    assert launch("a100", 108).busy == 1
    assert launch("a100", 27).busy == launch("a100", 108, 64).busy == launch("a100", 432, 16).busy == 0.25
    assert launch("a100", 109).busy == 109 / 216
    assert launch("1080ti", 2800, 32, shared_bytes=48 << 10).busy == 0.25


def test_an_idle_kernel_fails_if_its_repeats_take_over_a_hundredth_of_the_time(capsys):
    product, idle = launch("a100", flops=10**9, seconds=1.0), launch("a100", 10, seconds=0.004)
    assert occupancy.report("twice", [product, idle, idle])
    assert "IDLE" not in capsys.readouterr().out
    assert not occupancy.report("three times", [product, idle, idle, idle])
    assert capsys.readouterr().out.count("IDLE") == 1
    assert not occupancy.report("by arithmetic", [product, replace(idle, flops=10**8)])


def test_it_lists_the_launches_of_the_library():
    need_nvrtc()
    (model, _), target = SMALL_MODELS["convolutions"](), parse_target("cuda -model=1080ti")
    partition = read_model(model)
    (plan,) = Assembler(partition).program([choose(partition, Costs(target))]).variants[0].plans
    launches = occupancy.launches_of(model, target)
    steps = [(step.groups, step.function.threads) for step in plan.steps if isinstance(step, Dispatch)]
    assert [(own.blocks, own.threads) for own in launches] == steps
    assert min(own.registers for own in launches) > 0 and max(own.shared_bytes for own in launches) > 0


@pytest.mark.slow
def test_resnet50_fills_an_a100():
    need_nvrtc()
    assert occupancy.main(["--models", "resnet50", "--targets", "cuda -model=a100"]) == 0
