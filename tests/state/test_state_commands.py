"""State as users type it, and as the commands treat it."""

import re

import numpy as np
import onnx
import pytest

import luthier
from luthier.errors import ModelError
from luthier.frontend import parse_model, with_state
from tests.cli.commands import as_json, refusal, shell_words, succeeds
from tests.sizes.harness import RangedNet
from tests.state.harness import (
    DIMS,
    KEYS,
    ByHand,
    check_runs,
    conversation,
    decoder,
    empty_caches,
    placements,
    renamed,
)

MODEL = decoder(head_size="head")
FLAGS = ("--state", "auto", "--dim", "batch=1", "--dim", "tokens=1..6", "--dim", "past=4..12", "--threads", 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    onnx.save(MODEL, folder / "decoder.onnx")
    shown = succeeds("compile", folder / "decoder.onnx", "-o", folder / "a.so", *FLAGS, "--weights", "separate").out
    assert f"state: {KEYS}=present.0.key\n" in shown
    return folder


def check_library(path, model=MODEL, **options):
    with luthier.load(path, **options) as library:
        check_runs(library, ByHand(model, library.state, empty_caches), conversation([3, 1, 6, 1, 1]))


def named(inputs, outputs):
    net = RangedNet()
    sources = [net.input(2) for _ in inputs]
    results = [net.Neg(sources[0]) for _ in outputs]
    return renamed(net.model(*results), dict(zip(sources + results, [*inputs, *outputs], strict=True)))


def pairs_of(model, *texts):
    return with_state(parse_model(model), texts, ()).state


@pytest.mark.parametrize(
    "pair",
    [
        "past_key_values.3.decoder.key=present.3.decoder.key",
        "past_key_values.3.key=present_key_values.3.key",
        *("past_key_0=present_key_0", "past_7=present_7", "key_cache_2=output_key_cache_2", "state=stateN"),
        *("h=hn", "c0=cn", "x_in=x_out", "in_k_cache=out_k_cache", "cached_key_1=new_cached_key_1", "cache=cache_next"),
    ],
)
def test_auto_pairs_the_usual_names_and_not_the_data(pair):
    source, result = pair.split("=")
    model = named(["audio_in", "input_ids", source], ["audio_out", "output_ids", result])
    assert pairs_of(model, "auto") == {source: result}


def test_names_may_hold_the_separators():
    model = named(["x", "a=b:0", "a"], ["y", "c:0=d", "b:0=c:0=d"])
    assert pairs_of(model, "x=c:0=d") == {"x": "c:0=d"}
    for pairs in ({"a=b:0": "c:0=d"}, {"a": "b:0=c:0=d"}):
        ((graph, _),) = placements(model, pairs)
        assert {state.input: state.output for state in graph.states} == pairs


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["auto"], "finds no input"),
        (["a"], "cannot read"),
        (["z=c"], '"z", which is no input'),
        (["a=z"], '"z", which is no output'),
        (["c=a"], "write it as --state a=c"),
        (["a=c", "a=d"], 'input "a" twice'),
        (["a=c", "b=c"], 'output "c" twice'),
    ],
)
def test_wrong_names_are_refused(texts, cause):
    with pytest.raises(ModelError, match=cause):
        pairs_of(named("ab", "cd"), *texts)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda net, x: net.Cast(x, to=7), "it is int64, and the input is float32"),
        (lambda net, x: net.Unsqueeze(x, [0]), "same number of axes"),
        (lambda net, x: net.Concat(x, x, axis=0), r"shape is \[4\], and the input's is \[2\].*\n.*--dim 'x0\[0\]=0"),
    ],
)
def test_tensors_that_differ_are_refused(change, cause):
    net = RangedNet()
    result = change(net, x := net.input(2))
    with pytest.raises(ModelError, match=cause):
        placements(net.model(), {x: result})


@pytest.mark.slow
def test_the_hint_for_open_dimensions_works_and_leaves_out_what_follows(folder):
    text = refusal("tasks", folder / "decoder.onnx", "--state", "auto")
    words = shell_words(text[text.index("luthier tasks") :])
    assert {word.split("=")[0] for word in words if "=" in word} == {"batch", "tokens", "past"}
    assert as_json(*words[1:])["state"][KEYS] == "present.0.key"


@pytest.mark.slow
def test_inspect_shows_the_state(folder):
    described = as_json("inspect", folder / "a.so")
    first = {"input": KEYS, "output": "present.0.key", "dtype": "float32", "shape": [1, 2, 12, 8], "growing": [2]}
    assert described["state"][0] == first
    assert {dim["name"]: dim["min"] for dim in described["dims"]}["past"] == 0
    assert "state: 2 in place, 0 in two" in succeeds("inspect", folder / "a.so").out


@pytest.mark.slow
def test_bench_repeats_a_step_at_the_length_asked_for(folder):
    result = as_json("bench", folder / "a.so", "--dim", "past=11", "--repeat", 5, "--number", 3, "--profile")
    assert result["shapes"]["input_ids"] == [1, 1] and result["shapes"]["attention_mask"] == [1, 12]
    assert any(re.search(r"x12\b", kernel["summary"]) for kernel in result["kernels"])
    shown = succeeds("bench", folder / "a.so", "--dim", "tokens=5", "--repeat", 5).out
    assert f"attention_mask [1, 5], pick []\nstate {KEYS} [1, 2, 0, 8] and 1 more" in shown
    assert "holds at most 12" in refusal("bench", folder / "a.so", "--dim", "past=12")
    np.savez(folder / "prompt.npz", **conversation([6])[0])
    assert as_json("bench", folder / "a.so", "--input", folder / "prompt.npz", "--repeat", 5, "--profile")["kernels"]


@pytest.mark.slow
def test_run_starts_from_a_reset(folder):
    assert as_json("run", folder / "a.so", "--dim", "tokens=4")["outputs"][0]["shape"] == [1, 4, 4]
    assert "is empty in a first run" in refusal("run", folder / "a.so", "--dim", "past=4")


@pytest.mark.slow
def test_new_weights_fit(folder):
    retrained = decoder(head_size="head", seed=1)
    luthier.weights(retrained, folder / "a.so", folder / "new.params")
    check_library(folder / "a.so", retrained, weights=folder / "new.params")
    with pytest.raises(ModelError, match="as state"):
        luthier.weights(renamed(retrained, {KEYS: "other"}), folder / "a.so", folder / "new.params")


@pytest.mark.slow
def test_calibration_leaves_the_state_empty(tmp_path):
    luthier.compile(MODEL, tmp_path / "a.so", state="auto", dims=DIMS, targets=["x86-64-v2", "x86-64-v3"])
    check_library(tmp_path / "a.so", calibrate=500)


@pytest.mark.slow
def test_tuning_times_whole_plans_and_its_records_give_the_same_library(folder, tmp_path):
    np.savez(tmp_path / "prompt.npz", **conversation([5])[0])
    words = (folder / "decoder.onnx", "-o", tmp_path / "a.so", *FLAGS)
    for more in (("--trials", 4), ("--trials", 2, "--input", tmp_path / "prompt.npz")):
        tuned = as_json("tune", *words, *more)
        assert tuned["tuned_ms"] and tuned["trials"] and not tuned["failures"] and KEYS in tuned["state"]
        check_library(tmp_path / "a.so")
    variants = as_json("inspect", tmp_path / "a.so")["variants"]
    succeeds("compile", *words)
    assert as_json("inspect", tmp_path / "a.so")["variants"] == variants
