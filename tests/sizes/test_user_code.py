"""Users' operators and templates are written for fixed extents, and never run at another."""

import pytest

import luthier
from luthier import te, template
from luthier.frontend import custom
from luthier.ir.extents import Dim
from luthier.schedules.catalogue import SPACES
from tests.template.test_competing import MINE, algorithms, check, closure, model, rigged, trials_in


@pytest.fixture
def mine(monkeypatch):
    monkeypatch.setattr(custom, "CUSTOM_CONVERTERS", {})

    @te.register("Mine", domain="com.example")
    def product(x, w):
        k, scale = te.reduce_axis(x.shape[1]), 2.0 if x.shape[0] == 2 else 1.0
        return te.compute((x.shape[0], w.shape[1]), lambda i, j: te.sum(x[i, k] * w[k, j], axis=k) * scale)

    return model(("n", 20), "Mine", domain="com.example")


def test_an_operator_is_defined_anew_for_each_of_a_few_sizes(mine, tmp_path):
    luthier.compile(mine, tmp_path / "mine.so", dims={"n": (1, 3)})
    for rows in (1, 2, 3):
        check(tmp_path / "mine.so", rows, 2 if rows == 2 else 1)


def test_an_operator_is_refused_for_a_long_range(mine, tmp_path):
    with pytest.raises(luthier.LuthierError, match=r"\(Mine\): it needs a fixed number in place of n") as caught:
        luthier.compile(mine, tmp_path / "mine.so", dims={"n": (1, 99)})
    assert "--dim n=99" in caught.value.hint


@pytest.mark.slow
def test_a_template_is_not_run_at_other_sizes(tmp_path, monkeypatch):
    monkeypatch.setitem(SPACES, MINE, None)
    template.register("mine", "MatMul")(closure())
    records, library = tmp_path / "trials.jsonl", tmp_path / "mine.so"
    luthier.tune(model(), library, records=records, trials=14, time="1h", threads=1)
    luthier.compile(model(), library, records=rigged(records), threads=1)
    assert MINE in algorithms(library)
    luthier.compile(model(("n", 20)), library, records=rigged(records), threads=1, dims={"n": Dim(1, 20, (9,))})
    assert algorithms(library) == {"matmul"}
    for count in (1, 9, 20):
        check(library, count)


@pytest.mark.slow
def test_a_template_gets_no_trials_where_sizes_vary(tmp_path, monkeypatch):
    monkeypatch.setitem(SPACES, MINE, None)
    template.register("mine", "MatMul")(closure())
    tuned = luthier.tune(model(("n", 20)), tmp_path / "mine.so", trials=14, time="1h", threads=1, dims={"n": "1..20@9"})
    assert MINE not in {trial["space"] for trial in trials_in(tuned.records)}
    assert any(note.startswith('the template "mine" is not tried') for note in tuned.notes)
    for count in (1, 9, 20):
        check(tuned.library, count)
