import gc
import sys
import threading
import weakref
from functools import partial
from unittest import mock

import numpy as np
import onnx
import pytest

import luthier
from luthier.compiler.pipeline import Assembler, read_model
from luthier.compiler.select.choice import Choice
from luthier.compiler.select.costs import Costs
from luthier.compiler.select.selection import select
from luthier.frontend import importing
from luthier.graph import builder
from luthier.graph.evaluate import evaluate_graph
from luthier.graph.pool import ArrayPool
from luthier.target import parse_target
from luthier.toolchain import write_library
from tests.frontend.models import Net, assert_same, run_reference


def network():
    net = Net()
    x = net.Conv(net.input(1, 64, 8, 8), net.normal(64, 64, 3, 3) / 24, pads=[1] * 4)
    x = net.BatchNormalization(x, net.normal(64), net.normal(64), net.normal(64), 1 + net.normal(64) ** 2)
    net.Add(net.Relu(x), net.input(1, 1, 1))
    return net.case(declared={"x0": ["n", 64, "h", "w"]}).model


SHAPES = [(1, 64, 8, 8), (2, 64, 5, 7), (1, 64, 12, 3)]


def inputs(shape):
    return {"x0": np.random.default_rng(0).standard_normal(shape, np.float32), "x1": np.float32([[[2]]])}


@pytest.mark.parametrize(
    "build", [luthier.compile, pytest.param(partial(luthier.tune, trials=9), marks=pytest.mark.slow)]
)
def test_the_inputs_pick_a_plan_and_the_plans_share_their_weights(build, tmp_path):
    model = luthier.load(build(network(), tmp_path / "model.so", shapes={"x0": SHAPES}).library)
    assert model.description["weight_bytes"] == 4 * (64 * 64 * 9 + 64)
    for shape in SHAPES * 2:
        assert_same(model.run(inputs(shape)), run_reference(network(), inputs(shape)))
    with pytest.raises(luthier.LuthierError, match=r"\[1, 64, 8, 8\] or \[2, 64, 5, 7\] or \[1, 64, 12, 3\], got"):
        model.run(inputs((1, 64, 9, 9)))


def with_constant_nodes(model):
    """Returns the model with its weights in Constant nodes, as Paddle exports them."""
    nodes = [onnx.helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in model.graph.initializer]
    graph = onnx.helper.make_graph([*nodes, *model.graph.node], "model", model.graph.input, model.graph.output)
    return onnx.helper.make_model(graph, opset_imports=model.opset_import)


def weight_bytes(partition):
    values = (value for graph in partition.all_graphs for node in graph.nodes for value in node.inputs)
    return sum({id(value.constant): value.bytes for value in values if value.constant is not None}.values())


@pytest.mark.parametrize("storage", ["initializers", "external", "nodes"])
def test_more_shapes_parse_fold_and_hold_the_weights_no_more_often(storage, tmp_path):
    model, path = with_constant_nodes(network()) if storage == "nodes" else network(), tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=storage == "external")

    def counts(shapes):
        with (
            mock.patch.object(importing, "read_onnx", wraps=importing.read_onnx) as parsing,
            mock.patch.object(builder, "fold", side_effect=counted),
        ):
            folds.clear()
            partition = read_model(path, {"x0": shapes})
        return parsing.call_count, sum(size > 64 for size in folds), weight_bytes(partition)

    def counted(*arguments):
        folds.append((result := fold(*arguments)).size)
        return result

    folds, fold = [], builder.fold
    assert counts(SHAPES) == counts(SHAPES[:1]) == (1, 1, 4 * (64 * 64 * 9 + 64))


@pytest.mark.parametrize("seed", range(4))
def test_shapes_share_only_the_folds_that_are_the_same(seed):
    random, net = np.random.default_rng(seed), Net()
    x = net.input(4, 4)
    size = net.Cast(net.Size(x), to=1)
    constants = [net.normal(4, 4), net.normal(4, 4)]
    steps = (
        lambda a, b: net.Sub(a, b),
        lambda a, b: net.Div(a, size),
        lambda a, b: net.Transpose(a),
        lambda a, b: net.LeakyRelu(a, alpha=float(random.choice([0.25, 0.5]))),
        lambda a, b: net.Softmax(a, axis=int(random.integers(2))),
    )
    for _ in range(24):
        first, second = (constants[number] for number in random.integers(len(constants), size=2))
        constants.append(steps[random.integers(len(steps))](first, second))
    net.MatMul(x, net.Concat(*constants, axis=1))
    model, shapes = net.case(declared={x: ["n", 4]}).model, [(1, 4), (2, 4), (3, 4)]
    for graph, shape in zip(read_model(model, {x: shapes}).graphs, shapes, strict=True):
        feed = {x: random.standard_normal(shape, np.float32)}
        assert_same(evaluate_graph(graph, feed), run_reference(model, feed))


def test_the_pool_frees_unused_arrays_and_never_mistakes_a_later_one_for_them():
    pool = ArrayPool()
    first = pool.get("zeros", lambda: np.zeros(4))
    assert pool.get("zeros", lambda: np.zeros(4)) is first
    key, reference = pool.key(first), weakref.ref(first)
    del first
    assert reference() is None
    assert key not in [pool.key(array) for array in [np.ones(4) for _ in range(8)]]


def test_a_kernel_that_fails_to_build_raises_and_leaves_the_interpreter_as_it_was(tmp_path):
    before = sys.getswitchinterval(), gc.get_threshold(), threading.active_count()
    with (
        mock.patch("luthier.compiler.pipeline.build_kernel", side_effect=luthier.LuthierError("no code")),
        pytest.raises(luthier.LuthierError, match="no code"),
    ):
        luthier.compile(network(), tmp_path / "model.so", shapes={"x0": SHAPES})
    assert (sys.getswitchinterval(), gc.get_threshold(), threading.active_count()) == before
    assert before[0] > 1e-3 and before[1][2] < 100  # and no earlier compile left them changed


def test_shapes_that_cannot_be_paired_are_refused(tmp_path):
    with pytest.raises(luthier.LuthierError, match='3 for "x0", 2 for "x1"'):
        luthier.compile(network(), tmp_path / "model.so", shapes={"x0": SHAPES, "x1": [(1, 1, 1), (64, 1, 1)]})


def test_constants_that_follow_from_a_shape_are_not_shared(tmp_path):
    net = Net()
    x = net.input(3)
    net.Mul(x, net.Cast(net.Size(x), to=1))
    built = luthier.compile(net.case(declared={x: ["n"]}).model, tmp_path / "model.so", shapes=[(3,), (5,)])
    for size in (3, 5):
        (result,) = luthier.load(built.library).run({x: np.ones(size, np.float32)}).values()
        assert result.tolist() == [size] * size


def test_plans_share_the_weights_that_they_pack_alike(tmp_path):
    net = Net()
    net.MatMul(net.input(4, 64), net.normal(64, 4))
    model, shapes = net.case(declared={"x0": ["n", 64]}).model, [(rows, 64) for rows in (40, 64, 97)]
    partition, costs = read_model(model, {"x0": shapes}), Costs(parse_target("x86-64-v2", 1))
    program = Assembler(partition).program([Choice("v2", select(partition, costs), costs)])
    assert (len(program.objects), len(program.packings)) == (3 + 1, 1)  # a product for each shape, and one packer
    write_library(program, tmp_path / "model.so")
    for shape in shapes:
        feed = {"x0": net.normal(*shape)}
        assert_same(luthier.load(tmp_path / "model.so").run(feed), run_reference(model, feed))
