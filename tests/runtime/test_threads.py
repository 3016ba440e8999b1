import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from luthier.runtime import load
from luthier.runtime.program import Address, Call, Copy
from tests.runtime.programs import ARENA, X, Y, affine, floats, plan, program, write

SIZES = (1, 2, 3, 5, 16, 17, 63, 1009)
ROUNDS = 50


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """A plan per size. Each call reads what other threads wrote in the one before, and the last counts its items."""
    plans = []
    for number, n in enumerate(SIZES):
        length, other = Address("weight", 0, 8 * number), Address("arena", 0, 4096)
        steps = [Call("through_scratch", n, (X, ARENA))]
        steps += [Call("reverse_plus_one", n, (*pair, length)) for pair in [(ARENA, other), (other, ARENA)] * ROUNDS]
        steps += [Copy(X, Y, 4 * n), Call("accumulate_double", n, (ARENA, Y))]
        plans.append(plan([floats("x", n)], [floats("y", n)], steps, 8192, 4096))
    return write(tmp_path_factory.mktemp("chain"), program(*plans, weights=[np.array(SIZES)]))


def is_right(model, seed, runs):
    random = np.random.default_rng(seed)
    inputs = (random.integers(0, 1000, random.choice(SIZES)).astype(np.float32) for _ in range(runs))
    return all(np.array_equal(model.run({"x": x})["y"], x + 2 * (x + 2 * ROUNDS)) for x in inputs)


def tasks():
    return set(os.listdir("/proc/self/task"))


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


@pytest.mark.parametrize("threads", [1, 2, 3, 7, 32])
def test_each_item_is_done_once_and_before_the_next_call(chain, threads):
    with load(chain, threads) as model:
        assert model.threads == threads
        assert is_right(model, threads, 200)


def test_contexts_run_side_by_side(chain):
    def session(seed):
        with load(chain, 2) as model:
            return is_right(model, seed, 200)

    with ThreadPoolExecutor(8) as executor:
        assert all(executor.map(session, range(8)))


def test_threads_share_a_model(chain):
    with load(chain, 2) as model, ThreadPoolExecutor(2) as executor:
        assert all(executor.map(lambda seed: is_right(model, seed, 200), range(2)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("runs_in_child", [0, 20])
def test_a_forked_child_runs_and_closes(chain, runs_in_child):
    with load(chain, 3) as model, ThreadPoolExecutor(1) as executor:
        busy = executor.submit(is_right, model, 0, 300)
        child = os.fork()
        if child == 0:
            status = 1
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(30)
                right = is_right(model, 1, runs_in_child)
                model.close()
                status = 0 if right and is_right(load(chain, 2), 2, 5) else 2
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert busy.result()


def test_runs_stay_right_when_the_cores_shrink_to_one(chain):
    before, allowed = tasks(), os.sched_getaffinity(0)
    with load(chain, 4) as model:
        try:
            for task in [0, *map(int, tasks() - before)]:
                os.sched_setaffinity(task, {min(allowed)})
            assert is_right(model, 0, 200)
            with load(chain) as later:
                assert later.threads == 1
        finally:
            os.sched_setaffinity(0, allowed)


def test_workers_sleep_when_idle_and_end_at_close(chain):
    before = tasks()
    with load(chain, 3) as model:
        workers = tasks() - before
        assert len(workers) == 2
        for seed in range(2):
            assert is_right(model, seed, 5)
            assert eventually(
                lambda: all("State:\tS" in Path(f"/proc/self/task/{task}/status").read_text() for task in workers)
            )
    assert eventually(lambda: not tasks() & workers)


@pytest.mark.parametrize("threads", [1, 3])
def test_denormals_are_flushed_in_a_run_and_only_there(tmp_path, threads):
    tiny = np.full(1 << 20, 1e-40, np.float32)
    with load(write(tmp_path, affine(tiny)), threads) as model:
        assert not model.run({"input.1": np.ones_like(tiny)})["y"].view(np.uint32).any()
    assert (tiny * 2).view(np.uint32).all()
