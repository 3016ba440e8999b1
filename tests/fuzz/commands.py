"""Runs a command in this process, and lets its exception through, so that a fault shows where it arose."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from functools import cache

import typer

from luthier.cli.application import application


@cache
def _commands():
    return typer.main.get_command(application())


def run_command(*words):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        _commands().main(list(map(str, words)), "luthier", standalone_mode=False)
    assert "\x1b" not in out.getvalue() + err.getvalue(), "an escape reached the terminal"
    if "--json" in words:
        json.loads(out.getvalue(), parse_constant=_not_json)


def _not_json(word):
    raise AssertionError(f"{word} is not JSON")
