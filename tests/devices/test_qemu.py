"""ARM code under emulation, against ONNX Runtime."""

import numpy as np
import pytest

import luthier
from luthier.devices import open_device
from luthier.errors import DeviceError
from tests.api.models import saved, small_net
from tests.cli.commands import as_json, refusal, succeeds
from tests.compiler.test_whole_models import model_and_inputs
from tests.devices.batches import batch, failures
from tests.emulation import CPUS, emulator
from tests.frontend.catalogue import CASES
from tests.frontend.models import Net, assert_same, run_reference
from tests.frontend.sequential_cases import SEQUENTIAL_FAMILIES


def check(model, inputs, cpu, folder, tolerance=2e-5):
    emulator(cpu)
    shapes = {name: array.shape for name, array in inputs.items()}
    luthier.compile(model, folder / "model.so", shapes=shapes, targets=[f"{CPUS[cpu]} -mcpu={cpu}"], threads=2)
    with open_device(f"qemu:{cpu}") as device:
        assert_same(device.run_model(folder / "model.so", inputs), run_reference(model, inputs), tolerance)
    (folder / "model.so").unlink()


def small_transformer(tokens=19, width=48, heads=3):
    net = Net()

    def dense(x, rows, columns):
        return net.Add(net.MatMul(x, net.normal(rows, columns) / rows**0.5), net.normal(columns))

    def split(x, order):
        return net.Transpose(net.Reshape(dense(x, width, width), [1, tokens, heads, -1]), perm=order)

    x = net.Gather(net.normal(50, width), net.feed(net.random.integers(50, size=(1, tokens))))
    for _ in range(2):
        scores = net.Softmax(net.Mul(net.MatMul(split(x, [0, 2, 1, 3]), split(x, [0, 2, 3, 1])), 0.25), axis=-1)
        mixed = net.Transpose(net.MatMul(scores, split(x, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        x = net.Add(x, dense(net.Reshape(mixed, [1, tokens, width]), width, width))
        x = net.LayerNormalization(x, net.normal(width), net.normal(width))
        wide = dense(x, width, 4 * width)
        wide = net.Mul(net.Mul(wide, net.Add(net.Erf(net.Div(wide, 2**0.5)), 1.0)), 0.5)
        x = net.Add(x, dense(wide, 4 * width, width))
    return net.case(x)


@pytest.mark.parametrize("cpu", CPUS)
def test_a_small_transformer(cpu, tmp_path):
    case = small_transformer()
    check(case.model, case.inputs, cpu, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2", "rfb320", "minilm"])
def test_a_whole_model(name, cpu, tmp_path):
    check(*model_and_inputs(name), cpu, tmp_path, 2e-4)


@pytest.mark.parametrize("cpu", ["cortex-a53", "cortex-a7"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (number % 24 > 0)) for number, name in enumerate(CASES)]
)
def test_an_operator(name, cpu, tmp_path):
    check(CASES[name].model, CASES[name].inputs, cpu, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["cortex-a53", "cortex-a7"])
@pytest.mark.parametrize("family", SEQUENTIAL_FAMILIES)
def test_a_sequential_operator(family, cpu, tmp_path):
    case = SEQUENTIAL_FAMILIES[family](0)
    check(case.model, case.inputs, cpu, tmp_path)


@pytest.mark.parametrize("cpu", ["cortex-a53", "cortex-a7"])
def test_what_armv7_has_no_instruction_for(cpu, tmp_path):
    """Division, 64-bit conversions, rounding and float16."""
    net, outputs = Net(), []
    magnitudes = net.random.integers(1, 1 << 62, size=(2, 257)) >> net.random.integers(62, size=(2, 257))
    first, second = (magnitudes + 1) * net.random.choice([-1, 1], size=(2, 257))
    for dtype in (np.int64, np.uint64, np.int32, np.uint32):
        operands = net.feed(first.astype(dtype)), net.feed(second.astype(dtype) | dtype(1))
        outputs += [net.Div(*operands), net.Mod(*operands), net.Cast(operands[0], to=1), net.Cast(operands[0], to=11)]
    for dtype in (np.float32, np.float64):
        real, small = net.feed(first.astype(dtype)), net.feed((first % 4001 / 8 - 250).astype(dtype))
        outputs += [net.Cast(real, to=7), net.Cast(net.Abs(real), to=13), net.Round(small), net.Cast(small, to=10)]
    outputs.append(net.Cast(net.input(99, dtype=np.float16), to=1))
    case = net.case(*outputs)
    check(case.model, case.inputs, cpu, tmp_path, tolerance=0)


def test_tuning_under_emulation_is_labelled_so(tmp_path):
    cpu = "cortex-a7"
    emulator(cpu)
    model, library, device = saved(small_net().model, tmp_path / "m.onnx"), tmp_path / "m.so", f"qemu:{cpu}"
    result = as_json("tune", model, "-o", library, "--device", device, "--trials", 5, "--threads", 1)
    assert (result["variants"], result["failures"], result["emulated"]) == ([CPUS[cpu]], {}, True)
    assert result["device"].startswith(f"emulated {cpu} x") and "emulated" in result["notes"][0]
    assert "emulated" in succeeds("bench", library, "--device", "qemu", "--repeat", 1).err
    assert "--device qemu" in refusal("run", library, status=3)
    with open_device(device) as opened:
        work = batch("good", "aborts", "skips_last_k", platform=CPUS[cpu])
        assert failures(opened.measure(work)) == [None, "crashed", "wrong_result"]


def test_features_are_the_emulated_cpu_s():
    emulator("cortex-a53")
    devices = (word for cpu in ("cortex-a53", "cortex-a76", "max") for word in ("--device", f"qemu:{cpu}"))
    old, new, newest = as_json("devices", *devices)["devices"]
    assert set(newest["features"]) - set(new["features"]) == {"i8mm", "bf16"}
    assert set(new["features"]) - set(old["features"]) == {"dotprod", "fullfp16"}


@pytest.mark.parametrize(
    ("spec", "platform", "words"),
    [
        ("qemu:cortex-a99", None, "-cpu help"),
        ("qemu:cortex-a7", "aarch64-linux", "it runs armv7-linux"),
        ("qemu", "aarch64-android", "--device adb"),
        ("qemu:cortex-r5f", "armv7-linux", "lacks neon, and so can run no target"),
    ],
)
def test_refusals(spec, platform, words):
    emulator("cortex-a7")
    with pytest.raises(DeviceError, match=words):
        open_device(spec, platform=platform)
