"""Tuning a model, top to bottom: search, confirm on the whole model, and build what `compile` would."""

from collections.abc import Sequence
from pathlib import Path

from luthier.compiler.lookup import TUNE_COMMAND
from luthier.devices import Device
from luthier.graph.fusion import Partition
from luthier.target.hardware import Target
from luthier.tuning.options import TuneOptions
from luthier.tuning.progress import Observer, TuneOutcome


def tune_model(
    partition: Partition,
    targets: Sequence[Target],
    device: Device,
    output: Path,
    records: Sequence[Path],
    options: TuneOptions,
    observer: Observer | None = None,
    *,
    prefix: str | None = None,
    command: str = TUNE_COMMAND,
    started: float | None = None,
) -> TuneOutcome:
    """Tunes the targets that the device can run, and writes a library with a variant for every target.

    Trials are appended to the first of `records`, which is created if need be; the others must exist. `command` is
    what notes tell the user to run to resume. The time budget counts from `started`, a reading of `time.monotonic`.
    Ctrl-C ends the search: the library is built from the records so far, and the outcome says `interrupted`.
    The caller closes the device.
    """
    raise NotImplementedError
