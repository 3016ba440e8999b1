import pytest

from luthier.folders import cache_folder
from luthier.session.compiling import Compiler


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache of sessions, beside the runtime's objects that other tests have compiled."""
    toolchain, own = cache_folder(), tmp_path / "cache/luthier"
    own.mkdir(parents=True)
    (own / "toolchain").symlink_to(toolchain)
    monkeypatch.setenv("XDG_CACHE_HOME", str(own.parent))
    monkeypatch.delenv("LUTHIER_SESSION_CACHE_MB", raising=False)
    return own / "sessions"


@pytest.fixture
def builds(monkeypatch):
    """The recipes of the libraries that are compiled."""
    made, compile = [], Compiler.compile

    def counted(*arguments):
        if (recipe := compile(*arguments)) is not (made and made[-1]):
            made.append(recipe)
        return recipe

    monkeypatch.setattr(Compiler, "compile", counted)
    return made
