"""Each mistake is named in plain words, at the user's line."""

import inspect
import re

import pytest

from luthier import LuthierError, te, template
from luthier.schedules.space import Rejected
from tests.schedules.harness import TARGETS
from tests.template.nests import space_of
from tests.template.test_nests import kernel_of, opencl_target, product


def fault_of(function, target=TARGETS[0]):
    with pytest.raises(Rejected) as caught:
        kernel_of(space_of(function), product(5, 6, 7), target)
    return str(caught.value)


# Each stands within a parallel loop over `i`, and is wrong on its own line.
MISTAKES = [
    (lambda n, a, b, i: n.variable(a[i + 1, 0]), 'reads axis 0 of "input 0", which has 5 elements, at 5 when position'),
    (lambda n, a, b, i: n.variable(b[0, n.vector(4, 4)]), 'reads axis 1 of "input 1", which has 7 elements, at 7'),
    (lambda n, a, b, i: n.output.__setitem__((i, i - 1), 0), 'writes axis 1 of "output", which has 7 elements, at -1'),
    (lambda n, a, b, i: n.buffer(4).__setitem__(i, 0), 'writes axis 0 of "the buffer of line'),
    (lambda n, a, b, i: [n.variable(a[0, k]) for k in n.loop(i, i + 3)], "which has 6 elements, at 6"),
    (lambda n, a, b, i: 1 // 0, "ZeroDivisionError: "),
    (lambda n, a, b, i: n.attributes["strides"], "KeyError: 'strides'"),
    (lambda n, a, b, i: a.__setitem__((0, 0), 1), '"input 0" cannot be written'),
    (lambda n, a, b, i: n.variable(n.output[0, 0]), "the output is read"),
    (lambda n, a, b, i: n.variable(te.placeholder(3, name="x")[0]), '"x" is not one of the template\'s arrays'),
    (lambda n, a, b, i: n.variable(a[0, n.vector(0, 2)] + a[0, n.vector(0, 3)]), "vectors of [2, 3] lanes"),
    (lambda n, a, b, i: n.variable().set(a[0, n.vector(0, 2)]), "a vector of 2 is stored in 1 element"),
    (lambda n, a, b, i: n.variable().set(a[0, 0].astype("int32")), "holds float32, and is given int32"),
    (lambda n, a, b, i: n.variable(*n.loop(3)), "is used outside its loop"),
    (lambda n, a, b, i: n.variable(*[n.variable() for _ in n.loop(2)]), "is used outside the block that made it"),
    (lambda n, a, b, i: n.variable(te.if_then_else((j := n.vector(0, 4)) < i, n.variable(like=j), 0)), "a vector var"),
    (lambda n, a, b, i: n.when(a[0, 0] > 0), "a condition on data"),
    (lambda n, a, b, i: list(n.loop(a[0, 0])), "a loop's bound is <te.Expr float32>"),
    (lambda n, a, b, i: list(n.parallel(2)), "stands within a loop"),
    (lambda n, a, b, i: list(n.tiles(4, 0)), "a tile's size is 0"),
    (lambda n, a, b, i: n.vector(0, 65), "the limit is 64"),
    (lambda n, a, b, i: n.buffer(4, scope="global"), "cannot be made here"),
    (lambda n, a, b, i: n.dot_add(a[0, 0], 1, 2), "nest.dot_add is given 1 of float32"),
    (lambda n, a, b, i: n.across(a[0, 0], "mean"), 'no operation "mean"'),
    (lambda n, a, b, i: [n.knob("x", [1]) for _ in "12"], "is asked for twice"),
    (lambda n, a, b, i: n.knob("code", [1]), 'a knob is called "code"'),
    (lambda n, a, b, i: n.knob("x", [0.5]), "a knob has the option 0.5"),
    (lambda n, a, b, i: n.knob("x", range(10**12)), "over 4096 options"),
    (lambda n, a, b, i: range(i), "is no Python number"),
]


@pytest.mark.parametrize(("mistake", "words"), MISTAKES, ids=[words for _, words in MISTAKES])
def test_a_mistake_points_to_its_line(mistake, words):
    def function(nest, a, b):
        for (i,) in nest.parallel(5):
            mistake(nest, a, b, i)

    fault = fault_of(function)
    assert words in fault
    assert re.search(rf"test_template_mistakes.py, line {mistake.__code__.co_firstlineno}: ", fault)


def breaks(nest, a, b):
    for (i,) in nest.parallel(5):
        for j in nest.loop(7):
            nest.output[i, j] = 0
            break


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (breaks, f"the loop at line {inspect.getsourcelines(breaks)[1] + 2} is left early"),
        (lambda nest, a, b: None, "it stores no result"),
        (lambda nest, a, b: nest.variable(), "outside any parallel loop"),
        (lambda nest, a: None, "takes 2 positional arguments but 3 were given"),
        (lambda nest, a, b: [nest.barrier() or nest.buffer(1, scope="global") for _ in range(10**9)], "over 20000"),
    ],
)
def test_a_mistake_of_the_whole(function, words):
    fault = fault_of(function)
    assert words in fault and "test_template_mistakes.py, line " in fault


def test_a_barrier_that_some_threads_miss():
    def function(nest, a, b):
        for _ in nest.parallel(1, threads=4):
            with nest.when(nest.thread < 2):
                nest.barrier()

    assert "some threads may not reach this barrier" in fault_of(function, opencl_target())


X = te.placeholder(4, name="x")
Y = te.compute(4, lambda i: X[i] + 1)


@pytest.mark.parametrize(
    ("arguments", "keywords", "words"),
    [
        (('a"*/', "MatMul"), {}, "a template is called"),
        (("mine", "Softmax"), {}, 'name one of "MatMul", "Conv"'),
        (("mine", "MatMul"), {"domain": "com.example"}, "define it with te.register first"),
        (("mine", "MatMul"), {"version": 0}, "the version of"),
        (("mine", "Conv"), {"layout": "NHWC"}, "the layout of"),
        (("mine", "MatMul"), {"inputs": [X]}, "goes with a te formula"),
        (("mine", Y), {}, 'the placeholder "x" is needed'),
        (("mine", X), {}, "of the wrong kind"),
        (("mine", print), {}, "must be tensors"),
    ],
)
def test_a_registration_that_is_refused(arguments, keywords, words):
    with pytest.raises(LuthierError, match=re.escape(words)):
        template.register(*arguments, **keywords)
