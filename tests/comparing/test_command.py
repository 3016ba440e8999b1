"""`luthier compare`: its verdicts and its refusals."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import luthier
from tests.api.models import ODD_NAME, named_relu, saved, small_net, two_inputs
from tests.cli.commands import as_json, command, refusal, succeeds
from tests.comparing.faults import blamed, compared, program_of, retrained, skipping_work, with_plans, written
from tests.emulation import emulator
from tests.frontend.models import Net, run_reference
from tests.graph.quantised_models import quantise, residual
from tests.state.harness import DIMS, decoder
from tests.state.small_decoders import merged_decoder

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my mödels")
    luthier.compile(saved(small_net().model, folder / "net.onnx"), folder / "net.so", weights="separate")
    return folder / "net.onnx", folder / "net.so"


def built(model, **keywords):
    return luthier.compile(model, Path("net.so"), **keywords).library


def test_it_gives_the_error_and_both_times(small):
    case = small_net()
    np.savez("in.npz", **case.inputs)
    result = as_json("compare", *small, "--input", "in.npz", "--time", 0.01, "--threads", 1)
    with luthier.load(small[1], 1) as library:
        (found,), (wanted,) = library.run(case.inputs).values(), run_reference(case.model, case.inputs).values()
    (output,) = result["outputs"]
    assert output["error"] == pytest.approx(np.abs(found - wanted).max() / np.abs(wanted).max(), abs=3e-7)
    assert (result["agrees"], result["precision"], result["threads"], result["first_difference"]) == (
        True,
        "f32",
        1,
        None,
    )
    assert result["speedup"] == pytest.approx(result["onnxruntime_ms"] / result["luthier_ms"])
    text = succeeds("compare", *small, "--time", 0.01).out
    assert "the answers agree" in text and "ONNX Runtime 1." in text and re.search(r"\d\.\d\dx", text)


def test_other_weights_are_named_until_they_are_written_again(small):
    new = saved(retrained(small_net().model, "MatMul3", change=lambda array: array * 1.01), "new.onnx")
    ending = command("compare", new, small[1], "--time", 0)
    assert ending.status == 1
    assert 'differs is node "MatMul3" (MatMul), by 9.9e-03' in ending.out and "not the model's in 1 node" in ending.out
    assert compared(new, small[1], "--tolerance", 0.02, status=0)["other_weights"] == ["MatMul3"]
    luthier.weights(new, small[1], "new.params")
    assert compared(new, small[1], "--weights", "new.params", status=0)["other_weights"] == []
    assert compared(small[0], small[1], "--weights", "new.params", status=1)["other_weights"] == ["MatMul3"]


def test_refusals(small, monkeypatch):
    model, library = small
    assert "was not built from" in refusal("compare", saved(two_inputs().model, "other.onnx"), library)
    assert "the model comes first" in refusal("compare", library, model)
    assert "cannot read absent.onnx" in refusal("compare", "absent.onnx", library)
    assert "0 or more" in refusal("compare", *small, "--tolerance", "nan")
    assert "not built to have as a constant" in refusal("compare", *small, "--const", "x0=1")
    larger = saved(small_net(declared=[2, 4, 6, 6]).model, "larger.onnx")
    assert "cannot run larger.onnx on these inputs" in refusal("compare", larger, library)
    newer = small_net().model
    newer.ir_version = 99
    assert "--upgrade onnxruntime" in refusal("compare", saved(newer, "newer.onnx"), library)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "install onnxruntime" in refusal("compare", *small)


def test_telemetry_is_off_before_onnx_runtime_is_imported():
    Path("onnxruntime.py").write_text("import os; print(os.environ['ORT_DISABLE_TELEMETRY'])")
    code = "from luthier.checking.comparing.reference import import_onnxruntime; import_onnxruntime()"
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "1\n"


def test_nan_integers_and_shapes():
    def model(shift, axis, keep):
        net = Net()
        x = net.input(5, 5)
        return net.case(
            net.Log(net.Sub(x, shift)), net.ArgMax(x, axis=axis, keepdims=0), net.ReduceMax(x, keepdims=keep)
        ).model

    library = built(model(0.5, 0, 0))
    logs = compared(model(0.5, 0, 0), library, status=0)["outputs"][0]
    assert "NaN or inf" in logs["remark"] and logs["error"] < 1e-6
    result = compared(model(0.2, 1, 1), library, status=1)
    logs, places, largest = result["outputs"]
    assert not any(output["agrees"] for output in result["outputs"])
    assert logs["error"] is None and "of 5 elements differ" in places["remark"] and "[1, 1]" in largest["remark"]


def test_random_outputs_are_left_out():
    net = Net()
    x = net.input(3, 4)
    noisy = net.Add(x, net.Mul(net.RandomNormalLike(x), net.input(1)))
    model = net.case(noisy, net.Relu(x)).model
    library = built(model)
    assert [output["agrees"] for output in compared(model, library, status=0)["outputs"]] == [None, True]
    np.savez("quiet.npz", x0=np.ones((3, 4), np.float32), x1=np.zeros(1, np.float32))
    assert compared(model, library, "--input", "quiet.npz", status=0)["outputs"][0]["agrees"]
    model = net.case(noisy).model
    assert "every output" in refusal("compare", saved(model, "noise.onnx"), built(model))


def test_constants_ranges_and_side_files():
    net = Net()
    net.Mul(net.Relu(net.MatMul(net.input(2, 40), net.normal(40, 40))), net.feed(2.0))
    model = net.case(declared={"x0": ["rows", 40]}).model
    Path("far").mkdir()
    library = built(model, dims={"rows": (1, 9)}, consts={"x1": 3})
    for name, each in (("far/net.onnx", model), ("far/new.onnx", retrained(model, "MatMul0"))):
        onnx.save(each, name, save_as_external_data=True, location=f"{Path(name).stem}.data")
    assert "--const x1=VALUE" in refusal("compare", "far/net.onnx", library)
    assert compared("far/net.onnx", library, "--const", "x1=3", "--dim", "rows=7", status=0)["shapes"] == {
        "x0": [7, 40]
    }
    np.savez("in.npz", x0=net.normal(5, 40), x1=np.float32(3))
    result = compared("far/new.onnx", library, "--input", "in.npz", status=1)
    assert blamed(result)[0] == "MatMul0" and result["first_difference"]["kernel"]
    assert blamed(compared("far/net.onnx", library, "--const", "x1=4", status=1))[0] == "Mul2"


def test_each_plan_is_compared_until_one_differs(tmp_path):
    net = Net()
    net.MatMul(net.MatMul(net.input(2, 40), net.normal(40, 40)), net.normal(40, 8))
    model = net.case(declared={"x0": ["rows", 40]}).model
    program = program_of(model, dims={"rows": "1..600@2,50,500"})
    result = compared(model, written(program, tmp_path), status=0)
    assert [run["shapes"]["x0"] for run in result["runs"]] == [[2, 40], [50, 40], [500, 40]]

    (variant,) = program.variants
    # In the first layer, since an output that is left unwritten may lie where a right one did.
    middle = skipping_work(program, lambda kernel: kernel is variant.plans[1].kernels[0]).variants[0].plans[1]
    faulty = with_plans(program, lambda plan: middle if plan is variant.plans[1] else plan)
    library = written(faulty, tmp_path)
    result = compared(model, library, status=1)
    assert [run["agrees"] for run in result["runs"]] == [True, False]
    assert (result["shapes"], blamed(result)) == ({"x0": [50, 40]}, ["MatMul0"])
    assert len(compared(model, library, "--dim", "rows=3", status=0)["runs"]) == 1

    listed = compared(model, built(model, shapes={"x0": [(3, 40), (9, 40)]}), status=0)
    assert [run["shapes"]["x0"] for run in listed["runs"]] == [[3, 40], [9, 40]]


def test_what_only_reaches_the_state_shows_in_a_second_run():
    net = Net()
    x, old = net.input(1, 8), net.input(1, 8)
    model = net.case(net.Add(x, old), net.Tanh(net.MatMul(x, net.normal(8, 8) / 4))).model
    library = built(model, state={"x1": "Tanh2_0"})
    assert compared(model, library, "--time", 0.01, status=0)["luthier_ms"] > 0
    result = compared(retrained(model, "MatMul1"), library, status=1)
    assert blamed(result) == ["MatMul1", "Tanh2"]


@slow
def test_caches_are_seeded():
    model = decoder()
    library = built(model, state="auto", dims=DIMS)
    lengths = [run["shapes"]["input_ids"][1] for run in compared(model, library, status=0)["runs"]]
    assert len(set(lengths)) > 1
    for past in (0, 7):
        compared(model, library, "--dim", f"past={past}", "--dim", "tokens=3", "--time", 0.01, status=0)
    last = [node.name for node in model.graph.node if node.op_type == "MatMul" and node.input[1].startswith("c")][-1]
    result = compared(retrained(model, last), library, "--dim", "past=5", status=1)
    assert blamed(result)[0] == last and result["first_difference"]["kernel"]


@slow
@pytest.mark.parametrize("side", [0, 1])
def test_a_merged_decoder(side):
    model, dims, state = merged_decoder()
    library, flags = built(model, state=state, dims=dims), ("--dim", f"x3={side}", "--dim", "t=3")
    compared(model, library, *flags, status=0)
    assert len(compared(model, library, status=0)["runs"]) >= 2
    weights = model.graph.initializer[0]
    weights.raw_data = weights.raw_data[4:] + weights.raw_data[:4]
    assert compared(model, library, *flags, status=1)["first_difference"]["operator"] == "MatMul"


@slow
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_quantised_models(form):
    model = onnx.load(quantise(residual(), Path("net.onnx"), form, weights="QUInt8" if form == "dynamic" else "QInt8"))
    library = built(model)
    result = compared(model, library, status=0)
    assert result["precision"] == "int8" and 0.05 <= result["tolerance"] < 0.2
    weights = next(x for x in model.graph.initializer if list(x.dims) == [16, 24, 1, 1])
    weights.raw_data = weights.raw_data[::-1]
    result = compared(model, library, status=1)
    (stale,) = result["other_weights"]
    assert blamed(result)[0] == stale and "Conv" in stale and result["first_difference"]["kernel"]


@slow
def test_another_device_gives_errors_and_weights_but_no_times():
    emulator("max")
    model, flags = small_net().model, ("--device", "qemu", "--time", 1)
    library = built(model, targets=["aarch64-linux"])
    assert compared(model, library, *flags, status=0)["luthier_ms"] is None
    layer = compared(retrained(model, "Conv0"), library, *flags, status=1)["first_difference"]
    assert (layer["name"], layer["operator"], layer["kernel"]) == ("Conv0", "Conv", None)


def test_odd_names_cannot_reach_the_terminal():
    model = named_relu("x", ODD_NAME, ODD_NAME + "y")
    library, model.graph.node[0].op_type = built(model), "Neg"
    ending = command("compare", saved(model, "odd.onnx"), library, "--time", 0)
    assert ending.status == 1 and "(Neg)" in ending.out and "\x1b" not in ending.out
