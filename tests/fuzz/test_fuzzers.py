"""Each fuzzer with a fixed seed. For a longer campaign with another, see `python -m tests.fuzz --help`."""

import pytest

from tests.fuzz.campaign import run_campaign
from tests.fuzz.fuzzers import FUZZERS

QUICK = [pytest.param(name, 0, cases, id=name) for name, (_, cases, _) in FUZZERS.items() if cases]
SLOW = [
    pytest.param(name, 1, cases, id=f"{name}-long", marks=pytest.mark.slow)
    for name, (_, _, cases) in FUZZERS.items()
    if cases
]


@pytest.mark.parametrize(("name", "seed", "cases"), QUICK + SLOW)
def test_spoilt_input_is_taken_or_refused_in_plain_words(tmp_path, name, seed, cases):
    findings = run_campaign(*FUZZERS[name][0](tmp_path), seed, cases)
    assert not findings.faults, f"{findings}\nsee one with: python -m tests.fuzz {name} --seed {seed} --only CASE"
    # Otherwise the cases all stop at the first check, or the sound input is sound no longer.
    assert findings.outcomes["accepted"], str(findings)
