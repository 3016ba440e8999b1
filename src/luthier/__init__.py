"""Luthier tunes ONNX models into small, fast native libraries."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from luthier.errors import LuthierError

if TYPE_CHECKING:
    from luthier import backend, te, template
    from luthier.api.compiling import compile
    from luthier.api.tuning import tune
    from luthier.api.weights import weights
    from luthier.runtime import load
    from luthier.session import InferenceSession
    from luthier.tuning.stepwise import Builder, Runner, extract_tasks, tune_tasks

__all__ = [
    "Builder",
    "InferenceSession",
    "LuthierError",
    "Runner",
    "backend",
    "compile",
    "extract_tasks",
    "load",
    "te",
    "template",
    "tune",
    "tune_tasks",
    "weights",
]

# Imported on first use, so that a program that only runs a library never loads the compiler.
_HOMES = {
    "InferenceSession": "luthier.session",
    "compile": "luthier.api.compiling",
    "load": "luthier.runtime",
    "tune": "luthier.api.tuning",
    "weights": "luthier.api.weights",
    **dict.fromkeys(("Builder", "Runner", "extract_tasks", "tune_tasks"), "luthier.tuning.stepwise"),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("luthier")
    if name in ("backend", "te", "template"):
        return import_module(f"luthier.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'luthier' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
