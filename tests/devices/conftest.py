import os

import pytest

from luthier.devices import open_device
from tests.devices.phone import Phone


@pytest.fixture
def diary(tmp_path, monkeypatch):
    """The file in which kernels note that they ran."""
    path = tmp_path / "diary"
    path.touch()
    monkeypatch.setenv("KERNEL_DIARY", str(path))
    monkeypatch.chdir(tmp_path)
    return path


@pytest.fixture
def device(diary):
    with open_device() as opened:
        yield opened


@pytest.fixture
def phone(tmp_path, monkeypatch):
    made = Phone(tmp_path / "phone")
    monkeypatch.setenv("PHONE_ROOT", str(made.root))
    monkeypatch.setenv("PATH", f"{made.root}/host:{os.environ['PATH']}")
    return made
