"""Caches of 16-bit floats, which only attention reads."""

import numpy as np
import pytest

from luthier.ir.extents import most
from tests.emulation import opencl
from tests.frontend.microsoft.nets import MicrosoftNet, whole_numbers
from tests.state.harness import check_state, placements, renamed

DIMS = {"t": "1..9@4", "p": "0..20@11"}
FORMS = ["spelt", "standard", "multi_head", "grouped"]


def decoder(form, dtype=np.float16):
    """Return the model, its state, and inputs for a few runs."""
    net = MicrosoftNet(opset=23)

    def given(*shape):
        return net.ranged(*shape, make=lambda random, shape: random.standard_normal(shape).astype(dtype))

    def by_head(x):
        return net.Transpose(net.Reshape(x, [0, 0, -1, 16]), perm=[0, 2, 1, 3])

    heads = 2 if form == "multi_head" else 4
    query, key, value = new = [given(1, "t", 16 * count) for count in (heads, 2, 2)]
    past, mask = [given(1, 2, "p", 16) for _ in range(2)], None
    if form == "spelt":  # as PyTorch exports eager attention
        present = [net.Concat(cache, by_head(x), axis=2) for cache, x in zip(past, (key, value), strict=True)]
        key, value = (net.Reshape(net.Expand(net.Unsqueeze(x, [2]), [1, 2, 2, 1, 1]), [1, 4, -1, 16]) for x in present)
        scores = net.Mul(net.MatMul(by_head(query), net.Transpose(key, perm=[0, 1, 3, 2])), dtype(0.25))
        result = net.MatMul(net.CastLike(net.Softmax(net.Cast(scores, to=1)), query), value)
    elif form == "standard":
        result, *present = net.Attention(*map(by_head, new), None, *past, outputs=3)
    elif form == "multi_head":
        result, *present = net.own("MultiHeadAttention", *new, None, None, None, *past, num_heads=2, outputs=3)
    else:
        mask = net.ranged(1, "k", make=whole_numbers(1, 2, np.int64))
        lengths = net.Cast(net.Sub(net.ReduceSum(mask, [1]), [1]), to=6), net.Cast(net.Gather(net.Shape(mask), 1), to=6)
        tables = (turn(net.normal(32, 8)).astype(dtype) for turn in (np.cos, np.sin))
        settings = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3}
        result, *present = net.own("GroupQueryAttention", *new, *past, *lengths, *tables, **settings)
    runs = [
        {name: net.normal(1, tokens, net.declared[name][2]).astype(dtype) for name in new}
        | ({"attention_mask": np.ones((1, total), np.int64)} if mask else {})
        for tokens, total in ((9, 9), (1, 10), (3, 13), (1, 14))
    ]
    return renamed(net.model(result, *present), {mask: "attention_mask"}), dict(zip(past, present, strict=True)), runs


def is_whole(shape):
    """Whether this holds a head's row for more tokens than a run brings."""
    return len(shape) > 3 and shape[-1] == 16 and most(shape[-2]) > 9


@pytest.mark.parametrize("form", FORMS)
def test_only_attention_touches_a_whole_cache(form):
    model, state, _ = decoder(form)
    for _, placement in placements(model, state, dims=DIMS):
        assert placement.swaps == (False, False)
        steps = [x.ranged.steps[0] for x in placement.launches if any(is_whole(place.view.shape) for place in x.places)]
        assert [step.operator for step in steps if not step.attributes.get("in_place")] == ["attention"]


def test_new_values_go_straight_into_the_cache():
    model, state, _ = decoder("grouped", np.float32)
    *_, (_, prompt) = placements(model, state, dims=DIMS)
    writes = [launch for launch in prompt.launches if launch.task.steps[0].operator == "write_rows"]
    assert [launch.places[1].storage.kind for launch in writes] == ["arena", "input"]  # the keys are rotated


@pytest.mark.slow
@pytest.mark.parametrize(("form", "target"), [*((form, None) for form in FORMS), ("grouped", "opencl")])
def test_steps_match_onnx_runtime(form, target, tmp_path):
    if target:
        opencl()
    model, state, runs = decoder(form)
    empty = dict.fromkeys(state, np.zeros((1, 2, 0, 16), np.float16))
    check_state(model, tmp_path, lambda _: empty, runs, state, 1e-2, dims=DIMS, targets=target and [target])
