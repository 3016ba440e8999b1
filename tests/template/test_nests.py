"""The loops that templates write, between guard pages and on awkward views, against the evaluator."""

import operator
from pathlib import Path

import numpy as np
import pytest

from luthier import te, template
from luthier.graph.fusion import partition
from luthier.graph.nodes import Value
from luthier.ir.types import INT8
from luthier.schedules.catalogue import SPACES, users_spaces_for
from luthier.schedules.lowering import lower, preferred_views
from luthier.schedules.space import Rejected, adapt
from luthier.te.building import graph_of
from tests.emulation import opencl
from tests.gpu.libraries import opencl_target
from tests.schedules.harness import TARGETS, Tracer, check_kernel, check_random_schedule, run_kernel
from tests.template import nests
from tests.template.nests import space_of

SHAPES = [(7, 13, 37), (1, 1, 1), (6, 8, 48)]


def product(rows, depth, columns, constant=True):
    t = Tracer()
    right = (t.constant if constant else t.input)(depth, columns)
    t.relu(t.add(t.matmul(t.input(rows, depth), right, transposed=False), t.constant(columns)))
    return t.task()


def kernel_of(space, task, target, **answers):
    instance = adapt(space, task, target, answers)
    return lower(instance, preferred_views(instance))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("function", [nests.panels, nests.in_two_passes])
def test_a_product_and_the_work_fused_after_it(function, seed):
    task, target = product(*SHAPES[seed], constant=seed != 2), TARGETS[-1 - seed % len(TARGETS)]
    check_random_schedule(space_of(function), task, target, np.random.default_rng(seed), 2e-5)


@pytest.mark.parametrize("constant", [True, False])
def test_only_constants_are_packed_at_open(constant):
    kernel = kernel_of(space_of(nests.panels), product(4, 4, 4, constant), TARGETS[0])
    assert (len(kernel.prepare), len(kernel.phases)) == ((1, 1) if constant else (0, 2))


@pytest.mark.parametrize("layout", ["plain", "channels-last"])
def test_a_convolution(layout):
    t = Tracer()
    t.relu(
        t.conv(
            t.input(2, 3, 7, 9), t.constant(19, 3, 3, 2), strides=(2, 1), pads=(1, 2, 0, 1), dilations=(1, 2), groups=1
        )
    )
    space = space_of(nests.convolution, "Conv", layout=layout)
    assert adapt(space, t.task(), TARGETS[-1], {}).schedule.layouts == (layout, "plain", layout)
    check_random_schedule(space, t.task(), TARGETS[-1], np.random.default_rng(1), 2e-5)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_the_dot_product_of_bytes(dtype):
    t, random = Tracer(), np.random.default_rng(0)
    a, b = random.integers(256, size=(3, 12)).astype(dtype), random.integers(256, size=(12, 19)).astype("int8")
    t.matmul(t.input(3, 12, dtype=dtype), Value("weights", b.shape, INT8, b), transposed=False)
    kernel = kernel_of(space_of(nests.bytes_by_fours), t.task(), TARGETS[-1])
    np.testing.assert_array_equal(run_kernel(kernel, TARGETS[-1], [a, b], random), a.astype(int) @ b)


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.slow
def test_work_groups_share_local_memory(constant):
    opencl()
    task, target = product(3, 19, 11, constant), opencl_target()
    kernel = kernel_of(space_of(nests.through_local_memory), task, target)
    assert kernel.phases[-1].shared and kernel.phases[-1].threads == 8
    check_kernel(task, kernel, target, np.random.default_rng(0), 2e-5, "")


@pytest.mark.parametrize(
    ("function", "target", "reason"),
    [
        (nests.through_local_memory, TARGETS[0], "it is for a GPU"),
        (nests.panels, opencl_target(), "no work-group"),
        (nests.through_local_memory, opencl_target(most_threads=4), "above the device's limit of 4"),
        (nests.through_local_memory, opencl_target(shared_bytes=16), "take over 16 bytes"),
    ],
)
def test_what_a_device_cannot_run_is_declined(function, target, reason):
    with pytest.raises(Rejected, match=reason):
        adapt(space_of(function), product(4, 4, 4), target, {})


def test_a_formula_is_matched_and_its_inputs_keep_their_order():
    def lookup(rows, scale):
        table, ids = te.placeholder((rows, 21), name="table"), te.placeholder(5, "int64", name="ids")
        factors = te.constant(np.arange(21, dtype="float32"))
        return [table, ids], te.compute((5, 21), lambda i, j: factors[j] * table[ids[i], j] * scale)

    def task_of(inputs, output):
        (task,) = partition(graph_of(inputs, output)).tasks
        return task

    inputs, output = lookup(9, 2)

    @template.register("lookup", output, inputs=inputs)
    def rows(nest, table, ids, factors):
        assert (table.is_constant, ids.dtype, factors.is_constant) == (False, "int64", True)
        for (i,) in nest.parallel(5):
            for j in nest.vectors(0, 21):
                nest.output[i, j] = table[ids[i], j] * factors[j] * 2

    task = task_of(*lookup(9, 2))
    assert users_spaces_for(task) == [SPACES["template:lookup"]]
    assert not users_spaces_for(task_of(*lookup(9, 3))) + users_spaces_for(task_of(*lookup(10, 2)))
    random = np.random.default_rng(0)
    factors, table, ids = np.arange(21.0), random.integers(99, size=(9, 21)), random.integers(9, size=5)
    arrays = [{each.shape: each for each in (factors, table, ids)}[each.shape] for each in task.inputs]
    result = run_kernel(kernel_of(SPACES["template:lookup"], task, TARGETS[0]), TARGETS[0], arrays, random)
    np.testing.assert_array_equal(result, table[ids] * factors * 2)


def test_augmented_assignments_change_a_variable_as_they_change_an_array():
    changes = [(operator.isub, 7), (operator.imul, 3), (operator.ifloordiv, 4), (operator.imod, 9), (operator.ipow, 2)]
    x = te.placeholder(24, "int32")
    output = te.compute(24, lambda i: x[i] + 1)

    @template.register("augmented", output, inputs=[x])
    def augmented(nest, source):
        for (i,) in nest.parallel(24):
            variable = nest.variable(source[i])
            for change, number in changes:
                assert change(variable, number) is variable
            nest.output[i] = variable

    (task,) = partition(graph_of(x, output)).tasks
    array, kernel = np.arange(24, dtype="int32"), kernel_of(SPACES["template:augmented"], task, TARGETS[0])
    result = run_kernel(kernel, TARGETS[0], [array], np.random.default_rng(0))
    np.testing.assert_array_equal(result, ((array - 7) * 3 // 4 % 9) ** 2)


def test_the_manual_names_everything_and_its_template_is_right():
    text = (Path(__file__).parents[2] / "docs" / "templates.md").read_text()
    assert [name for name in vars(template.Nest) if not name.startswith("_") and f"nest.{name}" not in text] == []
    exec(text.split("```python\n")[1].split("```")[0], {})
    check_random_schedule(SPACES["template:rows"], product(*SHAPES[0]), TARGETS[0], np.random.default_rng(0), 2e-5)
