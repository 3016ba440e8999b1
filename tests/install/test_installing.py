"""These install from the package registry. `make test-install` runs those of the wheel."""

import json
import shlex
import shutil
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pytest

from tests.api.models import saved, small_net
from tests.docs.steps import steps
from tests.frontend.models import assert_same, run_reference
from tests.install.environments import Environment, clean_copy, output_of, with_mounts, without_checkout

pytestmark = pytest.mark.slow

CASE = small_net()
SCRIPT = """\
import sys

import numpy as np

import luthier

assert luthier.__file__.startswith(sys.prefix)
result = luthier.tune("net.onnx", "again.so", trials=2, threads=1)
assert result.trials == 2
with luthier.load(result.library) as model:
    outputs = model.run(dict(np.load("in.npz")))
np.savez("again.npz", allow_pickle=False, **outputs)
session = luthier.InferenceSession("net.onnx")
(output,) = session.run(None, dict(np.load("in.npz")))
np.savez("session.npz", allow_pickle=False, **{session.get_outputs()[0].name: output})
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """What pip is given for each way to install. The wheel is built from the sdist, as a release's is."""
    folder = tmp_path_factory.mktemp("built")
    source = clean_copy(folder / "source")
    output_of(sys.executable, "-m", "build", "--outdir", folder, source, env=without_checkout())
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{source.as_uri()}", "source": source}


@pytest.fixture(scope="module")
def from_wheel(built, tmp_path_factory):
    environment = Environment.holding(built["wheel"], tmp_path_factory.mktemp("wheel") / "my env")
    yield environment
    shutil.rmtree(environment.folder)  # pytest would keep it, and it is large


def test_the_wheel_and_its_source_archive_hold_the_whole_package(built):
    listed = output_of("git", "ls-files", cwd=built["source"] / "src").splitlines()
    assert {"luthier/py.typed", "luthier/runtime/c/agent/agent.c", "luthier/runtime/c/include/luthier.h"} < {*listed}
    with zipfile.ZipFile(built["wheel"]) as wheel:
        names = wheel.namelist()
    assert {name for name in names if ".dist-info/" not in name} == {*listed}
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)
    with tarfile.open(built["sdist"]) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert names > {"LICENSE", "README.md", "pyproject.toml", *(f"src/{name}" for name in listed)}


@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_the_main_job_without_a_compiler_or_a_writable_home(way, built, from_wheel, tmp_path):
    installed = from_wheel if way == "wheel" else Environment.holding(built[way], tmp_path / "env", from_wheel)
    home, temporary, work = folders = [tmp_path / name for name in ("home", "temporary", "my work")]
    for folder in folders:
        folder.mkdir()
    saved(CASE.model, work / "net.onnx")
    np.savez(work / "in.npz", **CASE.inputs)
    (work / "script.py").write_text(SCRIPT)
    start = with_mounts({home: "ro"})
    settings = {"PATH": str(installed.folder / "bin"), "HOME": str(home), "TMPDIR": str(temporary)}

    def run(*words):
        return output_of(*start, *words, cwd=work, env=settings)

    result = json.loads(run("luthier", "tune", "net.onnx", "-o", "net.so", "--trials", "6", "--threads", "1", "--json"))
    assert (result["trials"], result["failures"], result["tasks"]["tuned"]) == (6, {}, 2)
    run("luthier", "run", "net.so", "--input", "in.npz", "--output", "out.npz")
    run("python", "script.py")
    for name in ("out.npz", "again.npz", "session.npz"):
        assert_same(dict(np.load(work / name)), run_reference(CASE.model, CASE.inputs))
    assert [each.name for each in temporary.iterdir()] == ["luthier-cache-0"]


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_readme_s_first_screen_with_its_published_model(way, built, from_wheel, tmp_path):
    installed = Environment.holding(built[way], tmp_path / "env", from_wheel)
    install, download, program, tune, compare, *_ = steps((built["source"] / "README.md").read_text())
    assert install.words[:3] == ["pip", "install", "."]
    output_of(installed.python, "-m", "pip", "install", *install.words[3:], env=without_checkout())
    settings = {"PATH": str(installed.folder / "bin"), "XDG_CACHE_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}

    def run(*words):
        return output_of(*words, cwd=tmp_path, env=without_checkout() | settings)

    run(*download.words)
    assert run("python", "-c", program.text) == "(1, 4, 384)\n"
    run(*tune.words, "--trials", "3")
    result = json.loads(run(*compare.words, "--json"))
    assert result["agrees"] and len(result["runs"]) == 3


def test_mypy_sees_the_wheel_s_types(from_wheel, tmp_path):
    mistakes = "wrong: str = result.trials\nluthier.load(3)\nluthier.tune('a.onnx', 'a.so', trails=2)\n"
    (tmp_path / "script.py").write_text(SCRIPT + mistakes)
    command = [sys.executable, "-m", "mypy", "--strict", "--python-executable", from_wheel.python, "script.py"]
    report = subprocess.run(command, cwd=tmp_path, env=without_checkout(), capture_output=True, text=True).stdout
    errors = [line.rpartition(" ")[2] for line in report.splitlines() if ": error: " in line]
    assert errors == ["[assignment]", "[arg-type]", "[call-arg]"], report


def test_the_wheel_names_each_missing_extra_with_a_command_that_installs_it(built, from_wheel, tmp_path):
    installed = Environment.holding(built["wheel"], tmp_path / "my env", from_wheel)
    saved(CASE.model, tmp_path / "net.onnx")
    (tmp_path / "net.jsonl").touch()

    def luthier(words):
        command = [installed.folder / "bin/luthier", *words.split(), "--json"]
        return subprocess.run(command, cwd=tmp_path, env=without_checkout(), capture_output=True, text=True)

    uses = {
        "report": "report net.jsonl -o net.html",
        "farm": "devices --device key:phone --credentials absent.pem",
        "cuda": "compile net.onnx -o net.so --target cuda",
    }
    commands = {}
    for extra, words in uses.items():
        ending = luthier(words)
        assert ending.returncode == 3 and f'hint: install the extra "{extra}"' in ending.stderr, ending.stderr
        commands[extra] = json.loads(ending.stdout)["hint"].partition(": ")[2]
        assert shlex.split(commands[extra])[:4] == [str(installed.python), "-m", "pip", "install"]
    output_of(commands["cuda"], shell=True, env=without_checkout())
    assert luthier(uses["cuda"]).returncode == 0
