"""ONNX Runtime's forms of attention. Sizes: n sequences of t new tokens, p cached ones, and k = p + t keys."""

from functools import partial

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.frontend.microsoft.nets import MicrosoftNet, check_at, whole_numbers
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
