"""The released records, which use every CPU space, name the same schedules in this release."""

from pathlib import Path

import pytest

import luthier
from luthier.compiler.lookup import look_up
from luthier.compiler.pipeline import read_model
from luthier.compiler.select.recorded import restore
from luthier.graph.tasks import Task
from luthier.records import read_records
from luthier.target import host_features, parse_target
from luthier.target.extensions import BYTES, extended
from tests.compat.model import every_kind_of_layer, network
from tests.frontend.models import assert_same, run_reference

RECORDS = Path(__file__).parent / "version1" / "records.jsonl"
TARGET = parse_target("x86-64-v3", 2)


SPACES = {"direct", "winograd", "depthwise", "bands", "matmul", "strassen", "attention", "normalisation", "automatic"}


def test_the_records_hold_every_cpu_space_of_the_release():
    records = read_records([RECORDS])
    assert {trial.setting.space for trials in records.trials.values() for trial in trials} >= SPACES
    planned = {setting.space for plan in records.plans for setting in plan.groups if setting}
    assert planned >= {*SPACES, "placing", "procedure"}


def test_every_released_trial_names_a_schedule_that_still_exists():
    spaces = set()
    for signature, trials in read_records([RECORDS]).trials.items():
        for trial in trials:
            if trial.machine.matches(TARGET) and trial.setting.space != "strassen":
                spaces.add(restore(Task.from_signature(signature), TARGET, trial.setting).candidate.space)
    assert spaces == SPACES - {"strassen"}


def test_a_released_plan_still_fits_its_model():
    found = look_up(read_model(every_kind_of_layer().model), TARGET, read_records([RECORDS]))
    assert found.planned
    assert not found.notes
    assert "strassen" in {setting.space for setting in read_records([RECORDS]).plans[-1].groups if setting}


def test_released_records_for_arm_keep_their_variant_and_lend_to_the_newer_one():
    records, model = read_records([RECORDS.with_name("arm-records.jsonl")]), read_model(network().model, signed=True)
    newer, released, *_ = extended(parse_target("aarch64-linux", 1), {BYTES, "f16"})
    assert newer.features - released.features == {"i8mm"}
    found, lent = (look_up(model, target, records) for target in (released, newer))
    assert found.planned and not found.skipped and not lent.skipped
    assert lent.counts["transferred"] >= found.counts["tuned"] >= 6


@pytest.mark.skipif(not TARGET.features <= host_features(), reason="this CPU cannot run x86-64-v3")
def test_released_records_build_a_right_library(tmp_path):
    case = every_kind_of_layer()
    built = luthier.compile(case.model, tmp_path / "net.so", targets=[TARGET.name], threads=2, records=[RECORDS])
    assert_same(luthier.load(built.library).run(case.inputs), run_reference(case.model, case.inputs), 2e-4)
