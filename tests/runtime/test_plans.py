"""Steps, memory and variants, through the Python loader."""

import ctypes
import os
from dataclasses import replace

import numpy as np
import pytest

from luthier.errors import DeviceError, UsageError
from luthier.library.program import Address, Branch, Call, Copy, Loop, Packing, TensorInfo
from luthier.runtime import describe, load
from luthier.target import host_features, usable_cores, x86
from luthier.toolchain import link_objects
from luthier.toolchain.sources import RUNTIME_FOLDER
from tests.runtime.programs import ARENA, BOOL, INT64, PACKED, PLATFORM, WEIGHT, X, Y, floats, plan, program, write
from tests.target.cgroups import CASES, mount
from tests.toolchain.objects import compile_c

SECOND, THIRD = Address("input", 1), Address("input", 2)


def test_branches_and_loops_nest(tmp_path):
    counter, going = Address("output", 1), ARENA
    test = Call("below", 1, (Y, WEIGHT, going))
    step = Branch(THIRD, (Call("add", 1, (Y, Y, Y)),), (Call("add", 1, (Y, X, Y)), Call("add", 1, (Y, X, Y))))
    inputs = [floats("x"), TensorInfo("limit", INT64, ()), TensorInfo("double", BOOL, ())]
    steps = [Copy(X, Y, 4), test, Loop(counter, SECOND, going, (step, test))]
    only = plan(inputs, [floats("y"), TensorInfo("count", INT64, ())], steps, 1)
    with load(write(tmp_path, program(only, weights=[np.array(100, np.float32)]))) as model:
        for x, limit, double in [(3, 4, True), (3, 50, True), (3, 50, False), (3, 0, True), (3, -1, True), (200, 5, 0)]:
            y, count = x, 0
            while count < limit and y < 100:
                y, count = y * 2 if double else y + 2 * x, count + 1
            result = model.run({"x": np.float32(x), "limit": limit, "double": bool(double)})
            assert list(result.items()) == [("y", y), ("count", count)]
            assert result["y"].shape == ()


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_call_that_alternates_goes_backwards_in_odd_turns_alone(tmp_path, turns):
    """Each item adds to the next one's place, so the result shows their order."""
    chained = Call("add", 5, (Y, Address("output", 0, 4), Address("output", 0, 4)), alternates=True)
    steps = [Copy(X, Y, 24), Loop(ARENA, SECOND, None, (chained,)), chained]
    only = plan([floats("x", 6), TensorInfo("turns", INT64, ())], [floats("y", 6)], steps, 8)
    x = np.float32([1, 2, 4, 8, 16, 32])
    y = x.copy()
    for backwards in [*(turn % 2 for turn in range(turns)), False]:
        for item in range(5)[:: -1 if backwards else 1]:
            y[item + 1] += y[item]
    with load(write(tmp_path, program(only)), 1) as model:
        assert model.run({"x": x, "turns": turns})["y"].tolist() == y.tolist()


@pytest.mark.parametrize("threads", [1, 3])
def test_a_kernel_status_becomes_its_message_and_the_model_lives_on(tmp_path, threads):
    call = Call("gather", 50, (WEIGHT, X, Y), errors=('node "a%s" got a negative index',))
    only = plan([TensorInfo("index", INT64, (50,))], [floats("y", 50)], [call])
    table, index = np.array([5, 6, 7, 8], np.float32), np.arange(50) % 4
    with load(write(tmp_path, program(only, weights=[table])), threads) as model:
        with pytest.raises(UsageError, match='node "a%s" got a negative index'):
            model.run({"index": np.r_[index[:-1], -1]})
        with pytest.raises(UsageError, match="status 2"):
            model.run({"index": np.r_[4, index[1:]]})
        np.testing.assert_array_equal(model.run({"index": index})["y"], table[index])


def test_a_failed_packing_fails_open(tmp_path):
    packing = Packing(4, (Call("gather", 1, (WEIGHT, WEIGHT, PACKED), errors=("bad weights",)),))
    only = plan([], [floats("y")], [Copy(PACKED, Y, 4)])
    path = write(tmp_path, program(only, weights=[np.array([-1])], packings=[packing]))
    with pytest.raises(UsageError, match="bad weights"):
        load(path)


def test_the_plan_is_chosen_by_shape(tmp_path):
    plans = [
        plan([floats("a", n), floats("b", n)], [floats("y", n)], [Call("modulo", n, (X, SECOND, Y))]) for n in (2, 5, 0)
    ]
    with load(write(tmp_path, program(*plans))) as model:
        assert model.inputs[0].shape == model.outputs[0].shape == (5,)
        for n in (5, 0, 2, 5):
            a, b = np.arange(n, dtype=np.float32) * 7, np.full(n, 4, np.float32)
            np.testing.assert_array_equal(model.run({"b": b, "a": a})["y"], a % b, strict=True)
        with pytest.raises(UsageError, match=r"expected shape \[2\] or \[5\] or \[0\], got \[3\]"):
            model.run({"a": a[:3], "b": b[:3]})
        with pytest.raises(UsageError, match=r"got \[\[2\], \[5\]\]"):
            model.run({"a": a[:2], "b": b})


def test_memory_is_aligned_and_packings_are_shared_in_order_of_use(tmp_path):
    places = (ARENA, Address("weight", 1), Address("packed", 2), PACKED)
    only = plan([], [TensorInfo("places", INT64, (4,))], [Call("locate", 4, (Y, *places))], 10)
    unused = Packing(4, (Call("gather", 1, (WEIGHT, Address("weight", 1), Address("packed", 1))),))
    weights = [np.zeros(3, np.uint8), np.array([-1])]
    path = write(tmp_path, program(only, weights=weights, packings=[Packing(4, ()), unused, Packing(100, ())]))
    with load(path) as one, load(path) as two:
        first, second = one.run({})["places"], two.run({})["places"]
    assert not (first % 64).any()
    assert first[3] - first[2] == 128
    assert first[0] != second[0]
    np.testing.assert_array_equal(first[1:], second[1:])


@pytest.mark.parametrize("space", ["arena", "packed", "weight"])
@pytest.mark.parametrize("size", [4096, 2 << 20])
def test_spare_zeros_follow_each_region(tmp_path, space, size):
    only = plan([], [floats("y", 64)], [Call("read_spare", 1, (Address(space, 0, size), Y))], size)
    contents = program(only, weights=[np.ones(size, np.uint8)], packings=[Packing(size, ())])
    with load(write(tmp_path, contents)) as model:
        assert not model.run({})["y"].any()


def test_weights_keep_their_values_in_any_memory_order(tmp_path):
    weights = [np.arange(6, dtype=np.int16).reshape(2, 3).T, np.zeros((0, 3), np.float32), np.array([True, False])]
    outputs = [TensorInfo("a", 5, (3, 2)), floats("b", 0, 3), TensorInfo("c", BOOL, (2,))]
    steps = [Copy(Address("weight", i), Address("output", i), weight.nbytes) for i, weight in enumerate(weights)]
    with load(write(tmp_path, program(plan([], outputs, steps), weights=weights))) as model:
        for result, weight in zip(model.run({}).values(), weights, strict=True):
            np.testing.assert_array_equal(result, weight, strict=True)


def variants(folder, features_by_name):
    """A library whose n-th variant answers n."""
    contents = program(weights=[np.arange(len(features_by_name), dtype=np.float32)])
    entries = [
        replace(
            contents.variants[0],
            name=name,
            features=frozenset(features),
            plans=(plan([], [floats("y")], [Copy(Address("weight", 0, 4 * n), Y, 4)]),),
        )
        for n, (name, features) in enumerate(features_by_name.items())
    ]
    return write(folder, replace(contents, variants=tuple(entries)))


def test_the_first_variant_that_fits_is_chosen_unless_one_is_named(tmp_path):
    path = variants(tmp_path, {"future": ["sse2", "avx9000"], "good": ["sse2"], "spare": []})
    assert describe(path)["selected"] == "good"
    for name, expected in [(None, ("good", 1)), ("spare", ("spare", 2))]:
        with load(path, variant=name) as model:
            assert (model.variant, model.run({})["y"]) == expected
            assert model.threads == usable_cores()
    with pytest.raises(DeviceError, match="future needs avx9000"):
        load(path, variant="future")
    with pytest.raises(UsageError, match='no variant "god"; the library has: future, good, spare'):
        load(path, variant="god")


def test_no_variant_fits(tmp_path):
    path = variants(tmp_path, {"future": ["avx9000"]})
    assert describe(path)["selected"] is None
    with pytest.raises(DeviceError, match="avx9000"):
        load(path)


def test_detected_features_are_those_that_linux_reports(tmp_path):
    path = variants(tmp_path, {feature: [feature] for feature in x86.V4.features})
    for feature in x86.V4.features:
        if feature in host_features():
            load(path, variant=feature).close()
        else:
            with pytest.raises(DeviceError, match=f"needs {feature}"):
                load(path, variant=feature)


@pytest.mark.parametrize(("membership", "files", "cores"), CASES)
def test_quota(tmp_path, membership, files, cores):
    objects = compile_c([RUNTIME_FOLDER / "os/chip.c", RUNTIME_FOLDER / "os/cores.c"], PLATFORM)
    (tmp_path / "cores.so").write_bytes(link_objects(objects, PLATFORM))
    (tmp_path / "membership").write_text(membership)
    quota = ctypes.CDLL(tmp_path / "cores.so").luthier_quota_cores
    assert quota(os.fsencode(tmp_path / "membership"), os.fsencode(mount(tmp_path, files))) == (cores or 2**31 - 1)
