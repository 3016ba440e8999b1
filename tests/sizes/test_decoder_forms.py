"""The ways in which exporters spell the parts of a decoder."""

import pytest
from onnx import helper

import luthier
from luthier.errors import OpenDimensions
from tests.frontend.models import Net, assert_same, check, operators, run_reference
from tests.sizes.harness import RangedNet, check_sizes


def rms_norm(net, x, width, form, axes=(-1,)):
    root = net.Sqrt(net.Add(net.ReduceMean(net.Pow(x, 2.0), axes=list(axes)), 1e-3))
    if form == "divide":
        return net.Mul(net.Div(x, root), net.normal(width))
    return net.Mul(net.normal(width), net.Mul(x, net.Reciprocal(root) if form == "reciprocal" else net.Div(1.0, root)))


def kernels(description):
    return [kernel["algorithm"] for kernel in description["variants"][0]["plans"][0]["kernels"]]


@pytest.mark.parametrize("form", ["divide", "reciprocal", "one over"])
def test_rms_normalisation_is_recognised(form):
    net = Net()
    rms_norm(net, net.input(2, 3, 5), 5, form)
    assert operators(check(net.case())) == ["layer_norm"]


def test_other_quotients_are_not_rms_normalisation():
    net = Net()
    x = net.input(2, 3, 5)
    root = net.Sqrt(net.Add(net.ReduceMean(net.Mul(x, x), axes=[-1]), 1e-3))
    outputs = net.Mul(x, net.Div(2.0, root)), net.Div(net.input(2, 3, 5), root), rms_norm(net, x, 5, "divide", [1])
    assert "layer_norm" not in operators(check(net.case(*outputs)))


def test_rms_normalisation_is_one_kernel(tmp_path):
    net = RangedNet(n=(1, 9))
    rms_norm(net, net.ranged(1, "n", 43), 43, "one over")
    assert kernels(check_sizes(net, tmp_path, sizes=2)) == ["normalisation"]


@pytest.mark.parametrize("rows", [(2, 3, 8), (2, 3, 2, 4)])
@pytest.mark.parametrize("result", [(2, 3, 6), (2, 3, 2, 3)])
def test_reshapes_around_gemm_do_not_part_it_from_its_activation(rows, result):
    net = Net()
    product = net.Gemm(net.Reshape(net.input(*rows), [-1, 8]), net.normal(6, 8), net.normal(6), transB=1)
    net.Relu(net.Reshape(product, list(result)))
    after = operators(check(net.case()))[-2]
    assert after == ("add" if len(result) == 3 else "reshape")


def test_the_hint_for_a_decoder_takes_prompts_and_steps(tmp_path):
    net = RangedNet()
    tokens, past = net.ranged("batch", "sequence_length", 4), net.ranged("batch", "past_sequence_length", 4)
    present = net.Concat(past, tokens, axis=1)
    model = net.model(net.ReduceSum(present, [1]), present)
    with pytest.raises(OpenDimensions) as refusal:
        luthier.compile(model, tmp_path / "decoder.so", state=[f"{past}={present}"])
    assert "--dim batch=1 --dim sequence_length=1..512 --dim past_sequence_length=0..2048" in refusal.value.hint


def test_without_state_a_masks_length_and_a_caches_width_need_no_range(tmp_path):
    nodes = [
        helper.make_node("Concat", ["past", "tokens"], ["present"], axis=1),
        helper.make_node("MatMul", ["attention_mask", "present"], ["sums"]),
    ]
    shapes = {"tokens": [1, "n", 4], "past": [1, "past", "width"], "attention_mask": [1, "past + n"]}
    shapes |= {"sums": None, "present": [1, "past + n", 4]}
    tensors = [helper.make_tensor_value_info(name, 1, shape) for name, shape in shapes.items()]
    graph = helper.make_graph(nodes, "decoder", tensors[:3], tensors[3:])
    model, net = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10), Net()
    luthier.compile(model, tmp_path / "decoder.so", dims={"n": (1, 3), "past": (0, 9)})
    with luthier.load(tmp_path / "decoder.so") as library:
        for count, past in [(3, 9), (1, 0), (1, 5)]:
            inputs = {"tokens": net.normal(1, count, 4), "past": net.normal(1, past, 4)}
            inputs["attention_mask"] = net.normal(1, past + count)
            assert_same(library.run(inputs), run_reference(model, inputs))
