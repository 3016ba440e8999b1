from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.api.models import ODD_NAME, saved, small_net
from tests.cli.commands import as_json


@dataclass(frozen=True)
class Tuned:
    model: Path
    library: Path
    records: Path
    result: dict


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    """One real run that many tests read, and none changes."""
    folder, model = tmp_path_factory.mktemp("my mödels"), small_net().model
    model.graph.node[0].name = ODD_NAME
    source, library = saved(model, folder / "net 层.onnx"), folder / "net.so"
    result = as_json("tune", source, "-o", library, "--trials", 6, "--threads", 1)
    return Tuned(source, library, folder / "net.records.jsonl", result)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
