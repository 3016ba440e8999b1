"""Runs a library that keeps state beside ONNX Runtime, whose outputs are fed back by hand."""

import numpy as np
import onnx

import luthier
from luthier.compiler.pipeline import choose, read_model
from luthier.compiler.select.choice import placements_of
from luthier.compiler.select.costs import Costs
from luthier.options.building import BuildOptions
from luthier.target import host_target
from tests.frontend.models import assert_same, run_reference
from tests.sizes.harness import RangedNet

HEADS, WIDTH, VOCABULARY = 2, 8, 11
KEYS, VALUES = "past_key_values.0.key", "past_key_values.0.value"
DIMS = {"batch": (1, 2), "tokens": (1, 6), "past": (0, 12)}


class ByHand:
    """What a library with state must do. `first(inputs)` gives the state's arrays after a reset."""

    def __init__(self, model, pairs, first, reference=run_reference):
        self._model, self._pairs, self._first, self._reference = model, pairs, first, reference
        self.state = None

    def reset(self):
        self.state = None

    def run(self, inputs):
        outputs = dict(self._reference(self._model, {**(self.state or self._first(inputs)), **inputs}))
        self.state = {source: outputs.pop(result) for source, result in self._pairs.items()}
        return outputs


def check_runs(library, by_hand, runs, tolerance=2e-5):
    """`runs` has each run's inputs, or None for a reset."""
    for number, inputs in enumerate(runs):
        if inputs is None:
            library.reset()
            by_hand.reset()
            continue
        try:
            assert_same(library.run(inputs), by_hand.run(inputs), tolerance)
        except AssertionError as error:
            error.add_note(f"in run {number}, on { ({name: array.shape for name, array in inputs.items()}) }")
            raise


def check_state(model, folder, first, runs, state="auto", tolerance=2e-5, **options):
    """Compile the model, check these runs, and return the library's description."""
    luthier.compile(model, folder / "kept.so", state=state, **options)
    with luthier.load(folder / "kept.so") as library:
        check_runs(library, ByHand(model, library.state, first), runs, tolerance)
        return library.description


def placements(model, state="auto", **options):
    """Return each graph with its untuned placement."""
    given = BuildOptions.among({"state": state, **options}, model)
    partition = read_model(model, given.shapes, dims=given.dims, state=given.state)
    selection = choose(partition, Costs(host_target(1))).selection
    return list(zip(partition.graphs, placements_of(partition, selection), strict=True))


def renamed(model, names):
    """Return the model with other names for some of its tensors."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for info in (*copy.graph.input, *copy.graph.output):
        info.name = names.get(info.name, info.name)
    for node in copy.graph.node:
        for slots in (node.input, node.output):
            slots[:] = [names.get(name, name) for name in slots]
    return copy


def decoder(head_size=WIDTH, seed=0):
    """One layer of attention, spelt out and named as exporters do. A last look-up fails if `pick` is beyond 3."""
    net = RangedNet(seed=seed)

    def integers(random, shape):
        return np.ones(shape, np.int64)

    ids, mask = (net.ranged("batch", length, make=integers) for length in ("tokens", "total"))
    keys, values = (net.ranged("batch", HEADS, "past", head_size) for _ in range(2))
    pick = net.feed(np.array(0))
    x = net.Gather(net.constant(net.normal(VOCABULARY, HEADS * WIDTH)), ids)

    def by_head():
        product = net.MatMul(x, net.constant(net.normal(HEADS * WIDTH, HEADS * WIDTH) / 4))
        return net.Transpose(net.Reshape(product, [0, 0, HEADS, WIDTH]), perm=[0, 2, 1, 3])

    all_keys, all_values = (net.Concat(past, by_head(), axis=2) for past in (keys, values))
    bias = net.Unsqueeze(net.Mul(net.Sub(net.Cast(mask, to=1), np.float32(1)), np.float32(1e4)), [1, 2])
    scores = net.Add(net.MatMul(by_head(), net.Transpose(all_keys, perm=[0, 1, 3, 2])), bias)
    mixed = net.Transpose(net.MatMul(net.Softmax(scores), all_values), perm=[0, 2, 1, 3])
    logits = net.Gather(net.Reshape(mixed, [0, 0, 4, 4]), pick, axis=2)
    names = {ids: "input_ids", mask: "attention_mask", pick: "pick", keys: KEYS, values: VALUES}
    names |= {logits: "logits", all_keys: "present.0.key", all_values: "present.0.value"}
    return renamed(net.model(logits, all_keys, all_values), names)


def empty_caches(inputs):
    return dict.fromkeys((KEYS, VALUES), np.zeros((len(inputs["input_ids"]), HEADS, 0, WIDTH), np.float32))


def conversation(lengths, batch=1, seed=0):
    """Return the decoder's inputs for runs of so many tokens, from an empty cache. The mask hides some."""
    random, runs, mask = np.random.default_rng(seed), [], np.ones((batch, 0), np.int64)
    for length in lengths:
        mask = np.concatenate([mask, random.random((batch, length)) < 0.8], axis=1)
        mask[:, 0] = 1
        ids = random.integers(VOCABULARY, size=(batch, length))
        runs.append({"input_ids": ids, "attention_mask": mask, "pick": np.array(random.integers(4))})
    return runs
