"""Your own loop nests with knobs, which compete with Luthier's in the search. See docs/templates.md."""

from luthier.template.arrays import Array, Variable
from luthier.template.nest import Nest
from luthier.template.registry import register

__all__ = ["Array", "Nest", "Variable", "register"]
