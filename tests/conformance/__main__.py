"""`make conformance`: runs the whole suite, and writes what it found into docs/operators.md."""

import sys
import textwrap
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import onnx

from luthier.frontend.declarations import MICROSOFT, declared_in
from luthier.frontend.support import is_supported
from tests.conformance.suite import DISPUTED, PAGE, cause, has_supported_types, node_tests, run

START, END = "<!-- `make conformance` writes from here -->", "<!-- to here -->"
LEAST_SHARE = 0.98


def listed(operators):
    return textwrap.fill(" ".join(f"`{operator}`" for operator in operators), 120)


def section(outcomes):
    operators = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}, key=str.lower)
    causes = Counter(cause(each.message) for each in outcomes if each.kind == "refused")
    passed = sum(each.kind == "passed" for each in outcomes)
    rows = (f"| {text} | {count} |" for text, count in sorted(causes.items(), key=lambda item: (-item[1], item[0])))
    return "\n\n".join(
        (
            "## Operators",
            listed(filter(is_supported, operators)),
            "Of the domain `com.microsoft`, those that [ONNX Runtime's tools](#onnx-runtimes-operators) write:",
            listed(declared_in(MICROSOFT)),
            "## Refused",
            listed(operator for operator in operators if not is_supported(operator)),
            "So are all other operators of other domains, unless you [define them](custom-operators.md).",
            "## ONNX's test suite",
            f"ONNX {onnx.__version__} has {len(outcomes):,} node tests whose inputs and outputs have supported types. "
            f"{passed:,} pass ({passed / len(outcomes):.1%}), and {causes.total()} are refused:",
            "\n".join(("| Cause | Tests |", "|---|---|", *rows)),
            "These differ from what the suite expects, and do not count as passed:",
            "\n".join(f"- `{name}` {reason}." for name, reason in DISPUTED.items()),
            f"Nor do {sum(each.kind == 'random' for each in outcomes)} tests of Bernoulli and Dropout, which run, "
            "but expect the numbers that NumPy's generator drew.",
        )
    )


def main():
    tests = node_tests()
    with ProcessPoolExecutor() as pool:
        outcomes = dict(zip(tests, pool.map(run, tests, chunksize=8), strict=True))
    faults = {name: each for name, each in outcomes.items() if each.kind in ("wrong", "crashed")}
    for name, each in faults.items():
        print(f"{name}: {each.kind}: {' '.join(each.message.split())[:400]}")
    counted = [each for name, each in outcomes.items() if has_supported_types(tests[name])]
    kinds = Counter(each.kind for each in counted)
    print(f"of {len(counted)} tests with supported types: {dict(kinds)}; of all {len(tests)}, {len(faults)} are faults")
    if faults or kinds["passed"] < LEAST_SHARE * len(counted):
        return 1
    before, _, rest = PAGE.read_text().partition(START)
    PAGE.write_text(f"{before}{START}\n\n{section(counted)}\n\n{END}{rest.partition(END)[2]}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
