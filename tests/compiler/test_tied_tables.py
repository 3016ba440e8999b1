"""A table of embeddings that the last layer reads too is stored once, and is in memory once."""

import numpy as np
import pytest
from onnx import helper

import luthier
from luthier.compiler.pipeline import Assembler, choose, read_model
from luthier.compiler.select.costs import Costs
from luthier.errors import ModelError
from luthier.ir.extents import Dim
from luthier.library.routines import flatten, used
from luthier.target import parse_target
from tests.emulation import opencl
from tests.frontend.models import assert_same, run_reference
from tests.sizes.harness import RangedNet, check_sizes

WORDS, WIDTH = 301, 80
FLOAT_FORMS = ("shared", "transposed for the look-up", "transposed for the product", "twice", "twice, transposed")


class Decoder(RangedNet):
    def model(self, *outputs):
        model = super().model(*outputs)
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        return model


def network(seed=0):
    net = Decoder(opset=21, seed=seed, n=(1, 20))
    return net, net.ranged("n", make=lambda random, shape: random.integers(-WORDS, WORDS, shape))


def floats(form, seed=0, dtype=np.float32, change=0):
    """Return the net, its outputs, and the bytes of its table. `change` is added to one element of a second copy."""
    net, tokens = network(seed)
    table = net.normal(WORDS, WIDTH).astype(dtype)
    copy = table.copy()
    copy[-1, -1] += change

    def stored(array):
        return net.constant(array) if dtype == np.float32 else net.Cast(array, to=1)

    first = stored(table.T if form == "transposed for the look-up" else table)
    rows = net.Gather(net.Transpose(first) if form == "transposed for the look-up" else first, tokens)
    product = {
        "shared": lambda: net.Gemm(rows, first, transB=1),
        "transposed for the look-up": lambda: net.MatMul(rows, first),
        "transposed for the product": lambda: net.MatMul(rows, net.Transpose(first)),
        "twice": lambda: net.Gemm(rows, stored(copy), transB=1),
        "twice, transposed": lambda: net.MatMul(rows, stored(copy.T)),
    }
    return net, (rows, product[form]()), table.nbytes


def in_blocks(bits, has_zeros):
    (net, tokens), blocks = network(), WIDTH // 16
    codes = net.random.integers(256, size=(WORDS, blocks, 2 * bits), dtype=np.uint8)
    zeros = [net.random.integers(256, size=(WORDS, -(-blocks * bits // 8)), dtype=np.uint8)] * has_zeros
    arrays = [codes, net.normal(WORDS, blocks), *zeros]
    table, *others = map(net.constant, arrays)
    form = {"bits": bits, "block_size": 16, "domain": "com.microsoft"}
    rows = net.Reshape(table, np.array([WORDS, -1]))
    net.nodes.append(helper.make_node("GatherBlockQuantized", [rows, tokens, *others], ["rows"], **form))
    net.nodes.append(helper.make_node("MatMulNBits", ["rows", table, *others], ["logits"], K=WIDTH, N=WORDS, **form))
    return net, ("rows", "logits"), sum(array.nbytes for array in arrays)


def check_once(net, outputs, size, target="host"):
    model = read_model(net.model(*outputs), dims={"n": Dim(1, 20, (1, 12))})
    program = Assembler(model).program([choose(model, Costs(parse_target(target, 2)))])
    steps = [step for plan in program.variants[0].plans for step in flatten(plan.steps)]
    assert size <= sum(weight.nbytes for weight in program.weights) < size + 100
    assert sum(program.weights[number].nbytes for number in used("weight", steps)) < 100
    assert size <= sum(program.packings[number].size for number in used("packed", steps)) < 1.2 * size


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        ("twice, transposed", np.float32),
        *(slow(form, np.float32) for form in FLOAT_FORMS[:-1]),
        slow("twice, transposed", np.float16),
    ],
)
def test_floats(form, dtype, tmp_path):
    net, outputs, size = floats(form, dtype=dtype)
    check_once(net, outputs, size)
    check_sizes(net, tmp_path, *outputs, sizes=3)


@pytest.mark.parametrize(("bits", "has_zeros"), [(4, True), slow(4, False), slow(8, True), slow(2, True)])
def test_weights_in_blocks(bits, has_zeros, tmp_path):
    net, outputs, size = in_blocks(bits, has_zeros)
    check_once(net, outputs, size)
    check_sizes(net, tmp_path, *outputs, sizes=3)


@pytest.mark.slow
def test_arm():
    check_once(*floats("twice, transposed"), "aarch64-linux")
    check_once(*in_blocks(4, True), "aarch64-linux")


@pytest.mark.slow
@pytest.mark.parametrize("form", FLOAT_FORMS[3:])
def test_tables_that_differ_in_one_element_stay_apart(form, tmp_path):
    net, outputs, _ = floats(form, change=1)
    check_sizes(net, tmp_path, *outputs, sizes=0)


@pytest.mark.slow
def test_a_gpu_reads_the_one_stored_table(tmp_path):
    opencl()
    net, outputs, _ = floats("twice, transposed")
    check_sizes(net, tmp_path, *outputs, sizes=1, targets=["opencl"])


@pytest.mark.parametrize("is_tied", [True, slow(False)])
def test_new_weights(is_tied, tmp_path):
    def model(seed, change):
        net, outputs, _ = floats("twice, transposed", seed, change=change)
        return net.model(*outputs)

    library, params, inputs = tmp_path / "net.so", tmp_path / "new.params", {"x0": np.array([0, 17, WORDS - 1])}
    luthier.compile(model(0, not is_tied), library, dims={"n": 3}, weights="separate")
    assert luthier.weights(model(1, 0), library, params).weight_bytes == 4 * WORDS * WIDTH * (1 if is_tied else 2)
    with luthier.load(library, weights=params) as opened:
        assert_same(opened.run(inputs), run_reference(model(1, 0), inputs), 2e-5)
    if is_tied:
        with pytest.raises(ModelError, match="because they were tied or equal"):
            luthier.weights(model(1, 1), library, params)
