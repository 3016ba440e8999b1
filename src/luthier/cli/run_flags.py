"""The options of `open` that `run` and `bench` have."""

from typing import Annotated

from typer import Option

Calibrate = Annotated[
    float | None, Option(metavar="MS", help="Time the variants for up to this long, and run the fastest.")
]
Gpu = Annotated[
    int | None, Option(metavar="INDEX", help="Which GPU to use, as `luthier devices` numbers them. Default: 0.")
]
WeightsFile = Annotated[
    str | None,
    Option(metavar="FILE.params", help="For a library with separate weights. Default: the file beside it."),
]
