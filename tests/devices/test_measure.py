"""What the agent makes of good and bad kernels."""

from dataclasses import replace

import numpy as np
import pytest

from luthier.devices import Input, Invocation, Job, Problem, open_device
from luthier.errors import DeviceError, UsageError
from tests.devices.batches import DEPTH, FLOAT, ROWS, batch, failures, job, problem

PACKED = Job(
    sizes=(4 * ROWS * DEPTH, 4 * ROWS, 4 * ROWS),
    scratch_size=64,
    setup=(Invocation("transpose", ROWS, (0, 2)),),
    timed=(Invocation("packed", ROWS, (2, 1, 3)),),
    finish=(Invocation("reverse", ROWS, (3, 4)),),
    poisoned=(3, 4),
    cold=(2,),
    result=4,
)
DTYPES = {1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8", 12: "u4", 13: "u8"}


@pytest.mark.parametrize("threads", [1, 2])
def test_a_crash_a_hang_and_a_short_sum_each_cost_one_job(device, threads):
    outcomes = device.measure(batch("good", "overruns", "spins", "skips_last_k", PACKED, threads=threads, timeout=0.5))
    assert failures(outcomes) == [None, "crashed", "timeout", "wrong_result", None]
    assert [len(outcome.samples) for outcome in outcomes] == [5, 0, 0, 0, 5]
    assert "SIGSEGV" in outcomes[1].message
    assert "0.5 s" in outcomes[2].message
    assert "largest error" in outcomes[3].message
    assert failures(device.measure(batch("good"))) == [None]


@pytest.mark.parametrize(
    ("bad", "failure", "words"),
    [
        ("aborts", "crashed", "SIGABRT"),
        ("traps", "crashed", "SIGILL"),
        ("exits", "crashed", "exit with status 0"),
        ("writes_input", "crashed", "SIGSEGV"),
        ("absent", "crashed", "no function absent"),
        ("reports", "wrong_result", "reports reported error 3"),
        ("skips_last_row", "wrong_result", "1 of 48 elements"),
        ("accumulates", "wrong_result", "nan"),
        ("trusts_scratch", "wrong_result", "nan"),
        (job("good", "crashes_later"), "crashed", "SIGABRT"),
        (replace(PACKED, setup=(Invocation("aborts", 1, ()),)), "crashed", "during set-up"),
        (replace(PACKED, finish=(Invocation("aborts", 1, ()),)), "crashed", "during checking"),
    ],
)
def test_faults_are_named_and_spare_the_neighbours(device, bad, failure, words):
    before, outcome, after = device.measure(batch("good", bad, PACKED, threads=1))
    assert (outcome.failure, outcome.samples) == (failure, ())
    assert words in outcome.message
    assert len(before.samples) == len(after.samples) == 5


def test_every_job_may_crash(device):
    assert failures(device.measure(batch("aborts", "traps", "aborts"))) == ["crashed"] * 3
    assert device.measure(batch()) == []


@pytest.mark.parametrize("coldness", ["warm", "shared", "flush"])
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_good_jobs_get_their_samples(device, coldness, threads):
    strict = replace(job("good"), timed=(*job("good").timed, Invocation("requires_flush_to_zero", 64, ())))
    for outcome in device.measure(batch("prints", PACKED, strict, threads=threads, coldness=coldness, repeat=3)):
        assert (outcome.failure, len(outcome.samples)) == (None, 3)
        assert min(outcome.samples) > 0


def test_samples_are_interleaved_and_have_the_number_of_calls_asked(device, diary):
    device.measure(batch(job("good", "note_a"), job("good", "note_b"), coldness="flush", number=2, repeat=3))
    assert diary.read_text() == "ab" + "aabb" * 3  # each job's first call is the checked one


@pytest.mark.parametrize(
    ("labels", "cold", "packings"), [((1, 1, 2, 1), (2,), 2), ((0, 0, 0, 0), (2,), 4), ((1, 1, 1, 1), (), 4)]
)
def test_weights_of_one_label_are_packed_once(device, diary, labels, cold, packings):
    noted = replace(PACKED, setup=(*PACKED.setup, Invocation("note_a", 1, (0, 2))), cold=cold)
    outcomes = device.measure(batch(*(replace(noted, labels=(label, 0, 0)) for label in labels), coldness="flush"))
    assert failures(outcomes) == [None] * 4
    assert diary.read_text() == "a" * packings


def test_shared_weights_are_packed_again_after_a_crash(device):
    good = replace(PACKED, labels=(1, 0, 0))
    bad = replace(good, finish=(Invocation("aborts", 1, ()),))
    assert failures(device.measure(batch(good, bad, good))) == [None, "crashed", None]


def test_warming_up_comes_after_the_checks_and_gives_no_samples(device, diary):
    jobs = (job("good", "note_a"), job("good", "note_b"))
    outcomes = device.measure(batch(*jobs, coldness="flush", number=2, repeat=1, warm_up_seconds=0.3))
    assert diary.read_text().startswith("ab" + "ab")
    assert diary.read_text().endswith("aabb")
    assert [len(outcome.samples) for outcome in outcomes] == [1, 1]


def test_a_sample_is_the_mean_of_calls_that_last_the_time_asked(device, diary):
    (outcome,) = device.measure(batch(job("good", "note_a"), threads=1, repeat=1, min_repeat_seconds=0.3))
    assert len(diary.read_text()) > 3
    assert outcome.samples[0] < 0.3


def test_clearly_slower_jobs_are_dropped_unless_kept(device):
    def counts(*jobs, **timing):
        return [len(outcome.samples) for outcome in device.measure(batch(*jobs, threads=1, repeat=3, **timing))]

    assert counts("good", "sleeps", drop_ratio=2) == [3, 1]
    assert counts("sleeps", "good", drop_ratio=2) == [1, 3]
    assert counts("sleeps", "good", drop_ratio=2, keep=1) == [3, 3]
    assert counts("skips_last_k", "sleeps", drop_ratio=2) == [0, 3]  # a wrong job sets no standard


def test_a_call_that_ends_after_the_limit_is_a_timeout(device):
    assert failures(device.measure(batch("sleeps", threads=1, timeout=0.09))) == ["timeout"]


def test_the_reference_runs_once_for_a_key_until_it_is_displaced(device, diary):
    first, second = problem("first", job("good", "note_a")), problem("second", job("good", "note_b"))
    for task in (first, second, first, second):
        assert failures(device.measure(batch("good", task=task))) == [None]
    assert diary.read_text() == "ab"
    for index in range(127):
        device.measure(batch("good", task=problem(str(index)), threads=1, repeat=1))
    for task in (second, first):
        assert failures(device.measure(batch("good", task=task))) == [None]
    assert diary.read_text() == "aba"


def test_a_key_used_again_with_other_inputs_is_another_problem(device, diary):
    task = problem("same", job("good", "note_a"))
    wider = replace(task, inputs=tuple(replace(source, high=5) for source in task.inputs))
    assert [device.measure(batch("good", task=one))[0].failure for one in (task, wider)] == [None, None]
    assert diary.read_text() == "aa"


def test_a_failing_reference_or_library_fails_every_job_and_is_not_kept(device):
    for outcome in device.measure(batch("good", "good", task=problem(reference=job("aborts")))):
        assert outcome.failure == "crashed"
        assert outcome.message.startswith("the reference failed: SIGABRT")
    assert failures(device.measure(batch("good"))) == [None]
    for outcome in device.measure(replace(batch("good", "good"), library=b"not a library")):
        assert outcome.failure == "crashed"
        assert "does not load" in outcome.message


def loading(symbol, size):
    return Job((size,), 0, (), (Invocation(symbol, size, (0,)),), (), (0,), (), 0)


@pytest.mark.parametrize(
    ("dtype", "expected", "actual", "same"),
    [
        (1, [100, 1], [100, 1.05], True),
        (1, [100, 1], [100, 1.2], False),
        (1, [np.nan, np.inf, 0.0, 1], [-np.nan, np.inf, -0.0, 1.0005], True),
        (1, [np.inf, 1], [np.inf, 1.1], False),
        (1, [np.inf, 1], [-np.inf, 1], False),
        (1, [np.nan, 1], [0, 1], False),
        (1, [0, 1], [np.nan, 1], False),
        (1, [0, 0], [0, 1e-20], False),
        (1, [], [], True),
        (11, [100, 1], [100, 1.05], True),
        (11, [100, 1], [100, 1.2], False),
        (10, [100, 1, np.nan], [100, 1.05, np.nan], True),
        (10, [100, 1], [100, 1.2], False),
        (7, [2**62, -5], [2**62, -5], True),
        (7, [2**62, -5], [2**62 + 1, -5], False),
        (3, [-128, 127], [-128, 126], False),
        (9, [True, False], [True, False], True),
        (9, [True, False], [True, True], False),
    ],
)
def test_results_are_compared_by_their_type(diary, dtype, expected, actual, same):
    expected, actual = np.array(expected, DTYPES[dtype]), np.array(actual, DTYPES[dtype])
    expected.tofile(diary.with_suffix(".expected"))
    actual.tofile(diary.with_suffix(".actual"))
    task = Problem("values", (), loading("load_expected", expected.nbytes), dtype, expected.size, 1e-3)
    with open_device("local:threads=1") as device:
        outcomes = device.measure(batch(loading("load_actual", actual.nbytes), task=task, threads=1))
    assert failures(outcomes) == [None if same else "wrong_result"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_inputs_are_uniform_in_their_range(device, diary, dtype):
    kind = np.dtype(DTYPES[dtype])
    low, high = {"b": (0, 2), "u": (3, 9)}.get(kind.kind, (-4, 3))
    nothing = Job((), 0, (), (), (), (), (), 0)
    task = Problem("inputs", (Input(dtype, 5000, low, high),), nothing, dtype, 5000, 0)
    dump = replace(nothing, timed=(Invocation("dump", 5000 * kind.itemsize, (0,)),))
    assert failures(device.measure(batch(dump, task=task, threads=1, repeat=1))) == [None]
    values, counts = np.unique(np.floor(np.fromfile(diary, kind).astype(float)), return_counts=True)
    assert list(values) == list(range(low, high))
    assert counts.min() > 0.8 * counts.max()


def test_a_rectified_input_has_zeros_for_its_negative_values(device, diary):
    nothing = Job((), 0, (), (), (), (), (), 0)
    task = Problem("inputs", (Input(FLOAT, 5000, -1, 3, rectified=True),), nothing, FLOAT, 5000, 0)
    dump = replace(nothing, timed=(Invocation("dump", 4 * 5000, (0,)),))
    assert failures(device.measure(batch(dump, task=task, threads=1, repeat=1))) == [None]
    values = np.fromfile(diary, np.float32)
    assert values.min() == 0
    assert np.mean(values == 0) == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(
    "bad",
    [
        replace(job("good"), result=3),
        replace(job("good"), sizes=(4 * ROWS - 1,)),
        replace(job("good"), poisoned=(0,)),
        replace(job("good"), cold=(-1,)),
        replace(job("good"), timed=(Invocation("good", ROWS, (0, 1, 3)),)),
    ],
)
def test_an_inconsistent_job_is_refused(device, bad):
    with pytest.raises(DeviceError, match="malformed"):
        device.measure(batch(bad))
    assert failures(device.measure(batch("good"))) == [None]


@pytest.mark.parametrize(
    ("timing", "words"),
    [
        ({"repeat": 0}, "--repeat"),
        ({"number": -1}, "--number"),
        ({"timeout": np.nan}, "--timeout"),
        ({"threads": 0}, "threads"),
    ],
)
def test_bad_settings_are_named(device, timing, words):
    with pytest.raises(UsageError, match=words):
        device.measure(batch("good", **timing))
