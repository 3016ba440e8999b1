"""Large tensors bypass protobuf, and are held once."""

import io
import os
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from luthier.errors import ModelError
from luthier.frontend import import_model, parse_model
from luthier.frontend.files import read_onnx
from luthier.frontend.lifting import FEWEST_LIFTED, lift_tensors
from luthier.frontend.tensors import TensorReader
from luthier.graph.evaluate import evaluate_graph
from tests.frontend.models import Net

TYPES = ("FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE", "INT64", "UINT8", "BOOL", "INT4", "UINT4", "INT2")


def tensors_of(graph):
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield from [attribute.t] if attribute.HasField("t") else tensors_of(attribute.g)


def two_layers(width):
    net = Net()
    net.MatMul(net.MatMul(net.input(1, width), net.normal(width, width)), net.normal(width, width))
    return net.case()


def imported(path):
    """Return the graph, and the most bytes that importing held."""
    tracemalloc.start()
    try:
        return import_model(path), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("seed", range(4))
def test_a_file_gives_what_protobuf_reads_in_it(seed, tmp_path):
    random = np.random.default_rng(seed)

    def tensor(kind):
        dtype = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, kind))
        size = random.choice([3, FEWEST_LIFTED - 1, FEWEST_LIFTED, 4 * FEWEST_LIFTED + 1])
        return numpy_helper.from_array(random.integers(2, size=size).astype(dtype), kind)

    def graph(depth):
        nodes = [helper.make_node("Constant", [], ["c"], value=tensor("FLOAT"))]
        nodes += [helper.make_node("If", [], [], then_branch=graph(depth - 1))] if depth else []
        return helper.make_graph(nodes, "g", [], [], list(map(tensor, TYPES)), doc_string="x" * FEWEST_LIFTED)

    onnx.save(original := helper.make_model(graph(2)), path := tmp_path / "model.onnx")
    model, lifted = read_onnx(path)
    reader = TensorReader(path, lifted)
    for own, expected in zip(tensors_of(model.graph), tensors_of(original.graph), strict=True):
        assert len(own.raw_data) < FEWEST_LIFTED
        np.testing.assert_array_equal(reader.read(own, "").constant, TensorReader().read(expected, "").constant)
        own.raw_data = expected.raw_data
    assert model == original


@pytest.mark.parametrize("is_external", [False, True])
def test_weights_are_held_once_and_outlast_their_file(is_external, tmp_path):
    case, path = two_layers(512), tmp_path / "model.onnx"
    size, expected = case.model.ByteSize(), evaluate_graph(import_model(case.model), case.inputs)
    onnx.save(case.model, path, save_as_external_data=is_external)
    graph, peak = imported(path)
    assert peak < 1.2 * size
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    np.testing.assert_equal(evaluate_graph(graph, case.inputs), expected)


def test_a_second_import_does_not_read_reshaped_weights_again(tmp_path):
    net = Net()
    net.MatMul(net.input(1, 512), net.Reshape(net.normal(512, 16, 32), np.array([512, 512])))
    onnx.save(net.case().model, tmp_path / "model.onnx", save_as_external_data=True)
    model = parse_model(tmp_path / "model.onnx")
    first, second = imported(model), imported(model)
    assert second[1] < first[1] / 4


def test_weights_of_four_bits_are_not_held_unpacked(tmp_path):
    net, width, dtype = Net(opset=21), 512, helper.tensor_dtype_to_np_dtype(TensorProto.INT4)
    x = net.input(1, width)
    for _ in range(16):
        codes = net.random.integers(-8, 8, (width, width), np.int8).astype(dtype)
        x = net.MatMul(x, net.DequantizeLinear(codes, net.normal(4, width), axis=0, block_size=128))
    size = (model := net.case().model).ByteSize()
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    assert imported(tmp_path / "model.onnx")[1] < 2 * size


def test_external_data_that_changes_between_two_reads_is_refused(tmp_path):
    onnx.save(two_layers(64).model, tmp_path / "model.onnx", save_as_external_data=True, location="data")
    model = parse_model(tmp_path / "model.onnx")
    first, second = model.graph.initializer
    model.tensors.read(first, "first")
    os.utime(tmp_path / "data", (1, 1))
    with pytest.raises(ModelError, match="changed while it was read"):
        model.tensors.read(second, "second")


@pytest.mark.parametrize("change", [-4, -1, 4])
def test_a_large_tensor_of_the_wrong_length_is_damaged(change, tmp_path):
    model = two_layers(128).model
    model.graph.initializer[0].raw_data = bytes(4 * 128 * 128 + change)
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(ModelError, match="is damaged"):
        import_model(tmp_path / "model.onnx")


@pytest.mark.parametrize("kept", [20, 30_000, 100_000])
def test_a_file_that_ends_in_a_large_tensor_is_truncated(kept, tmp_path):
    (tmp_path / "model.onnx").write_bytes(two_layers(128).model.SerializeToString()[:kept])
    with pytest.raises(ModelError, match=f"truncated or damaged ONNX model .{kept:,} bytes"):
        import_model(tmp_path / "model.onnx")


@pytest.mark.parametrize("filling", [b"\0", b"\x08"], ids=["zeros", "tiny fields"])
def test_the_scan_does_not_walk_through_a_long_damaged_tail(filling):
    class Counting(io.BytesIO):
        reads = 0

        def read(self, size):
            self.reads += 1
            return super().read(size)

    file = Counting(content := two_layers(2).model.SerializeToString() + filling * (1 << 20))
    assert lift_tensors(file, len(content)) == (content, {})
    assert file.reads < 5000
