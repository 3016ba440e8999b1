"""GPU target strings, and what devices and records add to them."""

from dataclasses import replace

import pytest

from luthier.errors import UsageError
from luthier.records import Machine, Setting, Trial, append_records
from luthier.records.entries import now
from luthier.resolver.targets import recorded_gpus, recorded_machines
from luthier.target import host_platform, parse_target, parse_targets
from luthier.target.gpu_fitting import GpuFacts, best_fitting, on_device
from luthier.target.gpus import Gpu
from tests.api.models import saved, small_net
from tests.cli.commands import as_json
from tests.frontend.models import Net

ADRENO = GpuFacts("opencl", 0, "QUALCOMM Adreno(TM)", "QUALCOMM", "2.0", False, 0, 1024, 32768, 16384, 512)


def gpu(text):
    return parse_target(text).gpu


@pytest.mark.parametrize(
    ("text", "name", "limits"),
    [
        ("opencl", "opencl", (128, 16384, 0)),
        ("opencl -device mali", "opencl-mali", (128, 16384, 0)),
        ("\u201copencl -device=bifrost -model=rk3399\u201d", "opencl-mali", (128, 16384, 0)),
        ("opencl -device=adreno", "opencl-adreno", (128, 16384, 8192)),
        ("opencl -device=adreno -texture_spatial_limit=2048 -max_num_threads=64", "opencl-adreno", (64, 16384, 2048)),
        ("opencl -device=intel_graphics -thread_warp_size=16", "opencl-intel-graphics", (128, 16384, 0)),
        ('{"kind": "opencl", "max_shared_memory_per_block": 0}', "opencl", (128, 0, 0)),
        ("cuda", "cuda-sm52", (1024, 49152, 0)),
        ("cuda -model=1080ti", "cuda-sm61", (1024, 49152, 0)),
        ("cuda -model=v100 -arch=sm_80 -max_num_threads=512 -max_threads_per_block=768", "cuda-sm80", (512, 49152, 0)),
    ],
)
def test_tvms_strings(text, name, limits):
    target = parse_target(text)
    assert (target.name, target.threads, target.platform) == (name, 1, host_platform())
    assert (target.gpu.most_threads, target.gpu.shared_bytes, target.gpu.image_extent) == limits
    assert Gpu.from_tags(target.tags).tags == target.tags


@pytest.mark.parametrize(
    ("texts", "host", "cause"),
    [
        (["opencl -device=adrena"], None, "unknown GPU family 'adrena'"),
        (["opencl -max_num_threads=0"], None, "-max_num_threads is '0'"),
        (["opencl -arch=sm_61"], None, "-arch is for CUDA"),
        (["opencl -mcpu=x"], None, "unknown target option 'mcpu'"),
        (["cuda -arch=pascal"], None, "-arch is 'pascal'"),
        (["cuda -arch=sm_35"], None, "below sm_50"),
        (["cuda -model=tx2"], None, "end at CUDA 10.2"),
        (["cuda -model=jetson-nano -arch=sm_53"], None, "end at CUDA 10.2"),
        (["cuda -device=mali"], None, "CUDA does not run on"),
        (["opencl", "opencl -max_num_threads=8"], None, "different limits"),
        (["opencl"], "cuda", "a GPU"),
        ([], "aarch64-linux", "there is no --target"),
        (["opencl", "x86-64-v3"], "aarch64-linux", "cannot be for both"),
    ],
)
def test_refusals(texts, host, cause):
    with pytest.raises(UsageError, match=cause) as caught:
        parse_targets(texts, host=host)
    assert caught.value.hint


def test_gpus_keep_their_places_and_take_the_hosts_platform():
    targets = parse_targets(["x86-64-v2", "cuda", "x86-64-v4", "opencl"])
    assert [each.name for each in targets] == ["x86-64-v4", "cuda-sm52", "x86-64-v2", "opencl"]
    assert {each.platform for each in parse_targets(["opencl", "armv7-linux"])} == {"armv7-linux"}
    phone = parse_targets(["opencl"], host="llvm -target=arm64-linux-android")
    assert [(each.name, each.platform) for each in phone] == [
        (x, "aarch64-android") for x in ("opencl", phone[1].platform)
    ]


def test_a_device_fills_in_the_rest_and_caps_what_is_stated():
    assert on_device(gpu("opencl"), ADRENO) == replace(
        gpu("opencl -device=adreno"), most_threads=512, shared_bytes=32768, image_extent=16384
    )
    stated = on_device(gpu("opencl -device=mali -max_num_threads=64 -max_shared_memory_per_block=65536"), ADRENO)
    assert (stated.name, stated.most_threads, stated.shared_bytes, stated.image_extent) == ("opencl-mali", 64, 32768, 0)
    assert replace(ADRENO, name="Intel(R) Xeon", vendor="Intel", is_processor=True).family.name == "cpu"
    card = GpuFacts("cuda", 0, "A100", "NVIDIA", "12", False, 80, 1024, 166912, 0, 0, units=108)
    assert on_device(gpu("cuda"), card) == gpu("cuda -model=a100")
    assert on_device(gpu("cuda -model=1080ti"), card).name == "cuda-sm61"


@pytest.mark.parametrize(
    ("name", "family", "simd"),
    [
        ("Mali-T860", "mali", 4),
        ("Mali-G31", "bifrost", 1),
        ("Mali-G76 r0p0", "bifrost", 1),
        ("Mali-G310", "valhall", 1),
        ("Mali-G78 r1p1", "valhall", 1),
        ("Mali-G715-Immortalis MC11", "valhall", 1),
    ],
)
def test_each_generation_of_mali_has_its_own_estimates_and_shares_records(name, family, simd):
    facts = replace(ADRENO, name=name, vendor="ARM")
    released = frozenset({"opencl", "family=mali", "most_threads=512", "shared_bytes=32768"})
    for text in ("opencl", "opencl -device=mali", "opencl -device=bifrost"):
        found = on_device(gpu(text), facts)
        assert (found.family.name, found.family.simd, found.name, found.tags) == (family, simd, "opencl-mali", released)
        (target,) = recorded_gpus([parse_target(text)], {Machine("aarch64-android", released, 1, name): 0}).values()
        assert target.gpu == found


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("cuda -arch=sm_61", 28),
        ("cuda -model=1080", 20),
        ("cuda -model=h100 -compute_units=114", 114),
        ("opencl -device=valhall", 10),
        ("opencl -device=adreno -compute_units=6", 6),
    ],
)
def test_compute_units_come_from_the_string_or_a_prior_and_leave_the_tags_alone(text, count):
    assert gpu(text).unit_count == count
    assert gpu(text).tags == replace(gpu(text), units=1).tags


def test_a_device_gives_its_compute_units_unless_they_are_stated():
    facts = replace(ADRENO, units=2)
    assert [on_device(gpu(text), facts).units for text in ("opencl", "opencl -compute_units=5")] == [2, 5]
    assert on_device(gpu("opencl"), replace(ADRENO, name="Iris Xe", vendor="Intel", units=96)).units == 12


@pytest.mark.parametrize(
    ("recorded", "text", "count"),
    [(114, "cuda", 114), (114, "cuda -compute_units=7", 7), (0, "cuda", 108), (0, "cuda -arch=sm_80 -model=a10", 72)],
)
def test_compile_gets_the_compute_units_that_tune_saw(recorded, text, count, tmp_path):
    machine = Machine("x86-64-linux", gpu("cuda -arch=sm_80").tags, 1, "card")
    trial = Trial("trial", "x", machine, Setting("s", 1, ()), "warm", "b", now(), (1.0,), units=recorded)
    append_records(tmp_path / "r", [trial])
    (target,) = recorded_gpus([parse_target(text)], recorded_machines([tmp_path / "r"])).values()
    assert target.gpu.unit_count == count


def test_two_generations_of_mali_are_one_variant():
    (target,) = parse_targets(["opencl -device=bifrost", "opencl -device=mali"])
    assert (target.name, target.gpu.family.name) == ("opencl-mali", "bifrost")


def test_the_latest_record_that_fits_is_followed():
    texts = ("cuda", "opencl -max_num_threads=64", "opencl -max_num_threads=256", "opencl -device=mali")
    recorded = cuda, narrow, wide, mali = [on_device(gpu(text), ADRENO) for text in texts]
    assert best_fitting(gpu("opencl"), recorded) == narrow
    assert best_fitting(gpu("opencl"), [mali, wide], taken={"opencl-mali"}) == wide
    assert [best_fitting(gpu(text), recorded) for text in texts] == [cuda, narrow, wide, mali]
    assert best_fitting(gpu("opencl -max_num_threads=32"), recorded) is None


def test_a_phones_records_give_compile_its_gpu_and_platform(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(small_net().model, "m.onnx")
    machine = Machine("aarch64-android", on_device(gpu("opencl"), ADRENO).tags, 1, ADRENO.name)
    append_records(tmp_path / "r", [Trial("trial", "x", machine, Setting("s", 1, ()), "warm", "b", now(), (1.0,))])
    words = ("tasks", "m.onnx", "--records", "r", "--target", "opencl")
    assert as_json(*words)["variants"] == ["opencl-adreno", "aarch64-android"]
    assert as_json(*words, "--target-host", "aarch64-linux")["variants"] == ["opencl-adreno"]


def test_compile_names_the_layers_that_stay_on_the_host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = Net()
    saved(net.case(*net.TopK(net.Relu(net.input(2, 9)), [3], outputs=2)).model, "m.onnx")
    (note,) = as_json("compile", "m.onnx", "-o", "m.so", "--target", "opencl")["notes"]
    assert "run on the host" in note and "TopK" in note and "Relu" not in note
