"""H1, H7, H8, H10 and H12 on the stand-in phone: what tuning sees, and what an app gets."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import luthier
from luthier.devices import Access, open_device, thermostat
from luthier.toolchain import build_executable
from tests.api.models import saved, small_net
from tests.devices.batches import batch, failures
from tests.devices.phone import SERIAL
from tests.devices.thermal_service import report
from tests.target.chips import CHIPS

ANDROID = "aarch64-android"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    saved(small_net().model, folder / "model.onnx")
    luthier.compile(folder / "model.onnx", folder / "libmodel.so", targets=[ANDROID], precision="f16")
    return folder / "libmodel.so"


def opened(phone, library, options="000"):
    """An app's threads and variant, and the sets of cores that its threads were confined to."""
    app = build_executable([str(Path(__file__).with_name("phone_app.c"))], ANDROID)
    phone.take("affinities")
    done = subprocess.run(
        [phone.root / "emulator", app, library], env=os.environ | {"OPTIONS": options}, capture_output=True, text=True
    )
    return done.returncode, done.stdout, set(phone.take("affinities")) - {"ff"}


def measures(device):
    return failures(device.measure(batch("good", threads=device.cores, platform="aarch64-linux"))) == [None]


@pytest.mark.parametrize(
    ("name", "threads", "sets", "second_level"),
    [
        ("Snapdragon 8 Elite", 8, set(), 2048),
        ("Snapdragon 8 Gen 3", 6, {"fc"}, 256),
        ("SC9863A, all A55", 8, set(), 128),
    ],
)
def test_h8_tuning_and_apps_use_the_same_cores(phone, library, name, threads, sets, second_level):
    phone.set_chip(CHIPS[name])
    assert opened(phone, library) == (threads, f"{ANDROID}-f16", sets)
    with open_device("adb") as device:
        assert (device.identity, device.cores) == (CHIPS[name].identity, threads)
        assert device.target().l2_bytes == second_level << 10


@pytest.mark.parametrize(("parked", "offline"), [({6, 7}, ()), ({5, 6}, {5, 6})])
def test_h1_cores_that_stay_parked_or_offline_count(phone, library, parked, offline):
    chip = CHIPS["Snapdragon 855"]
    phone.set_chip(chip)
    phone.idle(parked, chip.files(offline), wakes=False)
    assert opened(phone, library) == (4, f"{ANDROID}-f16", {"f0"})
    with open_device("adb") as device:
        assert (device.identity, device.cores, measures(device)) == (chip.identity, 4, True)
    assert {int(cores, 16) & 0x0F for cores in phone.take("affinities")} == {0}


def test_h1_the_agent_wakes_the_cores_to_know_them_and_before_it_measures(phone):
    chip, large = CHIPS["Snapdragon 855"], {4, 5, 6, 7}
    phone.set_chip(chip)
    phone.idle(large, chip.files(large))
    with open_device("adb") as device:
        assert device.identity == chip.identity
        for parked in (large, {6, 7}):
            phone.idle(parked)
            assert measures(device)
            assert not (phone.root / "idle").exists()
            assert phone.take("affinities")[0] == "f0"


def test_on_all_cores_kernels_are_planned_for_the_fast_ones_and_measured_as_a_library_runs_them(phone):
    with open_device("adb", Access(cores="all")) as device:
        target = device.target()
        assert (target.threads, target.fast_cores, target.in_order, target.l2_bytes) == (8, 4, False, 512 << 10)
        assert measures(device)
    assert {"0f", "f0"} <= set(phone.take("affinities"))


def test_h10_extensions_that_the_large_cores_lack_are_not_used(phone, library):
    chip = CHIPS["Exynos 9810"]
    phone.set_chip(chip)
    with open_device("adb", Access(cores="all")) as device:
        assert device.features == {"neon", "fp-armv8"}
    assert [opened(phone, library, options)[1] for options in ("000", "030")] == [ANDROID] * 2
    phone.idle({4, 5, 6, 7}, chip.files({4, 5, 6, 7}), wakes=False)
    assert opened(phone, library)[:2] == (4, ANDROID)


@pytest.mark.parametrize(("level", "pauses"), [("34", 1), ("28", 0)])
def test_h7_a_phone_without_zones_is_left_to_cool(phone, monkeypatch, level, pauses):
    def note(text):
        notes.append(text)
        phone.write("services/thermalservice", report(status=1))

    monkeypatch.setattr(thermostat, "_STEP", 0.01)
    shutil.rmtree(phone.root / "sys/class/thermal")
    phone.set_properties(level, "arm64-v8a")
    phone.write("services/thermalservice", report(status=3))
    notes = []
    with open_device("adb", note=note) as device:
        assert (measures(device), device.link.waited) == (True, 0.01 * pauses)
    assert notes == [f"device 'adb:{SERIAL}' reports severe throttling; pausing until it cools"] * pauses
