"""Tiny decoders with each kind of state, and a check of their steps against ONNX Runtime with its caches fed back."""

from pathlib import Path

import numpy as np
import pytest

import luthier
from luthier.errors import LuthierError
from tests.frontend.microsoft.nets import MicrosoftNet, whole_numbers
from tests.frontend.microsoft.test_nbit import layer
from tests.frontend.models import run_reference
from tests.state.harness import check_state

HEADS, DEPTH, WIDTH, ROOM = 2, 16, 32, 12
# New tokens, and each sequence's length afterwards. The first prompt is padded.
BATCHED = [(5, [5, 2]), (1, [6, 3]), (1, [7, 4]), (1, [8, 5])]
ALONE = [(3, [3]), (4, [7]), (1, [8]), (4, [ROOM])]


class Decoder:
    """A layer of each of these kinds, and then a Gather whose index can fail a run after all the state is written."""

    def __init__(self, *kinds):
        self.net = MicrosoftNet(opset=24)
        self.state, self._lengths = {}, {}
        net = self.net
        self.x, self.pick = net.ranged("n", "t", WIDTH), net.ranged(make=whole_numbers(0, 1, np.int64))
        x = self.x
        for kind in kinds:
            x = net.Add(x, getattr(self, f"_{kind}")(x))
        self.result = net.Add(x, net.Gather(x, net.Reshape(self.pick, [1]), axis=2))
        self.model = net.model(self.result, *self.state.values())
        names = {extent for shape in net.declared.values() for extent in shape}
        ranges = {"n": "1..2@2", "t": "1..5@1", "p": f"0..{ROOM}@4", "k": f"1..{ROOM + 5}@5"}
        self.dims = {name: span for name, span in ranges.items() if name in names}

    def _given(self, name, *shape, dtype=np.int64):
        """An input that all layers share, and that follows from the sequences' lengths."""
        if name not in self._lengths:
            self._lengths[name] = self.net.ranged(*shape, make=whole_numbers(0, 1, dtype))
        return self._lengths[name]

    def _projected(self, x):
        return self.net.MatMul(x, self.net.weights(WIDTH, WIDTH))

    def _heads(self, x):
        split = self.net.Reshape(self._projected(x), [0, 0, HEADS, DEPTH])
        return self.net.Transpose(split, perm=[0, 2, 1, 3])

    def _joined(self, x):
        return self.net.Reshape(self.net.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, WIDTH])

    def _caches(self, room):
        return [self.net.ranged("n", HEADS, room, DEPTH) for _ in range(2)]

    def _concat(self, x):
        past = self._caches("p")
        present = [self.net.Concat(cache, self._heads(x), axis=2) for cache in past]
        self.state |= zip(past, present, strict=True)
        return self._joined(self.net.Attention(self._heads(x), *present))

    def _attention(self, x):
        past = self._caches("p")
        result, *present = self.net.Attention(*(self._heads(x) for _ in range(3)), None, *past, outputs=3)
        self.state |= zip(past, present, strict=True)
        return self._joined(result)

    def _scatter(self, x, room=ROOM, mode="linear"):
        past, starts = self._caches(room), self._given("starts", "n")
        present = [self.net.TensorScatter(cache, self._heads(x), starts, mode=mode) for cache in past]
        self.state |= zip(past, present, strict=True)
        return self._joined(self.net.Attention(self._heads(x), *present))

    def _ring(self, x):
        return self._scatter(x, 5, "circular")

    def _indexed(self, x):
        """As PyTorch exports index_copy."""
        net, past, order = self.net, self._caches(ROOM), {"perm": [2, 0, 1, 3]}
        places = net.Unsqueeze(self._given("places", "t"), [-1])
        for cache in past:
            written = net.ScatterND(net.Transpose(cache, **order), places, net.Transpose(self._heads(x), **order))
            self.state[cache] = net.Transpose(written, perm=[1, 2, 0, 3])
        return self._joined(net.Attention(self._heads(x), *map(self.state.get, past)))

    def _reread(self, x):
        """The old cache is read after the new one is made, so it cannot be overwritten."""
        result = self._scatter(x)
        return self.net.Add(result, self._joined(self.net.Attention(self._heads(x), *list(self.state)[-2:])))

    def _grouped(self, x, room="p", **attributes):
        net, past = self.net, self._caches(room)
        if room == "p":  # as onnxruntime-genai's builder writes it
            mask = self._given("mask", "n", "k")
            last = net.Cast(net.Sub(net.ReduceSum(mask, [1]), [1]), to=6)
            total = net.Cast(net.Gather(net.Shape(mask), 1), to=6)
        else:
            last, total = self._given("last", "n", dtype=np.int32), self._given("total", dtype=np.int32)
        operands = *(self._projected(x) for _ in range(3)), *past, last, total
        attributes |= {"num_heads": HEADS, "kv_num_heads": HEADS, "outputs": 3}
        result, *present = net.own("GroupQueryAttention", *operands, **attributes)
        self.state |= zip(past, present, strict=True)
        return result

    def _nbit(self, x):
        return layer(self.net, x, WIDTH, WIDTH)

    def _fixed(self, x):
        return self._grouped(x, ROOM)

    def _recurrent(self, x):
        net = self.net
        old = net.ranged("n", 1, WIDTH)
        self.state[old] = net.Tanh(net.Add(self._projected(old), net.ReduceMean(x, [1])))
        return net.Mul(self.state[old], old)

    def _scanned(self, x):
        """On a GPU, the host both reads and writes this state."""
        net = self.net
        old = net.ranged("n", 1, WIDTH)
        self.state[old] = net.CumSum(net.Tanh(net.Add(net.CumSum(old, 2), net.ReduceMean(x, [1]))), 2)
        return net.Mul(self.state[old], np.float32(0.1))

    def inputs(self, tokens, lengths):
        ends = np.array(lengths)
        known = {
            "starts": np.maximum(ends - tokens, 0),
            "places": np.arange(ends.max() - tokens, ends.max())[::-1] - ROOM,
            "mask": (np.arange(ends.max()) < ends[:, None]).astype(np.int64),
            "last": np.int32(ends - 1),
            "total": np.array(ends.max(), np.int32),
        }
        given = {self.x: self.net.normal(len(lengths), tokens, WIDTH), self.pick: np.array(3)}
        return given | {name: known[role] for role, name in self._lengths.items()}

    def failing(self, tokens, lengths):
        """Inputs that write NaN over earlier rows, where the kind lets them, and fail at the very end."""
        given = self.inputs(tokens, lengths)
        if "places" in self._lengths:  # one place, several times
            given[self._lengths["places"]][:] = 0
        return given | {self.x: np.full_like(given[self.x], np.nan), self.pick: np.array(WIDTH)}

    def empty_state(self, batch):
        shapes = {name: self.net.declared[name] for name in self.state}
        sizes = {"n": batch, "p": 0}
        return {name: np.zeros([sizes.get(x, x) for x in shape], np.float32) for name, shape in shapes.items()}

    def compile(self, folder, target=None):
        path = Path(folder) / "decoder.so"
        luthier.compile(self.model, path, dims=self.dims, state=self.state, targets=target and [target])
        return path

    def steps(self, library, steps):
        """Yields after each step. Before each, a run fails."""
        state = self.empty_state(len(steps[0][1]))
        for tokens, lengths in steps:
            with pytest.raises(LuthierError, match="out of range"):
                library.run(self.failing(tokens, [max(lengths), 1][: len(lengths)]))
            if max(lengths) > tokens:
                with pytest.raises(LuthierError, match="out of range"):
                    library.run(self.failing(2, [2] * len(lengths)))
            given = self.inputs(tokens, lengths)
            expected, *present = run_reference(self.model, given | state).values()
            state = dict(zip(self.state, present, strict=True))
            actual = library.run(given)[self.result]
            for sequence, length in enumerate(lengths):  # later rows are padding
                right = expected[sequence, :length]  # many layers make its values large, and its rounding too
                np.testing.assert_allclose(actual[sequence, :length], right, atol=2e-5 * np.abs(right).max(initial=10))
            yield


def merged_decoder():
    """One If, whose first branch extends a cache that the other starts. Returns it with its ranges and its state."""
    net = MicrosoftNet()
    x, past = net.ranged(1, "t", WIDTH), [net.ranged(1, HEADS, "p", DEPTH) for _ in range(2)]
    weights, use_cache = net.constant(net.weights(WIDTH, WIDTH)), net.ranged(1, make=whole_numbers(0, 2, bool))

    def branch(*cache):
        operands = net.MatMul(x, weights), x, x, None, None, None, *cache
        return net.own("MultiHeadAttention", *operands, num_heads=HEADS, unidirectional=1, outputs=3)

    branches = {"then_branch": net.graph(lambda: branch(*past)), "else_branch": net.graph(branch)}
    result, *present = net.If(use_cache, outputs=3, **branches)
    return net.model(result, *present), {"t": "1..4@1", "p": f"0..{ROOM}"}, dict(zip(past, present, strict=True))


def check_merged(folder, target):
    (model, dims, state), random = merged_decoder(), np.random.default_rng(0)
    runs = [
        {"x0": random.standard_normal((1, tokens, WIDTH), np.float32), "x3": np.array([goes_on])}
        for tokens, goes_on in ((3, False), (1, True), (2, True), (2, False), (1, True))
    ]
    empty = dict.fromkeys(state, np.zeros((1, HEADS, 0, DEPTH), np.float32))
    check_state(model, Path(folder), lambda _: empty, [*runs, None, *runs], state, dims=dims, targets=[target])


def check_steps(kinds, folder, target=None):
    """Two contexts take turns on different sequences, and exchange them after a reset. Returns the description."""
    decoder = Decoder(*kinds)
    path = decoder.compile(folder, target)
    with luthier.load(path) as first, luthier.load(path) as second:
        for one, other in ((first, second), (second, first)):
            list(zip(decoder.steps(one, BATCHED), decoder.steps(other, ALONE), strict=True))
            if "p" in decoder.dims or "fixed" in kinds:
                with pytest.raises(LuthierError, match=f"holds at most {ROOM} "):
                    other.run(decoder.inputs(1, [ROOM + 1]))
            one.reset()
            other.reset()
        return first.description
