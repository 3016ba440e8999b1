"""Luthier as a stranger gets it: built from a clean copy, installed by pip, and run on a bare machine."""

import os
import shutil
import subprocess
import sys
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.emulation import program

CHECKOUT = Path(__file__).parents[2]


def output_of(*command, **options):
    ending = subprocess.run(command, capture_output=True, text=True, **options)
    assert ending.returncode == 0, ending.stdout + ending.stderr
    return ending.stdout


def without_checkout():
    return {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MYPYPATH")}


def clean_copy(folder):
    """A repository of the working tree without what git ignores, since an old egg-info would hide a missing file."""
    git = program("git")
    listed = output_of(git, "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).split("\0")
    for name in listed:
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    settings = {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull}
    for words in (["init"], ["add", "."], [*author, "commit", "--message=Copy"]):
        output_of(git, *words, cwd=folder, env=settings)
    return folder


@dataclass(frozen=True)
class Environment:
    folder: Path

    @classmethod
    def holding(cls, requirement, folder, sharing=None):
        """With `sharing`, pip finds the dependencies in that environment instead of installing them again."""
        venv.create(folder, symlinks=True, with_pip=sharing is None)
        new = cls(folder)
        if sharing:
            for each in sharing.packages.iterdir():
                if not each.name.startswith("luthier"):
                    (new.packages / each.name).symlink_to(each)
        # Most modules of the dependencies are never imported.
        output_of(new.python, "-m", "pip", "install", "--no-compile", requirement, cwd=folder, env=without_checkout())
        return new

    @property
    def python(self):
        return self.folder / "bin/python"

    @property
    def packages(self):
        return self.folder / f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"


def with_mounts(mounts):
    """The start of a command that sees an empty file system, with the given options, at each folder.

    Permissions would not stop root from writing.
    """
    namespace = [program("unshare"), "--map-root-user", "--mount"]
    if subprocess.run([*namespace, "true"], capture_output=True).returncode:
        pytest.skip("this system does not allow a mount namespace")
    script = '"$1" -t tmpfs -o "$2" none "$3" && shift 3 && exec "$@"'
    for folder, options in mounts.items():
        namespace += [program("sh"), "-c", script, "sh", program("mount"), options, folder]
    return namespace
