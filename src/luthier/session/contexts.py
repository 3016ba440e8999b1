"""Lets several threads run one library side by side, each in a context of its own."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from threading import Lock, get_ident

from luthier.errors import LuthierError, UsageError
from luthier.runtime import Model
from luthier.session.interface import Feed
from luthier.target import usable_cores


class Contexts:
    """Each context has its own arena and threads, so another is opened only when all are busy and cores are spare."""

    def __init__(self, path: Path, threads: int, seeds: Iterator[int]) -> None:
        """Each context takes the next of the `seeds`, so that no two draw the same random numbers."""
        self.path, self._threads, self._seeds = path, threads, seeds
        self._all = [Model(path, threads, seed=next(seeds))]
        self._idle = list(self._all)
        self._most, self._opening = usable_cores() // threads, Lock()

    def run(self, inputs: Feed) -> Feed:
        try:
            model = self._idle.pop()
        except IndexError:
            if (another := self._open_another()) is None:
                return self._all[hash(str(get_ident())) % len(self._all)].run(inputs)  # which waits its turn
            model = another
        try:
            return model.run(inputs)
        finally:
            self._idle.append(model)

    def takes(self, inputs: Feed) -> bool:
        """Whether the library accepts these shapes."""
        with suppress(UsageError):
            self._all[0].output_shapes(inputs)
            return True
        return False

    def _open_another(self) -> Model | None:
        if not self._opening.acquire(blocking=False):
            return None
        try:
            if len(self._all) < self._most:
                self._all.append(Model(self.path, self._threads, seed=next(self._seeds)))
                return self._all[-1]
        except LuthierError:  # the file has left the cache, or memory is short
            self._most = 0
        finally:
            self._opening.release()
        return None
