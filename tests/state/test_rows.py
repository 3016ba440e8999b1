"""State whose rows are written at places that data gives: TensorScatter and GroupQueryAttention."""

import pytest

from tests.state.small_decoders import check_steps


@pytest.mark.parametrize(
    "kind",
    ["ring", "grouped", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("scatter", "fixed", "reread"))],
)
def test_rows_are_written_in_place_and_put_back_after_a_failure(kind, tmp_path):
    plans = check_steps([kind] * 2, tmp_path)["variants"][0]["plans"]
    assert {state.get("in_place", False) for plan in plans for state in plan["state"]} == {kind != "reread"}
