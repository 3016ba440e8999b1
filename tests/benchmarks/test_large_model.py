"""The benchmark of a large decoder runs, and its model is right and is stored once."""

import numpy as np
import onnx
import pytest

import luthier
from benchmarks import large_model
from benchmarks.models.llama import Llama
from tests.frontend.models import run_reference


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 32])
def test_a_small_decoder_of_the_same_form(bits, tmp_path):
    llama = Llama(layers=1, width=64, hidden=96, heads=4, key_heads=2, vocabulary=5000, bits=bits)
    model, library = tmp_path / "llama.onnx", tmp_path / "llama.so"
    large_model.write_model(llama, model, is_inline=bits == 4)
    size = sum(file.stat().st_size for file in tmp_path.iterdir())
    assert large_model.compile_model(model, library, "embed")[1] > size
    assert large_model.generate(llama, library)[1] > size

    inputs = {"input_ids": np.array([[7, 4999, 0]]), "attention_mask": np.ones((1, 3), np.int64)}
    inputs |= {f"past_key_values.0.{part}": np.zeros((1, 2, 0, 16), np.float32) for part in ("key", "value")}
    with luthier.load(library) as opened:
        assert opened.description["weight_bytes"] < size
        logits = opened.run(inputs)["logits"]
    expected = run_reference(onnx.load(model), inputs)["logits"]
    # With 4 bits, activations are rounded to bytes.
    np.testing.assert_allclose(logits, expected, atol=(0.03 if bits == 4 else 1e-4) * abs(expected).max())
