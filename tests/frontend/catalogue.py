"""Every case and every family, from all the modules that add some."""

from tests.frontend.cases import CASES, FAMILIES
from tests.frontend.lists.cases import LIST_CASES
from tests.frontend.sequential_cases import SEQUENTIAL_FAMILIES

__all__ = ["CASES", "FAMILIES"]

CASES |= LIST_CASES
FAMILIES |= SEQUENTIAL_FAMILIES
