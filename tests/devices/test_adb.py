"""Phones, through a stand-in adb and under emulation."""

import math
import os
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

import luthier
from luthier.devices import Access, open_device, thermostat
from luthier.devices.agent import Agent
from luthier.devices.protocol import Kind
from luthier.errors import DeviceLost
from luthier.records import read_records
from luthier.toolchain import build_executable
from tests.api.models import saved, small_net
from tests.cli.commands import as_json, command, refusal, succeeds
from tests.devices.batches import batch, failures
from tests.devices.phone import CORES, FAST, SERIAL, ZONE
from tests.emulation import wait_until
from tests.frontend.models import assert_same, run_reference

ANDROID = "aarch64-android"


@pytest.fixture(autouse=True)
def model_at_hand(tmp_path, monkeypatch):
    monkeypatch.setattr(thermostat, "_SLOW", math.inf)  # emulated times drift as they please
    monkeypatch.chdir(tmp_path)
    saved(small_net().model, "model.onnx")


def pushes(phone):
    return sum("'push'" in line for line in phone.take("commands"))


def check_answer(library, *flags):
    case = small_net()
    np.savez("in.npz", **case.inputs)
    succeeds("run", library, "--input", "in.npz", "--output", "out.npz", "--device", "adb", *flags)
    assert_same(dict(np.load("out.npz")), run_reference(case.model, case.inputs))


def test_one_command_tunes_on_the_fast_cores(phone):
    result = as_json("tune", "model.onnx", "-o", "libmodel.so", "--device", "adb", "--trials", 8)
    assert (result["variants"], result["threads"], result["device"]) == ([ANDROID], 4, FAST)
    assert (result["trials"], result["failures"], result["tasks"]["tuned"]) == (8, {}, 2)
    assert {entry.machine.device for entry in read_records([Path(result["records"])]).entries} == {FAST}
    assert {int(cores, 16) & 0x0F for cores in phone.take("affinities")} == {0}
    check_answer("libmodel.so")
    assert as_json("bench", "libmodel.so", "--device", "adb", "--repeat", 2, "--profile")["threads"] == 4
    assert (pushes(phone), len(phone.files())) == (1, 1)

    # With no phone at hand, the records give the same library.
    os.mkdir("again")
    succeeds(
        "compile",
        "model.onnx",
        "-o",
        "again/libmodel.so",
        "--target",
        ANDROID,
        "--records",
        result["records"],
        "--strict",
    )
    assert Path("again/libmodel.so").read_bytes() == Path("libmodel.so").read_bytes()
    assert "--device adb" in refusal("run", "libmodel.so", status=3)
    assert as_json("inspect", "libmodel.so")["selected"] is None


@pytest.mark.parametrize(
    ("options", "threads", "sets"),
    [
        ((0, 0, 0), 4, ["f0"] * 4),
        ((2, 0, 0), 2, ["f0"] * 2),
        ((8, 0, 0), 8, ["0f"] * 4 + ["f0"] * 4),
        ((0, 2, 0), 8, ["0f"] * 4 + ["f0"] * 4),
        ((2, 2, 0), 2, []),
        ((6, 2, 1), 6, ["04", "08", "10", "20", "40", "80"]),
        ((0, 3, 0), 4, ["0f"] * 4),
        ((2, 0, 1), 2, ["40", "80"]),
    ],
)
def test_an_app_uses_the_fast_cores_unless_it_asks_for_others(phone, options, threads, sets):
    luthier.compile("model.onnx", "libmodel.so", targets=[ANDROID])
    app = build_executable([str(Path(__file__).with_name("phone_app.c"))], ANDROID)
    environment = os.environ | {"OPTIONS": "".join(map(str, options))}
    assert subprocess.run([phone.root / "emulator", app, "./libmodel.so"], env=environment).returncode == threads
    taken = phone.take("affinities")
    assert sorted(each for each in taken if each != "ff") == sets
    assert taken.count("ff") == 2 * bool(sets), "the caller looks for the limit, and later gets its own cores back"


def test_the_agent_reports_the_hardware(phone):
    _, found = as_json("devices")["devices"]
    assert (found["device"], found["target"], found["hardware"]) == (f"adb:{SERIAL}", ANDROID, FAST)
    assert (found["caches"], found["gpus"]) == ({"L2": 512 << 10}, ["Adreno660v2"])
    assert {"neon", "dotprod"} <= set(found["features"])
    assert found["all_cores"] == f"{FAST} + Cortex-A55 1.80 GHz x4"
    with open_device("adb", Access(cores="slow")) as device:
        assert (device.identity, device.target().in_order) == ("Cortex-A55 1.80 GHz x4", True)


def test_a_stale_or_damaged_agent_is_replaced(phone):
    open_device("adb").close()
    (agent,) = phone.files()
    whole = agent.read_bytes()
    agent.write_bytes(whole[:-1] + b"?")
    agent.with_name(f"agent-{ANDROID}-older").touch()
    open_device("adb").close()
    assert (pushes(phone), phone.files(), agent.read_bytes()) == (2, [agent], whole)


@pytest.mark.parametrize(
    ("phones", "spec", "words"),
    [
        ({}, "adb", ["no device", "USB debugging in its developer options"]),
        ({"a": "unauthorized"}, "adb", ["unauthorized", "allow USB debugging"]),
        ({"a": "offline"}, "adb", ["offline", "adb reconnect"]),
        ({"a": "no permissions (user is not in the plugdev group)"}, "adb", ["permissions", "udev"]),
        ({"a": "recovery"}, "adb", ["recovery", "restart"]),
        ({"a": "device", "b c": "device"}, "adb", ["2 devices", "--device adb:a or --device 'adb:b c'"]),
        ({"a": "device"}, "adb:z", ["serial 'z'", "--device adb:a"]),
    ],
)
def test_each_bad_state_gets_its_own_advice(phone, phones, spec, words):
    phone.attach(phones)
    text = refusal("tune", "model.onnx", "-o", "m.so", "--device", spec, status=3)
    assert [each for each in words if each not in text] == []


def test_what_the_phone_cannot_do_is_said_before_tuning(phone, monkeypatch):
    def refused(*flags):
        return refusal("tune", "model.onnx", "-o", "m.so", "--device", "adb", *flags, status=3)

    assert "cannot run code for x86-64-linux" in refused("--target", "x86-64-v3")
    phone.write("read-only", "")
    assert "cannot push" in refused()
    phone.set_properties("34", "x86_64,arm64-v8a")
    assert "it runs x86-64-android" in refused("--target", ANDROID)
    phone.set_properties("34", "x86,armeabi-v7a")
    assert "can run no target" in refused()
    phone.set_properties("23", "arm64-v8a")
    assert "Android 7.0" in refused()
    monkeypatch.setenv("PATH", str(phone.folder))
    assert "adb is not installed" in refused()
    assert not Path("m.records.jsonl").exists()


def test_a_serial_is_never_run(phone):
    serial = "192.0.2.1:5555; touch $PHONE_ROOT/hit `touch $PHONE_ROOT/hit` 'x"
    phone.attach({serial: "device", "other": "device"})
    with open_device(f"adb:{serial}") as device:
        assert device.identity == FAST
    assert not (phone.root / "hit").exists()


def test_weights_cross_the_cable_once(phone, monkeypatch):
    for threads in (1, 2):
        luthier.compile("model.onnx", f"{threads}.so", targets=[ANDROID], threads=threads)
    kinds, ask = [], Agent.ask
    monkeypatch.setattr(Agent, "ask", lambda agent, kind, payload: kinds.append(kind) or ask(agent, kind, payload))
    with open_device("adb") as device:
        first, second = (device.run_model(f"{threads}.so", small_net().inputs) for threads in (1, 2))
    assert_same(first, second)
    assert [kind for kind in kinds if kind in (Kind.KEEP, Kind.RUN)] == [Kind.KEEP, Kind.RUN, Kind.RUN]


def test_a_hot_phone_is_left_to_cool_and_the_pause_is_not_charged(phone, monkeypatch):
    monkeypatch.setattr(thermostat, "_STEP", 0.25)
    phone.write(f"{ZONE}/temp", "91000")
    notes = []
    with open_device("adb", note=lambda text: (notes.append(text), phone.write(f"{ZONE}/temp", "60000"))) as device:
        assert failures(device.measure(batch("good", platform="aarch64-linux"))) == [None]
        assert (device.link.waited, device.link.capacity) == (0.25, 2)
    assert notes == [f"device 'adb:{SERIAL}' is at 91 \N{DEGREE SIGN}C, where it throttles; pausing until it cools"]


def test_a_hang_is_the_kernel_s_fault_and_a_pulled_cable_is_not(phone):
    notes = []

    def plug_in_again(text):
        notes.append(text)
        phone.attach({SERIAL: "device"})

    with open_device("adb", note=plug_in_again) as device:
        hung, good = device.measure(batch("spins", "good", timeout=1, threads=1, platform="aarch64-linux"))
        assert (hung.failure, good.failure, notes) == ("timeout", None, [])
        phone.unplug()
        assert failures(device.measure(batch("good", platform="aarch64-linux"))) == [None]
        assert ["went away" in notes[0], "is back" in notes[1]] == [True, True]

        phone.set_cores([(0xD0B, speed) for _, speed in CORES])
        phone.unplug()
        with pytest.raises(DeviceLost, match="came back as Cortex-A76"):
            device.peak()


def test_a_phone_that_stays_away_ends_the_run_with_the_best_library_so_far(phone):
    records = Path("m.records.jsonl")
    puller = threading.Thread(
        target=lambda: (wait_until(lambda: records.exists() and records.stat().st_size), phone.unplug())
    )
    puller.start()
    ending = command("tune", "model.onnx", "-o", "m.so", "--device", "adb", "--device-wait", 1, "--early-stopping", 0)
    puller.join()
    assert (ending.status, "Traceback" in ending.err) == (3, False)
    assert "not back after 1 s" in ending.err and "resume with: luthier tune" in ending.err
    entries = read_records([records]).entries
    assert entries and not any(entry.failure for entry in entries)
    phone.attach({SERIAL: "device"})
    check_answer("m.so")
