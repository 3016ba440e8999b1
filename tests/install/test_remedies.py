import shlex
import sys
import tomllib

import pytest

from luthier.errors import EXTRAS, install_command
from tests.install.environments import CHECKOUT


def test_remedies_name_what_the_extras_hold():
    declared = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for_users = declared.keys() - {"test", "lint", "benchmark", "examples"}
    assert {name: tuple(declared[name]) for name in for_users} == EXTRAS


@pytest.mark.parametrize(
    ("has_uv", "expected"),
    [
        (True, ["uv", "pip", "install", "--python", sys.executable]),
        (False, ["pip", "--python", sys.executable, "install"]),
    ],
)
def test_an_environment_without_pip_is_named_to_another_installer(tmp_path, monkeypatch, has_uv, expected):
    monkeypatch.setitem(sys.modules, "pip", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    if has_uv:
        (tmp_path / "uv").touch(0o755)
    assert shlex.split(install_command("numpy>=2")) == [*expected, "numpy>=2"]
