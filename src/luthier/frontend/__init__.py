"""ONNX to graph. Protobuf goes no further than this package."""

from luthier.frontend.importing import import_model

__all__ = ["import_model"]
