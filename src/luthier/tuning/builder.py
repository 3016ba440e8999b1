"""Builds kernels in parallel, by the same lowering that ships them, and keeps what it has built."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from threading import RLock

from luthier.compiler.objects import Built, Order, build_kernel
from luthier.schedules.catalogue import resolve
from luthier.schedules.lowering import lower, lower_plainly
from luthier.schedules.space import Rejected
from luthier.target import usable_cores
from luthier.tuning.workers import BuildFailure, Workers

DEFAULT_TIMEOUT = 10.0
_NEEDED_TIMEOUT = 120.0
_MOST_WORKERS = 8
_MOST_KEPT = 4096


def build(order: Order) -> Built | BuildFailure:
    try:
        if order.candidate is None:
            kernel = lower_plainly(order.task, order.views)
        else:
            kernel = lower(resolve(order.task, order.target, order.candidate), order.views)
    except Rejected as reason:
        return BuildFailure("invalid", str(reason))
    return build_kernel(kernel, order.target)


class Builder:
    def __init__(self, timeout: float | None = None) -> None:
        self._timeout = timeout or DEFAULT_TIMEOUT
        self._workers = Workers(min(usable_cores("all"), _MOST_WORKERS))
        self._kept: dict[Order, Future[Built | BuildFailure]] = {}  # the most recently used last
        self._lock = RLock()

    def start(self, orders: Sequence[Order], needed: bool = False) -> dict[Order, Future[Built | BuildFailure]]:
        """Returns at once. What is `needed` ships, so it is not held to the limit that candidates have."""
        with self._lock:
            for order in orders:
                if order in self._kept:
                    self._kept[order] = self._kept.pop(order)
                else:
                    limit = max(self._timeout, _NEEDED_TIMEOUT) if needed or not order.candidate else self._timeout
                    self._kept[order] = self._workers.submit(build, order, limit)
            return {order: self._kept[order] for order in orders}

    def build(
        self, orders: Sequence[Order], needed: bool = False, quiet: bool = True
    ) -> dict[Order, Built | BuildFailure]:
        """With `quiet`, nothing at all is still building on return, so timing on this machine may start."""
        futures = self.start(orders, needed)
        if quiet:
            with self._lock:
                unfinished = [future for future in self._kept.values() if not future.done()]
            wait(unfinished)
            self._workers.wait_until_ready()
        results = {order: future.result() for order, future in futures.items()}
        failed = [order for order, result in results.items() if isinstance(result, BuildFailure)]
        with self._lock:
            for order in {*failed, *list(self._kept)[:-_MOST_KEPT]}:
                self._kept.pop(order, None)
        return results

    def has(self, order: Order) -> bool:
        return order in self._kept

    def close(self) -> None:
        self._workers.close()
