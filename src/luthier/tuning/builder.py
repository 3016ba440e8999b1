"""Builds kernels in parallel, by the same lowering that ships them, and keeps what it has built."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from luthier.codegen import compile_functions
from luthier.devices import Invocation
from luthier.graph.layouts import View
from luthier.graph.tasks import Task
from luthier.ir.loops import Function
from luthier.schedules.catalogue import resolve
from luthier.schedules.lowering import lower, lower_plainly
from luthier.schedules.space import Candidate, Rejected
from luthier.target import Target, usable_cores
from luthier.tuning.workers import BuildFailure, Workers

DEFAULT_TIMEOUT = 10.0
_PLAIN_TIMEOUT = 120.0  # every candidate depends on these builds, so they are not held to the user's limit
_MOST_WORKERS = 8
_MOST_KEPT = 4096


@dataclass(frozen=True)
class Order:
    task: Task
    target: Target
    candidate: Candidate | None  # None for the plain lowering
    views: tuple[View, ...]

    @cached_property
    def name(self) -> str:
        """Tells apart the kernels of one library."""
        text = repr((self.task.signature, self.candidate, self.views))
        return "kernel_" + hashlib.sha256(text.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Built:
    """Its buffers are numbered: the operands, then the packed ones, then the workspace."""

    code: bytes  # an object file
    packed: tuple[int, ...]  # sizes in bytes
    workspace: tuple[int, ...]
    scratch_size: int
    prepare: tuple[Invocation, ...]
    phases: tuple[Invocation, ...]


def build(order: Order) -> Built | BuildFailure:
    try:
        if order.candidate is None:
            kernel = lower_plainly(order.task, order.views)
        else:
            kernel = lower(resolve(order.task, order.target, order.candidate), order.views)
    except Rejected as reason:
        return BuildFailure("invalid", str(reason))
    buffers = [*(operand.buffer for operand in kernel.operands), *kernel.packed, *kernel.workspace]
    symbols = {function: f"{order.name}_{number}" for number, function in enumerate(kernel.prepare + kernel.phases)}

    def invocations(functions: Sequence[Function]) -> tuple[Invocation, ...]:
        return tuple(
            Invocation(symbols[each], each.items, tuple(map(buffers.index, each.parameters))) for each in functions
        )

    return Built(
        compile_functions({symbol: function for function, symbol in symbols.items()}, order.target),
        tuple(buffer.bytes for buffer in kernel.packed),
        tuple(buffer.bytes for buffer in kernel.workspace),
        kernel.scratch_size,
        invocations(kernel.prepare),
        invocations(kernel.phases),
    )


class Builder:
    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = timeout or DEFAULT_TIMEOUT
        self._workers = Workers(min(usable_cores(), _MOST_WORKERS))
        self._kept: dict[Order, Built | BuildFailure] = {}  # the most recently used last

    def build(self, orders: Sequence[Order]) -> dict[Order, Built | BuildFailure]:
        """Nothing is still building on return, so timing may start."""
        new = [order for order in dict.fromkeys(orders) if order not in self._kept]
        calls = [(order, self._timeout if order.candidate else max(self._timeout, _PLAIN_TIMEOUT)) for order in new]
        self._kept.update(zip(new, self._workers.map(build, calls), strict=True))
        results = {order: self._kept.pop(order) for order in dict.fromkeys(orders)}
        self._kept |= {order: result for order, result in results.items() if isinstance(result, Built)}
        while len(self._kept) > _MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        return results

    def wait_until_idle(self) -> None:
        self._workers.wait_until_ready()

    def close(self) -> None:
        self._workers.close()
