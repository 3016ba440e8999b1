"""R1: a library on a CPU that it was not built on."""

from pathlib import Path

import pytest

import luthier
from tests.deployment.models import SHAPES, detector
from tests.deployment.programs import build, fields, output_of, run
from tests.emulation import program


def on_cpu(cpu, folder, *options, **variables):
    # `check=off`: otherwise qemu lists the features of the CPU that it does not emulate.
    return run(
        [program("qemu-x86_64"), "-cpu", f"{cpu},check=off", build("run", folder), *options], folder, **variables
    )


def test_r1_the_widest_variant_runs_natively(deployed):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    level = 4 if {"avx512f", "avx512bw", "avx512vl"} <= flags else 3 if "avx2" in flags else 2
    assert fields(output_of([build("run", deployed)], deployed))["variant"] == f"x86-64-v{level}"


@pytest.mark.parametrize(
    ("cpu", "variant"),
    [
        ("Haswell", "x86-64-v3"),
        ("Nehalem", "x86-64-v2"),
        ("SandyBridge", "x86-64-v2"),  # AVX without AVX2
        ("Haswell,-fma", "x86-64-v2"),
        ("Haswell,-xsave", "x86-64-v2"),  # the system does not save the wide registers
    ],
)
def test_r1_an_older_cpu_gets_a_variant_that_fits(deployed, cpu, variant):
    result = on_cpu(cpu, deployed, "threads=2")
    assert (result.returncode, result.stderr, fields(result.stdout)["variant"]) == (0, "", variant)


def test_r1_an_avx512_library_names_what_an_avx2_cpu_lacks(deployed, tmp_path):
    luthier.compile(detector().model, tmp_path / "libdet.so", targets=["x86-64-v4"], shapes=SHAPES)
    result = on_cpu("Haswell", deployed, LD_LIBRARY_PATH=str(tmp_path))
    assert result.returncode == 2 and "avx512f" in result.stdout and "avx2" not in result.stdout


def test_r1_a_variant_cannot_be_forced_on_a_cpu_that_lacks_it(deployed):
    result = on_cpu("Nehalem", deployed, "variant=x86-64-v3")
    assert result.returncode == 2 and "avx2" in result.stdout


@pytest.mark.parametrize("cpu", ["qemu64", "core2duo"])
def test_r1_a_cpu_below_every_variant_is_told_what_it_lacks(deployed, cpu):
    result = on_cpu(cpu, deployed)
    assert result.returncode == 2 and "sse4.2" in result.stdout.partition("x86-64-v2 needs")[2]
