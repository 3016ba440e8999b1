"""The whole runtime under AddressSanitizer with leak detection, UBSan and ThreadSanitizer."""

import pytest

import luthier
from tests.deployment.programs import SOURCES, fields, output_of
from tests.deployment.sanitizers import SANITIZERS, compile_runtime, gcc, link, run_sanitized

ADDRESS, THREAD = SANITIZERS
each_sanitizer = pytest.mark.parametrize("sanitizer", SANITIZERS)


@pytest.fixture(scope="module")
def runtimes(tmp_path_factory):
    return {each: compile_runtime(each, tmp_path_factory.mktemp("runtime")) for each in SANITIZERS}


@pytest.fixture
def sanitized(runtimes, deployed):
    def run(sanitizer, name, *arguments, folder=deployed):
        return run_sanitized([link(name, sanitizer, runtimes[sanitizer], folder), *arguments], folder)

    return run


def assert_clean(result):
    assert (result.returncode, result.stderr) == (0, ""), result.stdout + result.stderr


@each_sanitizer
def test_every_variant_shape_and_branch(sanitized, deployed, sanitizer):
    description = luthier.runtime.describe(deployed / "libdet.so")
    names = [variant["name"] for variant in description["variants"]]
    for threads, name in enumerate(names[names.index(description["selected"]) :], start=2):
        result = sanitized(sanitizer, "run", f"variant={name}", f"threads={threads}", f"pin={threads % 2}")
        assert_clean(result)
        assert fields(result.stdout) == {"variant": name, "threads": str(threads)}


@each_sanitizer
@pytest.mark.parametrize("name", ["contexts", "misuse"])
def test_scenario(sanitized, sanitizer, name):
    assert_clean(sanitized(sanitizer, name))


@each_sanitizer
def test_separate_weights(sanitized, deployed, sanitizer):
    assert_clean(sanitized(sanitizer, "weights", folder=deployed / "separate"))


@each_sanitizer
def test_calibration(sanitized, deployed, sanitizer):
    assert_clean(sanitized(sanitizer, "calibrating"))
    assert_clean(sanitized(sanitizer, "calibrating", "libdet.params", folder=deployed / "separate"))


@each_sanitizer
def test_r9_a_pool_follows_cores_that_are_taken_away_and_given_back(runtimes, sanitizer, tmp_path):
    objects = [path for path in runtimes[sanitizer] if path.stem in ("pool", "eight_cores")]
    output_of([*gcc(sanitizer), SOURCES / "shrinking.c", *objects, "-o", "shrinking"], tmp_path)
    assert_clean(run_sanitized(["./shrinking"], tmp_path))


@pytest.mark.parametrize(
    ("sanitizer", "fault", "report"),
    [
        (ADDRESS, "closed", "AddressSanitizer: heap-use-after-free"),
        (ADDRESS, "unclosed", "LeakSanitizer: detected memory leaks"),
        (ADDRESS, "misaligned", "runtime error: member access within misaligned address"),
        (THREAD, "shared", "ThreadSanitizer: data race"),
    ],
)
def test_a_seeded_fault_is_caught_in_the_runtime(sanitized, sanitizer, fault, report):
    result = sanitized(sanitizer, "faults", fault)
    assert result.returncode != 0 and report in result.stderr and "runtime/c/" in result.stderr
