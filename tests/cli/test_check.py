"""`luthier check`, on the stand-in phone, under qemu and on this machine."""

import getpass
import json
import re
import socket
from math import inf

import numpy as np
import pytest

from luthier.checking import answers, models
from luthier.checking.comparing.differences import difference
from luthier.checking.findings import TOLERANCES
from luthier.checking.privacy import anonymous
from luthier.compiler.pipeline import read_model
from luthier.devices import Device
from luthier.errors import DeviceError
from luthier.schedules.catalogue import SPACES, UNPROVEN
from luthier.target import parse_target
from luthier.target.extensions import BYTES, extended, extensions_of
from tests.api.models import saved, small_net
from tests.cli.commands import command, refusal
from tests.devices.conftest import phone  # noqa: F401
from tests.devices.phone import FAST, SERIAL
from tests.emulation import emulator, opencl
from tests.frontend.models import run_reference

ANDROID = "aarch64-android"
MAKERS = list(dict.fromkeys(make for makers in answers.MODELS.values() for make in makers))


def rows(report):
    """By part and variant, the verdict and the details."""
    found = re.findall(r"^(ok|WRONG|FAILED) +(\S+(?: \w+)?)  +(\S+) +(.*)", report, re.MULTILINE)
    return {(part, variant): (verdict, details) for verdict, part, variant, details in found}


def verdicts(report):
    return {key: verdict for key, (verdict, _) in rows(report).items()}


@pytest.fixture
def only(monkeypatch):
    def keep(*precisions):
        for precision in answers.MODELS.keys() - precisions:
            monkeypatch.delitem(answers.MODELS, precision)

    return keep


@pytest.fixture
def no_gpu(monkeypatch):
    for api in ("OPENCL", "CUDA"):
        monkeypatch.setenv(f"LUTHIER_{api}_LIBRARY", "/absent.so")


@pytest.mark.parametrize("precision", ["f32", "int8", "4-bit"])
def test_the_reference_agrees_with_onnx_runtime(precision):
    for make in answers.MODELS[precision]:
        model, inputs = make()
        expected = answers.reference(model, inputs)
        assert difference(run_reference(model, inputs), expected) <= TOLERANCES[precision], make.__name__


@pytest.mark.parametrize("name", ["aarch64-linux", "opencl"])
def test_the_models_use_every_template(name):
    target = parse_target(name, 4)
    choices = (answers.spread_choice(read_model(make()[0], signed=True), target) for make in MAKERS)
    used = {instance.candidate.space for choice in choices for instance in choice.selection.instances.values()}
    own = {name for name in SPACES if name.startswith("gpu-") == bool(target.gpu)}
    assert own - used <= {"procedure", *UNPROVEN}, "only tuning may use an unproven space"


@pytest.mark.parametrize(
    ("name", "use", "precision", "algorithm"),
    [
        ("aarch64-linux", BYTES, "int8", "smmla"),
        ("aarch64-linux", "bf16", "bf16", "bfmmla"),
        ("opencl -device=adreno", "f16", "f16", "f16"),
    ],
)
def test_the_models_use_the_narrow_instructions(name, use, precision, algorithm):
    form, make = extended(parse_target(name, 4), {use})[0], answers.MODELS[precision][0]
    choice = answers.spread_choice(read_model(make()[0], signed=True, winograd=False), form)
    assert any(instance.schedule.algorithm.endswith(algorithm) for instance in choice.selection.instances.values())


def test_a_wrong_instruction_is_caught_in_the_variant_that_has_it(phone, only, no_gpu, monkeypatch):  # noqa: F811
    def unsigned(text, *rest, **more):
        return parse(text.replace("neon.sdot", "neon.udot"), *rest, **more)

    from llvmlite import binding

    only("4-bit")
    parse = binding.parse_assembly
    monkeypatch.setattr(binding, "parse_assembly", unsigned)
    ending = command("check", "--device", "adb", "--time", 0)
    assert verdicts(ending.out) == {("4-bit", f"{ANDROID}-dotprod"): "WRONG", ("4-bit", ANDROID): "ok"}, ending.err
    assert ending.status == 1 and ending.out.endswith("some answers are WRONG\n")
    assert FAST in ending.out and "Adreno660v2" in ending.out and SERIAL not in ending.out
    assert "cannot use OpenCL device 0" in ending.out and "absent.so" not in ending.out


def test_a_part_that_fails_is_reported_without_names_and_the_rest_go_on(phone, only, no_gpu, monkeypatch):  # noqa: F811
    def fails_first(device, library, *rest):
        monkeypatch.setattr(Device, "run_model", run)
        raise DeviceError(f"device {device.link.name!r} of {getpass.getuser()} cannot open {library}")

    only("4-bit")
    run = Device.run_model
    monkeypatch.setattr(Device, "run_model", fails_first)
    ending = command("check", "--device", "adb", "--time", 0, "--json")
    failed, right = json.loads(ending.out)["findings"]
    assert (ending.status, failed["verdict"], right["verdict"]) == (3, "FAILED", "ok")
    assert failed["details"] == "device 'adb:<name>' of <name> cannot open <path>"
    assert SERIAL in ending.err and SERIAL not in ending.out


def test_names_paths_and_addresses_are_taken_out():
    said = f"pi@board.lan:2222 (10.0.0.7, fe80::1a2b) is not board.lan; {socket.gethostname()} has /home/pi/x, ~/y"
    hidden = anonymous(f"{said} and my nets/a.onnx", ["ssh:pi@board.lan:2222"], ["my nets"])
    assert hidden == "<name> (<name>, <name>) is not <name>; <name> has <path>, <path> and <path>"
    kept = "conv3x3/2 of 1/2 failed in pipes on a cortex-a53"
    assert anonymous(kept, ["ssh:pi@board", "qemu:cortex-a53"]) == kept


@pytest.mark.parametrize(
    "said",
    [
        "ssh: connect to host {} port 22: No route to host",
        "ssh: Could not resolve hostname {}: Name or service not known",
        "Connection to {} closed by remote host.",
        "cannot reach the tracker at {}:9190",
    ],
)
def test_hosts_behind_an_alias_or_a_key_are_taken_out(said):
    assert anonymous(said.format("pi.smith.example"), ["ssh:board"]) == said.replace(":9190", "").format("<name>")


@pytest.mark.parametrize(
    ("actual", "expected", "gap"),
    [
        ([1, 3], [1, 4], 0.25),
        ([np.nan, 4], [1, 4], inf),
        ([1, 4], [np.nan, 4], inf),
        ([np.nan, -inf, 4], [np.nan, -inf, 4], 0),
        ([1], [1, 1], inf),
        ([0.5], [0], 0.5),
        ([], [], 0),
    ],
)
def test_differences(actual, expected, gap):
    assert difference({"y": np.array(actual)}, {"y": np.array(expected)}) == gap


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--device qemu --device local", "one device"),
        ("--shape 1,3", "your own model"),
        ("model.onnx --time 0", "would not be used"),
        ("--time 0 --trials 3", "--trials would not be used"),
        ("--target opencl", "a GPU"),
        ("--time soon", "--time"),
        ("absent.onnx", "absent.onnx"),
    ],
)
def test_refusals(words, cause):
    assert cause in refusal("check", *words.split())


@pytest.mark.slow
def test_every_extension_is_checked_under_qemu(no_gpu):
    emulator("max")
    ending = command("check", "--device", "qemu:max", "--time", 0)
    assert ending.status == 0 and "emulated max" in ending.out, ending.out
    found, extensions = rows(ending.out), extensions_of(parse_target("aarch64-linux"))
    for extension in extensions:
        for part in ("int8", "4-bit") if extension.use == BYTES else (extension.use,):
            assert any(key[0] == part and key[1].endswith(f"-{extension.suffix}") for key in found), extension
    # Or no kernel would have been in 16 bits.
    assert all(float(details.split()[-1]) > 1e-4 for key, (_, details) in found.items() if key[0].endswith("16"))


@pytest.mark.slow
def test_a_phone_tunes_a_users_model_and_compares_its_cores(phone, only, no_gpu, tmp_path):  # noqa: F811
    only()
    ending = command("check", saved(small_net().model, tmp_path / "secret.onnx"), "--device", "adb", "--trials", 2)
    found = rows(ending.out)
    assert ending.status == 0 and "after 2 trials" in found["tuning", ANDROID][1], ending.out
    threads = [re.search(r"(\d) threads", found[f"--cores {name}", ANDROID][1])[1] for name in ("fast", "all", "slow")]
    assert threads == ["4", "8", "4"]
    assert not re.search(f"secret|{SERIAL}|{re.escape(str(tmp_path))}", ending.out)


@pytest.mark.slow
def test_times_are_labelled_under_emulation_and_on_a_stand_in_for_a_gpu(only, monkeypatch):
    emulator("cortex-a53"), opencl()
    monkeypatch.setattr(models, "mobile_net", lambda: (small_net().model, {}))
    only("f32")
    monkeypatch.setitem(answers.MODELS, "f32", (models.attention,))
    assert "EMULATED" in rows(command("check", "--device", "qemu", "--trials", 1).out)["tuning", "aarch64-linux"][1]
    ending = command("check", "--device", "local:isa=v2", "--trials", 1)
    assert ending.status == 0 and "not a GPU" in rows(ending.out)["tuning", "opencl-cpu"][1], ending.out
