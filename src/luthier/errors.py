"""The exceptions that Luthier raises. Each carries a cause and, where there is one, a remedy."""

import json
import shlex
import shutil
import sys
from collections.abc import Iterable, Sequence
from importlib.util import find_spec

# As in pyproject.toml. Remedies name these and never `luthier[farm]`, which a registry may answer with another project.
EXTRAS = {
    "cuda": ("nvidia-cuda-nvrtc-cu12>=12.1",),
    "farm": ("cryptography>=42", "distributed>=2026.11"),
    "report": ("matplotlib>=3.8",),
}
_LONGEST_NAME = 120


class LuthierError(Exception):
    """Base of every error. Raised itself only for a fault of Luthier's own."""

    exit_status = 1

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class UsageError(LuthierError):
    """An option, a path or an array that cannot be used."""

    exit_status = 2


class ModelError(UsageError):
    """A model that is damaged, inconsistent or unsupported."""


class OpenDimensions(ModelError):
    """A model whose inputs have dimensions without a size. With the words of `flags` added, the command works."""

    def __init__(self, message: str, flags: Sequence[str]) -> None:
        super().__init__(message, self.remedy(shlex.join(flags)))
        self.args, self.flags = (message, flags), flags

    @staticmethod
    def remedy(command: str) -> str:
        return f"give the sizes that you will use, as in {command}"


class DeviceError(LuthierError):
    """A device that cannot be reached, or cannot run what it was given."""

    exit_status = 3


class DeviceLost(DeviceError):
    """A device or a tracker that has gone away, and may come back."""


class RunTimeout(DeviceError):
    """An inference that did not end within its limit."""


class ToolchainError(LuthierError):
    """The compiler or the linker is missing or has failed."""

    exit_status = 3


def quoted(name: object) -> str:
    """Return a name from a model in quotes, with control characters escaped."""
    text = str(name)
    text = text if len(text) <= _LONGEST_NAME else f"...{text[-_LONGEST_NAME:]}"
    return json.dumps(text, ensure_ascii=not text.isprintable())


def listed(names: Iterable[object], most: int = 20) -> str:
    every = [quoted(name) for name in names]
    rest = f" and {len(every) - most} more" if len(every) > most else ""
    return ", ".join(every[:most]) + rest or "none"


def outside_range(size: str) -> str:
    """Return how a run's error begins when data takes a size out of its range. A session knows the error by it."""
    return f"the size {size}, which data decides, is outside its range"


def flag_name(name: str) -> str:
    """Return an input's name as --shape and --const read it back: as it is, or else as a JSON string."""
    is_plain = name.isprintable() and name == name.strip() and not name.startswith('"')
    return name if is_plain and (name.isascii() or sys.getfilesystemencoding() == "utf-8") else json.dumps(name)


def install_command(*arguments: str) -> str:
    """Return a command that installs into Luthier's environment, which the `pip` on PATH may not belong to."""
    if find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install"]
    elif shutil.which("uv"):
        installer = ["uv", "pip", "install", "--python", sys.executable]
    else:
        installer = ["pip", "--python", sys.executable, "install"]
    return shlex.join([*installer, *arguments])


def extra_hint(extra: str) -> str:
    return f'install the extra "{extra}" with: {install_command(*EXTRAS[extra])}'
