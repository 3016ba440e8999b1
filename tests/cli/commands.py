"""Runs commands in this process."""

import io
import json
import os
import subprocess
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

from luthier.cli import main


@dataclass(frozen=True)
class Ending:
    status: int
    out: str
    err: str


def command(*words):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main([str(word) for word in words])
    return Ending(status, out.getvalue(), err.getvalue())


def succeeds(*words):
    ending = command(*words)
    assert ending.status == 0, ending.err
    return ending


def as_json(*words):
    return json.loads(succeeds(*words, "--json").out)


def refusal(*words, status=2):
    """The error's text, which must give a cause and a remedy and no traceback."""
    ending = command(*words)
    assert (ending.status, ending.out) == (status, ""), ending.err
    assert "Traceback" not in ending.err
    text = ending.err[ending.err.index("error: ") :]
    assert "\nhint: " in text
    return text


def shell_words(line):
    """What a program would be given, were the line pasted into bash."""
    echoed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"])
    return os.fsdecode(echoed).split("\0")[:-1]
