import ctypes
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from luthier.errors import LuthierError, ModelError, ToolchainError, UsageError
from luthier.library.program import Address, Copy, TensorInfo
from luthier.runtime import describe, load
from luthier.toolchain import build_executable, check_output_path, link_objects, write_library, written_files
from tests.runtime.programs import PLATFORM, Y, affine, floats, plan, program, write
from tests.toolchain.objects import compile_c


def test_kernels_link_against_libm_and_follow_their_headers(tmp_path):
    source = tmp_path / "kernel.c"
    source.write_text('#include <math.h>\n#include "divisor.h"\nint rest(int x) { return fmodf(x, DIVISOR); }\n')
    for divisor in (5, 7):
        (tmp_path / "divisor.h").write_text(f"#define DIVISOR {divisor}\n")
        (tmp_path / f"{divisor}.so").write_bytes(link_objects(compile_c([source], PLATFORM), PLATFORM))
        assert ctypes.CDLL(tmp_path / f"{divisor}.so").rest(13) == 13 % divisor


def test_failures_carry_the_tool_s_message(tmp_path):
    (tmp_path / "bad.c").write_text("int f(void) { return nonesuch; }\n")
    with pytest.raises(ToolchainError, match="nonesuch"):
        compile_c([tmp_path / "bad.c"], PLATFORM)
    with pytest.raises(UsageError, match="'vax' is not supported"):
        link_objects([], "vax")


def test_an_executable_is_built_once(tmp_path):
    (tmp_path / "main.c").write_text('#include "cores.h"\nint main(void) { return 40 + !!luthier_feature_name(0); }')
    names = [str(tmp_path / "main.c"), "os/chip.c", "os/cpu.c"]
    path = build_executable(names, PLATFORM)
    inode = path.stat().st_ino
    assert subprocess.run([path]).returncode == 41
    assert build_executable(names, PLATFORM).stat().st_ino == inode


@pytest.mark.skipif(not shutil.which("readelf"), reason="readelf is not installed")
def test_exports_soname_and_dependencies(tmp_path):
    write_library(affine([1]), tmp_path / "libdet.so", prefix="faces")
    report = subprocess.run(["readelf", "-dW", "--dyn-syms", tmp_path / "libdet.so"], capture_output=True, text=True)
    lines = report.stdout.splitlines()
    assert {line.split()[-1] for line in lines if " GLOBAL " in line and " UND " not in line} == {
        "luthier_function_table",
        *(f"faces_{name}" for name in ("inputs", "outputs", "describe", "open", "run", "output_shapes", "close")),
        *("faces_reset", "faces_context_variant", "faces_context_threads", "faces_run_on_stream", "faces_synchronize"),
    }
    assert {line.split()[-1] for line in lines if "NEEDED" in line} == {
        "[libc.so.6]",
        "[libm.so.6]",
        "[libpthread.so.0]",
    }
    assert "soname: [libdet.so]" in report.stdout


def test_weights_are_stored_once_for_all_variants(tmp_path):
    weight = np.random.default_rng(0).random(100, np.float32)
    contents = affine(weight)
    contents = replace(contents, variants=(*contents.variants, replace(contents.variants[0], name="other")))
    assert write(tmp_path, contents).read_bytes().count(weight.tobytes()) == 1


def test_names_and_paths_stay_text(tmp_path, monkeypatch):
    name = 'a"b\\c\n*/ ??/ %s \u732b\x017'
    (tmp_path / "-my $LIB folder").mkdir()
    monkeypatch.chdir(tmp_path)
    path = '-my $LIB folder/@caf\xe9 "1".so'
    write_library(affine([2], name), path)
    assert describe(path)["inputs"][0]["name"] == name
    assert name.encode() + b"\0" in (tmp_path / path).read_bytes()
    with load(path) as model:
        assert model.run({name: np.ones(1, np.float32)})["y"] == 6


def test_a_failed_build_leaves_the_old_files(tmp_path):
    path = write(tmp_path, affine([1]))
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    failures = [
        (replace(affine([2]), objects=()), ToolchainError, "multiply"),
        (program(plan([], [floats("y")], [Copy(Address("input", 3), Y, 4)])), LuthierError, "does not have"),
        (program(plan([floats("x", *[1] * 9)], [], [])), ModelError, "9 axes"),
        (program(plan([TensorInfo("x", 8, ())], [], [])), ModelError, "ONNX type 8"),
    ]
    for contents, kind, message in failures:
        with pytest.raises(kind, match=message):
            write_library(contents, path, prefix="other")
        assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "prefix"),
    [("libdet.so", "det"), ("RFB-320.v2.so", "RFB_320_v2"), ("3d.so", "model_3d"), ("lib.so", "model")],
)
def test_default_prefix(tmp_path, name, prefix):
    assert check_output_path(tmp_path / name) == prefix


@pytest.mark.parametrize(
    ("name", "prefix", "message"),
    [
        ("model.onnx", None, "ends in .so"),
        ("caf\xe9.dll", None, "Windows cannot load"),
        ("a:b.dll", None, "Windows cannot load"),
        ("missing/model.so", None, "no folder"),
        ("folder.so", None, "not a file"),
        ("mine.so", None, "Luthier did not write"),
        ("x" * 300 + ".so", None, "too long"),
        ("model.so", "my-model", "not a C name"),
    ],
)
def test_bad_outputs_are_refused(tmp_path, name, prefix, message):
    (tmp_path / "folder.so").mkdir()
    (tmp_path / "mine.h").write_text("int mine(void);\n")
    with pytest.raises(UsageError, match=message):
        check_output_path(tmp_path / name, prefix)


@pytest.mark.parametrize(
    ("name", "platform", "remedy"),
    [
        ("model.so", "x86-64-windows", "ends in .dll, or in .lib"),
        ("model.dll", "x86-64-linux", ".dll is for --target x86-64-windows"),
        ("model.lib", "aarch64-android", "ends in .so, or in .a"),
    ],
)
def test_a_suffix_must_suit_the_platform(tmp_path, name, platform, remedy):
    with pytest.raises(UsageError, match=platform) as refused:
        check_output_path(tmp_path / name, None, platform)
    assert remedy in refused.value.hint


@pytest.mark.parametrize("name", ["model.so", "model.a"])
def test_separate_weights_go_beside_the_library(tmp_path, name):
    weight = np.random.default_rng(0).random(100, np.float32)
    for _ in range(2):
        write_library(affine(weight), tmp_path / name, weights="separate")
    assert set(tmp_path.iterdir()) == set(written_files(tmp_path / name, PLATFORM, "separate"))
    assert [file.name for file in tmp_path.iterdir() if weight.tobytes() in file.read_bytes()] == ["model.params"]


@pytest.mark.parametrize("name", ["model.json", "model.params"])
def test_separate_weights_replace_no_one_else_s_file(tmp_path, name):
    (tmp_path / name).write_text('{"nodes": []}')
    assert check_output_path(tmp_path / "model.so") == "model"
    with pytest.raises(UsageError, match=f"{name}, which Luthier did not write"):
        write_library(affine([1]), tmp_path / "model.so", weights="separate")
    with pytest.raises(UsageError, match="--weights is 'apart'"):
        check_output_path(tmp_path / "model.so", weights="apart")
