"""R5 and R9: how many threads a C program gets, and where they run."""

import os
from pathlib import Path

import pytest

from luthier.target import usable_cores
from tests.deployment.programs import build, fields, output_of, run, session
from tests.emulation import program, wait_until
from tests.target.cgroups import mount

FAST, ALL, SLOW = (f"cores={number}" for number in (1, 2, 3))


@pytest.fixture
def pair():
    """Two cores, to which this test's programs are held."""
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2 or usable_cores() < 2:
        pytest.skip("needs a CPU with two cores")
    os.sched_setaffinity(0, sorted(allowed)[:2])
    yield sorted(allowed)[:2]
    os.sched_setaffinity(0, allowed)


def seeing(folder, at):
    """The start of a command that sees `folder` at the path `at`, in a mount namespace of its own."""
    script = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
    command = [program("unshare"), "--map-root-user", "--mount", "sh", "-c", script, "sh", folder, at]
    if run([*command, "true"], folder).returncode:
        pytest.skip("this system does not allow a mount namespace")
    return command


def thread_count(folder, *options, before=(), **variables):
    return int(fields(output_of([*before, build("run", folder), *options], folder, **variables))["threads"])


def status(thread):
    lines = Path(f"/proc/{thread}/task/{thread}/status").read_text().splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def test_r5_two_processes_on_the_same_cores_pin_nothing(deployed, pair):
    with session(deployed, ALL) as first, session(deployed, ALL) as second:
        for each in (first, second, first):
            each.run_again()
            assert each.cores == [set(pair)] * 2


def test_r5_the_default_thread_count_follows_taskset(deployed, pair):
    for cores in (pair[:1], pair):
        taskset = [program("taskset"), "--cpu-list", ",".join(map(str, cores))]
        assert thread_count(deployed, ALL, before=taskset) == len(cores)


@pytest.mark.parametrize(("quota", "threads"), [(50_000, 1), (100_000, 1), (150_000, 2), (800_000, 2)])
def test_r5_the_default_thread_count_follows_a_cgroup_quota(deployed, pair, tmp_path, quota, threads):
    files = {"cpu.max": f"{quota} 100000\n", "cpu/cpu.cfs_quota_us": f"{quota}\n", "cpu/cpu.cfs_period_us": "100000\n"}
    assert thread_count(deployed, ALL, before=seeing(mount(tmp_path, files), "/sys/fs/cgroup")) == threads


def test_r5_idle_workers_sleep(deployed):
    with session(deployed, "threads=3") as running:
        assert len(running.threads) == 3
        for _ in range(2):
            running.run_again()
            wait_until(lambda: all(status(thread)["State"].startswith("S") for thread in running.threads))


@pytest.mark.parametrize(
    ("options", "variables", "threads"),
    [
        ([], {"LUTHIER_NUM_THREADS": "3"}, 3),
        ([], {"TVM_NUM_THREADS": "5"}, 5),
        ([], {"LUTHIER_NUM_THREADS": "3", "TVM_NUM_THREADS": "5"}, 3),
        ([], {"LUTHIER_NUM_THREADS": "", "TVM_NUM_THREADS": "5"}, 5),
        (["threads=4"], {"LUTHIER_NUM_THREADS": "3"}, 4),
    ],
)
def test_options_and_then_the_environment_set_the_thread_count(deployed, options, variables, threads):
    assert thread_count(deployed, *options, **variables) == threads


@pytest.mark.parametrize("name", ["LUTHIER_NUM_THREADS", "TVM_NUM_THREADS"])
@pytest.mark.parametrize("value", ["two", "-1", "99999999999"])
def test_a_thread_count_that_is_none_is_refused_by_name(deployed, name, value):
    result = run([build("run", deployed)], deployed, **{name: value})
    assert result.returncode == 1 and f"{name} is '{value}'" in result.stdout


def test_workers_keep_to_a_class_of_cores(deployed, pair, tmp_path):
    slow, fast = pair
    capacities = {f"cpu{core}/cpu_capacity": "1024\n" if core == fast else "400\n" for core in range(fast + 1)}
    phone = seeing(mount(tmp_path, capacities), "/sys/devices/system/cpu")
    assert [thread_count(deployed, *options, before=phone) for options in ([], [FAST], [SLOW], [ALL])] == [1, 1, 1, 2]
    # With both kinds, the caller takes the fast core during a run, which leaves the slow one to the worker.
    for options, cores in (([FAST], {fast}), ([SLOW], {slow}), ([ALL], {slow}), ([], {slow})):
        with session(deployed, "threads=2", *options, before=phone) as running:
            wait_until(lambda cores=cores: running.cores == [set(pair), cores])


def test_pinning_gives_each_worker_a_core_and_the_caller_its_own_back(deployed, pair):
    with session(deployed, "threads=2", "pin=1", ALL) as running:
        wait_until(lambda: running.cores == [set(pair), {pair[0]}])


@pytest.mark.parametrize("pin", [0, 1])
def test_r9_runs_stay_right_when_the_cores_shrink_to_one_and_grow_again(deployed, pair, pin):
    with session(deployed, "threads=2", f"pin={pin}", ALL) as running:
        usual = [set(pair), {pair[0]} if pin else set(pair)]
        wait_until(lambda: running.cores == usual)
        for core in pair:
            running.confine({core})
            for _ in range(50):
                running.run_again()
            assert running.cores == [{core}] * 2
        running.confine(pair)
        wait_until(lambda: running.run_again() or running.cores == usual)


def test_r9_a_worker_without_a_core_is_not_woken_for_runs(deployed, pair):
    def wakes_in_ten_runs():
        before = int(status(worker)["voluntary_ctxt_switches"])
        for _ in range(10):
            running.run_again()
            wait_until(lambda: status(worker)["State"].startswith("S"))
        return int(status(worker)["voluntary_ctxt_switches"]) - before

    with session(deployed, "threads=2", ALL) as running:
        worker = running.threads[1]
        running.confine(pair[:1])
        wait_until(lambda: wakes_in_ten_runs() < 5)
        running.confine(pair)
        wait_until(lambda: wakes_in_ten_runs() >= 9)
