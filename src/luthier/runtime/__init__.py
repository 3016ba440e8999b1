"""The C runtime that every library holds, and the loader that calls it from Python."""

from luthier.runtime.model import Model, describe, load
from luthier.runtime.tensors import Tensor

__all__ = ["Model", "Tensor", "describe", "load"]
