"""A variant that needs float16 opens only on a GPU that has it."""

from dataclasses import replace

import pytest

import luthier
from luthier.devices import open_device
from luthier.errors import DeviceError, UsageError
from tests.gpu.libraries import assemble, one_layer, write
from tests.gpu.small_gpu import small_gpu, small_gpu_library  # noqa: F401

WITH, WITHOUT = "cl_khr_icd " * 200 + "cl_khr_fp16", "cl_khr_fp16_other cl_khr_fp64"


def test_the_library_and_the_agent_read_the_extension(small_gpu, tmp_path):  # noqa: F811
    # Float32 kernels that claim to need float16 build on any driver.
    program = assemble(one_layer().model)
    (plain,) = program.variants
    half = replace(plain, name="opencl-f16", gpu=replace(plain.gpu, half=1))
    path = write(replace(program, variants=(half, plain)), tmp_path)
    for extensions, name in ((WITH, "opencl-f16"), (WITHOUT, "opencl")):
        small_gpu.set(extensions=extensions)
        with open_device() as device:
            assert device.gpu("opencl").has_half == (extensions == WITH)
        with luthier.load(path) as model:
            assert model.variant == name
    with pytest.raises(DeviceError, match="has no float16"):
        luthier.load(path, variant="opencl-f16")


def test_tuning_is_refused_on_a_gpu_without_it(small_gpu, tmp_path):  # noqa: F811
    small_gpu.set(extensions=WITHOUT)
    with pytest.raises(UsageError, match="cl_khr_fp16"):
        luthier.tune(one_layer().model, tmp_path / "m.so", targets=["opencl"], precision="f16")
