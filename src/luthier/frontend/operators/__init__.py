"""A converter for each ONNX operator. Importing a family registers it."""

from luthier.frontend.calls import CONVERTERS
from luthier.frontend.operators import constants, convolution, elementwise, pooling, products, shapes

__all__ = ["CONVERTERS", "constants", "convolution", "elementwise", "pooling", "products", "shapes"]
