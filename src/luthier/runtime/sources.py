"""The C files that go into every library."""

RUNTIME_SOURCES = ("cores.c", "cpu.c", "library.c", "packing.c", "pool.c", "routine.c", "tensors.c")
