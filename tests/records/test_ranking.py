from random import Random

import pytest

from luthier.records.ranking import rank
from tests.records.entries import setting, trial


@pytest.mark.parametrize("seed", range(5))
def test_drift_cancels_in_any_order(seed):
    random = Random(seed)
    truth, trials, best = [random.uniform(1, 2) for _ in range(60)], [], 0
    for first in range(1, 60, 6):
        drift, numbers = random.uniform(1, 3), range(first, min(60, first + 6))
        trials += [trial(n, drift * truth[n], f"b{first}", (best, drift * truth[best])) for n in numbers]
        best = min((best, *numbers), key=truth.__getitem__)
    scores = rank(trials)
    ratios = [scores[setting(number)].seconds / seconds for number, seconds in enumerate(truth)]
    assert max(ratios) == pytest.approx(min(ratios), rel=1e-3)
    random.shuffle(trials)
    assert rank(trials) == scores


def test_disturbed_samples_do_not_count():
    scores = rank([trial(1, (1.0, 9.0, 1.0, 9.0, 1.0, 9.0), beside=(0, (1.1,) * 6))])
    assert list(scores) == [setting(1), setting(0)]


def test_a_dropped_schedule_gains_nothing_by_missing_a_later_disturbance():
    scores = rank([trial(1, (1.3, 1.3), beside=(0, (1.0, 1.0, *[2.0] * 13)))])
    assert scores[setting(1)].seconds == pytest.approx(1.3 * scores[setting(0)].seconds)


def test_a_schedule_that_was_ever_wrong_is_never_ranked_but_a_timeout_is_forgiven():
    failures = [trial(n, batch="again", failure=kind) for n, kind in enumerate(("wrong_result", "crashed", "timeout"))]
    assert list(rank([trial(0), trial(1), trial(2), *failures])) == [setting(2)]


def test_a_time_is_trusted_more_once_it_is_repeated():
    once = [trial(1, 0.9, beside=(0, 1.0))]
    twice = [*once, trial(1, 0.9, "again", (0, 1.0))]
    assert rank(twice)[setting(1)].cautious_seconds < rank(once)[setting(1)].cautious_seconds


def test_wild_ratios_and_claims_of_no_error_still_give_times_that_a_record_can_hold():
    chain = [trial(n + 1, 1e17, beside=(n, 1e-14), error=2e-9) for n in range(60)]
    certain = [trial(99, batch=name, error=2e-9) for name in "ab"]
    scores = rank([*chain, *certain])
    assert len(scores) == 62
    assert all(1e-15 <= score.seconds <= 1e18 for score in scores.values())
