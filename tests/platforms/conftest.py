import pytest

from tests.platforms.machines import machine_for


@pytest.fixture
def machine(platform, tmp_path, monkeypatch, request):
    form = request.node.callspec.params.get("form")
    made = machine_for(platform, tmp_path / "machine", lambda: request.getfixturevalue("wine"), form)
    for name, value in made.environment.items():
        monkeypatch.setenv(name, value)
    return made
