"""What LLVM makes of the default schedules, on every instruction set, whether or not this machine runs it."""

import re

import pytest

from luthier.codegen import assembly_text
from luthier.schedules.catalogue import SPACES
from luthier.schedules.defaults import descend
from luthier.schedules.lowering import lower, preferred_views
from luthier.target import parse_target
from tests.schedules.harness import Tracer


def task_for(space):
    t = Tracer()
    if space in ("matmul", "strassen"):
        t.matmul(t.input(1, 120, 256), t.constant(256, 384), transposed=False)
    else:
        t.conv(
            t.input(1, 64, 24, 24), t.constant(96, 64, 3, 3), strides=(1, 1), pads=(1,) * 4, dilations=(1, 1), groups=1
        )
    return t.task()


def innermost_loops(assembly):
    return [body for _, body in re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1$", assembly, re.MULTILINE)]


@pytest.mark.parametrize("space", ["direct", "winograd", "matmul", "strassen"])
@pytest.mark.parametrize(
    ("level", "product"), [("v2", r"\tmulps\t.*%xmm"), ("v3", r"\tvfmadd\w+\t.*%ymm"), ("v4", r"\tvfmadd\w+\t.*%zmm")]
)
def test_the_main_loop_uses_whole_vectors_and_keeps_its_sums_in_registers(space, level, product):
    target = parse_target(f"x86-64-{level}", 1)
    instance = descend(SPACES[space], task_for(space), target, {})
    assembly = assembly_text({"kernel": lower(instance, preferred_views(instance)).phases[-1]}, target)
    main = max(innermost_loops(assembly), key=lambda body: len(re.findall(product, body)))
    assert len(re.findall(product, main)) >= 32
    # SSE needs copies, since its instructions overwrite an operand, and LLVM spills a few of them.
    spills = len(re.findall(r"%[xyz]mm\d+, -?\d*\(%rsp\)", main))
    assert spills <= (0 if target.has_fma else len(re.findall(product, main)) // 4)
