"""Tensors of other libraries in the host's memory."""

import gc
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import luthier
from luthier.errors import UsageError
from luthier.library.abi import DTYPE_NAMES, numpy_dtype
from luthier.runtime import dlpack
from luthier.runtime.tensors import Tensor, as_array
from tests.frontend.models import Net


def foreign(array, **more):
    """Has the protocol, and nothing else."""
    return SimpleNamespace(**{"__dlpack__": array.__dlpack__, "__dlpack_device__": array.__dlpack_device__} | more)


def test_a_model_takes_anything_with_the_protocol(tmp_path):
    net = Net()
    result = net.Neg(net.input(3, 4))
    luthier.compile(net.case().model, tmp_path / "model.so")
    array = net.normal(9, 5)[1::2, 3:0:-1].T
    with luthier.load(tmp_path / "model.so") as model:
        references = sys.getrefcount(array)
        for _ in range(2):
            np.testing.assert_array_equal(model.run({"x0": foreign(array)})[result], -array, strict=True)
        assert sys.getrefcount(array) == references
        with pytest.raises(UsageError, match="expected dtype float32, got float64"):
            model.run({"x0": foreign(array.astype(np.float64))})
        with pytest.raises(UsageError, match="device of DLPack's type 10"):
            model.run({"x0": foreign(array, __dlpack_device__=lambda: (10, 0))})
        copying = foreign(array, __dlpack_device__=lambda: (2, 0), __array__=lambda *_, **__: array)
        np.testing.assert_array_equal(model.run({"x0": copying})[result], -array)


@pytest.mark.slow
@pytest.mark.parametrize("name", DTYPE_NAMES.values())
def test_pytorch_agrees_on_types_strides_and_ownership(name):
    import torch

    values = np.arange(24).reshape(4, 6).astype(dtype := numpy_dtype(name))
    tensor, expected = torch.arange(24).reshape(4, 6).to(getattr(torch, name))[1:, ::2].T, values[1:, ::2].T
    np.testing.assert_array_equal(as_array(tensor, Tensor("x", dtype, (3, 3))), expected, strict=True)
    loan = dlpack.borrow(tensor)
    assert (loan.address, loan.dtype, loan.strides) == (tensor.data_ptr(), name, expected.strides)
    for version in (None, (1, 0)):
        owner = values.copy()
        taken = torch.from_dlpack(dlpack.lend(owner, owner.ctypes.data, (4, 6), dtype, (1, 0), version))
        owner = weakref.ref(owner)
        gc.collect(0)
        assert owner() is not None and taken.dtype == tensor.dtype and taken.tolist() == values.tolist()
        del taken
        assert owner() is None


@pytest.mark.slow
def test_a_view_that_pytorch_negates_lazily_keeps_its_sign():
    import torch

    tensor = torch.tensor([1 + 2j, 3 - 4j]).conj().imag
    assert as_array(tensor, Tensor("x", np.dtype(np.float32), (2,))).tolist() == [-2, 4]
    assert torch.from_dlpack(dlpack.borrow(tensor).capsule).tolist() == [-2, 4]
