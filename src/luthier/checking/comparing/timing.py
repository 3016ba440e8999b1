"""Times engines in turns, so that drift affects all alike."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle
from math import inf
from time import perf_counter, sleep
from typing import Any

_FEWEST_CALLS = 2
_FEWEST_ROUNDS = 2
_TURN_SECONDS = 0.15
_SETTLE_SECONDS = 0.02  # for the last engine's threads to stop spinning

# What runs an engine, and the inputs that it takes one after another.
Engine = tuple[Callable[[Any], object], Sequence[Any]]


def time_calls(run: Callable[[Any], object], inputs: Sequence[Any], seconds: float) -> list[float]:
    """Return the seconds of each call in one turn, which lasts about `seconds`."""
    deadline = perf_counter() + seconds
    run(inputs[-1])  # wakes the threads, and refills the caches that the last engine took over
    samples: list[float] = []
    for feed in cycle(inputs):
        start = perf_counter()
        if start > deadline and len(samples) >= _FEWEST_CALLS:
            break
        run(feed)
        samples.append(perf_counter() - start)
    return samples


def turns(names: Sequence[str], rounds: int, seconds: float = -inf) -> Iterator[str]:
    """Yield whose turn it is, for so many rounds and until `seconds` have passed. Each round starts one further on."""
    number, deadline = 0, perf_counter() + seconds
    while number < rounds or perf_counter() < deadline:
        yield from (names[(number + turn) % len(names)] for turn in range(len(names)))
        number += 1


def time_in_turns(engines: Mapping[str, Engine], seconds: float) -> dict[str, list[float]]:
    """Return the seconds of each call of each engine, in turns that last about `seconds` together."""
    samples: dict[str, list[float]] = {name: [] for name in engines}
    turn = min(_TURN_SECONDS, seconds / (_FEWEST_ROUNDS * len(engines)))
    for name in turns(list(engines), _FEWEST_ROUNDS, seconds):
        sleep(_SETTLE_SECONDS)
        samples[name] += time_calls(*engines[name], turn)
    return samples
