"""A converter for each ONNX operator. Importing a family registers it."""

from luthier.frontend.calls import CONVERTERS
from luthier.frontend.operators import (
    attention,
    constants,
    convolution,
    einsum,
    elementwise,
    indexing,
    normalisation,
    pooling,
    products,
    reductions,
    resize,
    shapes,
)

__all__ = [
    "CONVERTERS",
    "attention",
    "constants",
    "convolution",
    "einsum",
    "elementwise",
    "indexing",
    "normalisation",
    "pooling",
    "products",
    "reductions",
    "resize",
    "shapes",
]
