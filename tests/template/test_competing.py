"""Templates in the search, in the records and in the library."""

import json
import logging
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import luthier
from luthier import te, template
from luthier.schedules.catalogue import SPACES
from tests.emulation import opencl
from tests.template import nests

RANDOM = np.random.default_rng(0)
W = RANDOM.standard_normal((20, 33), np.float32)
MINE = "template:mine"


def model(shape=(9, 20), operator="MatMul", weights=W, **attributes):
    nodes = [helper.make_node(operator, ["x", "w"], ["p"], **attributes), helper.make_node("Relu", ["p"], ["y"])]
    source = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    result = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "net", [source], [result], [numpy_helper.from_array(weights, "w")])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.example", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def trials_in(path):
    return [each for each in map(json.loads, path.read_text().splitlines()) if each["kind"] == "trial"]


def rigged(path, space=MINE):
    """The same trials, as if all that a template completed had been far the fastest."""
    trials = trials_in(path)
    for each in (*trials, *(trial["incumbent"] for trial in trials if trial.get("incumbent"))):
        if each.get("samples"):
            each["samples"] = [1e-9 if each["space"] == space else 1e-3] * 5
    (copy := path.with_suffix(".rigged")).write_text("".join(json.dumps(each) + "\n" for each in trials))
    return copy


def algorithms(library):
    (variant,) = luthier.load(library).description["variants"]
    return {kernel["algorithm"] for plan in variant["plans"] for kernel in plan["kernels"]}


def check(library, rows=9, scale=1):
    x = RANDOM.standard_normal((rows, 20), np.float32)
    np.testing.assert_allclose(luthier.load(library).run({"x": x})["y"], np.maximum(x @ W * scale, 0), atol=1e-4)


def closure(offset=0):
    """No builder's process could import this."""

    def rows(nest, a, b):
        width, flaw = nest.knob("width", [4, 8]), nest.knob("flaw", ["none", "wrong", "outside", "declined"])
        if flaw == "declined":
            nest.decline()
        for (i,) in nest.parallel(a.shape[0]):
            for first, count in nest.tiles(b.shape[1], width):
                total = nest.variable(offset, like=(j := nest.vector(first, count)))
                for k in nest.loop(a.shape[1] - (flaw == "wrong")):
                    total += a[i, k + int(flaw == "outside")] * b[k, j]
                nest.output[i, j] = total

    return rows


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    template.register("mine", "MatMul")(closure())
    try:
        result = luthier.tune(model(), folder / "net.so", trials=14, time="1h", threads=1)
    finally:
        del SPACES[MINE]
    return result


def test_a_template_gets_its_share_and_each_candidate_is_checked(tuned):
    trials = [each for each in trials_in(tuned.records) if not each.get("retimed")]
    outcomes = Counter((each["choices"]["flaw"], each.get("failure")) for each in trials if each["space"] == MINE)
    assert outcomes == {("none", None): 2, ("wrong", "wrong_result"): 2, ("outside", "invalid"): 2}
    assert sum(each["space"] == "matmul" for each in trials) == 8
    check(tuned.library)


def test_failures_are_noted_once_with_the_line(tuned):
    outside, wrong = sorted((note for note in tuned.notes if "template" in note), key=lambda note: "wrong_" in note)
    line = closure().__code__.co_firstlineno + 8
    assert f'test_competing.py, line {line}: it reads axis 1 of "input 0", which has 20 elements, at 20' in outside
    assert '"flaw": "wrong"' in wrong and "wrong_result" in wrong


def test_compile_rebuilds_a_winner_from_the_records(tuned, tmp_path):
    template.register("mine", "MatMul")(closure())
    result = luthier.compile(model(), tmp_path / "net.so", records=[rigged(tuned.records)], threads=1)
    assert algorithms(result.library) == {MINE} and not result.notes
    check(result.library)


@pytest.mark.parametrize(
    ("function", "version", "words"),
    [(None, 1, '"mine" is not registered'), (closure(), 2, "is for version 1"), (closure(1), 1, '"mine" has changed')],
)
def test_records_of_other_code_are_passed_over(tuned, tmp_path, function, version, words):
    if function:
        template.register("mine", "MatMul", version=version)(function)
    result = luthier.compile(model(), tmp_path / "net.so", records=[rigged(tuned.records)], threads=1)
    assert algorithms(result.library) == {"matmul"} and result.tasks["tuned"] == 1
    assert any(words in note for note in result.notes)
    check(result.library)


@pytest.mark.parametrize(("rows", "threads", "has_records"), [(9, 1, False), (10, 1, True), (9, 2, True)])
def test_a_template_is_never_a_default_and_never_lent(tuned, tmp_path, rows, threads, has_records):
    template.register("mine", "MatMul")(closure())
    records = [rigged(tuned.records)] if has_records else None
    result = luthier.compile(model((rows, 20)), tmp_path / "net.so", records=records, threads=threads)
    assert algorithms(result.library) == {"matmul"}


@pytest.mark.slow
def test_the_command_builds_without_the_template(tuned, tmp_path):
    onnx.save(model(), tmp_path / "net.onnx")
    command = ["compile", "net.onnx", "-o", "net.so", "--threads", "1", "--records", str(rigged(tuned.records))]
    done = subprocess.run([sys.executable, "-m", "luthier", *command], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "is not registered" in " ".join((done.stdout + done.stderr).split())
    check(tmp_path / "net.so")


@pytest.mark.slow
@pytest.mark.parametrize("tuner", ["gridsearch", "descent"])
def test_a_registered_operator_step_by_step(tmp_path, tuner):
    @te.register("Scaled", domain="com.example")
    def scaled(x, w, *, scale):
        k = te.reduce_axis(x.shape[1])
        return te.compute((x.shape[0], w.shape[1]), lambda i, j: te.sum(w[k, j] * x[i, k], axis=k) * scale)

    @template.register("mine", "Scaled", domain="com.example")
    def rows(nest, x, w):
        width = nest.knob("width", [2, 4, 8])
        for (i,) in nest.parallel(x.shape[0]):
            for first, count in nest.tiles(w.shape[1], width):
                total = nest.variable(like=(j := nest.vector(first, count)))
                for k in nest.loop(x.shape[1]):
                    total += x[i, k] * w[k, j]
                nest.output[i, j] = total * nest.attributes["scale"]

    source, records = model(operator="Scaled", domain="com.example", scale=0.5), tmp_path / "records.jsonl"
    luthier.tune_tasks(luthier.extract_tasks(source), records=records, trials=8, tuner=tuner)
    measured = {(each["space"], each["choices"].get("width")) for each in trials_in(records) if each.get("samples")}
    assert measured == {("automatic", None), (MINE, 2), (MINE, 4), (MINE, 8)}
    luthier.compile(source, tmp_path / "net.so", records=[rigged(records)])
    assert algorithms(tmp_path / "net.so") == {MINE}
    check(tmp_path / "net.so", scale=0.5)


@pytest.mark.slow
def test_a_formula_with_a_template_that_works_and_one_that_raises(tmp_path, caplog):
    a, b, k = te.placeholder((9, 20)), te.constant(W), te.reduce_axis(20)
    c, records = te.compute((9, 33), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k)), tmp_path / "records.jsonl"
    template.register("mine", c, inputs=[a, b])(nests.panels)
    template.register("raises", c, inputs=[a, b])(lambda nest, a, b: nest.knob("size", range(100)) / 0)
    template.register("declines", c, inputs=[a, b])(lambda nest, a, b: nest.decline())
    with caplog.at_level(logging.WARNING):
        te.tune([a], c, trials=40, time="1h", records=records)
    counts = Counter(each["space"] for each in trials_in(records) if not each.get("retimed"))
    assert counts[MINE] == 8 and 8 <= counts["template:raises"] <= 12 and "template:declines" not in counts
    assert caplog.text.count("ZeroDivisionError") == 1
    x = RANDOM.standard_normal((9, 20), np.float32)
    np.testing.assert_allclose(te.build([a], c, records=rigged(records))(x), x @ W, atol=1e-4)


@pytest.mark.slow
def test_tuning_goes_on_from_a_template_that_leads_in_layouts_of_its_own(tmp_path):
    import onnxruntime

    template.register("mine", "Conv")(nests.convolution)
    source = model((1, 32, 6, 7), "Conv", RANDOM.standard_normal((32, 32, 3, 3), np.float32), pads=[1] * 4)
    first = luthier.tune(source, tmp_path / "net.so", trials=8, time="1h")
    assert sum(each["space"] == MINE and not each.get("retimed") for each in trials_in(first.records)) == 2
    records = rigged(first.records)
    luthier.compile(source, tmp_path / "rigged.so", records=[records])
    assert MINE in algorithms(tmp_path / "rigged.so")
    assert luthier.tune(source, tmp_path / "net.so", trials=4, time="1h", records=[records]).trials == 4
    inputs = {"x": RANDOM.standard_normal((1, 32, 6, 7), np.float32)}
    (expected,) = onnxruntime.InferenceSession(source.SerializeToString()).run(None, inputs)
    for name in ("rigged.so", "net.so"):
        np.testing.assert_allclose(luthier.load(tmp_path / name).run(inputs)["y"], expected, atol=2e-3)


@pytest.mark.slow
def test_a_template_on_a_gpu(tmp_path):
    opencl()
    template.register("mine", "MatMul")(nests.through_local_memory)
    result = luthier.tune(model(), tmp_path / "net.so", targets=["opencl"], trials=4, time="1h")
    assert any(each["space"] == MINE and each.get("samples") for each in trials_in(result.records))
    luthier.compile(model(), tmp_path / "net.so", targets=["opencl"], records=[rigged(result.records)])
    assert algorithms(tmp_path / "net.so") == {MINE}
    check(tmp_path / "net.so")


@pytest.mark.slow
def test_a_quantised_product(tmp_path):
    template.register("mine", "MatMul")(nests.bytes_by_fours)
    weights, x = RANDOM.integers(-128, 128, (24, 20), np.int8), RANDOM.integers(0, 256, (5, 24), np.uint8)
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "w", "zero"], ["y"])],
        "net",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.INT32, None)],
        [numpy_helper.from_array(weights, "w"), numpy_helper.from_array(np.array(3, np.uint8), "zero")],
    )
    source = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    result = luthier.tune(source, tmp_path / "net.so", trials=2, time="1h")
    luthier.compile(source, tmp_path / "net.so", records=[rigged(result.records)])
    assert algorithms(tmp_path / "net.so") == {MINE}
    np.testing.assert_array_equal(luthier.load(tmp_path / "net.so").run({"x": x})["y"], (x.astype(int) - 3) @ weights)
