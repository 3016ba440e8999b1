"""The names that users' scripts and programs are written against. Add to these, and never take one away."""

import inspect
import json
import subprocess

import numpy as np
import pytest
from typer.main import get_command

import luthier
from luthier.cli.application import application
from luthier.target import parse_targets
from tests.api.models import saved, small_net
from tests.cli.commands import as_json
from tests.emulation import program
from tests.frontend.models import assert_same, run_reference
from tests.records.test_autotvm import line

CASE = small_net()
FLAGS = {
    "--target --target-host --shape --const --records": "compile tune tasks",
    "--dim --shape": "compile tune tasks run bench",
    "--threads --cores": "compile tune tasks run bench demo",
    "--strict": "compile",
    "-o --precision --no-winograd --weights --prefix": "compile tune",
    "--time --trials --tuner --seed --early-stopping --only": "tune",
    "--number --repeat --min-repeat-ms --timeout --build-timeout --cache": "tune bench",
    "--input --gpu --priority": "tune run bench",
    "--variant --calibrate": "run bench",
    "--device --tracker --credentials": "tune run bench serve devices",
    "--output": "run",
    "--profile --all": "bench",
    "--for -o": "weights",
    "-o": "report records.best records.merge records.import",
    "--listen --port --credentials": "tracker",
    "--key": "serve",
    "--json": "inspect records.show",
}
PLURALS = {"--target": "targets", "--shape": "shapes", "--dim": "dims", "--const": "consts", "--device": "devices"}
C_PROGRAM = """
#include "libdet.h"
int main(void) {
    const luthier_tensor *(*lists[])(size_t *) = {det_inputs, det_outputs};
    const char *(*describe)(void) = det_describe;
    int (*open)(const luthier_options *, det_context **, luthier_error *) = det_open;
    int (*run)(det_context *, const luthier_tensor *, size_t, luthier_tensor *, size_t, luthier_error *) = det_run;
    void (*close)(det_context *) = det_close;
    int (*queue)(det_context *, const luthier_tensor *, size_t, luthier_tensor *, size_t, void *, luthier_error *) =
        det_run_on_stream;
    int (*synchronize)(det_context *, luthier_error *) = det_synchronize;
    static float x[144], y[5];
    luthier_tensor input = {.name = "x0", .dtype = 1, .rank = 4, .shape = {1, 4, 6, 6}, .data = x, .bytes = sizeof x};
    luthier_tensor output = {lists[1](NULL)->name, 1, 0, {0}, y, sizeof y};
    luthier_options options = {.size = sizeof options, .threads = 1, .cores = 0, .pin = 0, .gpu = 0, .variant = NULL,
        .weights_path = NULL, .weights_data = NULL, .weights_size = 0, .cache_dir = NULL, .calibrate_ms = 0};
    luthier_error error;
    _Static_assert(sizeof error.message == 512 && sizeof input.shape == 8 * sizeof(int64_t), "");
    det_context *context;
    if (open(&options, &context, &error) || run(context, &input, 1, &output, 1, NULL)) return 1;
    if (queue(context, &input, 1, &output, 1, NULL, NULL) != 1 || synchronize(context, NULL)) return 3;
    close(context);
    return describe()[0] == '{' && output.shape[1] == 5 ? 0 : 2;
}
"""


def options_of(name):
    command = get_command(application())
    for word in name.split("."):
        command = command.commands[word]
    return {flag: each for each in command.params for flag in each.opts}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("interface")
    words = ["-o", folder / "libdet.so", "--trials", 2, "--tuner", "random", "--device", "local:threads=1,isa=v2"]
    return folder, as_json("tune", saved(CASE.model, folder / "det.onnx"), *words)


def test_flags():
    for flags, commands in FLAGS.items():
        for command in commands.split():
            assert {*flags.split(), "--json"} <= options_of(command).keys(), command
    assert all(options_of("tune")[flag].multiple for flag in (*PLURALS, "--records"))


@pytest.mark.parametrize("name", ["compile", "tune"])
def test_keywords_are_the_flags_names(name):
    flags = {flag for flag in options_of(name) if flag.startswith("--")} - {"--json"}
    keywords = {PLURALS.get(flag, flag[2:].replace("-", "_")) for flag in flags}
    assert keywords <= inspect.signature(getattr(luthier, name)).parameters.keys()


def test_json_keys(tuned, tmp_path):
    folder, result = tuned
    assert result.keys() >= {"trials", "failures", "seconds", "search_seconds", "untuned_ms", "tuned_ms"}
    compiled = as_json("compile", folder / "det.onnx", "-o", tmp_path / "det.a")
    assert result["tasks"].keys() == compiled["tasks"].keys() == {"tuned", "transferred", "default"}
    assert as_json("bench", folder / "libdet.so", "--repeat", 3)["median_ms"] > 0
    assert as_json("inspect", folder / "libdet.so").keys() >= {"inputs", "outputs", "variants", "selected"}
    (tmp_path / "log").write_text(json.dumps(line()))
    counts = as_json("records", "import", tmp_path / "log", "-o", tmp_path / "hints")
    assert (counts["imported"], counts["skipped"]) == (1, 0)


def test_targets():
    assert [each.name for each in parse_targets(["x86-64"])] == ["x86-64-v4", "x86-64-v3", "x86-64-v2"]
    for name in ("host", "x86-64-v2", "x86-64-v3", "x86-64-v4"):
        assert {each.platform for each in parse_targets([name])} == {"x86-64-linux"}
    for name in (
        "x86-64-windows",
        "x86-64-android",
        "aarch64-linux",
        "aarch64-android",
        "armv7-linux",
        "armv7-android",
    ):
        assert {each.platform for each in parse_targets([name])} == {name}
    assert [each.gpu.api for each in parse_targets(["opencl", "cuda"])] == ["opencl", "cuda"]


def test_python(tuned, tmp_path):
    folder, result = tuned
    assert len(luthier.extract_tasks(CASE.model, target="llvm -mtriple=arm64-linux-android -mattr=+neon")) == 2
    luthier.Runner("key:pixel", tracker="lab:9190", timeout=30, repeat=1, min_repeat_ms=200, cache="flush")
    seen, records = [], tmp_path / "tuning.jsonl"
    luthier.tune_tasks(
        luthier.extract_tasks(folder / "det.onnx"),
        tuner="xgb",
        trials=2,
        early_stopping=600,
        records=records,
        builder=luthier.Builder(timeout=60),
        runner=luthier.Runner(),
        callbacks=[lambda trial: seen.append((trial.task.count, trial.seconds > 0, trial.failure))],
    )
    assert seen == [(1, True, None)] * 2
    luthier.compile(CASE.model, tmp_path / "m.so", records=[records, result["records"]], shapes={"x0": (1, 4, 6, 6)})
    expected = run_reference(CASE.model, CASE.inputs)
    assert_same(luthier.load(tmp_path / "m.so", threads=2).run(CASE.inputs), expected)
    assert np.allclose(luthier.backend.run_model(CASE.model, CASE.inputs)[0], *expected.values(), atol=1e-3)
    with pytest.raises(luthier.LuthierError):
        luthier.load(tmp_path / "absent.so")


def test_c(tuned):
    folder, _ = tuned
    (folder / "main.c").write_text(C_PROGRAM)
    command = [program("cc"), "-Wall", "-Werror", "main.c", "-L.", "-ldet", "-Wl,-rpath,$ORIGIN", "-o", "main"]
    subprocess.run(command, cwd=folder, check=True)
    assert subprocess.run([folder / "main"]).returncode == 0
