import numpy as np
import pytest

from luthier.runtime import load
from luthier.runtime.program import Call, TensorInfo
from tests.runtime.programs import X, Y, plan, program, write

NUMBERS = {np.float16: 10, np.float32: 1, np.float64: 11}
EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


def check(folder, symbol, x, dtype):
    tensors = [TensorInfo("x", NUMBERS[x.dtype.type], x.shape)], [TensorInfo("y", NUMBERS[dtype], x.shape)]
    with load(write(folder, program(plan(*tensors, [Call(symbol, x.size, (X, Y))])))) as model:
        result = model.run({"x": x})["y"]
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(result, x.astype(dtype), strict=True)
    np.testing.assert_array_equal(np.signbit(result), np.signbit(x))


def test_widening(tmp_path):
    check(tmp_path, "widen_half", EVERY_HALF, np.float32)


@pytest.mark.parametrize(("symbol", "dtype"), [("narrow_float", np.float32), ("narrow_double", np.float64)])
def test_narrowing_at_and_beside_every_tie(tmp_path, symbol, dtype):
    exact = np.append(EVERY_HALF[:0x7C00].astype(dtype), dtype(65536))
    ties = (exact[1:] + exact[:-1]) / 2
    extremes = np.array([1e-30, 1e30, np.inf, np.nan], dtype)
    x = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), extremes])
    check(tmp_path, symbol, np.concatenate([x, -x]), np.float16)
