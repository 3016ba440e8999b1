"""Variants for byte products and 16-bit floats: who gets which, and that they tune, rebuild and run."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import luthier
from luthier.api.building import partition_for
from luthier.compiler.select.narrow import extend_targets, multiplies_bytes
from luthier.errors import UsageError
from luthier.options.building import BuildOptions
from luthier.options.tuning import DeviceOptions, TuneOptions
from luthier.target import host_features, level_name, parse_targets

SHAPE = (1, 16, 10, 10)
IMAGE = np.random.default_rng(1).uniform(-1, 1, SHAPE).astype(np.float32)


def needs(*features):
    return pytest.mark.skipif(not host_features().issuperset(features), reason=f"this CPU lacks {features}")


def network(quantised, seed=0, last="Conv"):
    """Two convolutions, with a skip connection around the second."""
    random, nodes, stored = np.random.default_rng(seed), [], {}

    def node(operator, *inputs, **attributes):
        name = f"{operator}{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(value):
        stored[name := f"constant{len(stored)}"] = value
        return name

    def rounded(value):
        if not quantised:
            return value
        scaling = constant(np.float32(0.02)), constant(np.uint8(120))
        return node("DequantizeLinear", node("QuantizeLinear", value, *scaling), *scaling)

    def weights(size, depth=16):
        whole, scale = random.integers(-127, 128, (16, depth, size, size), np.int8), np.float32(0.003 / size)
        if not quantised:
            return constant(whole * scale)
        return node("DequantizeLinear", constant(whole), constant(scale), constant(np.int8(0)))

    first = rounded(node("Relu", node("Conv", rounded("x"), weights(3), pads=[1] * 4)))
    groups = 1 if last == "Conv" else 16
    result = rounded(node("Add", rounded(node(last, first, weights(1, 16 // groups), group=groups)), first))
    graph = helper.make_graph(
        nodes,
        "network",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, SHAPE)],
        [helper.make_tensor_value_info(result, onnx.TensorProto.FLOAT, SHAPE)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in stored.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)


def expected(model):
    return ReferenceEvaluator(model).run(None, {"x": IMAGE})[0]


def output(library, **options):
    with luthier.load(library, threads=1, **options) as model:
        return next(iter(model.run({"x": IMAGE}).values()))


def variants(texts, quantised, precision="f32"):
    targets = parse_targets(texts, 1)
    return extend_targets(partition_for(BuildOptions(network(quantised)), targets[0].platform), targets, precision)


@pytest.mark.parametrize(
    ("texts", "quantised", "precision", "names"),
    [
        (["x86-64"], False, "f32", "x86-64-v4 x86-64-v3 x86-64-v2"),
        (["x86-64"], True, "f32", "x86-64-v4-vnni x86-64-v4 x86-64-v3-vnni x86-64-v3 x86-64-v2"),
        (["x86-64"], False, "bf16", "x86-64-v4-bf16 x86-64-v4 x86-64-v3 x86-64-v2"),
        (["x86-64-v4"], True, "bf16", "x86-64-v4-vnni-bf16 x86-64-v4-vnni x86-64-v4"),
        (["llvm -mcpu=cascadelake -mattr=-avx512vnni"], True, "f32", "x86-64-v4"),
        (["x86-64-windows -mattr=-avx512f,-avxvnni"], True, "f32", "x86-64-v3 x86-64-v2"),
        (["aarch64-android"], True, "f32", "aarch64-android-dotprod-i8mm aarch64-android-dotprod aarch64-android"),
        (["aarch64-linux -mattr=-i8mm"], True, "f32", "aarch64-linux-dotprod aarch64-linux"),
        (["aarch64-linux -mattr=-dotprod"], True, "f32", "aarch64-linux"),
        (["aarch64-linux -mcpu=cortex-a76"], True, "f32", "aarch64-linux-dotprod aarch64-linux"),
        (["aarch64-linux -mcpu=cortex-a76 -mattr=+bf16"], False, "bf16", "aarch64-linux-bf16 aarch64-linux"),
        (["aarch64-linux -mcpu=neoverse-v2"], False, "bf16", "aarch64-linux-bf16 aarch64-linux"),
        (
            ["aarch64-linux"],
            True,
            "f16",
            "aarch64-linux-dotprod-f16-i8mm aarch64-linux-dotprod-f16 aarch64-linux-dotprod aarch64-linux",
        ),
        (["aarch64-linux"], False, "f16", "aarch64-linux-f16 aarch64-linux"),
        (["armv7-linux"], True, "f32", "armv7-linux"),
        (["opencl -device=adreno", "x86-64-v3"], False, "f16", "opencl-adreno-f16 opencl-adreno x86-64-v3"),
        (["cuda"], False, "f16", "cuda-sm52-f16 cuda-sm52"),
    ],
)
def test_named_targets_keep_their_plain_variant_behind(texts, quantised, precision, names):
    found = variants(texts, quantised, precision)
    assert [each.name for each in found] == names.split()
    assert [level_name(each.platform, each.tags) for each in found] == names.split()


@needs("avx512vnni", "avx512bf16")
def test_a_detected_machine_gets_only_its_best():
    assert [each.name for each in variants([], True)] == ["x86-64-v4-vnni"]
    assert [each.name for each in variants(["llvm"], False, "bf16")] == ["x86-64-v4-bf16"]


@pytest.mark.parametrize(
    ("target", "precision", "words"),
    [
        ("x86-64-v3", "bf16", "needs x86-64-v4 with AVX-512 BF16"),
        ("aarch64-linux -mcpu=cortex-a76", "bf16", "or AArch64 with BF16"),
        ("x86-64-v4", "f16", "needs AArch64 from ARMv8.2"),
        ("x86-64-v4", "int8", "--precision is 'int8'"),
    ],
)
def test_a_precision_that_no_target_has_is_refused(tmp_path, target, precision, words):
    with pytest.raises(UsageError, match=words):
        luthier.compile(network(False), tmp_path / "m.so", targets=[target], precision=precision)


@needs("avx2")
def test_a_precision_that_the_device_lacks_is_refused(tmp_path):
    with pytest.raises(UsageError, match="cannot be used on device 'local:isa=v3'"):
        luthier.tune(network(False), tmp_path / "m.so", targets=["x86-64"], devices=["local:isa=v3"], precision="bf16")


def test_the_command_that_resumes_keeps_the_precision():
    assert "--precision bf16" in BuildOptions(Path("m.onnx"), precision="bf16").tune_command()
    assert "--precision" not in BuildOptions(Path("m.onnx")).tune_command()


@needs("avxvnni")
def test_open_picks_the_dot_product_and_both_variants_agree(tmp_path):
    model = network(True)
    library = luthier.compile(model, tmp_path / "m.so", targets=["x86-64-v3"], threads=1).library
    with luthier.load(library) as opened:
        assert opened.variant == "x86-64-v3-vnni"
    for name in ("x86-64-v3-vnni", "x86-64-v3"):
        np.testing.assert_allclose(output(library, variant=name), expected(model), atol=0.041)


@pytest.mark.slow
def test_new_weights_are_read_with_the_signedness_of_the_library(tmp_path):
    options = {"targets": ["aarch64-linux -mattr=-dotprod"], "weights": "separate"}
    luthier.compile(network(True), tmp_path / "m.so", **options)
    luthier.weights(network(True), tmp_path / "m.so", tmp_path / "new.params")
    assert (tmp_path / "new.params").read_bytes() == (tmp_path / "m.params").read_bytes()


def test_the_build_names_a_quantised_product_that_runs_in_float(tmp_path):
    notes = luthier.compile(network(True, last="ConvTranspose"), tmp_path / "m.so", threads=1).notes
    assert any(note.startswith("1 quantised product runs in float") and "ConvTranspose" in note for note in notes)


@pytest.mark.parametrize("platform", ["x86-64-linux", "aarch64-linux"])
def test_seeded_bytes_span_their_range_and_results_do_not_saturate(platform):
    from luthier.ir.evaluate import evaluate
    from luthier.tuning.measure.checking import seeded_inputs, tolerance

    tasks = [task for task in partition_for(BuildOptions(network(True)), platform).tasks if multiplies_bytes(task)]
    random, checked = np.random.default_rng(0), 0
    for task in tasks:
        arrays = {}
        for tensor, seeded in zip(task.tensors, seeded_inputs(task), strict=False):
            values = random.uniform(seeded.low, seeded.high, tensor.shape)
            arrays[tensor] = (values if tensor.dtype.is_float else np.floor(values)).astype(tensor.dtype.name)
        assert np.ptp(arrays[task.tensors[0]].astype(int)) > 250
        if task.output.dtype.bytes == 1:
            result, checked = evaluate(task.output, arrays), checked + 1
            assert np.isin(result, task.output.dtype.limits).mean() < 0.02 and len(np.unique(result)) > 40
            assert tolerance(task) == 1
    assert checked


@needs("avx512bf16")
def test_the_variant_that_the_device_picks_gets_most_of_the_budget(tmp_path):
    from luthier.api.tuning import Tuning
    from luthier.tuning.budget import claims_of

    def claims(precision):
        with Tuning(
            BuildOptions(network(False), tmp_path / "m.so", ["x86-64"], precision=precision),
            TuneOptions(),
            DeviceOptions(),
        ) as tuning:
            return claims_of(tuning.stations[0])

    assert claims("f32") == [40, 40, 40]
    assert claims("bf16") == pytest.approx([90, 10, 10, 10])


@pytest.mark.slow
@needs("avx512vnni")
def test_a_quantised_model_tunes_and_compiles_to_the_same_bytes(tmp_path):
    model, library = network(True), tmp_path / "m.so"
    tuned = luthier.tune(model, library, trials=16, threads=1)
    assert (tuned.variants, tuned.failures, tuned.float32_difference) == (("x86-64-v4-vnni",), {}, None)
    np.testing.assert_allclose(output(library), expected(model), atol=0.041)
    before = library.read_bytes()
    luthier.compile(model, library, threads=1)
    assert library.read_bytes() == before


@pytest.mark.slow
@needs("avx512bf16")
def test_bfloat16_reports_its_difference_and_never_leaks_through_records(tmp_path):
    model, library = network(False), tmp_path / "m.so"
    tuned = luthier.tune(model, library, trials=16, threads=1, precision="bf16", input={"x": IMAGE})
    assert (tuned.variants, tuned.failures) == (("x86-64-v4-bf16",), {})
    exact = expected(model)
    assert tuned.float32_difference == pytest.approx(abs(output(library) - exact).max() / abs(exact).max(), abs=1e-5)
    before = library.read_bytes()
    luthier.compile(model, library, threads=1, precision="bf16")
    assert library.read_bytes() == before
    assert luthier.compile(model, library, threads=1).variants == ("x86-64-v4",)
    np.testing.assert_allclose(output(library), exact, atol=1e-4)


@pytest.mark.slow
@needs("avx512vnni", "avxvnni")
def test_a_fleet_has_plans_with_the_extensions_of_its_devices(tmp_path):
    model, library = network(True), tmp_path / "m.so"
    tuned = luthier.tune(model, library, trials=8, threads=1, devices=["local", "local:isa=v3-vnni"])
    assert [each["target"] for each in tuned.fleet["devices"]] == ["x86-64-v4-vnni", "x86-64-v3-vnni"]
    assert tuned.variants[-2:] == ("x86-64-v3", "x86-64-v2")
    assert "avxvnni" in json.loads(tuned.records.read_text().splitlines()[-1])["target"]["features"]
    before = library.read_bytes()
    luthier.compile(model, library, threads=1)
    assert library.read_bytes() == before


def test_narrow_kernels_are_held_against_their_own_peak():
    from types import SimpleNamespace

    from luthier.cli.reporting.profile import kernel_profile
    from luthier.tuning.search.scheduler import Roofline

    def shares(quantised, algorithm, features):
        """Of a kernel that runs exactly at the peak of float32."""
        task = max(partition_for(BuildOptions(network(quantised))).tasks, key=lambda each: each.flops)
        best = SimpleNamespace(score=SimpleNamespace(seconds=1.0))
        history = SimpleNamespace(task=task, spaces=(), best=lambda: best)
        roofline = Roofline.of((task.flops, 1.0), False, [history], frozenset(features))
        profiled = kernel_profile({"algorithm": algorithm, "flops": task.flops}, 1.0, 1.0, task.flops, set(features))
        return {roofline.share(history), profiled["share_of_peak"]}

    assert shares(False, "direct", []) == {1}
    assert shares(False, "direct bf16", ["avx512bf16"]) == shares(True, "direct int8", []) == {0.5}
    assert shares(True, "direct int8", ["avx512vnni"]) == shares(False, "direct bf16 bfmmla", ["bf16"]) == {0.25}
    assert shares(True, "direct int8 smmla", ["dotprod", "i8mm"]) == {0.125}


@pytest.mark.slow
@needs("avx512vnni")
def test_tasks_that_are_tuned_step_by_step_serve_the_extended_variant(tmp_path):
    model, records = network(True), tmp_path / "records.jsonl"
    result = luthier.tune_tasks(luthier.extract_tasks(model, threads=1), records=records, trials=12)
    assert not result.failures
    assert luthier.compile(model, tmp_path / "m.so", threads=1, records=records).tasks["tuned"] >= 2


@pytest.mark.slow
@needs("avx512bf16")
def test_a_fleet_that_was_tuned_in_bfloat16_gives_none_without_the_flag(tmp_path):
    model, library = network(False), tmp_path / "m.so"
    tuned = luthier.tune(model, library, trials=4, threads=1, devices=["local", "local:isa=v3"], precision="bf16")
    assert tuned.variants[0].startswith("x86-64-v4-bf16@")
    assert luthier.compile(model, library, threads=1).variants == ("x86-64-v4",)
    np.testing.assert_allclose(output(library), expected(model), atol=1e-4)
