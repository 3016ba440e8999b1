"""Whatever a model's parts are called, the names stay text wherever they go."""

import json
import os
import re
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import luthier
from luthier.records import read_records
from tests.api.models import named_relu, saved
from tests.cli.commands import as_json, command, refusal, shell_words, succeeds
from tests.emulation import opencl, program
from tests.gpu.cuda_stand_in import need_nvrtc

# For C, printf, a terminal, rich, HTML, matplotlib and the flags. A line must never start with FORGED.
ODD = 'a"*/\nFORGED %s%n \x1b[2J\x9b\u202e[/red] ??/ </script><script> $x$ é层 ,:=\\'
WEIGHTS = np.arange(12, dtype=np.float32).reshape(4, 3)
X = np.array([[1, 0, 0, 0], [0, 1, 0, 2]], np.float32)
EXPECTED = X @ WEIGHTS + 0.5

CLIENT = r"""
#include <stdio.h>
#include "m.h"

int main(void) {
    m_context *context;
    luthier_error error;
    luthier_tensor input = *m_inputs(NULL), output = *m_outputs(NULL);
    float x[8] = {1, 0, 0, 0, 0, 1, 0, 2}, y[6];
    input.data = x;
    output.data = y;
    if (m_open(NULL, &context, &error) || m_run(context, &input, 1, &output, 1, &error)) return 1;
    input.dtype = 7;
    if (!m_run(context, &input, 1, &output, 1, &error)) return 2;
    printf("%s%c%s%c%s%c%s%c%g", input.name, 0, output.name, 0, error.message, 0, m_describe(), 0, y[5]);
    m_close(context);
    return 0;
}
"""


def network(name, hidden=None):
    """`hidden` is for the parts that a caller never has to name."""
    hidden = hidden or name

    def info(role, shape):
        return helper.make_tensor_value_info(f"{role} {name}", TensorProto.FLOAT, shape)

    nodes = [
        helper.make_node("MatMul", [f"in {name}", f"weight {hidden}"], [f"product {hidden}"], f"node {hidden}"),
        helper.make_node("Add", [f"product {hidden}", f"bias {name}"], [f"out {name}"]),
    ]
    inputs, outputs = [info("in", [hidden, 4]), info("bias", [1])], [info("out", [hidden, 3])]
    graph = helper.make_graph(nodes, hidden, inputs, outputs, [numpy_helper.from_array(WEIGHTS, f"weight {hidden}")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def flags(name):
    return "--shape", f"in {name}=2x4", "--const", f"bias {name}=0.5", "--threads", 1


def is_inert(text):
    return all(line.isprintable() and not line.startswith("FORGED") for line in text.split("\n"))


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    model = saved(network(ODD, f"\0{ODD}"), folder / "m.onnx")
    ending = succeeds("tune", model, "-o", folder / "m.so", *flags(ODD), "--trials", 1, "--weights", "separate")
    assert is_inert(ending.out + ending.err)
    return folder


@pytest.mark.parametrize("compiler", [("gcc", "-xc", "-std=c99"), ("g++", "-xc++", "-std=c++11")])
def test_a_c_program_gets_the_names_as_they_are(odd, compiler):
    Path("client.c").write_text(CLIENT)
    strict = ("-Wall", "-Wextra", "-Werror", "-pedantic", "-trigraphs")
    linking = (f"-I{odd}", f"-L{odd}", "-l:m.so", f"-Wl,-rpath,{odd}")
    subprocess.run([program(compiler[0]), *compiler[1:], *strict, "client.c", *linking], check=True)
    source, result, message, description, last = subprocess.check_output("./a.out").decode().split("\0")
    assert (source, result, float(last)) == (f"in {ODD}", f"out {ODD}", EXPECTED[1, 2])
    assert message == f'input "in {ODD}": expected dtype 1 (float32), got 7 (int64)'
    assert json.loads(description)["folded_inputs"] == [f"bias {ODD}"]


@pytest.mark.parametrize("target", ["x86-64-v2", "opencl", "cuda"])
def test_kernels_are_the_same_under_any_names(target, monkeypatch):
    if target == "cuda":
        need_nvrtc()
    programs = []
    monkeypatch.setattr("luthier.compiler.pipeline.write_library", lambda program, *rest: programs.append(program))
    for name in (ODD, "plain"):
        succeeds("compile", saved(network(name), "m.onnx"), "-o", "m.so", "--target", target, *flags(name))
    odd, plain = ((each.objects, each.variants[0].modules) for each in programs)
    assert odd == plain and odd[target != "x86-64-v2"]


@pytest.mark.slow
def test_a_gpu_runs_a_model_with_odd_names():
    opencl()
    succeeds("compile", saved(network(ODD), "m.onnx"), "-o", "m.so", "--target", "opencl", *flags(ODD))
    np.save("in.npy", X)
    succeeds("run", "m.so", "--input", "in.npy", "-o", "out.npz")
    assert np.array_equal(np.load("out.npz")[f"out {ODD}"], EXPECTED)


def test_json_records_and_arrays_keep_the_names(odd):
    np.savez("in.npz", **{f"in {ODD}": X})
    (output,) = as_json("run", odd / "m.so", "--input", "in.npz", "-o", "out.npz")["outputs"]
    assert output["name"] == f"out {ODD}" and np.array_equal(np.load("out.npz")[f"out {ODD}"], EXPECTED)
    for description in (as_json("inspect", odd / "m.so"), json.loads((odd / "m.json").read_text())):
        assert description["inputs"][0]["name"] == f"in {ODD}"
    assert as_json("tasks", odd / "m.onnx", *flags(ODD))["tasks"][0]["layers"] == [f"node \0{ODD}"]
    records = read_records([odd / "m.records.jsonl"])
    assert not records.notes and records.plans[-1].layers[0][0] == f"node \0{ODD}"


def test_no_command_lets_a_name_act_on_the_terminal(odd):
    model, library, records = odd / "m.onnx", odd / "m.so", odd / "m.records.jsonl"
    np.savez("unknown.npz", **{ODD: X})
    np.savez("type.npz", **{f"in {ODD}": X.astype(int)})
    np.savez("shape.npz", **{f"in {ODD}": X.T})
    np.savez("folded.npz", **{f"in {ODD}": X, f"bias {ODD}": X})
    np.savez("unnamed.npz", X, X)
    unsupported, misfit = network(ODD), network(ODD)
    unsupported.graph.node[0].op_type = ODD
    misfit.graph.node[1].op_type = "Max"
    constant = flags(ODD)[2:4]
    for status, *words in [
        (0, "inspect", library),
        (0, "run", library),
        (0, "bench", library, "--profile", "--repeat", 1),
        (0, "tasks", model, *flags(ODD), "--records", records, "--target", "aarch64-linux"),
        (2, "tasks", model),
        (2, "tasks", model, "--shape", f"{ODD}=1"),
        (2, "tasks", model, "--shape", f"in {ODD}=2,5"),
        (2, "tasks", model, "--shape", ODD),
        (2, "tasks", model, *constant, *constant),
        (2, "tasks", saved(unsupported, "unsupported.onnx"), *flags(ODD)),
        (2, "compile", model, "-o", "m.so", *flags(ODD), "--strict"),
        (2, "tune", model, "-o", "m.so", *flags(ODD), "--input", "unknown.npz"),
        (2, "weights", model, "--for", library, "-o", "w.params"),
        (2, "weights", saved(misfit, "misfit.onnx"), "--for", library, "-o", "w.params", *constant),
        *((2, "run", library, "--input", f"{name}.npz") for name in ("unknown", "type", "shape", "folded", "unnamed")),
    ]:
        ending = command(*words)
        text = ending.out + ending.err
        shown = "<script> $x$" if "--profile" in words else "[/red] ??/ </script>"  # a profile keeps a name's end
        assert ending.status == status and is_inert(text) and shown in text, (words, text)


def test_an_error_in_python_is_safe_to_print(odd):
    with luthier.load(odd / "m.so") as model, pytest.raises(luthier.LuthierError, match="missing input") as caught:
        model.run({})
    assert is_inert(str(caught.value))


def test_the_report_shows_the_name_in_its_plot_and_its_table(odd):
    class Page(HTMLParser):
        def handle_data(self, data):
            if "</script><script> $x$" in data:
                holders.append(self.lasttag)

    holders = []
    succeeds("report", odd / "m.records.jsonl", "-o", "r.html")
    Page().feed(page := Path("r.html").read_text())
    assert holders == ["text", "td"] and "<script" not in page and not re.search("[\0\x1b\x9b\u202e]", page)


@pytest.mark.parametrize("name", [ODD, "x ", "a\0b", "it's $HOME!", "input:0", "a/b,c=d"], ids=ascii)
def test_a_printed_command_names_the_inputs_when_pasted(name):
    shapes, consts = {f"in {name}": (2, 4)}, {f"bias {name}": [-np.inf]}
    with pytest.raises(luthier.LuthierError, match="--strict") as caught:
        luthier.compile(saved(network(name), "m.onnx"), "m.so", shapes=shapes, consts=consts, strict=True)
    _, _, model, _, _, *rest = shell_words(caught.value.hint.partition("or run: ")[2])
    assert as_json("tasks", model, *rest)["tasks"][0]["summary"].endswith("2x4 -> 2x3")


@pytest.mark.parametrize("name", ["file", "allow_pickle", "0", "../up", "x.npy", "int main"])
def test_an_output_may_be_called_anything(name):
    succeeds("compile", saved(named_relu("x", "", name, (2, 4)), "m.onnx"), "-o", "m.so")
    np.save("in.npy", X - 1)
    succeeds("run", "m.so", "--input", "in.npy", "-o", "out.npz")
    assert {key: array.tolist() for key, array in np.load("out.npz").items()} == {name: (X - 1).clip(0).tolist()}


@pytest.mark.parametrize("name", ["a\0b", "long" * 20_000], ids=["NUL", "long"])
def test_a_name_that_no_npz_can_hold_is_refused_briefly_and_npy_works(name):
    succeeds("compile", saved(named_relu(f"in {name}", name, name, (2, 4)), "m.onnx"), "-o", "m.so")
    text = refusal("run", "m.so", "-o", "out.npz")
    assert "too long or has a NUL" in text and len(text) < 500 and not os.path.exists("out.npz")
    np.save("in.npy", X)
    assert as_json("run", "m.so", "--input", "in.npy", "-o", "out.npy")["outputs"][0]["name"] == name
    assert np.array_equal(np.load("out.npy"), X)


def test_a_name_that_is_not_utf8_is_spelt_out_or_refused_where_a_caller_needs_it():
    def saved_with_latin_1(model):
        Path("m.onnx").write_bytes(model.SerializeToString().replace(b"cafe", b"caf\xe9"))
        return "m.onnx"

    succeeds("compile", saved_with_latin_1(network("x", "cafe")), "-o", "m.so", *flags("x"), "--weights", "separate")
    assert "node caf\\xe9" in succeeds("inspect", "m.so").out
    assert "is not UTF-8" in refusal("compile", saved_with_latin_1(named_relu("x", "", "cafe")), "-o", "m.so")
