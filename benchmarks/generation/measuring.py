"""Times one model's work in both engines, in alternation, and compares their logits."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.generation.engines import Decoder
from benchmarks.models import Arrays
from benchmarks.worker import Worker

PROMPT = 128
DEPTHS = (256, 2000)
TRANSCRIPT = 100  # tokens; 30 s of speech has about 75 words
STEPS = 8  # that are timed in a round
TURN_SECONDS = 0.3
COMMON_TOKENS = 20_000  # ids below this are plain text in all the vocabularies

Timed = tuple[float, NDArray[Any]]  # seconds, and the logits to compare


@dataclass(frozen=True)
class Race:
    title: str
    ours: Sequence[float]  # seconds, in each round
    theirs: Sequence[float]
    error: float
    depth: int = 0  # tokens in the cache, for a step


def make_inputs(seed: int, with_sound: bool) -> Arrays:
    random = np.random.default_rng(seed)
    if with_sound:
        features = random.uniform(-1, 1, (1, 80, 3000)).astype(np.float32)
        return {"features": features, "tokens": random.integers(COMMON_TOKENS, size=TRANSCRIPT)}
    return {"tokens": random.integers(COMMON_TOKENS, size=PROMPT)}


def step_errors(ours: NDArray[Any], theirs: NDArray[Any]) -> NDArray[Any]:
    """Return each step's error by norm. Logits are centred first: a shift means nothing, and GPT-2's is large."""
    spread = np.linalg.norm(theirs - theirs.mean(-1, keepdims=True), axis=-1)
    difference = ours - theirs
    errors = np.linalg.norm(difference - difference.mean(-1, keepdims=True), axis=-1) / spread
    return np.nan_to_num(errors, nan=np.inf)


def _time_runs(inputs: Arrays, decoder: Decoder) -> Timed:
    samples: list[float] = []
    while sum(samples) < TURN_SECONDS:
        start = time.perf_counter()
        (logits,) = decoder.run(inputs)
        samples.append(time.perf_counter() - start)
    return median(samples), logits


def _time_steps(tokens: NDArray[Any], decoder: Decoder) -> Timed:
    samples, rows = [], []
    for token in tokens:
        start = time.perf_counter()
        logits = decoder.step([token])
        samples.append(time.perf_counter() - start)
        rows.append(logits[0].copy())
    return median(samples[1:]), np.array(rows)  # the first step wakes the threads


def _fill(tokens: NDArray[Any], decoder: Decoder) -> None:
    """Bring the cache up to these tokens, a prompt's worth at a time."""
    if decoder.cached > len(tokens):
        decoder.start()
    while decoder.cached < len(tokens):
        decoder.step(tokens[decoder.cached :][:PROMPT])


def _race(title: str, workers: Sequence[Worker], turns: Sequence[Callable[[Decoder], Timed]], depth: int = 0) -> Race:
    times: tuple[list[float], list[float]] = [], []
    errors = []
    for number, turn in enumerate(turns):
        results = {side: workers[side].apply(turn) for side in (number % 2, 1 - number % 2)}
        for side, (seconds, _) in results.items():
            times[side].append(seconds)
        errors.append(float(step_errors(results[0][1], results[1][1]).max()))
    return Race(title, *times, max(errors), depth)


def races(workers: Sequence[Worker], rounds: int, context: int, with_sound: bool) -> Iterator[Race]:
    """Yield each kind of work. `workers` are Luthier's and ONNX Runtime's."""
    title = f"30 s, {TRANSCRIPT} tokens" if with_sound else f"Prompt of {PROMPT}"
    yield _race(title, workers, [partial(_time_runs, make_inputs(seed + 1, with_sound)) for seed in range(rounds)])
    if with_sound:
        return
    tokens, count = np.random.default_rng(0).integers(COMMON_TOKENS, size=context), rounds * (STEPS + 1)
    for depth in (min(depth, context // 1000 * 1000) for depth in DEPTHS):
        # The cache grows as the rounds go by, so they lie on both sides of the depth.
        first = max(0, min(depth - count // 2, context - count))
        for worker in workers:
            worker.apply(partial(_fill, tokens[:first]))
        turns = [partial(_time_steps, part) for part in np.split(tokens[first : first + count], rounds)]
        yield _race(f"Step at {depth:,}", workers, turns, depth)
