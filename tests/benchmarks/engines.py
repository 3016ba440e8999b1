"""Stand-in engines. They are in a module of their own because worker processes import them."""

import os

from benchmarks.engines import Session


def doubling(setup):
    return Session(lambda inputs: [2 * inputs["x"]], "1.0")


def broken(setup):
    raise RuntimeError("no such layer")


def dying(setup):
    calls = iter([[0]])
    return Session(lambda inputs: next(calls, None) or os._exit(9), "1.0")
