"""A model keeps one set of C arguments, and reshapes them from run to run."""

import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper

import luthier
from luthier.errors import UsageError

MOST = 40_000


def build(folder, dtype):
    x, y = (helper.make_tensor_value_info(name, dtype, ["n"]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "negate", [x], [y])
    (folder / "m.onnx").write_bytes(helper.make_model(graph).SerializeToString())
    luthier.compile(folder / "m.onnx", folder / "m.so", dims={"n": (1, MOST)})
    return folder / "m.so"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return build(tmp_path_factory.mktemp("calls"), TensorProto.FLOAT)


def test_results_outlast_runs_of_other_sizes_questions_and_refusals(path):
    random, kept = np.random.default_rng(0), []
    with luthier.load(path) as model:
        for size in random.choice([1, 7, 4096, 4097, 20_000, MOST], 60):
            x = random.standard_normal(size, np.float32)
            kept.append((x, model.run({"x": x})["y"]))
            assert model.output_shapes({"x": (3,)}) == {"y": (3,)}
            for wrong in [(MOST + 1,), (1,) * 9][: random.integers(3)] * 2:
                with pytest.raises(UsageError):
                    model.run({"x": np.zeros(wrong, np.float32)})
    for x, y in kept:
        np.testing.assert_array_equal(y, -x, strict=True)
        assert y.flags.writeable
        assert y.size < 20_000 or y.ctypes.data % 64 == 0


def test_a_run_at_the_last_shapes_keeps_every_check(path):
    x = np.arange(8, dtype=np.float32)
    with luthier.load(path) as model:
        first = model.run({"x": x[:4]})["y"]
        for given in (x[4:], x[::-2], np.broadcast_to(x[3], 4), x[:3], x[1:5]):
            np.testing.assert_array_equal(model.run({"x": given})["y"], -given, strict=True)
        np.testing.assert_array_equal(first, -x[:4])
        for wrong, message in [
            ({"x": x[:4].view(np.int32)}, "expected dtype"),
            ({"x": x[:4].astype(">f4")}, "expected dtype"),
            ({"x": x[:4].reshape(2, 2)}, '"x"'),
            ({"z": x[:4]}, "unknown input"),
            ({"x": x[:4], "z": x[:4]}, "unknown input"),
            ([x[:4]], "expected a dict"),
        ]:
            model.run({"x": x[:4]})
            with pytest.raises(UsageError, match=message):
                model.run(wrong)
    for _ in range(2):
        with pytest.raises(UsageError, match="closed"):
            model.run({"x": x[:4]})


def test_only_a_library_with_bfloat16_tensors_imports_ml_dtypes(path, tmp_path):
    program = "import sys, luthier\nfor path in sys.argv[1:]:\n"
    program += "    print(luthier.load(path).inputs[0].dtype, 'ml_dtypes' in sys.modules)"
    command = [sys.executable, "-c", program, path, build(tmp_path, TensorProto.BFLOAT16)]
    assert subprocess.check_output(command, text=True).splitlines() == ["float32 False", "bfloat16 True"]
