"""Whole libraries of the operators that have no template, against ONNX Runtime and NumPy."""

import numpy as np
import pytest

import luthier
from benchmarks import automatic as benchmark
from luthier.errors import ModelError
from luthier.frontend import import_model
from luthier.graph.fusion import partition
from tests.frontend.cases import Dice, data, transposed_convolution
from tests.frontend.models import Net, assert_same, run_reference, single

SEEDS = [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))]


def built(case, folder):
    luthier.compile(case.model, folder / "net.so", threads=2)
    return luthier.load(folder / "net.so").run(case.inputs)


def u_net(seed):
    """Down, up and across, over one to three axes. Each layer writes the margins that the next one reads."""
    dice = Dice(seed)
    net, spatial, channels, taps = dice.net, 1 + seed % 3, dice.pick(3, 8, 20), dice.pick(2, 3, 4)
    x = net.input(dice.pick(1, 2), channels, *(dice.pick(2, 4, 10) for _ in range(spatial)))

    def weights(sources, results, size):
        return net.normal(sources, results, *[size] * spatial) / 8

    across = net.Relu(net.Conv(x, weights(16, channels, 3), net.normal(16), pads=[1] * 2 * spatial))
    down = net.Relu(net.Conv(across, weights(24, 16, 3), strides=[2] * spatial, pads=[1] * 2 * spatial))
    edges = {"pads": [(taps - 1) // 2] * 2 * spatial, "output_padding": [taps % 2] * spatial}
    up = net.ConvTranspose(down, weights(24, 16, taps), net.normal(16), strides=[2] * spatial, **edges)
    joined = net.Concat(up, across, axis=1) if seed % 2 else net.Add(up, across)
    net.Conv(joined, weights(5, 32 if seed % 2 else 16, 3), pads=[1] * 2 * spatial)
    return net.case()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", [u_net, transposed_convolution])
def test_a_library_matches_onnx_runtime(family, seed, tmp_path):
    case = family(seed)
    assert_same(built(case, tmp_path), run_reference(case.model, case.inputs))


@pytest.mark.parametrize("seed", [*SEEDS, *range(60, 70)])
def test_a_random_einsum_matches_numpy(seed, tmp_path):
    net, letters = Net(seed=seed), list("abcD")
    random = net.random
    extents, batch = dict(zip(letters, random.choice([1, 2, 7, 17], 4), strict=True)), (2, 3)[: random.integers(3)]
    terms = []
    for _ in range(random.integers(1, 5)):
        own = "".join(random.choice(letters, random.integers(4)))
        hidden = [random.choice([1, extent]) for extent in batch[random.integers(3) :]]
        place, shape = random.integers(len(own) + 1), [extents[letter] for letter in own]
        terms.append(own[:place] + "..." * bool(hidden) + own[place:])
        net.input(*shape[:place], *hidden, *shape[place:])
    equation = ",".join(terms)
    if random.integers(3):
        kept = random.permutation([letter for letter in letters if letter in equation])[random.integers(3) :]
        equation += "->" + "".join(kept) + "..." * ("..." in equation)
    net.Einsum(*net.inputs, equation=equation)
    (actual,) = built(net.case(), tmp_path).values()
    expected = np.einsum(equation, *(array.astype(np.float64) for array in net.inputs.values()))
    scale = np.einsum(equation, *map(np.abs, net.inputs.values())).max()
    assert actual.shape == expected.shape, equation
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * scale, err_msg=equation)


def test_a_chain_of_products_is_taken_in_the_cheap_order():
    case = single("Einsum", data(50, 50), data(50, 50), data(50), equation="ij,jk,k->i")
    assert sum(task.flops * count for task, count in partition(import_model(case.model)).tasks.items()) == 4 * 50 * 50


@pytest.mark.parametrize(
    ("equation", "words"),
    [
        ("ij,j1", "is not of the form"),
        ("i..j,jk", "is not of the form"),
        ("ij", "has 1 operands, and it has 2 inputs"),
        ("ijk,jk", '"ijk" in its equation does not fit an input with 2 axes'),
        ("ij,ik->jk", '"i" in its equation has the extents 2 and 3'),
        ("ii,jk", '"i" in its equation has the extents 3 and 2'),
        ("...j,...k", "an axis of the ellipsis in its equation has the extents 2 and 3"),
        ("ij,jk->iz", "is in no operand"),
        ("ij,jk->ii", "is repeated"),
    ],
)
def test_a_wrong_equation_is_explained(equation, words):
    with pytest.raises(ModelError, match="Einsum0") as caught:
        import_model(single("Einsum", data(2, 3), data(3, 4), equation=equation).model)
    assert words in str(caught.value)


@pytest.mark.slow
def test_every_tuned_candidate_passes_its_check(tmp_path):
    case = u_net(2)
    result = luthier.tune(case.model, tmp_path / "net.so", trials=20, tuner="random", time=30)
    assert (result.trials > 4, dict(result.failures)) == (True, {})
    assert_same(luthier.load(result.library).run(case.inputs), run_reference(case.model, case.inputs))


@pytest.mark.slow
@pytest.mark.parametrize("case", benchmark.CASES, ids=lambda case: case.name)
def test_the_benchmark_checks_and_times_both_sides(case):
    assert [0 < seconds < np.inf for seconds in benchmark.measure(case, threads=1, seconds=0)] == [True, True]
