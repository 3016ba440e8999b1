"""Whole models in int8 and float16 on emulated ARM cores, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import luthier
from luthier.devices import open_device
from tests.devices.test_qemu import small_transformer
from tests.emulation import CPUS, emulator
from tests.frontend.models import Net, run_reference

pytestmark = pytest.mark.slow


def small_mobile_net():
    net = Net()

    def conv(x, channels, filters, taps, stride=1, group=1):
        weight = net.normal(filters, channels // group, taps, taps) / (channels // group * taps * taps / 2) ** 0.5
        return net.Conv(x, weight, net.normal(filters) / 4, pads=[taps // 2] * 4, strides=[stride] * 2, group=group)

    x = net.Relu(conv(net.feed(net.normal(1, 3, 38, 38)), 3, 24, 3, stride=2))
    wide = net.Relu(conv(net.Relu(conv(x, 24, 144, 1)), 144, 144, 3, group=144))
    x = net.Relu(conv(net.Add(x, conv(wide, 144, 24, 1)), 24, 40, 3, stride=2))
    return net.case(conv(x, 40, 21, 1))


def on_core(cpu, model, inputs, folder, **options):
    emulator(cpu)
    shapes = {name: array.shape for name, array in inputs.items()}
    luthier.compile(model, folder / "model.so", shapes=shapes, targets=[CPUS[cpu]], threads=2, **options)
    with open_device(f"qemu:{cpu}") as device:
        return device.run_model(folder / "model.so", inputs)


def distance(results, references):
    (result,), (reference,) = (each.values() if isinstance(each, dict) else each for each in (results, references))
    return np.linalg.norm(result - reference) / np.linalg.norm(reference)


@pytest.mark.parametrize("cpu", CPUS)
def test_a_quantised_model_is_as_near_its_original_as_in_onnx_runtime(cpu, tmp_path):
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    case = small_mobile_net()

    class OneImage(CalibrationDataReader):
        batches = iter([case.inputs])

        def get_next(self):
            return next(self.batches, None)

    onnx.save(case.model, tmp_path / "float.onnx")
    quantize_static(tmp_path / "float.onnx", tmp_path / "int8.onnx", OneImage(), per_channel=True)
    model, original = onnx.load(tmp_path / "int8.onnx"), run_reference(case.model, case.inputs)
    ours, theirs = on_core(cpu, model, case.inputs, tmp_path), run_reference(model, case.inputs)
    assert distance(ours, original) <= 1.2 * distance(theirs, original) < 0.1


@pytest.mark.parametrize("make", [small_mobile_net, small_transformer])
def test_float16_is_near_float32(make, tmp_path):
    case = make()
    ours = on_core("cortex-a76", case.model, case.inputs, tmp_path, precision="f16")
    # Float32 would be nearer than the lower bound, so that shows which variant ran.
    assert 2e-5 < distance(ours, run_reference(case.model, case.inputs)) < 5e-3
