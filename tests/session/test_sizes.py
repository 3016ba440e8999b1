"""A session needs no shapes."""

from dataclasses import replace

import numpy as np
import pytest

from luthier import InferenceSession
from luthier.errors import UsageError
from luthier.session import compiling, traffic
from luthier.session.interface import Interface, NodeArg
from luthier.session.recipes import Recipe, grown
from tests.api.models import two_inputs
from tests.frontend.models import Net
from tests.session.models import check, dense, rows
from tests.sizes.harness import RangedNet


def session_of(model):
    return InferenceSession(model.SerializeToString())


def test_a_stream_of_any_sizes_costs_a_few_builds(builds, cache):
    model = dense()
    session = session_of(model)
    for count in (*range(2, 400, 7), 1, 0, 900):
        check(session, model, rows(count))
    assert [recipe.ranges["x0"] for recipe in builds] == [
        ((x, y), (4, 4)) for x, y in ((1, 16), (1, 184), (1, 1528), (0, 1528))
    ]
    assert session.libraries == list(cache.glob("*/*.so"))


@pytest.mark.parametrize("seed", range(20))
def test_ranges_only_grow_and_soon_take_every_size(seed):
    random = np.random.default_rng(seed)
    inputs = [NodeArg(name, "", ["n", 2, None][:rank], "float32", True) for name, rank in (("a", 3), ("b", 1))]
    interface, recipe, feeds, count = Interface("", inputs, [], [], None, b"", [], []), None, [], 0
    for _ in range(200):
        n, m = (int(2 ** random.uniform(-1, 10)) for _ in "nm")
        feeds.append({"a": np.broadcast_to(0, (n, 2, m)), "b": np.broadcast_to(0, n)})
        if not (recipe and recipe.takes(feeds[-1])):
            recipes, count = list(grown(recipe, feeds[-1], interface)), count + 1
            assert all(wider.takes(feed) for wider in recipes for feed in feeds)
            assert all(
                wider.takes({x: np.broadcast_to(0, own) for x, own in usual.items()})
                for wider in recipes
                for usual in wider.usual
            )
            recipe = recipes[0]
    assert count <= 8 and recipe.ranges["a"][1] == (2, 2)


def decoder_shapes(prompt, steps):
    for past in (0, *range(prompt, prompt + steps)):
        new = 1 if past else prompt
        yield {"ids": (1, new), "mask": (1, past + new), "cache": (1, 8, past, 64)}


@pytest.mark.parametrize("prompt", [5, 13, 30])
def test_a_decoder_s_cache_and_mask_grow_in_the_same_builds(prompt):
    declared = {"ids": ["b", "n"], "mask": ["b", "total"], "cache": ["b", 8, "past", 64]}
    inputs = [NodeArg(name, "", shape, "float32", True) for name, shape in declared.items()]
    interface, recipes = Interface("", inputs, [], [], None, b"", [], []), [None]
    for shapes in decoder_shapes(prompt, 900):
        feed = {name: np.broadcast_to(0, shape) for name, shape in shapes.items()}
        if not (recipes[-1] and recipes[-1].takes(feed)):
            recipes.append(next(grown(recipes[-1], feed, interface)))
    assert len(recipes[1:]) <= 3


def test_a_tune_keeps_a_class_for_a_decoder_s_prompt():
    runs = list(decoder_shapes(30, 900))
    usual = Recipe({}, (), {}).tuned_for({tuple(x.values()): 1 for x in runs}, list(runs[0])).usual
    assert usual[0]["ids"] == (1, 1) and runs[0] in usual and len(usual) <= 4


def test_an_input_without_a_rank_takes_any(builds):
    net = Net()
    net.Relu(net.input(1))
    model = net.case(declared={"x0": None}).model
    session = session_of(model)
    for shape in ((3,), (), (2, 3), (5,), (3, 2)):
        check(session, model, {"x0": net.normal(*shape)})
    assert len(builds) == 3


def test_axes_that_share_a_name_need_not_agree():
    net = RangedNet()
    model = net.model(net.Add(net.ranged("n", 2), net.ranged("n", 2)), net.Relu(net.ranged("n")))
    session = session_of(model)
    for a, b, c in ((3, 3, 3), (1, 4, 2), (4, 1, 5)):
        check(session, model, {"x0": net.normal(a, 2), "x1": net.normal(b, 2), "x2": net.normal(c)})
    with pytest.raises(UsageError, match="Add"):
        session.run(None, {"x0": net.normal(2, 2), "x1": net.normal(3, 2), "x2": net.normal(1)})
    check(session, model, net.inputs_at(n=2))


def test_a_size_that_must_be_fixed_gets_a_library_for_each_value(builds):
    net = RangedNet()
    model = net.model(net.DFT(net.ranged(1, "n", 1), axis=1))
    session = session_of(model)
    for count in (64, 128, 64, 128):
        check(session, model, net.inputs_at(n=count))
    assert [recipe.is_exact for recipe in builds] == [True, True]


def test_a_range_that_would_be_too_large_is_narrower(builds):
    net = RangedNet()
    x = net.ranged("n", 1)
    model = net.model(net.ReduceMax(net.Expand(x, [1, 2**22]), axes=[1]))
    session = session_of(model)
    np.testing.assert_array_equal(session.run(None, feed := {x: net.normal(70, 1)})[0], feed[x])
    assert builds[0].ranges[x][0] == (56, 88)


def test_a_size_that_data_decides_gets_a_bound_that_grows(builds):
    net = Net()
    net.Range(np.int64(0), net.feed(np.int64(5)), np.int64(1))
    model = net.case().model
    sessions = [session_of(model), session_of(model)]
    for limit in (5, 0, 1024, 5000, 7):
        for session in sessions:
            check(session, model, {"x0": np.array(limit)})
    assert [recipe.bounds["range_length"][1] for recipe in builds] == [1024, 8192]


def test_an_input_that_decides_a_shape_is_compiled_in(builds):
    net = Net()
    net.ReduceSum(net.input(2, 3), net.feed([0]), keepdims=0)
    case = net.case()
    session = session_of(case.model)
    for axis in (0, 1, 0):
        check(session, case.model, case.inputs | {"x1": np.array([axis])})
    assert [list(recipe.consts) for recipe in builds] == [["x1"]] * 2


def test_a_shape_that_no_bounds_suit_is_compiled_in():
    net = Net()
    net.Reshape(net.input(6), net.feed([2, 3]))
    case = net.case()
    session = session_of(case.model)
    for shape in ([2, 3], [-1, 2]):
        check(session, case.model, case.inputs | {"x1": np.array(shape)})


def test_a_hint_names_no_flag():
    net = RangedNet()
    session = session_of(net.model(net.Relu(net.ranged("n", 4))))
    with pytest.raises(UsageError, match="hint: check that the model takes") as caught:
        session.run(None, {"x0": np.broadcast_to(np.float32(0), (2**30, 4))})
    assert "--" not in str(caught.value)


def test_bad_data_is_an_error_and_no_reason_to_build(builds):
    net = RangedNet()
    model = net.model(net.Gather(net.normal(5, 2), net.ranged("n", make=lambda random, shape: np.zeros(shape, int))))
    session = session_of(model)
    with pytest.raises(UsageError, match="Gather"):
        session.run(None, {"x0": [1, 5]})
    check(session, model, {"x0": np.array([4, -5])})
    assert len(builds) == 1


def test_a_warm_up_is_not_what_a_tune_is_confirmed_on():
    session, feed = session_of(dense()), rows(3)
    session.run(None, {"x0": np.zeros((3, 4), np.float32)})
    session.run(None, feed)
    feed["x0"][:] = 0  # as a program does that fills one buffer again and again
    np.testing.assert_array_equal(session._libraries._open[0].traffic.sample["x0"], rows(3)["x0"])


def test_classes_go_where_the_work_was():
    recipe = Recipe({"x": ((1, 4096),)}, ({"x": (9,)},), {})
    met = {((1,),): 5, ((20,),): 100, ((24,),): 500, ((30,),): 100, ((400,),): 10, ((500,),): 30}
    assert recipe.tuned_for(met, ["x"]).usual == ({"x": (500,)}, {"x": (24,)})


def test_later_sessions_get_the_tuned_library(builds, monkeypatch):
    model = dense(width=64)
    session = session_of(model)
    with pytest.raises(UsageError, match="met no sizes"):
        session.tune(trials=2)
    for count in (3, 20, 20):
        check(session, model, rows(count))
    monkeypatch.setattr(traffic, "_seconds", lambda run, feed: 1.0)
    result = session.tune(trials=4)
    assert all(file.is_file() for file in (result.header, *result.files))
    assert result.trials == 4 and result.tasks["tuned"] and session.libraries == [result.library]
    check(session, model, rows(20))
    check(later := session_of(model), model, rows(11))
    assert later.libraries == [result.library] and len(builds) == 1
    # A wider library keeps the classes, so that the records still apply.
    results, build = [], compiling.build
    monkeypatch.setattr(compiling, "build", lambda *arguments: results.append(build(*arguments)))
    check(later, model, rows(25))
    assert [wider.tasks for wider in results] == [result.tasks]


def test_engines_are_weighed_by_the_runs_at_each_size(monkeypatch):
    earlier, seen = traffic.Traffic(), traffic.Traffic()
    for own, size in ((earlier, 100), *[(seen, 4)] * 5, (seen, 100)):
        own.note(((size,),), {"x": np.zeros(size)})
    seen.include(earlier)
    monkeypatch.setattr(traffic, "_seconds", lambda run, feed: run(feed))
    assert seen.seconds([lambda feed: feed["x"].size, lambda feed: 1]) == [5 * 4 + 2 * 100, 7]


@pytest.mark.parametrize("refused", [None, pytest.param(2e-4, marks=pytest.mark.slow)])
def test_a_slower_library_is_kept_out_unless_it_is_more_precise(refused, monkeypatch):
    session, tune = session_of(model := dense()), compiling.Tuning.run
    for count in (3, 20, 20):
        check(session, model, rows(count))
    (present,), untuned = session._libraries._open, session.libraries
    monkeypatch.setattr(compiling.Tuning, "run", lambda *a, **k: replace(tune(*a, **k), refused_error=refused))
    monkeypatch.setattr(traffic, "_seconds", lambda run, feed: run(feed) and (1.0 if run.__self__ is present else 1.1))
    result = session.tune(trials=1)
    check(later := session_of(model), model, rows(20))
    assert later.libraries == session.libraries == [result.library]
    assert (session.libraries == untuned) == any("is slower" in note for note in result.notes) == (not refused)


@pytest.mark.slow
def test_an_interrupted_tune_keeps_the_best_so_far(monkeypatch):
    session, run = session_of(model := dense()), compiling.Tuning.run
    check(session, model, rows(3))
    untuned = session.libraries
    monkeypatch.setattr(compiling.Tuning, "run", lambda *a, **k: replace(run(*a, **k), interrupted=True))
    with pytest.raises(KeyboardInterrupt):
        session.tune(trials=1)
    check(later := session_of(model), model, rows(3))
    assert later.libraries == session.libraries != untuned


@pytest.mark.slow
def test_a_model_of_fixed_shapes_is_tuned_without_a_run():
    case = two_inputs()
    session = session_of(case.model)
    assert session.tune(trials=1).library.exists()
    check(session, case.model, case.inputs)
