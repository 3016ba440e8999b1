import pytest

from luthier.devices import open_device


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
