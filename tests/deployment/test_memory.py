"""A C program holds no more after long use than before."""

import pytest

import luthier
from benchmarks.deployment import build_endurance, holdings
from tests.deployment.models import classifier
from tests.emulation import program

# A stack may reach another page, and the system may map more of libc's code. One page for each open would be 4 MB.
RESIDENT_SLACK = 256 << 10
# The allocator may hand out a slightly larger block than before. Its smallest one for each open would be 32 KB.
HEAP_SLACK = 1 << 10


@pytest.fixture(scope="module")
def growth(tmp_path_factory):
    program("cc")
    folder = tmp_path_factory.mktemp("memory")
    endurance = build_endurance(folder)
    for weights in ("embed", "separate"):
        luthier.compile(classifier().model, folder / f"{weights}.so", threads=2, weights=weights)

    def measure(kind, count, weights="embed"):
        before, after = holdings(endurance, folder / f"{weights}.so", kind, count)
        return {key: after[key] - before[key] for key in before}

    return measure


@pytest.mark.parametrize("weights", ["embed", "separate"])
@pytest.mark.parametrize(("kind", "count"), [("runs", 100_000), ("opens", 1_000), ("loads", 1_000)])
def test_memory_stays_flat(growth, kind, count, weights):
    grown = growth(kind, count, weights)
    assert grown.pop("resident_bytes") <= RESIDENT_SLACK
    assert grown.pop("heap_bytes") <= HEAP_SLACK
    assert grown == {"mappings": 0, "threads": 0, "descriptors": 0}


def test_contexts_left_open_would_be_seen(growth):
    grown = growth("leaks", 50)
    assert grown["resident_bytes"] > RESIDENT_SLACK and grown["heap_bytes"] > HEAP_SLACK and grown["mappings"] > 0
    assert grown["threads"] == 50
