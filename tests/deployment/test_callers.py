"""R2, R3, R4 and R7: what calling programs do, from C and from Python."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import luthier
from tests.deployment.models import c1, detector_inputs
from tests.deployment.programs import build, output_of
from tests.frontend.models import run_reference

FEEDS = detector_inputs(6)


@pytest.fixture(scope="module")
def is_right(deployed):
    """Whether a model's runs give exactly what serial runs on one thread give."""
    with luthier.load(deployed / "libdet.so", threads=1) as model:
        serial = [model.run(feed) for feed in FEEDS]

    def check(model, first, runs):
        numbers = [run % len(FEEDS) for run in range(first, first + runs)]
        pairs = ((model.run(FEEDS[number]), serial[number]) for number in numbers)
        return all(np.array_equal(ours[name], theirs[name]) for ours, theirs in pairs for name in theirs)

    return check


def test_r2_from_c_with_the_header_alone(deployed):
    output_of([build("misuse", deployed, header_alone=True)], deployed)


def test_r3_eight_threads_with_a_context_each(deployed):
    output_of([build("contexts", deployed)], deployed)


def test_r3_two_threads_on_one_python_model(deployed, is_right):
    with luthier.load(deployed / "libdet.so", threads=2) as model, ThreadPoolExecutor(2) as executor:
        assert all(executor.map(lambda first: is_right(model, first, 200), range(2)))


def test_r4_a_forked_c_program_runs_and_closes(deployed):
    output_of([build("forking", deployed)], deployed)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("runs_in_child", [0, 20])
def test_r4_python_forks_while_another_thread_is_running(deployed, is_right, runs_in_child):
    with luthier.load(deployed / "libdet.so", threads=3) as model, ThreadPoolExecutor(1) as executor:
        busy = executor.submit(is_right, model, 0, 300)
        child = os.fork()
        if child == 0:
            status = 1
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(30)
                right = is_right(model, 1, runs_in_child)
                model.close()
                status = 0 if right and is_right(luthier.load(deployed / "libdet.so", threads=2), 2, 5) else 2
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert busy.result()


@pytest.mark.parametrize("no_winograd", [False, True])
def test_r7_denormal_weights_count_as_zero_on_every_thread(tmp_path, no_winograd):
    """A thread that computed with them, which is what is slow, would give numbers of about 0.06."""
    model, feed = c1(1e-40).model, {"x0": np.full((1, 64, 56, 56), 1e36, np.float32)}
    assert all(output.min() > 0.01 for output in run_reference(model, feed).values())
    library = luthier.compile(model, tmp_path / "c1.so", no_winograd=no_winograd).library
    for threads in (1, 2):
        with luthier.load(library, threads=threads) as loaded:
            assert not any(output.any() for _ in range(20) for output in loaded.run(feed).values())
    assert (np.full(4, 1e-40, np.float32) * 2).view(np.uint32).all()


def test_r7_the_caller_s_floating_point_mode_is_unchanged(deployed):
    output_of([build("float_mode", deployed)], deployed)
