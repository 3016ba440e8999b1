"""What LLVM makes of the default schedules for bytes and float16 on ARM."""

import re

import pytest

from luthier.codegen import assembly_text
from luthier.graph.layouts import storage_of
from luthier.schedules.defaults import default_schedules
from luthier.schedules.lowering import lower, preferred_views
from tests.schedules.harness import Tracer, arm_target
from tests.schedules.test_machine_code import innermost_loops
from tests.schedules.test_narrow_spaces import ByteTracer

# The core, the activations, a product by lane, and the least share of a loop that those should be.
FORMS = {
    "sdot": ("cortex-a76", "int8", r"\tsdot\t.*\.4b\[\d\]", 0.7),
    "smlal": ("cortex-a53", "int8", r"\tsmlal2?\t.*\.h\[\d\]", 0.7),
    "vmlal": ("cortex-a7", "int8", r"\tvmlal\.s16\t.*\[\d\]", 0.6),
    "fmla": ("cortex-a76", "float16", r"\tfmla\tv\d+\.8h.*\.h\[\d\]", 0.7),
}
# Channels, size, filters and taps. Without taps it is a matmul.
LAYERS = [(64, 56, 64, 3), (256, 14, 256, 3), (256, 56, 64, 1), (384, 128, 1536, 0)]


def default_assembly(form, channels, size, filters, taps, groups=1):
    cpu, activations, _, _ = FORMS[form]
    t, target = ByteTracer(activations) if activations == "int8" else Tracer(), arm_target(cpu)
    if taps:
        geometry = {"strides": (1, 1), "pads": (taps // 2,) * 4, "dilations": (1, 1), "groups": groups}
        y = t.conv(t.input(1, channels, size, size), t.constant(filters, channels // groups, taps, taps), **geometry)
    else:
        y = t.matmul(t.input(1, size, channels), t.constant(channels, filters), transposed=False)
    t.saturate(y, to="int8") if activations == "int8" else t.relu(y)
    best = min(default_schedules(t.task(), target, False).values(), key=lambda each: each.schedule.seconds)
    assert activations == "int8" or storage_of(best.schedule.layouts[0]) == "f16"
    return assembly_text({"kernel": lower(best, preferred_views(best)).phases[-1]}, target)


def main_loop(assembly, product):
    main = max(innermost_loops(assembly), key=lambda body: len(re.findall(product, body)))
    return [*main.splitlines(), "\tbranch"], len(re.findall(product, main))


def assert_converts_whole_vectors(assembly):
    assert not re.findall(r"\tblx?\t.*|\t(?:fcvt|scvtf|frint)\w*\t[hsw]\d.*|\tvcvt[.\w]*\ts\d.*", assembly)


@pytest.mark.parametrize("layer", [LAYERS[0], *(pytest.param(each, marks=pytest.mark.slow) for each in LAYERS[1:])])
@pytest.mark.parametrize("form", FORMS)
def test_default_loops_multiply_by_lane_and_never_spill(form, layer):
    assembly, (_, _, product, share) = default_assembly(form, *layer), FORMS[form]
    lines, products = main_loop(assembly, product)
    assert products >= share * len(lines) and not [line for line in lines if re.search(r"\bsp\b", line)]
    assert_converts_whole_vectors(assembly)


@pytest.mark.parametrize(
    ("form", "product"), [("smlal", r"\tsmlal2?\t"), ("vmlal", r"\tvmlal\.s16\t"), ("fmla", r"\tfmla\tv\d+\.8h")]
)
def test_depthwise_takes_eight_channels_at_once(form, product):
    assembly = default_assembly(form, 96, 28, 96, 3, groups=96)
    # The rows of so small a window are unrolled, with a branch around each outer one.
    blocks = re.split(r"^\.LBB.*\n|^\t(?:b|b\.?(?:eq|ne|mi|pl|ge|lt)|tbn?z)\t.*\n", assembly, flags=re.MULTILINE)
    row = max(blocks, key=lambda block: len(re.findall(product, block)) / (len(block.splitlines()) + 1))
    assert len(re.findall(product, row)) >= 0.4 * (len(row.splitlines()) + 1) > 10
    assert_converts_whole_vectors(assembly)
