"""Every operator's cases, through generated code."""

import pytest

from luthier.compiler.costs import Costs
from luthier.target import parse_target
from tests.compiler.building import LEVELS, check_library
from tests.frontend.cases import CASES


@pytest.mark.parametrize(
    "number", [pytest.param(n, id=name, marks=[pytest.mark.slow] * (n % 4 > 0)) for n, name in enumerate(CASES)]
)
def test_case_matches_onnx_runtime(number, tmp_path):
    target = parse_target(LEVELS[number // 4 % len(LEVELS)], 2)
    check_library(list(CASES.values())[number], tmp_path, lambda _: Costs(target))
