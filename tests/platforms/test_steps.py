"""A C program keeps a decoder's caches in its context, on every platform."""

from pathlib import Path

import numpy as np
import pytest

import luthier
from luthier.target import architecture
from luthier.target.levels import LEVELS
from tests.cli.commands import succeeds
from tests.emulation import emulator
from tests.frontend.models import assert_same
from tests.platforms.libraries import suffix_of
from tests.state.harness import DIMS, KEYS, VALUES, VOCABULARY, ByHand, conversation, decoder, empty_caches
from tests.toolchain import deployed

pytestmark = pytest.mark.slow
MODEL, ONE_SEQUENCE = decoder(), DIMS | {"batch": 1}
COUNTS = [5, 1, 1, 6, 4, 1, 0, 1, 3]  # of tokens. The 6 does not fit, and 0 is a reset


def by_hand():
    return ByHand(MODEL, {KEYS: "present.0.key", VALUES: "present.0.value"}, empty_caches)


@pytest.mark.parametrize("platform", ["x86-64-linux", "x86-64-windows", "aarch64-linux", "armv7-android"])
def test_a_program_runs_prompts_and_steps_and_resets(machine, platform, tmp_path):
    suffix = suffix_of(platform, "shared")
    target = f"llvm -mtriple={LEVELS[platform][0].triple}" if architecture(platform) == "x86-64" else platform
    luthier.compile(MODEL, tmp_path / f"decoder{suffix}", targets=[target], dims=ONE_SEQUENCE, state="auto")
    np.array(COUNTS, np.int64).tofile(tmp_path / "counts.in")
    library = "decoder" + (".lib" if suffix == ".dll" else suffix)
    done = deployed.run(machine.link(Path(__file__).with_name("steps.c"), tmp_path, library), tmp_path)
    assert done.returncode == 0 and done.stdout.count("holds at most 12") == 1, done.stdout
    with (tmp_path / "logits.out").open("rb") as file:
        for counts in ([5, 1, 1, 4, 1], [1, 3]):
            reference = by_hand()
            for count, total in zip(counts, np.cumsum(counts), strict=True):
                ids, mask = np.arange(total - count, total)[None] % VOCABULARY, np.ones((1, total), np.int64)
                expected = reference.run({"input_ids": ids, "attention_mask": mask, "pick": np.array(0)})
                assert_same({"logits": np.fromfile(file, np.float32, 4 * count).reshape(1, count, 4)}, expected)


def test_run_and_bench_reach_another_device(tmp_path):
    emulator("cortex-a53")
    path, (prompt,) = tmp_path / "decoder.so", conversation([4])
    luthier.compile(MODEL, path, targets=["aarch64-linux"], dims=ONE_SEQUENCE, state="auto")
    np.savez(tmp_path / "in.npz", **prompt)
    succeeds("run", path, "--device", "qemu:cortex-a53", "--input", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    assert_same(dict(np.load(tmp_path / "out.npz")), by_hand().run(prompt))
    succeeds("bench", path, "--device", "qemu:cortex-a53", "--dim", "past=11", "--repeat", 3)
