"""State of every form but a decoder's: recurrent, windowed, shared with inputs, and degenerate."""

import ctypes
import mmap
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest

import luthier
from luthier.errors import UsageError
from tests.sizes.harness import RangedNet, check_sizes
from tests.state.harness import DIMS, ByHand, check_runs, check_state, conversation, decoder, empty_caches, placements


def zeros(*shape):
    return np.zeros(shape, np.float32)


def only(net, name, **sizes):
    return {name: net.inputs_at(past=0, **sizes)[name]}


def in_place(description):
    return [[state.get("in_place", False) for state in plan["state"]] for plan in description["variants"][0]["plans"]]


@pytest.mark.slow
def test_a_recurrent_state_takes_its_batch_from_the_first_run_and_is_zero_after_a_reset(tmp_path):
    net = RangedNet()
    x, h, c = net.ranged("steps", "batch", 4), net.ranged(1, None, 8), net.ranged(1, None, 8)
    y, h_out, c_out = net.LSTM(
        x, net.normal(1, 32, 4), net.normal(1, 32, 8) / 2, None, None, h, c, hidden_size=8, outputs=3
    )
    runs = []
    for batch in (3, 1, 2):
        runs += [*({x: net.normal(steps, batch, 4)} for steps in (2, 1, 3)), None]
    runs.insert(3, {x: np.full((1, 3, 4), np.nan, np.float32)})

    def first(inputs):
        return dict.fromkeys((h, c), zeros(1, inputs[x].shape[1], 8))

    model, dims = net.model(y, h_out, c_out), {"steps": (1, 3), "batch": (1, 3)}
    check_state(model, tmp_path, first, runs, {h: h_out, c: c_out}, dims=dims)


def test_outputs_that_equal_inputs_constants_or_each_other(tmp_path):
    net = RangedNet()
    x, same, previous, delayed, constant, total, twin, unread = (net.input(2, 3) for _ in range(8))
    added = net.Add(total, x)
    seen = net.Concat(same, previous, delayed, constant, twin, axis=0)
    sources = {same: same, previous: x, delayed: previous, constant: net.constant(net.normal(2, 3))}
    pairs = {name: net.Identity(value) for name, value in (sources | {total: added, twin: added, unread: x}).items()}
    runs = [{x: net.normal(2, 3)} for _ in range(4)]
    model = net.model(*pairs.values(), seen, added)
    description = check_state(model, tmp_path, lambda _: dict.fromkeys(pairs, zeros(2, 3)), [*runs, None, *runs], pairs)
    assert in_place(description) == [[True] + [False] * 6]


def test_a_failed_run_leaves_swapped_state(tmp_path):
    net = RangedNet()
    index, count = net.feed(np.array([0])), net.input(3)
    following = net.Softplus(net.MatMul(count, net.normal(3, 3)))
    model = net.model(net.Gather(following, index), following)
    luthier.compile(model, tmp_path / "a.so", state={count: following})
    with luthier.load(tmp_path / "a.so") as library:
        by_hand = ByHand(model, library.state, lambda _: {count: zeros(3)})
        for _ in range(3):
            with pytest.raises(UsageError, match="out of range"):
                library.run({index: np.array([3])})
            check_runs(library, by_hand, [{index: np.array([1])}])


def test_a_stopped_run_leaves_the_state(tmp_path):
    def interrupt(*_):
        raise InterruptedError

    net = RangedNet(past=(0, 4))
    turns, past = net.feed(np.array(1)), net.ranged("past")
    joined = net.Concat(past, net.Cast(net.Unsqueeze(turns, [0]), to=1), axis=0)
    examples = np.array(0), np.array(True), zeros(1)
    body = net.graph(lambda _, goes_on, total: [goes_on, net.Sin(total)], *examples)
    model = net.model(net.Loop(turns, np.array(True), net.ReduceSum(joined), body=body), joined)
    luthier.compile(model, tmp_path / "a.so", state={past: joined}, dims=net.dims)
    with luthier.load(tmp_path / "a.so") as library:
        by_hand = ByHand(model, library.state, lambda _: {past: zeros(0)})
        check_runs(library, by_hand, [{turns: np.array(2)}])
        earlier = signal.signal(signal.SIGVTALRM, interrupt)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with pytest.raises(InterruptedError):
            library.run({turns: np.array(2**60)})
        signal.signal(signal.SIGVTALRM, earlier)
        check_runs(library, by_hand, [{turns: np.array(3)}])


def test_a_cache_of_16_bit_floats_grows_in_place(tmp_path):
    net = RangedNet(n=(2, 4), past=(0, 9))
    x, past = (net.ranged(2, n, 4, make=lambda random, shape: np.float16(random.random(shape))) for n in net.dims)
    joined = net.Concat(past, net.Neg(x), axis=1)
    model, runs = net.model(net.Abs(joined), joined), [only(net, x, n=n) for n in (3, 2, 4)]
    kept = check_state(
        model, tmp_path, lambda _: {past: np.float16(zeros(2, 0, 4))}, runs, {past: joined}, dims=net.dims
    )
    assert np.all(in_place(kept))


def test_a_window_grows_and_then_slides(tmp_path):
    net = RangedNet(n=(1, 4), past=(0, 5))
    x, past = net.ranged(2, "n", 3), net.ranged(2, "past", 3)
    joined = net.Concat(past, x, axis=1)
    window = net.Slice(joined, [-5], [2**31], [1])
    runs = [only(net, x, n=n) for n in (2, 1, 4, 1, 3, 4)]
    model = net.model(net.ReduceSum(joined, [1]), window)
    kept = check_state(
        model, tmp_path, lambda _: {past: zeros(2, 0, 3)}, [*runs, None, *runs], {past: window}, dims=net.dims
    )
    assert not np.any(in_place(kept))


def test_a_cache_starts_empty_even_if_it_is_given_one_size_and_stale_rows_never_count(tmp_path):
    net = RangedNet(n=(1, 20), past=40)
    x, past = net.ranged(3, "n"), net.ranged(3, "past")
    joined = net.Concat(past, x, axis=1)
    results = net.Softmax(joined), net.MatMul(joined, net.Transpose(joined)), net.Identity(joined)
    poison = {x: np.full((3, 20), np.nan, np.float32)}
    runs = [poison, poison, None, *(only(net, x, n=n) for n in (1, 2, 14, 1, 19))]
    model = net.model(joined, *results)
    kept = check_state(model, tmp_path, lambda _: {past: zeros(3, 0)}, runs, {past: joined}, dims=net.dims)
    assert np.all(in_place(kept))


def test_data_may_decide_how_many_rows_are_appended(tmp_path):
    net = RangedNet(past=(0, 6))
    x, past = net.input(4), net.ranged("past")
    joined = net.Concat(past, net.Compress(x, net.Greater(x, np.float32(0))), axis=0)
    model = net.model(net.Neg(joined), joined)
    luthier.compile(model, tmp_path / "a.so", state={past: joined}, dims=net.dims)
    two, three = ({x: np.array(values, np.float32)} for values in ([1, -2, 3, -4], [5, 6, -7, 8]))
    with luthier.load(tmp_path / "a.so") as library:
        by_hand = ByHand(model, library.state, lambda _: {past: zeros(0)})
        check_runs(library, by_hand, [two, two])
        with pytest.raises(UsageError, match="holds at most 6"):
            library.run(three)
        check_runs(library, by_hand, [two])


@pytest.mark.skipif(mmap.PAGESIZE != 4096, reason="counts pages of 4 KiB")
def test_only_the_rows_in_use_take_memory(tmp_path):
    def resident():
        ctypes.CDLL(None).malloc_trim(0)
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    net = RangedNet(past=(0, 8192))
    x, past = net.input(64, 1, 64), net.ranged(64, "past", 64)
    joined = net.Concat(past, x, axis=1)
    luthier.compile(net.model(net.Neg(x), joined), tmp_path / "a.so", state={past: joined}, dims=net.dims)
    before = resident()
    with luthier.load(tmp_path / "a.so", threads=1) as library:
        for _ in range(2):
            library.run({x: net.inputs[x]})
            library.reset()
        assert resident() - before < 16 << 20  # of 128 MiB


@pytest.mark.slow
def test_without_state_classes_follow_the_new_tokens_too(tmp_path):
    model, dims = decoder(), DIMS | {"total": (1, 18)}
    step, prompt = (graph for graph, _ in placements(model, None, dims=dims))
    assert (step.inputs[0].shape[1], step.class_limit, prompt.class_limit) == (1, None, None)
    luthier.compile(model, tmp_path / "a.so", dims=dims)
    pairs = {f"past_key_values.0.{side}": f"present.0.{side}" for side in ("key", "value")}
    with luthier.load(tmp_path / "a.so") as library:
        library.reset()  # which does nothing
        own = ByHand(model, pairs, empty_caches, lambda _, inputs: library.run(inputs))
        check_runs(own, ByHand(model, pairs, empty_caches), conversation([4, 1, 2, 1]))


@pytest.mark.slow
def test_named_usual_sizes_are_shared_out_and_the_cache_picks_no_class():
    dims = {"batch": 1, "tokens": "1..64@1,4,32", "past": "0..500@300,200,8"}
    graphs = [graph for graph, _ in placements(decoder(), dims=dims)]
    usual = [{size.name: number for size, number in graph.usual.items()} for graph in graphs]
    assert [(x.get("tokens"), x["past"], x["total"]) for x in usual] == [(None, 300, 301), (4, 200, 204), (32, 8, 40)]
    assert [size.name for size in graphs[1].class_limit.sizes] == ["tokens"]


def parsed(text, **arrays):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 24]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model


@pytest.mark.parametrize("update", ["TensorScatter(a, x, at)", "Concat<axis=1>(a, x)"])
def test_a_state_that_takes_the_update_of_another_is_not_updated_in_place(update, tmp_path):
    length = 4 if "Scatter" in update else "p"
    model = parsed(f"""g(float[1,1,2] x, int64[1] at, float[1,{length},2] b, float[1,{length},2] a)
        => (float[1,?,2] y, float[1,?,2] b2, float[1,?,2] a2)
        {{ a2 = {update}  b2 = Identity(a2)  y = Concat<axis=1>(a2, b) }}""")
    runs = [{"x": np.full((1, 1, 2), at, np.float32), "at": np.array([at])} for at in (2, 1, 3)]
    first, dims = (zeros(1, 0, 2), {"p": (0, 4)}) if length == "p" else (zeros(1, 4, 2), {})
    kept = check_state(model, tmp_path, lambda _: {"a": first, "b": first}, runs, {"b": "b2", "a": "a2"}, dims=dims)
    assert in_place(kept) == [[False, True]]


def test_rows_written_into_a_tensor_beside_it_in_a_concatenation(tmp_path):
    net = RangedNet(opset=24)
    cache = net.Neg(net.input(1, 4, 2))
    written = net.TensorScatter(cache, net.input(1, 1, 2), net.feed(np.array([1])))
    check_sizes(net, tmp_path, net.Concat(cache, written, axis=1), sizes=[{}])


def test_rows_appended_in_several_steps_are_appended_in_place(tmp_path):
    net = RangedNet(n=(2, 3), past=(0, 16))
    x, past = net.ranged(2, "n"), net.ranged(2, "past")
    first = net.Concat(past, x, axis=1)
    second = net.Concat(first, net.Neg(x), axis=1)
    model, runs = net.model(first, net.Abs(second), second), [only(net, x, n=n) for n in (3, 2, 3)]
    kept = check_state(model, tmp_path, lambda _: {past: zeros(2, 0)}, runs, {past: second}, dims=net.dims)
    assert np.all(in_place(kept))


def test_a_branch_may_empty_a_cache_that_both_read(tmp_path):
    text = """g(bool[1] keep, float[2] x, float[p] past) => (float[?] y, float[?] present) {
        y = Concat<axis=0>(past, x)
        present = If(keep) <then_branch = t() => (float[?] a) { a = Identity(y) },
                            else_branch = e() => (float[?] b) { b = Identity(empty) }> }"""
    runs = [{"x": np.float32([n, -n]), "keep": np.array([n != 2])} for n in range(5)]
    check_state(parsed(text, empty=zeros(0)), tmp_path, lambda _: {"past": zeros(0)}, runs, dims={"p": (0, 8)})


@pytest.mark.parametrize(
    ("steps", "reuses"),
    [("s = Squeeze(switch)  c = Not(s)", False), ("s = Cast<to=7>(switch)  c = Cast<to=9>(s)", True)],
)
def test_a_cache_that_is_written_once_stays_when_the_switch_is_behind_other_nodes(steps, reuses, tmp_path):
    text = f"""g(bool[1] switch, float[n] x, float[p] past) => (float[?] y, float[?] present) {{ {steps}
        y, present = If(c) <
            then_branch = t() => (float[?] a, float[?] b) {{ a = Neg(past)  b = Identity(empty) }},
            else_branch = e() => (float[?] d, float[?] f) {{ d = Abs(x)  f = Identity(x) }}> }}"""
    luthier.compile(parsed(text, empty=zeros(0)), tmp_path / "a.so", state="auto", dims={"n": (1, 4), "p": (0, 4)})
    with luthier.load(tmp_path / "a.so") as library:
        library.run({"switch": np.array([not reuses]), "x": np.float32([1, 2, 3])})
        for _ in range(2):
            assert library.run({"switch": np.array([reuses]), "x": zeros(1)})["y"].tolist() == [-1, -2, -3]
