"""The `luthier` command. Each command imports what it needs when it runs, so that `--help` is quick."""

from luthier.cli.application import main

__all__ = ["main"]
