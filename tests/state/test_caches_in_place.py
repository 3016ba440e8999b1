"""A decoder whose caches stay in the context."""

import os
import threading

import numpy as np
import pytest

import luthier
from luthier.errors import UsageError
from luthier.library.sizes import plan_for
from tests.frontend.models import assert_same
from tests.state.harness import (
    DIMS,
    KEYS,
    VALUES,
    ByHand,
    check_runs,
    conversation,
    decoder,
    empty_caches,
    placements,
)

MODEL = decoder(head_size="head")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return luthier.compile(MODEL, tmp_path_factory.mktemp("state") / "decoder.so", state="auto", dims=DIMS).library


@pytest.fixture
def both(path):
    with luthier.load(path) as library:
        yield library, ByHand(MODEL, library.state, empty_caches)


def test_prompts_steps_and_resets_match_feeding_back_by_hand(both):
    random = np.random.default_rng(0)
    for seed in range(8):
        lengths = random.choice([1, 1, 1, 2, 3, 6], 12)
        runs = conversation(lengths[lengths.cumsum() <= 12], batch=1 + seed % 2, seed=seed)
        check_runs(*both, [*runs, None])


def test_the_caller_sees_no_state(both):
    library, _ = both
    assert [tensor.name for tensor in library.inputs] == ["input_ids", "attention_mask", "pick"]
    assert library.state == {KEYS: "present.0.key", VALUES: "present.0.value"}
    (inputs,) = conversation([3])
    assert library.output_shapes(inputs) == {"logits": (1, 3, 4)}
    with pytest.raises(UsageError, match="is state that the model keeps"):
        library.run(inputs | empty_caches(inputs))


def test_a_run_that_fails_after_writing_its_rows_leaves_the_state(both):
    prompt, more, step = conversation([3, 4, 1])
    check_runs(*both, [prompt])
    with pytest.raises(UsageError, match="index is out of range"):
        both[0].run(conversation([3, 6], seed=1)[1] | {"pick": np.array(9)})
    check_runs(*both, [more, step])


def test_a_full_cache_is_refused_and_stays(both):
    runs = conversation([6, 5, 1, 1])
    check_runs(*both, runs[:2])
    with pytest.raises(UsageError, match=r"holds at most 12 on axis 2 \(past\).* with 11 cached\nhint: call reset"):
        both[0].run(conversation([6, 5, 2])[2])
    check_runs(*both, runs[2:3])
    with pytest.raises(UsageError, match="holds at most 12"):
        both[0].run(runs[3])
    check_runs(*both, [None, runs[0]])


def test_the_mask_must_cover_the_cache_and_the_new_tokens(both):
    prompt, step = conversation([3, 1])
    check_runs(*both, [prompt])
    for length in (1, 3, 5):
        with pytest.raises(UsageError, match=r'"attention_mask" must cover the cached tokens .* with 3 cached'):
            both[0].run(step | {"attention_mask": np.ones((1, length), np.int64)})
    check_runs(*both, [step])


def test_the_batch_is_free_only_after_a_reset(both):
    check_runs(*both, conversation([2]))
    with pytest.raises(UsageError, match=r"call reset first.*axis 0 \(batch\).* is 1 here but 2"):
        both[0].run(conversation([2, 1], batch=2)[1])
    check_runs(*both, [None, *conversation([2, 1], batch=2)])


def test_contexts_keep_their_own_state(path, both):
    with luthier.load(path) as other:
        by_hand = ByHand(MODEL, other.state, empty_caches)
        for first, second in zip(conversation([3, 1, 1]), conversation([1, 4, 1], 2, seed=1), strict=True):
            check_runs(*both, [first])
            check_runs(other, by_hand, [second])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_goes_on_from_a_copy(both):
    library, by_hand = both
    prompt, step = conversation([3, 1])
    check_runs(*both, [prompt])
    expected = by_hand.run(step)
    if not (child := os.fork()):
        try:
            assert_same(library.run(step), expected, 2e-5)
            library.reset()
            library.run(conversation([6], seed=1)[0])
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert_same(library.run(step), expected, 2e-5)


def test_of_threads_that_offer_the_same_step_one_takes_it(both):
    for step in conversation([1] * 8):
        results = []

        def offer(step=step, results=results):
            try:
                results.append(both[0].run(step))
            except UsageError as error:
                results.append(error)

        threads = [threading.Thread(target=offer) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        (taken,) = (result for result in results if isinstance(result, dict))
        assert_same(taken, both[1].run(step), 2e-5)


def test_no_launch_writes_what_is_cached():
    for graph, placement in placements(MODEL, dims=DIMS):
        assert placement.swaps == (False, False)
        (past,) = {old.shape[2] for old, _ in graph.state_values}
        writes = [launch.places[-1] for launch in placement.launches if launch.places[-1].storage.kind == "input"]
        assert [place.view.offset for place in writes] == [past * 8] * 2
        copies = [
            launch for launch in placement.launches if launch.group is None or launch.group.nodes[0].kind == "view"
        ]
        assert not any(
            place.storage.kind == "input" and place.storage.number > 2 for x in copies for place in x.places[:-1]
        )


def test_a_step_has_a_plan_for_one_row_at_any_length(both):
    (variant,) = both[0].description["variants"]
    for past in (0, 11):
        shapes = {"input_ids": (1, 1), "attention_mask": (1, past + 1), "pick": ()}
        shapes |= dict.fromkeys((KEYS, VALUES), (1, 2, past, 8))
        plan = plan_for(variant, {name: np.empty(shape) for name, shape in shapes.items()})
        assert plan["inputs"][0]["extents"] == ["batch", 1]
        assert {dim["name"]: dim["usual"] for dim in plan["dims"]}["batch"] == [1]
