"""What a library has run, for tuning: the sizes, and copies of a few runs' inputs."""

from collections import Counter
from collections.abc import Callable, Sequence
from time import perf_counter

from luthier.session.interface import Feed

Signature = tuple[tuple[int, ...], ...]  # the shapes of a run's inputs

_MOST_SIGNATURES = 4096
_ROUNDS = 3  # of which the first may only warm the caches


class Traffic:
    def __init__(self) -> None:
        self.met: Counter[Signature] = Counter()
        # By the logarithm of the inputs' size, so that all the copies take a few times as much as the largest.
        self._runs: Counter[int] = Counter()
        self._samples: dict[int, Feed] = {}
        self.sample: Feed = {}  # the last to be copied

    def note(self, signature: Signature, feed: Feed) -> None:
        if signature in self.met or len(self.met) < _MOST_SIGNATURES:
            self.met[signature] += 1
        # The first run is often a warm-up on zeros, which would mislead a tune. Copies get ever rarer.
        scale = sum([array.size for array in feed.values()]).bit_length()
        self._runs[scale] = runs = self._runs[scale] + 1
        if runs.bit_count() == 1:
            self.sample = self._samples[scale] = {name: array.copy() for name, array in feed.items()}

    def include(self, other: "Traffic") -> None:
        self.met.update(other.met.copy())
        self._runs.update(other._runs.copy())
        self._samples, self.sample = other._samples | self._samples, self.sample or other.sample

    def seconds(self, engines: Sequence[Callable[[Feed], object]]) -> list[float]:
        """Return about how long each engine would have taken for all the runs. They take turns on the copies."""
        totals = [0.0] * len(engines)
        for scale, feed in self._samples.copy().items():
            rounds = [[_seconds(run, feed) for run in engines] for _ in range(_ROUNDS)]
            for number, times in enumerate(zip(*rounds, strict=True)):
                totals[number] += self._runs[scale] * min(times)
        return totals


def _seconds(run: Callable[[Feed], object], feed: Feed) -> float:
    start = perf_counter()
    run(feed)
    return perf_counter() - start
