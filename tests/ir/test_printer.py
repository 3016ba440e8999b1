"""Printed IR against the files in golden/."""

from pathlib import Path

import pytest

from luthier.ir.printer import format_function, format_tensor
from luthier.ir.tensors import compute, placeholder
from luthier.ir.types import FLOAT32
from tests.ir import examples


@pytest.mark.parametrize(
    ("name", "printer"),
    [
        ("padded_convolution", format_tensor),
        ("gather", format_tensor),
        ("row_norms", format_function),
        ("reversed_tiles", format_function),
    ],
)
def test_matches_the_golden_file(name, printer):
    assert printer(getattr(examples, name)()[0]) == (Path(__file__).parent / "golden" / f"{name}.txt").read_text()


def test_text_grows_with_the_graph_and_not_with_the_tree():
    value = placeholder("x", (), FLOAT32)[()]
    for _ in range(50):
        value = value * value
    assert format_tensor(compute("y", (), lambda _: value)).count("*") == 50


def test_an_input_alone():
    assert format_tensor(placeholder("x", (2, 3), FLOAT32)) == "input x: float32[2, 3]\n"
