"""The operators, each defined once as a tensor expression. Importing a family registers it."""

from luthier.graph.operators import activations, arithmetic, custom, movement, pooling, products, reductions, views
from luthier.graph.operators.registry import OPERATORS

__all__ = ["OPERATORS", "activations", "arithmetic", "custom", "movement", "pooling", "products", "reductions", "views"]
