"""Paths, shapes and arrays as people type and save them, through whole commands."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import platformdirs
import pytest

import luthier
from tests.api.models import named_relu, saved, small_net
from tests.cli.commands import as_json, refusal, shell_words, succeeds
from tests.emulation import emulator, program

X = np.array([[1, -2, 3], [-4, 5, -6]], np.float32)
RELU = named_relu("input:0", "relu", "y", ("n", 3))
# Each names a folder and the files in it, and gives that C prefix.
STEMS = {
    "my mödel 层": "my_m_del",
    '-it\'s "100%s" $x*?\\ \udcff\n': "it_s_100_s_x",
    "~": "model",
    "@3d.v1,a=b": "model_3d_v1_a_b",
}


def client(prefix):
    """Succeeds if the model opens, which needs its weights. The header comes twice, to try its guard."""
    return f"""
        #include "copy.h"
        #include "copy.h"
        int main(void) {{ {prefix}_context *context; return {prefix}_open(NULL, &context, NULL); }}
    """


def inside(stem):
    os.mkdir(stem)
    return f"./{stem}/{stem}"


@pytest.mark.parametrize("stem", STEMS, ids=STEMS.values())
def test_every_file_of_the_main_job_may_have_an_odd_path(stem, tuned):
    path = inside(stem)
    saved(RELU, f"{path}.onnx")
    np.save(f"{path}.npy", X)
    succeeds("records", "merge", tuned.records, "-o", f"{path}.jsonl")
    flags = ("--shape", "2,3", "--records", f"{path}.jsonl", "--weights", "separate")
    files = as_json("compile", f"{path}.onnx", "-o", f"{path}.so", *flags)["files"]
    assert [Path(each).name for each in files] == [stem + suffix for suffix in (".so", ".h", ".json", ".params")]
    succeeds("weights", f"{path}.onnx", "--for", f"{path}.so", "-o", f"{path} 2.params")
    for weights in ((), ("--weights", f"{path} 2.params")):
        succeeds("run", f"{path}.so", "--input", f"{path}.npy", "-o", f"{path}.npz", *weights)
        assert np.array_equal(np.load(f"{path}.npz")["y"], X.clip(0))
    with luthier.load(f"{path}.so") as model:
        assert np.array_equal(model.run({"input:0": X})["y"], X.clip(0))


@pytest.mark.parametrize("suffix", [".so", ".a"])
@pytest.mark.parametrize(("stem", "prefix"), STEMS.items(), ids=STEMS.values())
def test_a_c_program_links_a_library_with_an_odd_path(stem, prefix, suffix):
    path = inside(stem)
    luthier.compile(RELU, path + suffix, shapes="2x3", weights="separate" if suffix == ".so" else "embed")
    Path("copy.h").symlink_to(f"{path}.h")
    Path("client.c").write_text(client(prefix))
    compiler = (program("gcc"), "-Wall", "-Wextra", "-Werror", "-pedantic")
    subprocess.run([*compiler, "client.c", path + suffix, "-lm", "-ldl", "-lpthread"], check=True)
    os.rename(stem, "moved")  # so that only the SONAME can lead to it
    subprocess.run("./a.out", env={"LD_LIBRARY_PATH": "moved"}, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("stem", STEMS, ids=STEMS.values())
def test_a_dll_in_an_odd_folder(stem):
    flags = (saved(RELU, f"{inside(stem)}.onnx"), "--shape", "2,3", "--target", "x86-64-windows")
    succeeds("compile", *flags, "-o", library := f"./{stem}/-it's 100%.dll", "--weights", "separate")
    assert as_json("inspect", library)["weights_file"] == "-it's 100%.params"
    assert b"it_s_100_open\0-it's 100%.dll\0" in Path(library).with_suffix(".lib").read_bytes()
    assert "use ASCII alone" in refusal("compile", *flags, "-o", f"./{stem}/mödel.dll")


@pytest.mark.parametrize("stem", [*STEMS, "1"], ids=[*STEMS.values(), "number"])
def test_a_printed_command_names_the_same_files_when_pasted(stem):
    with open(f"./{stem}", "wb") as file:
        np.save(file, X)
    Path(f"{stem}.jsonl").touch()
    model, library, records = (f"./{stem}{suffix}" for suffix in (".onnx", ".so", ".jsonl"))
    net = named_relu("x", "", "y")
    net.graph.input.append(RELU.graph.input[0])
    saved(net, model)
    hint = refusal("compile", model, "-o", library, "--const", f"input:0=./{stem}", "--records", records, "--strict")
    words = shell_words(hint.partition("or run: ")[2])
    given = [words[2], words[4], words[6].removeprefix("input:0="), words[8]]
    assert [os.path.abspath(os.path.expanduser(each)) for each in given] == [
        os.path.abspath(each) for each in (model, library, stem, records)
    ]
    succeeds("tasks", words[2], *words[5:])


def test_a_tilde_that_the_shell_left_alone_is_the_home_folder(monkeypatch):
    os.mkdir("home")
    monkeypatch.setenv("XDG_CACHE_HOME", str(platformdirs.user_cache_path()))  # or the runtime is built again
    monkeypatch.setenv("HOME", os.path.abspath("home"))
    saved(RELU, "home/m.onnx")
    succeeds("compile", "~/m.onnx", "--output=~/m.so", "--shape=2,3", "--weights=separate")
    with luthier.load("~/m.so") as model:
        assert np.array_equal(model.run({"input:0": X})["y"], X.clip(0))


@pytest.mark.parametrize(
    ("words", "remedy"),
    [(("-m.onnx",), "./-name"), (("my", "model.onnx"), "in quotes"), (("m.onnx", "--shape", "2,", "3"), "in quotes")],
)
def test_what_the_shell_split_or_made_a_flag_gets_its_remedy(words, remedy):
    assert remedy in refusal("compile", *words, "-o", "m.so")


@pytest.mark.parametrize("shape", ["input:0=2x3", "input:0:[2, 3]", '"input:0":(2,3)', "2 X 3", "2\u00d73"])
def test_a_typed_shape_reaches_the_model(shape):
    (task,) = as_json("tasks", saved(RELU, "m.onnx"), "--shape", shape)["tasks"]
    assert task["summary"].endswith("2x3")


def test_a_single_input_however_it_was_saved_gives_the_same_output():
    succeeds("compile", saved(RELU, "m.onnx"), "-o", "m.so", "--shape", "2,3")
    np.save("columns.npy", np.asfortranarray(X.astype(">f4")))
    np.savez_compressed("named.npz", **{"input:0": np.asfortranarray(X)})
    np.savez("unnamed.npz", X.astype(">f4"))
    for name in ("columns.npy", "named.npz", "unnamed.npz"):
        succeeds("run", "m.so", "--input", name, "-o", "out.npy")
        assert np.array_equal(np.load("out.npy"), X.clip(0))


@pytest.mark.slow
@pytest.mark.parametrize("utf8", ["1", "0"], ids=["LANG=C", "ASCII alone"])
def test_a_run_resumes_from_its_printed_command_in_a_shell_without_a_locale(utf8):
    path, model = inside("-é层 it's 100% \udcff"), small_net(declared=["n", 4, 6, 6]).model
    model.graph.input[0].name = model.graph.node[0].input[0] = "entrée:0"
    saved(model, f"{path}.onnx")

    def shell(line):
        script = f'luthier() {{ "$0" -m luthier "$@"; }}; {line}'
        environment = os.environ | {"LANG": "C", "LC_ALL": "C", "PYTHONUTF8": utf8, "P": path}
        done = subprocess.run(["bash", "-c", script, sys.executable], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    first = shell('luthier tune "$P.onnx" -o "$P.so" --shape entrée:0=1x4x6x6 --trials 1 --time 10m --threads 1')
    (resume,) = re.findall("to resume: (.*)", first)
    assert "2 tuned, 0 transferred" in shell(f'{resume} && luthier bench "$P.so" --repeat 1')


@pytest.mark.slow
def test_another_device_runs_a_library_with_an_odd_path():
    emulator("cortex-a53")
    path = inside('-é it\'s "100%s" $x \udcff')
    luthier.compile(RELU, f"{path}.so", shapes="2x3", targets="aarch64-linux", weights="separate")
    np.save("in.npy", X)
    succeeds("run", f"{path}.so", "--device", "qemu:cortex-a53", "--input", "in.npy", "-o", "out.npy")
    assert np.array_equal(np.load("out.npy"), X.clip(0))
