"""The llvm-mca benchmark: its counts against the tasks' definitions, and its figures against known limits."""

import pytest

from benchmarks.mca.__main__ import main
from benchmarks.mca.assembly import blocks_of, loops_of
from benchmarks.mca.cores import cycles_of, peak
from benchmarks.mca.counting import block_counts
from benchmarks.mca.loops import modelled_loops
from luthier.schedules.catalogue import SPACES
from luthier.schedules.defaults import descend
from luthier.schedules.lowering import lower, preferred_views
from tests.emulation import emulator, program
from tests.schedules.harness import Tracer, arm_target

NEST = """f:
    mov x0, #3
.LBB0_1:
    cbz x2, .LBB0_4
.LBB0_2:
    ldr q1, [sp, #16]
    fmla v0.4s, v1.4s, v2.s[0]
    subs x1, x1, #1
    b.ne .LBB0_2
    str q0, [x3]
.LBB0_4:
    cbnz x0, .LBB0_1
    ret
"""


@pytest.fixture(autouse=True)
def tools():
    program("llvm-mca-22")
    emulator("cortex-a76")


def test_blocks_belong_to_their_innermost_loop():
    starts = [[block.instructions[0].split()[0] for block in loop] for loop in loops_of(blocks_of(NEST))]
    assert starts == [["mov", "ret"], ["cbz", "str", "cbnz"], ["ldr"]]


def test_the_peak_is_that_of_the_cores_vector_pipes():
    assert peak("neoverse-n1", "f32") == pytest.approx(2 * 4, rel=0.002)
    assert peak("neoverse-n1", "int8") == pytest.approx(2 * 16, rel=0.002)
    chain = ("fmla v0.4s, v0.4s, v0.4s",)
    assert cycles_of([chain], "neoverse-n1")[chain] >= 2


def test_spills_and_padding_count_against_a_loop():
    counts = dict(zip(blocks_of(NEST), (1, 3, 3000, 3, 3, 1), strict=True))
    (loop,) = (loop for loop in modelled_loops(counts, 6000, "neoverse-n1") if loop.products)
    assert (loop.spills, loop.products) == (3000, {"f32": 6000})
    assert loop.busy < loop.cycles / 4


def test_the_counted_multiply_adds_are_those_of_the_definition():
    t, target = Tracer(), arm_target("cortex-a53")
    t.conv(t.input(1, 10, 9, 13), t.constant(24, 10, 3, 3), strides=(1, 1), pads=(0,) * 4, dilations=(1, 1), groups=1)
    instance = descend(SPACES["direct"], t.task(), target, {})
    counts = block_counts(lower(instance, preferred_views(instance)), target)
    assert sum(block.products["f32"] * count for block, count in counts.items()) == 7 * 11 * 24 * 10 * 9


@pytest.mark.slow
def test_a_file_gets_a_row_for_each_core(tmp_path, capsys):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["": 17]>
    product (float[60, 96] x, float[96, 48] w) => (float[60, 48] y) { y = MatMul(x, w) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "product.onnx")
    main([str(tmp_path / "product.onnx"), "--precision", "f32", "--kernels", "--listing"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| product")]
    assert [row[2] for row in rows] == ["N1", "V2"]
    for by_work, by_time, whole, covered in ([float(cell[:-1]) for cell in row[3:7]] for row in rows):
        assert 30 < whole <= by_time <= by_work <= covered == 100
