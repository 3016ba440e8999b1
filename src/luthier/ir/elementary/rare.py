"""What expansions use for their rare arguments. Only the emitter tells these from their base classes."""

from luthier.ir.expressions import Select, Unary


class Rarely(Select):
    """A choice whose first side is dear, and is computed only if some lane takes it."""


class LibraryCall(Unary):
    """A function that is not expanded again, so that LLVM calls the C library for each lane."""
