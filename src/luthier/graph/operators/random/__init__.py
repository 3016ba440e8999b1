"""Random numbers. Each is a pure function of a key and its position, so any kernel on any thread may compute it."""

from luthier.graph.operators.random import draws

__all__ = ["draws"]
