"""The options of `open` that only `run` and `bench` have."""

from typing import Annotated

from typer import Option

Calibrate = Annotated[
    float | None, Option(metavar="MS", help="Time the variants for up to this long, and run the fastest.")
]
WeightsFile = Annotated[
    str | None,
    Option(metavar="FILE.params", help="For a library with separate weights. Default: the file beside it."),
]
