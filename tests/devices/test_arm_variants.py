"""One AArch64 library picks its matrix instructions, its dot products or neither, by the core that opens it."""

import numpy as np
import pytest

import luthier
from luthier.devices import open_device
from luthier.errors import LuthierError
from tests.api.test_precision import IMAGE, expected, network
from tests.cli.commands import as_json
from tests.emulation import emulator

# The bits of an instruction that are not its three registers.
OPCODES, NOT_REGISTERS = {"smmla": 0x4E80A400, "bfmmla": 0x6E40EC00}, 0xFFE0FC00
FORMS = {
    "smmla": (True, "f32", 0.041, {"cortex-a53": "", "cortex-a76": "-dotprod", "max": "-dotprod-i8mm"}),
    "bfmmla": (False, "bf16", 0.03, {"cortex-a76": "", "max": "-bf16"}),
}


@pytest.mark.parametrize("instruction", ["smmla", pytest.param("bfmmla", marks=pytest.mark.slow)])
def test_each_core_gets_its_variant_and_the_right_answer(instruction, tmp_path):
    emulator("max")
    quantised, precision, tolerance, suffixes = FORMS[instruction]
    model, library = network(quantised), tmp_path / "m.so"
    luthier.compile(model, library, targets=["aarch64-linux"], precision=precision, threads=1)
    words = np.frombuffer(library.read_bytes()[: library.stat().st_size // 4 * 4], "<u4")
    assert (words & NOT_REGISTERS == OPCODES[instruction]).sum() >= 24
    for cpu, suffix in suffixes.items():
        assert as_json("run", library, "--device", f"qemu:{cpu}")["variant"] == f"aarch64-linux{suffix}"
        with open_device(f"qemu:{cpu}") as device:
            (result,) = device.run_model(library, {"x": IMAGE}).values()
            if cpu == "cortex-a76":
                with pytest.raises(LuthierError, match=suffixes["max"].split("-")[-1]):
                    device.run_model(library, {"x": IMAGE}, variant=f"aarch64-linux{suffixes['max']}")
        np.testing.assert_allclose(result, expected(model), atol=tolerance)
