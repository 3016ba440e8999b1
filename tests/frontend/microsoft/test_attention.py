"""ONNX Runtime's forms of attention. Sizes: n sequences of t new tokens, p cached ones, and k = p + t keys."""

from functools import partial

import numpy as np
import pytest
from onnx import TensorProto, helper

import luthier
from luthier.errors import LuthierError, ModelError
from luthier.frontend import import_model
from luthier.graph.evaluate import evaluate_graph
from tests.frontend.microsoft.nets import MicrosoftNet, check_at, whole_numbers
from tests.frontend.models import assert_same, operators, run_reference
from tests.sizes.harness import check_sizes

LOWEST = float(np.finfo(np.float32).min)


def sizes(n, t, p=0):
    return {"n": n, "t": t, "p": p, "k": p + t, "twice": 2 * n, "thrice": 3 * n + 2}


def with_ranges(net, folder, outputs, tried):
    names = {extent for shape in net.declared.values() for extent in shape if isinstance(extent, str)}
    usual = sizes(2, 3, 2 * ("p" in names))
    net.dims = {name: (sizes(1, 1)[name], sizes(3, 20, 9)[name], (usual[name],)) for name in names}
    check_sizes(net, folder, *outputs, sizes=tried)


def padding(net, form, keys):
    """A mask of this form. Some hide all the keys of a query."""
    if form in ("n", "twice", "thrice"):
        return net.ranged(form, make=whole_numbers(0, 5))
    return form and net.ranged(*{"rows": ("n", keys), "matrices": ("n", "t", keys)}[form], make=whole_numbers(0, 2))


def attention(net, mask=None, cached=False, bias=False, **attributes):
    keys, width = "k" if cached else "t", sum(attributes.get("qkv_hidden_sizes", [24]))
    operands = net.ranged("n", "t", 6), net.weights(6, width), net.normal(width), padding(net, mask, keys)
    others = net.ranged(2, "n", 2, "p", 4) if cached else None, net.ranged(1, 2, "t", keys) if bias else None
    attributes |= {"mask_filter_value": LOWEST if mask else None, "num_heads": 2}
    net.own("Attention", *operands, *others, outputs=1 + cached, **attributes)
    return net.without()


def quantised(net, dtype=np.int8, per_column=False, cached=False):
    x, shape = net.ranged("n", "t", 6, make=whole_numbers(0, 256, np.uint8)), (24,) if per_column else ()
    scales = 0.01, np.asarray(net.random.uniform(0.01, 0.02, shape), np.float32)
    zeros = np.uint8(120), np.full(shape, 0 if dtype == np.int8 else 60, dtype)
    mask = None if cached else net.ranged("n", make=whole_numbers(1, 4))
    operands = x, net.bytes(6, 24, dtype=dtype), net.normal(24), *scales, mask, *zeros
    past = net.ranged(2, "n", 2, "p", 4) if cached else None
    net.own("QAttention", *operands, past, num_heads=2, unidirectional=int(cached), outputs=1 + cached)
    return net.without()


def multi_head(net, mask=None, cached=False, bias=False, **attributes):
    keys = "k" if cached else "t"
    operands = *(net.ranged("n", "t", 8) for _ in range(3)), net.normal(24), padding(net, mask, keys)
    past = [net.ranged("n", 2, "p", 4) for _ in range(2 * cached)]
    attributes = {"mask_filter_value": LOWEST, "num_heads": 2, "outputs": 3} | attributes
    net.own("MultiHeadAttention", *operands, net.ranged("n", 1, "t", keys) if bias else None, *past, **attributes)
    net.typed += [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in net.without()[3:]]
    return [*net.without()[:3], *map(net.Identity, net.without()[3:])]


def crossed(net, by_head, **attributes):
    others = [net.ranged("n", 2, "k", 4)] * 2 if by_head else [net.ranged("n", "k", 8), net.ranged("n", "k", 12)]
    bias = net.normal(24 if by_head else 28)
    return [net.own("MultiHeadAttention", net.ranged("n", "t", 8), *others, bias, num_heads=2, **attributes)]


def tables(net, pairs):
    angles = net.normal(40, pairs)
    return np.cos(angles), np.sin(angles)


def rotary(net, by_head=False, offset=False, **attributes):
    x = net.ranged("n", 2, "t", 8) if by_head else net.ranged("n", "t", 16)
    places = net.ranged(*((1,) if offset else ("n", "t")), make=whole_numbers(0, 20, np.int64))
    pairs = attributes.get("rotary_embedding_dim", 8) // 2
    return [net.own("RotaryEmbedding", x, places, *tables(net, pairs), **attributes)]


def right_padded(random, shape):
    lengths = np.append(shape[1], random.integers(1, shape[1] + 1, shape[0] - 1))
    return (np.arange(shape[1]) < lengths[:, None]).astype(np.int64)


def grouped(net, packed=False, pairs=0, placed=False, bias=False, sinks=False, **attributes):
    """The lengths follow from a mask, as the genai builder writes it."""
    mask = net.ranged("n", "k", make=right_padded)
    ends = net.Cast(net.Sub(net.ReduceSum(mask, [1]), [1]), to=6)
    total = net.Cast(net.Gather(net.Shape(mask), 1), to=6)
    parts = [net.ranged("n", "t", 128), None, None] if packed else [net.ranged("n", "t", w) for w in (64, 32, 32)]
    others = (
        *(tables(net, pairs) if pairs else (None, None)),
        net.ranged("n", "t", make=whole_numbers(0, 20, np.int64)) if placed else None,
        net.ranged("n", 4, "t", "k") if bias else None,
        net.normal(4) if sinks else None,
    )
    past = (net.ranged("n", 2, "p", 16) for _ in range(2))
    attributes |= {"num_heads": 4, "kv_num_heads": 2, "do_rotary": int(pairs > 0)}
    return net.own("GroupQueryAttention", *parts, *past, ends, total, *others, outputs=3, **attributes)


def standard(net, **attributes):
    net.opset = 23
    parts = (net.ranged("n", heads, "t", 4) for heads in (4, 2, 2))
    past = (net.ranged("n", 2, "p", 4) for _ in range(2))
    return net.Attention(*parts, net.ranged("t", "k"), *past, outputs=3, **attributes)


MASKS = ("n", "twice", "thrice", "rows", "matrices")
FORMS = {
    **{f"attention-{mask}": partial(attention, mask=mask) for mask in MASKS},
    **{f"attention-cached-{mask}": partial(attention, mask=mask, cached=True, unidirectional=1) for mask in MASKS},
    "attention-bias": partial(attention, bias=True, scale=0.3),
    "attention-widths": partial(attention, qkv_hidden_sizes=[8, 8, 12], unidirectional=1),
    "quantised": quantised,
    "quantised-unsigned": partial(quantised, dtype=np.uint8),
    "quantised-cached": partial(quantised, per_column=True, cached=True),
    **{f"multi-{mask}": partial(multi_head, mask=mask) for mask in MASKS if mask != "twice"},
    "multi-cached": partial(multi_head, mask="rows", cached=True, bias=True, unidirectional=1, scale=0.4),
    "multi-scores": partial(multi_head, bias=True, outputs=4),
    "crossed": partial(crossed, by_head=False),
    "crossed-by-head": partial(crossed, by_head=True),
    "crossed-causal": partial(crossed, by_head=True, unidirectional=1),
    "rotary": rotary,
    "rotary-offset": partial(rotary, by_head=True, offset=True, interleaved=1),
    "rotary-part": partial(rotary, rotary_embedding_dim=4, num_heads=2, interleaved=1),
    "grouped": grouped,
    "grouped-packed": partial(grouped, packed=True, pairs=8, scale=0.2),
    "grouped-interleaved": partial(grouped, pairs=8, rotary_interleaved=1),
    "grouped-placed": partial(grouped, pairs=8, placed=True),
    "grouped-window": partial(grouped, local_window_size=2),
    "grouped-softcap": partial(grouped, softcap=1.5, bias=True),
    "grouped-sinks": partial(grouped, sinks=True),
    "grouped-smooth": partial(grouped, smooth_softmax=1),
    "grouped-both-ways": partial(grouped, causal=0),
    "standard": partial(standard, is_causal=1),
    "standard-softcap": partial(standard, softcap=1.5),
}
# A padded prompt, a step of a batch, and more tokens after a prompt.
SIZES = [sizes(3, 5), sizes(3, 1, 6), sizes(1, 3, 4)]


@pytest.mark.parametrize("form", FORMS)
def test_at_fixed_sizes(form):
    for chosen in SIZES:
        net = MicrosoftNet()
        check_at(net, *FORMS[form](net), **chosen)


RANGED = (
    "attention-n", "attention-thrice", "attention-cached-twice", "attention-cached-rows", "quantised-cached",
    "multi-matrices", "multi-cached", "crossed-causal", "rotary-offset", "rotary-part", "grouped-packed",
    "grouped-placed", "grouped-window", "grouped-softcap", "standard",
)  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("form", RANGED)
def test_with_ranges(form, tmp_path):
    net = MicrosoftNet()
    with_ranges(net, tmp_path, FORMS[form](net), [sizes(3, 20), sizes(1, 1), *SIZES, sizes(1, 18, 9)])


def decoder(net, counted=False, **attributes):
    """GroupQueryAttention whose lengths are inputs. Gives a function that makes the inputs of one step."""
    x, keys, values = net.ranged("n", "t", 128), net.ranged("n", 2, "p", 16), net.ranged("n", 2, "p", 16)
    last, total = net.ranged("n", make=whole_numbers(0, 1)), net.ranged(make=whole_numbers(1, 2))
    counts = net.ranged("n", make=whole_numbers(1, 2)) if counted else None
    operands = x, None, None, keys, values, last, total, *tables(net, 8), *[None] * 7 * counted, *[counts] * counted
    net.own("GroupQueryAttention", *operands, num_heads=4, kv_num_heads=2, do_rotary=1, outputs=3, **attributes)

    def step(tokens, lengths, cache, added=None):
        given = {x: tokens, keys: cache[0], values: cache[1], last: np.int32(lengths) - 1}
        return given | {total: np.array(max(lengths), np.int32)} | ({counts: np.int32(added)} if counted else {})

    return step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("room", "attributes"),
    [(0, {}), (30, {}), *((room, {"sliding_window_cache": 1, "local_window_size": 4}) for room in (4, 6))],
    ids=["growing", "of-fixed-length", "window", "window-with-slack"],
)
def test_a_decoder_reads_its_own_cache_step_by_step(room, attributes, tmp_path):
    net = MicrosoftNet()
    step = decoder(net, **attributes)
    model = net.model()
    luthier.compile(model, tmp_path / "decoder.so", dims={"n": "1..2@1", "t": "1..9@1", "p": "0..30@8"})
    with luthier.load(tmp_path / "decoder.so") as library:
        shorter = 7 if attributes else 3  # ONNX Runtime refuses a padded prompt with a windowed cache
        batched = [(1 if n else 7, [7 + n, shorter + n]) for n in range(6)]
        for steps in (batched, [(2, [2]), (9, [11]), (3, [14])]):
            own = theirs = [np.zeros((len(steps[0][1]), 2, room, 16), np.float32)] * 2
            for count, lengths in steps:
                tokens = net.normal(len(lengths), count, 128)
                actual, *own = library.run(step(tokens, lengths, own)).values()
                expected, *theirs = run_reference(model, step(tokens, lengths, theirs)).values()
                assert [x.shape for x in own] == [x.shape for x in theirs]
                for sequence, length in enumerate(lengths):  # later rows are padding
                    np.testing.assert_allclose(actual[sequence, :length], expected[sequence, :length], atol=2e-5)
                    held = (x[0][sequence, :, : min(length, 4)] for x in (own, theirs))
                    np.testing.assert_allclose(*held, atol=2e-5)
        if not attributes:
            with pytest.raises(LuthierError, match="seqlens_k does not fit"):
                library.run(step(tokens, [14], own) | {"x3": np.int32([20])})


def test_chunks_that_are_padded_differently():
    net = MicrosoftNet()
    step, added = decoder(net, counted=True), [3, 1]
    net.inputs = step(net.normal(2, 3, 128), [7, 3], [net.normal(2, 2, 8, 16) for _ in range(2)], added)
    case = net.case()
    actual, expected = evaluate_graph(import_model(case.model), case.inputs), run_reference(case.model, case.inputs)
    for sequence, count in enumerate(added):
        np.testing.assert_allclose(*(next(iter(x.values()))[sequence, :count] for x in (actual, expected)), atol=2e-5)


@pytest.mark.parametrize("form", ["attention-cached-n", "multi-cached", "rotary-part", "grouped-packed"])
def test_in_float16(form):
    net = MicrosoftNet()
    outputs = FORMS[form](net)
    net.to_float16()
    check_at(net, *outputs, tolerance=3e-3, **sizes(3, 1, 6))


def test_forms_that_onnx_runtime_has_only_for_gpus_match_their_spelt_out_forms():
    net = MicrosoftNet(opset=23)
    packed, x, weights = net.input(2, 5, 2, 3, 4), net.input(2, 5, 6), net.weights(6, 24)
    parts = [net.Reshape(net.Gather(packed, part, axis=3), [2, 5, 8]) for part in range(3)]
    plain, mask = (
        partial(net.Attention, q_num_heads=2, kv_num_heads=2),
        np.tri(7, dtype=np.int32) + np.zeros((2, 1, 1, 1), np.int32),
    )
    projected = net.Split(net.MatMul(x, weights), axis=2, num_outputs=3, outputs=3)
    pairs = {
        net.own("MultiHeadAttention", packed, num_heads=2): plain(*parts),
        net.own("MultiHeadAttention", parts[0], net.Gather(packed, [1, 2], axis=3), num_heads=2): plain(*parts),
        net.own("Attention", x, weights, None, mask, num_heads=2): plain(*projected, is_causal=1),
    }
    check_at(net, *pairs, reference=pairs.values())


@pytest.mark.parametrize("attributes", [{}, {"qk_norm_epsilon": 0.5}, {"q_norm_epsilon": 2.0, "k_norm_epsilon": 0.1}])
def test_heads_are_normalised_before_they_are_rotated(attributes):
    """ONNX Runtime has this only for GPUs, so its node is given heads that are normalised already."""
    net = MicrosoftNet(opset=23)
    query, key, value = (net.input(1, 3, width) for width in (64, 32, 32))
    rest = value, net.input(1, 2, 2, 16), net.input(1, 2, 2, 16), np.int32([4]), np.int32(5), *tables(net, 8)
    scales = net.normal(2, 16)
    attend = partial(net.own, "GroupQueryAttention", num_heads=4, kv_num_heads=2, do_rotary=1, outputs=3)

    def normalised(x, scale, side):
        epsilon = attributes.get(f"{side}_norm_epsilon", attributes.get("qk_norm_epsilon", 1e-6))
        return net.Reshape(net.RMSNormalization(net.Reshape(x, [-1, 16]), scale, epsilon=epsilon), [1, 3, -1])

    spelt = attend(*map(normalised, (query, key), scales, "qk"), *rest)
    expected = run_reference(net.case(*spelt).model, net.inputs)
    own = attend(query, key, *rest, *[None] * 5, *scales, **attributes)
    actual = evaluate_graph(import_model(net.case(*own).model), net.inputs)
    assert_same(dict(zip(expected, actual.values(), strict=True)), expected)


@pytest.mark.parametrize("form", ["attention-n", "quantised", "multi-cached", "grouped-window", "standard"])
def test_attention_is_one_operator(form):
    net = MicrosoftNet()
    graph = check_at(net, *FORMS[form](net), **sizes(1, 3, 4))
    assert operators(graph).count("attention") == 1
    assert graph.unfused == ()


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (partial(attention, do_rotary=1), "do_rotary is not supported"),
        (partial(attention, qkv_hidden_sizes=[8, 16]), "must have three numbers"),
        (partial(multi_head, num_heads=3), "does not have 3 heads"),
        (partial(rotary, rotary_embedding_dim=4), "does not have 0 heads"),
        (partial(grouped, pairs=9), "do not fit heads of 16"),
        (partial(grouped, sliding_window_cache=1), "needs a local_window_size"),
    ],
)
def test_a_node_that_cannot_be_built_is_named(build, words):
    net = MicrosoftNet()
    outputs = build(net)
    net.inputs = net.inputs_at(**sizes(1, 3, 4))
    with pytest.raises(ModelError, match=f"node .*{words}"):
        import_model(net.case(*outputs).model)


@pytest.mark.slow
def test_a_merged_decoder_has_a_branch_with_a_cache_and_one_without(tmp_path):
    net = MicrosoftNet(n=(1, 2, (1,)), t=(1, 5, (1,)), p=(0, 9, (4,)))
    x, past, weights = net.ranged("n", "t", 8), [net.ranged("n", 2, "p", 4) for _ in range(2)], net.weights(8, 8)
    weights, use_cache = net.constant(weights), net.ranged(1, make=whole_numbers(0, 2, bool))

    def branch(*cache):
        operands = net.MatMul(x, weights), x, x, None, None, None, *cache
        return net.own("MultiHeadAttention", *operands, num_heads=2, unidirectional=1, outputs=3)

    branches = {"then_branch": net.graph(lambda: branch(*past)), "else_branch": net.graph(branch)}
    check_sizes(net, tmp_path, *net.If(use_cache, outputs=3, **branches), sizes=6)
