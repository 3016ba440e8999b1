"""The race against another checkout."""

import re
import shutil

import pytest

from benchmarks import compare, race
from benchmarks.models import CHECKOUT, Unavailable


@pytest.mark.slow
def test_the_other_side_is_built_by_the_other_checkout(tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.setattr(compare, "TURN_SECONDS", 0)
    shutil.copytree(CHECKOUT / "src", tmp_path / "other" / "src")
    flags = [str(tmp_path / "other"), "--models", "mlp", "--threads", "1", "--folder", str(tmp_path / "built")]
    race.main(flags)
    assert re.search(r"\| Small MLP .* 0e\+00 \|\n\n1 thread: geometric mean \d+\.\d\dx", capsys.readouterr().out)
    (tmp_path / "other" / "src" / "luthier" / "__init__.py").write_text("raise SystemExit('the other one')")
    with pytest.raises(Unavailable, match="the other one"):
        race.main(flags)
