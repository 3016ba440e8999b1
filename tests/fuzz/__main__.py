"""A longer campaign: python -m tests.fuzz [NAME ...] --seed 7 --cases 20000. To debug one finding, add --only N."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def main():
    from tests.fuzz.campaign import CPU_SECONDS, dice, run_campaign
    from tests.fuzz.fuzzers import FUZZERS

    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"all by default: {', '.join(FUZZERS)}")
    parser.add_argument("--seed", type=int, default=2, help="the tests use 0 and 1")
    parser.add_argument("--cases", type=int, help="for each fuzzer; by default ten times those of its slow test")
    parser.add_argument("--cpu-seconds", type=float, default=CPU_SECONDS, help="the cap on one case")
    parser.add_argument("--only", type=int, metavar="N", help="run this case alone, in this process and without caps")
    options, has_faults = parser.parse_args(), False
    if unknown := [name for name in options.names if name not in FUZZERS]:
        parser.error(f"there is no fuzzer {unknown[0]}")
    for name in options.names or FUZZERS:
        fuzzer, _, slow = FUZZERS[name]
        with tempfile.TemporaryDirectory() as folder:
            make, use = fuzzer(Path(folder))
            if options.only is not None:
                use(make(dice(options.seed, options.only)))
                continue
            findings = run_campaign(make, use, options.seed, options.cases or 10 * slow, options.cpu_seconds)
        print(f"{name}, seed {options.seed}: {findings}", flush=True)
        has_faults |= bool(findings.faults)
    return int(has_faults)


sys.exit(main())
