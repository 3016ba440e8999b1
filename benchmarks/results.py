"""What was measured, the ratios that follow from it, and the JSON file that keeps it."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.engines import ENGINES
from benchmarks.models import MODELS, Unavailable
from benchmarks.precision import GOALS

FORMAT_VERSION = 1
TOLERANCE = 2e-4
# A peer this far off has computed something else, most likely because its converter misread the model.
PEER_TOLERANCE = 1e-2
# In int8 and bf16, an engine this far from the float32 original is wrong whatever the others do. Zeros would give 1.
REDUCED_TOLERANCE = 0.7


@dataclass(frozen=True)
class Result:
    """One engine on one model."""

    rounds: Sequence[float]  # each round's median, in seconds per image
    error: float  # against ONNX Runtime in float32: largest over largest, or in int8 and bf16 the relative RMS
    version: str
    build_seconds: float | None = None
    on_target: bool = True  # False for a peer that used a wider instruction set than the target's

    @property
    def seconds(self) -> float:
        return median(self.rounds)


def milliseconds(rounds: Sequence[float]) -> str:
    """Return the median of these seconds as it is printed: in milliseconds, with at least three digits."""
    value = median(rounds) * 1e3
    return f"{value:.{max(1, 2 - math.floor(math.log10(value)))}f}"


@dataclass(frozen=True)
class Ratio:
    """One side's time over another's."""

    value: float  # of the printed times, so that a reader can check it
    low: float  # of the rounds' own ratios
    high: float

    @classmethod
    def of(cls, first: Sequence[float], second: Sequence[float]) -> "Ratio":
        value = float(milliseconds(first)) / float(milliseconds(second))
        # Rounding the times can put the value just outside the rounds' range.
        ratios = [value, *(one / other for one, other in zip(first, second, strict=True))]
        return cls(value, min(ratios), max(ratios))

    def __str__(self) -> str:
        return f"{self.value:.2f}x ({self.low:.2f}-{self.high:.2f})"


@dataclass(frozen=True)
class Row:
    """All engines on one model, measured in alternation. Only times of one row are comparable."""

    model: str
    threads: int
    target: str
    hardware: str
    date: str
    peak_flops: float
    bandwidth: float
    flops: float  # per image, of the operators' definitions; 0 if Luthier did not build the model
    weight_bytes: float  # per image
    results: Mapping[str, Result]
    skipped: Mapping[str, str] = field(default_factory=dict)  # the reason, by engine
    precision: str = "f32"
    peer_error: float | None = None  # of the peer that this precision's goal names
    notes: Sequence[str] = field(default_factory=list)

    @property
    def key(self) -> tuple[str, str, bool, int, int]:
        return self.hardware, self.target, self.precision == "bf16", list(MODELS).index(self.model), self.threads

    @property
    def luthier(self) -> str | None:
        """Return the name of Luthier's best build: the tuned one, or else the untuned."""
        return next((name for name in ("tuned", "untuned") if name in self.results), None)

    def is_right(self, engine: str) -> bool:
        error, is_peer = self.results[engine].error, ENGINES[engine].peer
        if self.precision == "f32":
            return error <= (PEER_TOLERANCE if is_peer else TOLERANCE)
        if is_peer or self.peer_error is None:
            return error <= REDUCED_TOLERANCE
        return error <= min(REDUCED_TOLERANCE, max(TOLERANCE, GOALS[self.precision].ratio * self.peer_error))

    @property
    def luthier_failed(self) -> bool:
        return any(
            not ENGINES[name].peer and (name in self.skipped or not self.is_right(name))
            for name in [*self.results, *self.skipped]
        )

    @property
    def fastest_peer(self) -> str | None:
        peers = [name for name, result in self.results.items() if ENGINES[name].peer and result.on_target]
        return min(filter(self.is_right, peers), key=lambda name: self.results[name].seconds, default=None)

    def speedup(self, engine: str | None, over: str | None) -> Ratio | None:
        if engine not in self.results or over not in self.results:
            return None
        return Ratio.of(self.results[over].rounds, self.results[engine].rounds)


def merge(rows: Iterable[Row]) -> list[Row]:
    """Return the rows in the table's order. A later row replaces an earlier one for the same case."""
    return sorted({row.key: row for row in rows}.values(), key=lambda row: row.key)


def read_rows(path: Path) -> list[Row]:
    try:
        stored = json.loads(path.read_text())
        if stored["version"] != FORMAT_VERSION:
            raise ValueError(f"its format is version {stored['version']}, not {FORMAT_VERSION}")
        return merge(
            Row(**{**row, "results": {name: Result(**result) for name, result in row["results"].items()}})
            for row in stored["rows"]
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Unavailable(f"cannot read the benchmark's results from {path}: {error}") from error


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps({"version": FORMAT_VERSION, "rows": [asdict(row) for row in rows]}, indent=1) + "\n")
    partial.replace(path)
