"""Times Luthier, ONNX Runtime, OpenVINO and ncnn in float32, bf16 or int8, and prints one Markdown table."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

from benchmarks.compare import compare_all
from benchmarks.engines import ENGINES
from benchmarks.models import MODELS, Unavailable
from benchmarks.options import add_shared_flags, positive
from benchmarks.plot import write_plot
from benchmarks.precision import BF16_MODELS
from benchmarks.results import read_rows
from benchmarks.table import render_table
from luthier.errors import LuthierError


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, help="those that end in -int8 are quantised")
    add("--precision", choices=("f32", "bf16"), default="f32", help="of float models; bf16 is against OpenVINO alone")
    add("--threads", nargs="+", type=positive, default=[1, 2])
    engines = [name for name, engine in ENGINES.items() if not engine.is_setting]
    add("--engines", nargs="+", choices=engines, default=engines)
    add_shared_flags(parser, tuning="120s")
    add("--json", type=Path, help="merge the results into this file after each model")
    add("--from-json", type=Path, help="measure nothing: show the results in this file")
    add("--plot", type=Path, help="draw the results, as SVG or PNG")
    options = parser.parse_args(arguments)
    if options.models is None:
        usual = [name for name, model in MODELS.items() if model.default]
        options.models = BF16_MODELS if options.precision == "bf16" else usual
    if options.plot and options.plot.suffix not in (".svg", ".png"):
        parser.error("--plot takes a name that ends in .svg or .png")
    if options.plot and find_spec("matplotlib") is None:
        parser.error("--plot needs matplotlib: pip install -e '.[benchmark]'")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    try:
        rows = read_rows(options.from_json) if options.from_json else compare_all(options)
        if not rows:
            raise Unavailable("there are no results to show")
        print(render_table(rows))
        if options.plot:
            write_plot(options.plot, rows)
    except (Unavailable, LuthierError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return int(any(row.luthier_failed for row in rows))


if __name__ == "__main__":
    sys.exit(main())
