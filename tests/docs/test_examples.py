"""Runs the scripts in examples/, and the commands of docs/examples.md in copies of its folders."""

import ast
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.deployment.models import classifier
from tests.deployment.programs import WARNINGS, output_of, run
from tests.docs.pages import CHECKOUT, blocks
from tests.emulation import program
from tests.frontend.models import run_reference

CASE = classifier()
EXAMPLES = CHECKOUT / "examples"
COMMANDS = [each for each in blocks((CHECKOUT / "docs" / "examples.md").read_text()) if each.language == "sh"]
# tests/models runs the two under "Text and speech", which import decoders.py, and the one that needs PyTorch.
SCRIPTS = [x for x in sorted(EXAMPLES.glob("*.py")) if not re.search("decoders|import torch", x.stem + x.read_text())]
# For the words of a script's usage line. Any other that is optional is left out.
ARGUMENTS = {"MODEL.onnx": "model.onnx", "OUT.so": "out.so", "[SECONDS]": "1", "[TRIALS]": "3"}


def copy_example(name, parent):
    folder = shutil.copytree(EXAMPLES / name, parent / name)
    onnx.save(CASE.model, folder / "model.onnx")
    CASE.inputs["input.1"].tofile(folder / "input.bin")
    CASE.inputs["input.1"].tofile(folder / "input.txt", sep=" ")
    return folder


def java_home():
    return Path(program("javac")).resolve().parents[1]


def follow(heading, folder, *needed, **variables):
    """Runs the block of commands under a heading."""
    for name in needed:
        program(name)
    (commands,) = (each.text for each in COMMANDS if each.heading == heading)
    path, warnings = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", " ".join(WARNINGS)
    result = run(["sh", "-ec", commands], folder, PATH=path, CFLAGS=warnings, CXXFLAGS=warnings, **variables)
    assert result.returncode == 0, result.stdout + result.stderr


def assert_right(path):
    (expected,) = run_reference(CASE.model, CASE.inputs).values()
    actual = np.fromfile(path, np.float32, sep=" " * (path.suffix == ".txt"))
    np.testing.assert_allclose(actual, expected.ravel(), atol=1e-5)
    path.unlink()


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_a_script_runs_as_its_usage_line_says(script, tmp_path):
    usage = re.search(rf"python examples/{script.name}(.*)", ast.get_docstring(ast.parse(script.read_text())))[1]
    arguments = [ARGUMENTS[word] for word in usage.split() if word in ARGUMENTS or not word.startswith("[")]
    onnx.save(CASE.model, tmp_path / "model.onnx")
    result = run([sys.executable, script, *arguments], tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"matches NumPy|[1-9]\d* of \d+ tasks tuned", result.stdout)


def test_no_example_is_left_out():
    """Each heading and folder is named by a test below, and each file by what those tests run."""
    tests = Path(__file__).read_text()
    assert [each.heading for each in COMMANDS if f'"{each.heading}"' not in tests] == []
    for folder in (each for each in EXAMPLES.iterdir() if each.suffix != ".py" and each.name != "__pycache__"):
        assert f'copy_example("{folder.name}"' in tests
        files = [each for each in folder.rglob("*") if each.is_file()]
        users = "".join([*(each.text for each in COMMANDS), *(each.read_text() for each in files)])
        assert {each.name for each in files if each.name not in users} <= {"CMakeLists.txt"}


def test_c(tmp_path):
    folder = copy_example("c", tmp_path)
    follow("C", folder, "cc")
    assert_right(folder / "output.bin")
    output_of(["cc", *WARNINGS, "-std=c99", "-pedantic", "-fsyntax-only", "main.c"], folder)
    assert "768 bytes" in run(["./main", "input.txt", "output.bin"], folder).stderr
    refused = run(["./main", "input.bin", "output.bin"], folder, LUTHIER_NUM_THREADS="many")
    assert refused.returncode == 1 and "LUTHIER_NUM_THREADS" in refused.stderr


@pytest.mark.parametrize(("heading", "is_shared"), [("C++ with CMake", True), ("A static library", False)])
def test_cmake(tmp_path, heading, is_shared):
    folder = copy_example("cmake", tmp_path)
    follow(heading, folder, "cmake", "make", "c++")
    assert_right(folder / "output.txt")
    assert ("[libmodel.so]" in output_of([program("readelf"), "-d", "build/classify"], folder)) == is_shared
    for threads, message in (("-1", "-1 threads"), ("1", "expected 768 bytes, got 0")):
        refused = run(["build/classify", threads], folder)
        assert refused.returncode == 1 and message in refused.stderr


def test_java(tmp_path):
    folder = copy_example("jni", tmp_path)
    follow("Java", folder, "cmake", "make", "cc", JAVA_HOME=str(java_home()))
    assert_right(folder / "output.txt")

    java = ["java", "-Xcheck:jni", "-cp", "build", "-Djava.library.path=build"]
    output_of(["javac", "-cp", "build", "-d", "build", Path(__file__).with_name("Misuse.java")], folder)
    assert output_of([*java, "Misuse"], folder).splitlines() == [
        "IllegalArgumentException: cannot run on -1 threads; give 1 to 1024, or 0 for the default",
        *["IllegalArgumentException: expected a direct ByteBuffer"] * 3,
        'IllegalArgumentException: input "input.1": expected 768 bytes, got 4',
        "IllegalArgumentException: the output buffer is read-only",
        "accepted",
        "IllegalStateException: the model is closed",
    ]

    follow("Weights from memory", folder)
    assert_right(folder / "output.txt")
    for weights in ([], ["input.bin"]):
        refused = run([*java, "Main", "input.bin", *weights], folder)
        assert refused.returncode == 1 and re.search(r"Illegal\w+Exception: .*(weights|params)", refused.stderr)


@pytest.mark.slow
def test_the_layout_of_an_android_project(tmp_path):
    folder = copy_example("jni", tmp_path)
    follow("Android", folder, "cmake", "make", "cc")
    # The NDK would set these, and has jni.h among its system headers.
    headers = f"-I{java_home()}/include -I{java_home()}/include/linux"
    output_of(["cmake", "-B", "build", "-DANDROID=ON", "-DANDROID_ABI=x86_64"], folder, CFLAGS=headers)
    output_of(["cmake", "--build", "build"], folder)
    machines = {"model/arm64-v8a": "AArch64", "model/armeabi-v7a": "ARM", "model/x86_64": "X86-64", "build": "X86-64"}
    for place, machine in machines.items():
        (library,) = (folder / place).glob("*.so")
        text = output_of([program("readelf"), "-Whld", library], folder)
        assert re.search(rf"Machine:.* {machine}\n", text)
        assert set(re.findall(r"^ +LOAD .* (\w+)$", text, re.MULTILINE)) == {"0x4000"}
    assert "Shared library: [libmodel.so]" in text
