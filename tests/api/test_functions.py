import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import luthier
from luthier.api.building import partition_for
from luthier.api.compiling import local_identity
from luthier.devices import open_device
from luthier.options.building import BuildOptions
from luthier.target import usable_cores
from tests.api.models import ODD_NAME, saved, small_net, two_inputs
from tests.frontend.models import assert_same, run_reference

CASE = small_net()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return luthier.compile(CASE.model, tmp_path_factory.mktemp("a földer") / "libnet 层.so", threads=1).library


def test_a_compiled_model_matches_onnx_runtime(library):
    assert_same(luthier.load(library).run(CASE.inputs), run_reference(CASE.model, CASE.inputs))
    assert "net_run(" in library.with_suffix(".h").read_text()


@pytest.mark.parametrize(
    "code",
    [
        "import luthier; luthier.load(sys.argv[1])",
        "from luthier.cli import main; assert main(['--help']) == main(['tune', '--help']) == 0",
        "from luthier.cli import main; assert main(['run', sys.argv[1]]) == main(['inspect', sys.argv[1]]) == 0",
    ],
)
def test_running_and_help_import_no_compiler(library, code):
    script = f"import sys; {code}; print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", script, library], capture_output=True, text=True, check=True)
    packages = {name.partition(".")[0] for name in process.stdout.splitlines()[-1].split()}
    assert "luthier" in packages
    assert not packages & {"llvmlite", "onnx", "onnx_ir", "xgboost", "matplotlib", "onnxruntime"}


def test_every_public_name_exists():
    assert all(getattr(luthier, name) and name in dir(luthier) for name in luthier.__all__)
    assert not hasattr(luthier, "nothing")


def test_r8_strided_arrays_work(library):
    x = CASE.inputs["x0"]
    expected = luthier.load(library).run({"x0": x})
    for strided in (np.asfortranarray(x), np.repeat(x, 2, axis=3)[..., ::2], x[..., ::-1].copy()[..., ::-1]):
        assert not strided.flags.c_contiguous
        assert_same(luthier.load(library).run({"x0": strided}), expected, tolerance=0)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x0": np.zeros((1, 4, 6, 6))}, "expected dtype float32, got float64"),
        ({"y": CASE.inputs["x0"]}, 'unknown input "y"; missing input "x0"'),
        ({"x0": CASE.inputs["x0"][0]}, "expected shape [1, 4, 6, 6], got [4, 6, 6]"),
    ],
)
def test_r8_other_arrays_get_expected_and_actual(library, inputs, message):
    with pytest.raises(luthier.LuthierError) as caught:
        luthier.load(library).run(inputs)
    assert message in str(caught.value)


def test_loading_a_rebuilt_path_gives_the_new_weights(tmp_path):
    models = []
    for case in (CASE, small_net(seed=1)):
        luthier.compile(case.model, str(tmp_path / "m.so"))
        models.append((luthier.load(tmp_path / "m.so"), case))
    for model, case in models:
        assert_same(model.run(case.inputs), run_reference(case.model, case.inputs))


@pytest.mark.parametrize("shapes", [{"x0": (1, 4, 6, 6)}, {"x0": "1x4x6x6"}, [1, 4, 6, 6], np.array([1, 4, 6, 6])])
def test_shapes_as_python_programs_hold_them(shapes):
    request = BuildOptions(small_net(declared=["n", 4, 6, 6]).model, shapes=shapes)
    assert partition_for(request).graphs[0].inputs[0].shape == (1, 4, 6, 6)


def test_a_constant_from_a_number_or_a_file(tmp_path):
    case = two_inputs()
    np.save(tmp_path / "c.npy", [2.5])
    for value in (2.5, tmp_path / "c.npy"):
        result = luthier.compile(case.model, tmp_path / "m.so", consts={"x1": value})
        total, _ = luthier.load(result.library).run({"x0": case.inputs["x0"]}).values()
        np.testing.assert_array_equal(total, case.inputs["x0"] + np.float32(2.5))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"model": 3}, "cannot be of type int"),
        ({"output": None}, "no path"),
        ({"output": ""}, "not a path"),
        ({"targets": [3]}, "targets is"),
        ({"threads": "2"}, "--threads is '2'"),
        ({"records": [3]}, "not a path"),
        ({"records": "missing.jsonl"}, "no records file missing.jsonl"),
        ({"consts": [1]}, "consts is a list"),
        ({"shapes": {"x0": [(1, 4, 6, 6), (2, 4, 6)]}}, "has 4 dimensions"),
        ({"shapes": {"x0": (1, 4, 6, None)}}, "cannot have the shape"),
        ({"prefix": 3}, "the prefix is 3"),
        ({"strict": True}, "there are no records"),
    ],
)
def test_bad_arguments_raise_luthier_errors(tmp_path, arguments, cause):
    with pytest.raises(luthier.LuthierError, match=cause):
        luthier.compile(**{"model": CASE.model, "output": tmp_path / "m.so", **arguments})
    assert not list(tmp_path.iterdir())


def test_tune_then_compile_retrained_weights_from_its_records(tmp_path, caplog):
    source = saved(CASE.model, tmp_path / "m.onnx")
    result = luthier.tune(source, tmp_path / "m.so", trials=4, time="2m", threads=1, tuner="random", input=CASE.inputs)
    assert (result.records, result.trials) == (tmp_path / "m.records.jsonl", 4)
    assert result.tasks == {"tuned": 2, "transferred": 0, "default": 0}
    assert result.untuned_ms > 0 and result.tuned_ms > 0
    assert_same(luthier.load(result.library).run(CASE.inputs), run_reference(CASE.model, CASE.inputs))

    with result.records.open("a") as file:
        file.write("torn")
    retrained = small_net(seed=1)
    built = luthier.compile(retrained.model, tmp_path / "n.so", records=[result.records], threads=1, strict=True)
    assert built.tasks == result.tasks
    assert len(built.notes) == 1 and built.notes[0].startswith("skipped") and built.notes[0] in caplog.messages
    assert_same(luthier.load(built.library).run(CASE.inputs), run_reference(retrained.model, CASE.inputs))


def test_compile_prefers_the_records_that_tune_writes_here():
    with open_device() as device:
        assert local_identity() == device.identity


def test_a_printed_command_is_one_safe_line_that_a_shell_reads_back():
    request = BuildOptions(
        "-m $(x).onnx", "it's.so", ["llvm -mcpu=core-avx2"], None, {ODD_NAME: (1, 2)}, {}, {"c": [1, 2]}, (), 2
    )
    command = request.tune_command({"--time": 90.0, "--seed": None, "--input": Path("a\udcffb.npz")})
    echoed = subprocess.run(["bash", "-c", f"printf '%s\\0' {command}"], capture_output=True, check=True).stdout
    assert command.isprintable()
    assert echoed.decode(errors="surrogateescape").split("\0")[:-1] == [
        *("luthier", "tune", "./-m $(x).onnx", "-o", "it's.so", "--target", "llvm -mcpu=core-avx2"),
        *("--shape", f"{json.dumps(ODD_NAME)}=1,2", "--const", "c=[1,2]", "--threads", "2", "--time", "90"),
        *("--input", "a\udcffb.npz"),
    ]


def test_tuning_step_by_step_and_then_compiling(tmp_path):
    seen, records = [], tmp_path / "tuning.jsonl"
    luthier.tune_tasks(
        luthier.extract_tasks(CASE.model, target="llvm"),
        trials=4,
        builder=luthier.Builder(timeout=10),
        runner=luthier.Runner(repeat=1),
        records=records,
        callbacks=[seen.append],
    )
    assert len(seen) == 4
    assert luthier.compile(CASE.model, tmp_path / "m.so", records=records).tasks["tuned"] == 2


@pytest.mark.parametrize(
    ("ours", "tvm", "expected"),
    [("3", "5", 3), (None, "5", 5), ("", " 5 ", 5), ("0", "5", 5), (None, "0", usable_cores())],
)
def test_the_environment_sets_the_default_thread_count(library, tmp_path, monkeypatch, ours, tvm, expected):
    monkeypatch.setenv("TVM_NUM_THREADS", tvm)
    if ours is not None:
        monkeypatch.setenv("LUTHIER_NUM_THREADS", ours)
    assert luthier.compile(CASE.model, tmp_path / "net.so").threads == expected
    assert luthier.load(library).threads == expected
    with open_device() as device:
        assert device.target().threads == expected
    assert luthier.load(library, threads=2).threads == 2
    assert luthier.compile(CASE.model, tmp_path / "net.so", targets=["llvm -num-cores=7"]).threads == 7


@pytest.mark.parametrize("text", ["four", "-1", "2.5", "1 2", "9" * 30, "²"])
def test_a_thread_count_in_the_environment_that_is_no_count_is_named(library, tmp_path, monkeypatch, text):
    monkeypatch.setenv("LUTHIER_NUM_THREADS", text)
    with pytest.raises(luthier.LuthierError, match="LUTHIER_NUM_THREADS is"):
        luthier.compile(CASE.model, tmp_path / "net.so")
    with pytest.raises(luthier.LuthierError, match="LUTHIER_NUM_THREADS is"):
        luthier.load(library)


@pytest.mark.parametrize("arguments", [{"shapes": {0: (1, 4, 6, 6)}}, {"consts": {0: 1}}])
def test_an_input_named_by_a_number_must_be_quoted(tmp_path, arguments):
    with pytest.raises(luthier.LuthierError, match="name 0 is not a string"):
        luthier.compile(small_net().model, tmp_path / "m.so", **arguments)


def test_a_prefix_that_the_c_library_uses_gets_a_note(tmp_path):
    for build in (luthier.compile, partial(luthier.tune, trials=0)):
        assert any("--prefix sem_model" in note for note in build(CASE.model, tmp_path / "sem.so").notes)
    assert not luthier.compile(CASE.model, tmp_path / "shm.so", prefix="net").notes
