"""Times Luthier, ONNX Runtime and OpenVINO in float32 on small networks of many families, and gives the mean ratio."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from benchmarks.compare import compare_all
from benchmarks.engines import ENGINES
from benchmarks.models import MODELS, Unavailable, export_families
from benchmarks.models.families import FAMILIES
from benchmarks.options import add_shared_flags, positive
from benchmarks.results import Row
from benchmarks.table import render_table, threads_title
from luthier.errors import LuthierError

COMPARED = ("untuned", "tuned", "onnxruntime", "openvino")


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    add("--threads", nargs="+", type=positive, default=[1, 2])
    add("--engines", nargs="+", choices=COMPARED, default=COMPARED)
    add_shared_flags(parser, tuning="0")
    parser.set_defaults(precision="f32", json=None)
    return parser.parse_args(arguments)


def summary(rows: Sequence[Row], families: int) -> Iterator[str]:
    """Yield each build's geometric mean on each thread count. A wrong answer has no ratio."""
    for threads in sorted({row.threads for row in rows}):
        for engine in ("untuned", "tuned"):
            ratios = {
                MODELS[row.model].title: ratio.value
                for row in rows
                if row.threads == threads and (ratio := row.speedup(engine, row.fastest_peer)) and row.is_right(engine)
            }
            if ratios:
                lowest = min(ratios, key=ratios.__getitem__)
                yield (
                    f"{ENGINES[engine].title} over the fastest peer, {threads_title(threads)}: "
                    f"geometric mean {geometric_mean(ratios.values()):.2f}x on {len(ratios)} of {families} families, "
                    f"lowest {ratios[lowest]:.2f}x ({lowest})."
                )


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    try:
        export_families(options.models)
        rows = compare_all(options)
        if not rows:
            raise Unavailable("there are no results to show")
    except (Unavailable, LuthierError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    families = len(set(options.models))
    print(render_table(rows), "", *summary(rows, families), sep="\n")
    return int(len(rows) < families * len(set(options.threads)) or any(row.luthier_failed for row in rows))


if __name__ == "__main__":
    sys.exit(main())
