"""A kernel to machine code. What is measured and what ships are both built here."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from luthier.codegen import compile_functions
from luthier.graph.layouts import View
from luthier.graph.tasks import Task
from luthier.ir.loops import Function
from luthier.schedules.kernel import Kernel
from luthier.schedules.space import Candidate
from luthier.target import Target

_UNNAMED = "kernel_" + "x" * 24


@dataclass(frozen=True)
class Order:
    task: Task
    target: Target
    candidate: Candidate | None  # None for the plain lowering
    views: tuple[View, ...]

    def __post_init__(self) -> None:
        # Caches guide only estimates, so a kernel that was built for one device serves the next.
        usual = {name: getattr(Target, name) for name in ("l1_bytes", "l2_bytes", "l3_bytes", "in_order")}
        object.__setattr__(self, "target", replace(self.target, **usual))


@dataclass(frozen=True)
class Built:
    code: bytes  # an object file
    outline: Kernel  # its functions have no bodies
    symbols: Mapping[Function, str]


def build_kernel(kernel: Kernel, target: Target) -> Built:
    """The symbols are named after the code, so kernels that come out alike are equal files, and are stored once."""
    functions = kernel.prepare + kernel.phases
    endings = [f"_{number}_{each.name}" for number, each in enumerate(functions)]
    code = compile_functions({_UNNAMED + end: each for end, each in zip(endings, functions, strict=True)}, target)
    name = f"kernel_{hashlib.sha256(code).hexdigest()}"[: len(_UNNAMED)]
    hollow = tuple(replace(function, body=()) for function in functions)
    return Built(
        code.replace(_UNNAMED.encode(), name.encode()),
        replace(kernel, prepare=hollow[: len(kernel.prepare)], phases=hollow[len(kernel.prepare) :]),
        {function: name + end for function, end in zip(hollow, endings, strict=True)},
    )
