from itertools import product

import numpy as np

from luthier.schedules.space import Candidate, Instance
from luthier.tuning.search.tuners.posterior import Posterior


def instance(**answers):
    return Instance(None, None, Candidate.of("space", answers), {}, None)


def test_an_answer_that_was_slow_everywhere_is_expected_to_be_slow_in_a_new_company():
    tried = [instance(tile=tile, unroll=unroll) for tile, unroll in product((1, 2), range(8))]
    errors = [0.1 * (dict(each.candidate.choices)["tile"] == 2) for each in tried]
    quick, slow = Posterior(tried, errors, seed=0).draw([instance(tile=1, unroll=99), instance(tile=2, unroll=99)], 500)
    assert 0.07 < np.mean(slow - quick) < 0.1


def test_the_spread_shrinks_with_trials():
    pair = [instance(tile=1), instance(tile=2)]
    before, after = (np.std(np.subtract(*Posterior(pair * n, [0.0] * 2 * n, seed=0).draw(pair, 500))) for n in (0, 20))
    assert after < before / 2
