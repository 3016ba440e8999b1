"""The C runtime that every library holds, and the loader that calls it from Python."""

from luthier.runtime.model import Model, Tensor, describe, load

__all__ = ["Model", "Tensor", "describe", "load"]
