"""The README's examples, and the flags in the manual."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import typer

from luthier.cli.application import application
from tests.api.models import saved, small_net

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()


def example(language):
    return re.search(f"```{language}\n(.*?)```", README, re.DOTALL)[1]


@pytest.mark.skipif(not shutil.which("cc"), reason="cc is not installed")
def test_the_python_and_c_examples_run():
    saved(small_net().model, "model.onnx")
    exec(example("python").replace("time=60", "trials=2"), names := {})
    assert [each.shape for each in names["outputs"].values()] == [(1, 5)]

    Path("main.c").write_text(example("c"))
    subprocess.run(re.search(r"^ +(cc .*)", README, re.MULTILINE)[1], shell=True, check=True)
    assert subprocess.run(["./main"], capture_output=True, check=True).stdout == b"done\n"


def test_the_manual_and_the_commands_have_the_same_flags():
    def flags(command):
        own = {name for parameter in command.params for name in parameter.opts if name.startswith("--")}
        return own.union(*map(flags, getattr(command, "commands", {}).values()))

    documented = set(re.findall(r"--[a-z][a-z-]+", (ROOT / "docs" / "commands.md").read_text()))
    assert documented == flags(typer.main.get_command(application())) - {"--version"}
