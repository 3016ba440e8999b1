"""Libraries, headers and weights files from earlier releases keep working."""

import shutil
from pathlib import Path

import pytest

import luthier
from luthier.api.weights import weights
from luthier.errors import UsageError
from tests.cli.commands import as_json, succeeds
from tests.compat.model import layer
from tests.frontend.models import assert_same, run_reference
from tests.runtime.test_c_interface import build_and_run

HERE = Path(__file__).parent
OLD, APART = HERE / "first_release" / "libold.so", HERE / "weights1" / "libapart.so"
ANSWER = "3 10 17 24"


def check(model, case):
    with model:
        assert_same(model.run(case.inputs), run_reference(case.model, case.inputs))


def test_the_first_releases_library_loads_and_refuses_only_what_it_cannot_know():
    check(luthier.load(OLD, 2, "x86-64-v2", cores="all", pin=True), layer())
    with pytest.raises(UsageError, match="too old"):
        luthier.load(OLD, calibrate=10)
    with pytest.raises(UsageError, match="holds its own weights"):
        luthier.load(OLD, weights=APART.with_suffix(".params"))


def test_the_commands_take_the_first_releases_library():
    assert "would run x86-64-v2" in succeeds("inspect", OLD).out
    assert as_json("run", OLD, "--device", "local:threads=1")["variant"] == "x86-64-v2"
    assert as_json("bench", OLD, "--repeat", 1)["median_ms"] > 0


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = shutil.copytree(OLD.parent, tmp_path_factory.mktemp("compat") / "both")
    luthier.compile(layer().model, folder / "libnew.so", targets=["x86-64-v2"])
    return folder


def client_lines(folder, first, second, *flags):
    headers = [f'-DFIRST="{first}"', f'-DSECOND="{second}"']
    result = build_and_run(
        "gcc", [*headers, *flags, HERE / "client.c", "-L.", "-lold", "-lnew", "-Wl,-rpath,$ORIGIN"], folder
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_the_first_releases_options_work_with_a_new_library(both):
    assert client_lines(both, "libold.h", "libnew.h") == [ANSWER, ANSWER]


def test_new_options_work_with_an_old_library_until_one_is_set_that_it_lacks(both):
    refusal = "an option is set that this library is too old to know; build it again"
    assert client_lines(both, "libnew.h", "libold.h", "-DCALIBRATE") == [ANSWER, ANSWER, refusal, ANSWER]


def test_version_1_weights_open_and_can_still_be_written(tmp_path):
    check(luthier.load(APART), layer())
    assert (
        weights(layer().model, APART, tmp_path / "a.params").output.read_bytes()
        == APART.with_suffix(".params").read_bytes()
    )
    check(luthier.load(APART, weights=weights(layer(3).model, APART, tmp_path / "b.params").output), layer(3))


def test_version_1_weights_fit_a_new_library(tmp_path):
    library = luthier.compile(layer(3).model, tmp_path / "model.so", weights="separate").library
    check(luthier.load(library, weights=APART.with_suffix(".params")), layer())
