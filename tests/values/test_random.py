"""Random operators: the generator, the distributions, and the stream that a context keeps."""

from math import erf

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import luthier
from luthier.frontend import import_model
from luthier.graph.evaluate import evaluate_graph
from luthier.graph.operators.threefry import threefry
from luthier.ir.evaluate import evaluate
from luthier.ir.tensors import compute, placeholder
from luthier.ir.types import UINT32
from tests.cli.commands import succeeds
from tests.emulation import emulator
from tests.frontend.models import Fed, Net
from tests.sizes.harness import RangedNet
from tests.values.engines import MORE, outputs

COUNT = 100_003
CHANCES = np.array([[0, 0.5, 0, 0.125, 0.375, 0], [0.25, 0.25, 0.25, 0, 0, 0.25]])


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [  # the known answers that come with Random123
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF,) * 2, (0xFFFFFFFF,) * 2, (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_gives_the_published_answers(key, counter, expected):
    words = placeholder("words", (4,), UINT32)
    results = threefry((words[0], words[1]), (words[2], words[3]))
    given = {words: np.uint32([*key, *counter])}
    assert tuple(evaluate(compute("word", (), lambda _, word=word: word), given) for word in results) == expected


def distributions():
    net = Net()
    with np.errstate(divide="ignore"):
        logits = np.log(CHANCES).astype(np.float32) + 7
    names = {
        "uniform": net.RandomUniform(shape=[COUNT], low=-1.0, high=3.0),
        "normal": net.RandomNormalLike(net.input(COUNT), mean=2.0, scale=0.5),
        "double": net.RandomUniform(shape=[COUNT], dtype=TensorProto.DOUBLE),
        "half": net.RandomUniformLike(net.input(COUNT, dtype=np.float16)),
        "coins": net.Bernoulli(Fed(np.float32([[0], [0.3], [1]]).repeat(COUNT, 1)), dtype=TensorProto.BOOL),
        "classes": net.Multinomial(Fed(logits), sample_size=COUNT),
    }
    names["dropped"], names["mask"] = net.Dropout(Fed(np.full(COUNT, 3, np.float32)), 0.25, True, outputs=2)
    return net.case(*names.values()), list(names)


def assert_uniform(samples):
    """The Kolmogorov-Smirnov test at a level of 1e-4, and no correlation between neighbours."""
    samples = samples.astype(np.float64)
    assert np.abs(np.sort(samples) - (np.arange(samples.size) + 0.5) / samples.size).max() < 2.23 / samples.size**0.5
    for lag in (1, 2, 16):
        assert abs(np.corrcoef(samples[lag:], samples[:-lag])[0, 1]) < 4 / samples.size**0.5


def check_distributions(case, names, results):
    drawn = dict(zip(names, results.values(), strict=True))
    assert [drawn[name].dtype for name in ("double", "half", "classes")] == [np.float64, np.float16, np.int32]
    normal = np.vectorize(erf)((drawn["normal"] - 2.0) / 0.5 / 2**0.5) / 2 + 0.5
    for samples in ((drawn["uniform"] + 1) / 4, drawn["double"], drawn["half"], normal):
        assert_uniform(samples)
    assert drawn["half"].max() < 1 and (drawn["double"] != drawn["double"].astype(np.float32)).mean() > 0.99
    assert abs(np.corrcoef(drawn["uniform"], drawn["double"])[0, 1]) < 0.015
    never, sometimes, always = drawn["coins"].mean(1)
    assert (never, always) == (0, 1) and abs(sometimes - 0.3) < 0.006
    shares = np.array([np.bincount(row, minlength=6) for row in drawn["classes"]]) / COUNT
    assert np.abs(shares - CHANCES).max() < 0.007 and not shares[CHANCES == 0].any()
    assert abs(drawn["mask"].mean() - 0.75) < 0.006
    np.testing.assert_allclose(drawn["dropped"], drawn["mask"] * 4.0, 1e-6)
    for name, wanted in evaluate_graph(import_model(case.model), case.inputs).items():
        np.testing.assert_allclose(results[name], wanted, atol=1e-5)


@pytest.mark.parametrize("engine", ["cpu", *(pytest.param(name, marks=pytest.mark.slow) for name in MORE[2:4])])
def test_the_distributions_are_right_and_the_same_everywhere(engine, tmp_path):
    case, names = distributions()
    check_distributions(case, names, outputs(case, engine, tmp_path))


def streams(own_seed=1.0):
    """Two equal nodes, and one in a branch within two loops. An index of 2 or more fails the run."""
    net = RangedNet(n=(1, 50_000))
    x, index = net.ranged("n"), net.feed(np.int64(0))
    twins = [net.RandomUniformLike(x, seed=own_seed) for _ in range(2)]
    turn = np.int64(0), np.bool_(True)

    def branch(_, goes_on):
        arms = (net.graph(lambda: net.RandomUniform(shape=[2])) for _ in range(2))
        return goes_on, net.If(net.Less(index, 1), then_branch=next(arms), else_branch=next(arms))

    def inner(_, goes_on):
        return goes_on, net.Loop(3, True, body=net.graph(branch, *turn))

    turns = net.Loop(4, True, body=net.graph(inner, *turn))
    return net, net.model(*twins, turns, net.Gather(np.float32([1, 2]), index))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    (net, model), path = streams(), tmp_path_factory.mktemp("random") / "streams.so"
    luthier.compile(model, path, dims={"n": "1..50000@20000"})
    return path, net.inputs_at(n=20_000)


def draws(model, inputs):
    return np.concatenate([array.ravel() for array in list(model.run(inputs).values())[:3]])


def test_equal_seeds_draw_equal_numbers_on_any_thread_count(library):
    path, inputs = library
    runs = {}
    for seed, threads in ((None, 1), (0, 2), (7, 1), (7, 3), (2**63 + 7, 1)):
        with luthier.load(path, threads, seed=seed) as model:
            drawn = np.array([draws(model, inputs) for _ in range(2)])
        np.testing.assert_array_equal(runs.setdefault(seed or 0, drawn), drawn)
    assert_uniform(every := np.concatenate(list(runs.values()), None))
    assert len(np.unique(every)) > 0.99 * every.size  # no seed, run or node repeats another
    assert len(np.unique(runs[7][:, -24:])) == 48  # nor does a turn


def test_a_failed_run_does_not_advance_the_stream(library):
    path, inputs = library
    with luthier.load(path, seed=3) as failing, luthier.load(path, seed=3) as sound:
        with pytest.raises(luthier.LuthierError, match="out of range"):
            failing.run(inputs | {"x1": np.int64(2)})
        np.testing.assert_array_equal(draws(failing, inputs), draws(sound, inputs))


def test_a_nodes_own_seed_counts():
    inputs = {"x0": np.zeros(9, np.float32), "x1": np.int64(0)}
    first, second = (evaluate_graph(import_model(streams(seed)[1], {"x0": (9,)}), inputs) for seed in (1.0, 2.0))
    assert [bool((first[name] == second[name]).any()) for name in first] == [False, False, True, True]


def test_dropout_follows_a_training_mode_that_is_an_input():
    net = Net()
    net.Dropout(net.input(200), Fed(np.float32(0.5)), Fed(np.bool_(False)))
    graph = import_model(net.case().model)
    (kept,), (dropped,) = (evaluate_graph(graph, net.inputs | {"x2": mode}).values() for mode in (False, True))
    np.testing.assert_array_equal(kept, net.inputs["x0"])
    assert set(dropped / kept) == {0, 2}


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5, True])
def test_a_bad_seed_is_refused(library, seed):
    with pytest.raises(luthier.LuthierError, match="--seed is"):
        luthier.load(library[0], seed=seed)


@pytest.mark.slow
def test_the_command_draws_the_same_on_arm_and_after_tuning(tmp_path, monkeypatch):
    emulator("cortex-a53")
    monkeypatch.chdir(tmp_path)
    net = Net()
    noisy = net.Add(net.input(1, 16, 12, 12), net.RandomNormal(shape=[1, 16, 12, 12]))
    net.Gather(net.Conv(noisy, net.normal(16, 16, 3, 3)), Fed(np.int64([0])))
    onnx.save(net.case().model, "noisy.onnx")
    succeeds("tune", "noisy.onnx", "-o", "host.so", "--trials", 3, "--threads", 1)
    succeeds("bench", "host.so", "--repeat", 2, "--number", 1)
    succeeds("compile", "noisy.onnx", "-o", "arm.so", "--target", "aarch64-linux")
    succeeds("run", "host.so", "--seed", 2**64 - 5, "-o", "host.npy")
    succeeds("run", "arm.so", "--seed", 2**64 - 5, "-o", "arm.npy", "--device", "qemu:cortex-a53")
    succeeds("run", "host.so", "-o", "other.npy")
    np.testing.assert_allclose(np.load("arm.npy"), np.load("host.npy"), atol=1e-3)
    assert np.abs(np.load("other.npy") - np.load("host.npy")).mean() > 1
