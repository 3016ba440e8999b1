"""Merged decoders, whose switch chooses the plan."""

import numpy as np
import pytest
from onnx import numpy_helper

import luthier
from luthier.api.inputs import graph_inputs, model_inputs
from luthier.compiler.pipeline import read_model
from luthier.errors import UsageError
from luthier.ir.extents import Dim
from luthier.library.sizes import plan_for
from luthier.options.running import RunOptions
from tests.emulation import opencl
from tests.frontend.models import assert_same, run_reference
from tests.sizes.decoders import WIDTH, feeds, merged_decoder


def one_class(dims):
    return {name: f"{low}..{high}@{high}" for name, (low, high) in dims.items()}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    (model, dims), path = merged_decoder(has_bias=True), tmp_path_factory.mktemp("merged") / "merged.so"
    luthier.compile(model, path, dims=one_class(dims) | {"b": 2})
    with luthier.load(path) as library:
        yield model, library


@pytest.mark.parametrize("dummy", [0, 1, 40])
def test_both_sides_give_onnx_runtimes_outputs_whatever_the_dummy_caches(built, dummy):
    model, library = built
    for inputs, expected in feeds(model, run_reference, [3, 1, 2, 1], dummy):
        assert_same(library.run(inputs), expected)
        assert library.output_shapes(inputs) == {name: array.shape for name, array in expected.items()}


def test_weights_are_stored_once_and_plans_are_flat(built):
    description = built[1].description
    assert description["weight_bytes"] < 4 * 4 * WIDTH * WIDTH
    assert [plan["side"]["value"] for plan in description["variants"][0]["plans"]] == [True, True, False]
    assert not any(output.varying for output in built[1].outputs)


def test_output_shapes_hold_either_side_if_the_switch_has_no_value(built):
    shapes = {"tokens": (2, 2, WIDTH), "past": (2, 7, WIDTH), "audio": (2, 5, WIDTH), "cross": (2, 5, WIDTH)}
    either = built[1].output_shapes({**shapes, "flag": (1,)})
    assert (either["present"], either["present_cross"]) == ((2, 9, WIDTH), (2, 5, WIDTH))
    first = built[1].output_shapes({**shapes, "cross": (2, 0, WIDTH), "flag": (1,)})
    assert (first["present"], first["present_cross"]) == ((2, 2, WIDTH), (2, 5, WIDTH))


def test_a_dummy_cache_is_refused_where_it_is_read(built):
    inputs, _ = next(feeds(built[0], run_reference, [3]))
    with pytest.raises(UsageError, match=r'input "cross": axis 1 \(frames\) has the range 2..6, and is 0'):
        built[1].run({**inputs, "flag": np.array([True])})


@pytest.mark.parametrize("side", [None, 0, 1])
def test_seeded_inputs_reach_either_side(built, side):
    library = built[1]
    inputs = model_inputs(
        library, RunOptions(dims={"frames": 3} | ({} if side is None else {"flag": side})), library.run
    )
    assert plan_for(library.description["variants"][0], inputs)["side"]["value"] == (side != 0)
    assert library.run(inputs)["present_cross"].shape[1] == (3 if side == 0 else 1)


def test_tuning_gives_the_users_inputs_to_their_side():
    model, dims = merged_decoder()
    graphs = read_model(model, dims={name: Dim(low, high, (high,)) for name, (low, high) in dims.items()}).graphs
    inputs, _ = next(feeds(model, run_reference, [3], dummy=1))
    (seeded, *_, given), _ = graph_inputs(graphs, inputs)
    assert seeded["flag"].all()
    assert given["tokens"] is inputs["tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("fixed", [{"total": (1, 17)}, {"b": 2, "n": 1, "past": 1, "total": (1, 2)}])
def test_a_decoder_without_an_encoder(tmp_path, fixed):
    model, dims = merged_decoder(has_encoder=False)
    luthier.compile(model, tmp_path / "merged.so", dims=dims | fixed)
    with luthier.load(tmp_path / "merged.so") as library:
        for inputs, expected in feeds(model, run_reference, [1, 1] if "n" in fixed else [5, 1, 3]):
            assert_same(library.run(inputs), expected)


@pytest.fixture(scope="module", params=[5, pytest.param("2..6@5", marks=pytest.mark.slow)])
def with_state(request, tmp_path_factory):
    (model, _), path = merged_decoder(), tmp_path_factory.mktemp("merged") / "state.so"
    dims = {"b": 2, "n": "1..5@1,3", "past": (0, 8), "frames": request.param}
    luthier.compile(model, path, dims=dims, state=["past=present", "cross=present_cross"])
    with luthier.load(path) as library:
        yield model, library


def check_runs(library, runs):
    for inputs, expected in runs:
        fed = {tensor.name: inputs[tensor.name] for tensor in library.inputs}
        assert_same(library.run(fed), {tensor.name: expected[tensor.name] for tensor in library.outputs})


def test_a_false_switch_starts_afresh_and_later_runs_leave_the_encoders_cache(with_state):
    model, library = with_state
    for seed, lengths in enumerate([[3, 1, 1, 2], [1, 1, 5, 1], [5, 1]]):
        check_runs(library, feeds(model, run_reference, lengths, seed=seed))
    steps = [plan for plan in library.description["variants"][0]["plans"] if plan["side"]["value"]]
    assert all(state["in_place"] for plan in steps for state in plan["state"])
    assert not any(kernel["name"] in ("past", "cross") for plan in steps for kernel in plan["kernels"])


@pytest.mark.slow
def test_a_decoder_without_an_encoder_may_start_on_either_side(tmp_path):
    model, dims = merged_decoder(has_encoder=False)
    luthier.compile(model, tmp_path / "state.so", dims=dims | {"b": 2}, state="past=present")
    runs = list(feeds(model, run_reference, [4, 1, 3]))
    with luthier.load(tmp_path / "state.so") as library:
        check_runs(library, [({**runs[0][0], "flag": np.array([True])}, runs[0][1]), *runs[1:], *runs])


def test_refused_runs_leave_the_state(with_state):
    model, library = with_state
    runs = list(feeds(model, run_reference, [5, 2, 1]))
    library.reset()
    with pytest.raises(UsageError, match='state "cross" is empty: run first with input "flag" false'):
        check_runs(library, runs[1:])
    check_runs(library, runs[:2])
    with pytest.raises(UsageError, match="holds at most 8"):
        check_runs(library, runs[1:2])
    check_runs(library, runs[2:])


@pytest.mark.slow
def test_exact_shapes_take_dummy_caches_and_other_weights(tmp_path):
    (model, _), path = merged_decoder(), tmp_path / "exact.so"
    shapes = {"tokens": (2, 1, WIDTH), "past": (2, 1, WIDTH), "audio": (2, 5, WIDTH), "cross": (2, 5, WIDTH)}
    luthier.compile(model, path, shapes=shapes, weights="separate")
    for tensor in model.graph.initializer[:3]:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).T, tensor.name))
    luthier.weights(model, path, tmp_path / "other.weights")
    with luthier.load(path, weights=tmp_path / "other.weights") as library:
        for inputs, expected in feeds(model, run_reference, [1, 1]):
            assert_same(library.run(inputs), expected)


@pytest.mark.slow
@pytest.mark.parametrize("state", [[], ["past=present", "cross=present_cross"]])
def test_on_pocl(tmp_path, state):
    opencl()
    (model, _), dims = merged_decoder(), {"b": 2, "n": 2, "past": (0, 8), "frames": 5}
    luthier.compile(model, tmp_path / "gpu.so", dims=dims, state=state, targets=["opencl"])
    with luthier.load(tmp_path / "gpu.so") as library:
        assert "opencl" in library.variant
        for seed in range(2):
            check_runs(library, feeds(model, run_reference, [2, 2, 2], dummy=1, seed=seed))
