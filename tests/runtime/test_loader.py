import subprocess
import sys

import numpy as np
import pytest

from luthier.errors import UsageError
from luthier.runtime import Tensor, describe, load
from luthier.toolchain import link_objects
from tests.runtime.programs import PLATFORM, affine, kernels, write

W = np.arange(12, dtype=np.float32).reshape(3, 4)
GOOD = W[::-1] + 1


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("loader"), affine(W, "x", folded_inputs=("w",), notes={"source": "caf\xe9"}))


@pytest.fixture
def model(path):
    with load(path) as opened:
        yield opened


def test_description(path, model):
    description = describe(path)
    assert description == model.description
    assert description["inputs"] == [{"name": "x", "dtype": "float32", "shape": [3, 4]}]
    assert (description["format"], description["selected"], description["notes"]) == (1, "plain", {"source": "caf\xe9"})
    (plan,) = description["variants"][0]["plans"]
    assert plan["arena_size"] == 48
    assert plan["kernels"][1] == {
        "on_host": True,
        "name": "shift",
        "summary": "summary",
        "algorithm": "direct",
        "layouts": ["plain", "plain"],
        "flops": 12,
        "task": 0,
    }
    assert model.outputs == (Tensor("y", np.dtype(np.float32), (3, 4)),)


@pytest.mark.parametrize(
    "x",
    [
        GOOD,
        GOOD[::-1],
        np.asfortranarray(GOOD),
        np.broadcast_to(np.float32(2), (3, 4)),
        np.frombuffer(GOOD.tobytes(), np.float32).reshape(3, 4),
        np.frombuffer(b"\0" + GOOD.tobytes(), np.float32, offset=1).reshape(3, 4),
    ],
    ids=["dense", "reversed", "column-major", "broadcast", "read-only", "misaligned"],
)
def test_any_memory_layout_works(model, x):
    result = model.run({"x": x})["y"]
    model.run({"x": W})
    np.testing.assert_array_equal(result, x * 2 * W + W, strict=True)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": GOOD.astype(np.float64)}, "expected dtype float32, got float64"),
        ({"x": GOOD.astype(">f4")}, "expected dtype float32, got >f4"),
        ({"x": GOOD.T}, r"expected shape \[3, 4\], got \[4, 3\]"),
        ({"X": GOOD}, 'unknown input "X"; missing input "x"'),
        ({}, 'missing input "x"'),
        ({"x": GOOD, "w": W}, '"w" became a constant'),
        ({"x": [[1], [1, 2]]}, "not an array"),
        (GOOD, "expected a dict"),
    ],
)
def test_wrong_inputs(model, inputs, message):
    with pytest.raises(UsageError, match=message):
        model.run(inputs)


@pytest.mark.parametrize("threads", [0, -1, 2**32 + 1, 1.5, "2"])
def test_wrong_thread_counts(path, threads):
    with pytest.raises(UsageError, match="threads"):
        load(path, threads)


def test_profile_charges_each_kernel(tmp_path):
    weight = np.ones(100_000, np.float32)
    with load(write(tmp_path, affine(weight))) as model:
        assert [seconds > 0 for seconds in model.profile({"input.1": weight})] == [True, True]


def test_a_closed_model_refuses_and_leaves_the_others_working(path):
    first, second = load(path), load(path)
    first.close()
    first.close()
    np.testing.assert_array_equal(second.run({"x": GOOD})["y"], GOOD * 2 * W + W)
    second.close()
    with pytest.raises(UsageError, match="closed"):
        second.run({"x": GOOD})


def test_loading_after_a_rebuild_gives_the_new_code(tmp_path):
    models = []
    for value in range(4):
        path = write(tmp_path, affine([value]))
        models += [load(path), load(path)]
        models.pop().close()
    path.unlink()
    assert [model.run({"input.1": np.ones(1, np.float32)})["y"][0] for model in models] == [0, 3, 6, 9]


def test_files_that_are_not_libraries(path, tmp_path):
    whole = path.read_bytes()
    cases = [
        (b"", "empty"),
        (b"<html>", "not a Luthier library"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (link_objects(kernels(), PLATFORM), "built by something else"),
        (whole.replace(b"Luthier\0\1\0\0\0", b"Luthier\0\2\0\0\0"), "upgrade Luthier"),
        (whole[:18] + b"\xb7\0" + whole[20:], "built for this platform"),
        *((whole[:size], "truncated") for size in (10, 100, 5000, len(whole) // 2, len(whole) - 1)),
    ]
    for contents, message in cases:
        (tmp_path / "bad.so").write_bytes(contents)
        with pytest.raises(UsageError, match=message):
            load(tmp_path / "bad.so")
    with pytest.raises(UsageError, match="No such file"):
        describe(tmp_path / "missing.so")
    with pytest.raises(UsageError, match="not a file"):
        load(tmp_path)


def test_loading_imports_no_compiler(path):
    script = "import sys, luthier.runtime as r; m = r.load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True).stdout
    assert not {"llvmlite", "onnx", "xgboost", "luthier.toolchain"} & set(modules.split())


@pytest.mark.parametrize("size", [3, 5000])
def test_small_and_large_arrays_may_be_strided_and_each_result_is_new(tmp_path, size):
    numbers = np.arange(2 * size, dtype=np.float32)
    with load(write(tmp_path, affine(np.ones(size)))) as model:
        results = [model.run({"input.1": x})["y"] for x in (numbers[::2], numbers[size:])]
    assert [y.tolist() for y in results] == [(2 * x + 1).tolist() for x in (numbers[::2], numbers[size:])]
