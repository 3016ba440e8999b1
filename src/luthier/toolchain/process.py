"""Runs a compiler, a linker or an archiver."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from luthier.errors import ToolchainError
from luthier.folders import cannot_write, has_room

Command = Sequence[str | Path]

_FULL_DISK = ("No space left on device", "NoSpaceLeft", "Disk quota exceeded", "DiskQuota")


def run_tool(command: Command, folder: Path, environment: Mapping[str, str], name: str, hint: str) -> str:
    """Run a tool in a scratch `folder`, and return its standard output. Raises OSError if it cannot start."""
    program, *arguments = command
    local = [
        word.relative_to(folder) if isinstance(word, Path) and word.is_relative_to(folder) else word
        for word in arguments
    ]
    process = subprocess.Popen(
        [program, *local],
        cwd=folder,
        # LLVM puts a random digit for each "%" in an output's path, those in its folders too.
        env={**environment, "TMPDIR": "."},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        # Ctrl-C in a terminal is for Luthier, which may answer it by finishing a build.
        start_new_session=True,
    )
    with process:
        try:
            output, errors = process.communicate()
        except BaseException:
            # Its own children too, which would go on writing in the folder while it is being removed.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()  # returns when the last of them has closed the pipes
            raise
    if process.returncode != 0:
        # A linker maps its output into memory, and dies without a word when the disk has no page for it.
        is_out_of_pages = process.returncode == -signal.SIGBUS and not has_room(folder)
        if is_out_of_pages or any(words in errors for words in _FULL_DISK):
            raise cannot_write(folder.parent, "the disk is full")
        log = "\n".join(errors.strip().splitlines()[:30])
        raise ToolchainError(f"{name} failed with status {process.returncode}:\n{log}", hint)
    return output
