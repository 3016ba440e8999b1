"""Tensor cores: their kernels on the stand-in driver, and what may choose them. No real GPU has run them."""

from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest

from luthier.codegen import emit_kernels, nvrtc
from luthier.compiler.emit.objects import aligned_buffers
from luthier.compiler.lookup import look_up
from luthier.compiler.pipeline import read_model
from luthier.compiler.select.choice import Choice
from luthier.compiler.select.costs import Costs
from luthier.compiler.select.plans import schedules_of
from luthier.compiler.select.recorded import setting_of
from luthier.compiler.select.selection import Selection
from luthier.ir import fragments, loops
from luthier.ir.evaluate import Evaluator
from luthier.ir.expressions import walk
from luthier.records import Machine, PlanRecord, Records, Trial, append_records
from luthier.schedules.catalogue import resolve
from luthier.schedules.defaults import default_schedules, space_defaults
from luthier.schedules.gpu import tensor_cores
from luthier.schedules.lowering import lower, preferred_views
from luthier.schedules.space import Rejected, adapt
from luthier.target import parse_target
from luthier.target.extensions import extended
from luthier.tuning.search.hints import Hints
from luthier.tuning.search.history import TaskHistory
from luthier.tuning.search.seeds import Seeds
from luthier.tuning.search.similar_tasks import SimilarTasks
from tests.frontend.models import Net
from tests.gpu import narrow
from tests.gpu.cuda_stand_in import StandIn, need_nvrtc
from tests.gpu.narrow import MMA
from tests.gpu.test_cuda_models import Project
from tests.schedules.harness import Tracer
from tests.schedules.test_narrow_spaces import ByteTracer

slow = pytest.mark.slow
FORMS = [*product(("mma matmul", "mma direct"), ("float16", "uint8", "int8"))]
START = datetime(2026, 1, 1, tzinfo=UTC)


@slow
def test_random_kernels(tmp_path):
    cases = [(80, *form, seed) for seed, form in enumerate([*FORMS, FORMS[0], FORMS[3]], 3)]
    assert StandIn(tmp_path).call(narrow.check_all, cases, cards="80").count("checked") == len(cases)


def check_with_another_map():
    def swapped(thread, slot):
        return fragments.MMA_F16.left_place(thread, slot % 2 * 2 + slot // 2)

    with patch.object(tensor_cores, "MMA_F16", replace(fragments.MMA_F16, left_place=swapped)):
        narrow.check(80, "mma direct", "float16", 0, 1e5)


@slow
def test_the_stand_in_does_not_follow_the_compiler_s_maps(tmp_path):
    done = StandIn(tmp_path).attempt("-c", f"from {__name__} import check_with_another_map as run; run()", cards="80")
    assert "Mismatched elements" in done.stderr


def card(architecture=80, half=1):
    return extended(parse_target(f"cuda -arch=sm_{architecture}", 1), {"f16"})[1 - half]


def layers():
    """ResNet's first, a middle and a last convolution, and BERT's widest product, in floats and in bytes."""
    for make in (Tracer, lambda: ByteTracer("uint8")):
        for channels, filters, size, taps in ((3, 64, 112, 7), (128, 128, 28, 3), (512, 2048, 7, 1)):
            t, geometry = make(), {"strides": (1, 1), "pads": (taps // 2,) * 4, "dilations": (1, 1), "groups": 1}
            t.relu(t.conv(t.input(1, channels, size, size), t.constant(filters, channels, taps, taps), **geometry))
            yield t.task()
        (t := make()).matmul(t.input(128, 768), t.constant(768, 3072), transposed=False)
        yield t.task()


@slow
def test_first_trials_compile_for_later_cards_without_spills():
    need_nvrtc()
    for task, architecture in zip(layers(), (80, 86, 89, 90, 100, 120, 80, 90), strict=True):
        if architecture in nvrtc._architectures():
            first = min(space_defaults(MMA, task, card(architecture)), key=lambda own: own.schedule.seconds)
            kernel = lower(first, preferred_views(first))
            text = emit_kernels({"product": kernel.phases[0]}, first.target.gpu, aligned_buffers(kernel))
            compiled = nvrtc.compile_cuda(text, architecture)
            assert b"mma.sync.aligned" in compiled.ptx and not compiled.spilled_bytes


def shared_accesses(function):
    for statement in loops.statements(function.body):
        if isinstance(statement, loops.Store) and statement.buffer.scope == "shared":
            yield statement.offset
        loads = (part for part in walk(*loops.parts_of(statement)[0]) if isinstance(part, loops.Load))
        yield from (load.indices[0] for load in loads if load.buffer.scope == "shared")


@pytest.mark.parametrize(("steps", "slices"), [(1, 1), (2, 1), (4, 1), (2, 2)])
def test_no_two_threads_meet_in_a_bank_of_shared_memory(steps, slices):
    """It has 32 banks of a word, and serves at once as many of a warp's threads as ask for 32 words."""
    answers = {"rows": 4, "columns": 2, "warps_down": 2, "steps": steps, "slices": slices}
    instance = adapt(MMA, [*layers()][1], card(), answers)
    assert answers.items() <= dict(instance.candidate.choices).items()
    (function,) = lower(instance, preferred_views(instance)).phases
    offsets = [*shared_accesses(function)]
    for offset in offsets:
        at = dict.fromkeys(offset.variables, np.int64(0)) | {function.thread: np.arange(function.threads)[:, None]}
        at |= {offset.lane: np.arange(offset.lanes)} if offset.lane else {}
        for words in Evaluator(at, None).index(offset).reshape(-1, 32):
            assert max(Counter(word % 32 for word in set(words.tolist())).values()) == 1, offset
    assert {offset.lanes for offset in offsets} == {1, 2, 4}


def product_model(rows=64):
    net = Net()
    net.Relu(net.MatMul(net.input(rows, 64), net.normal(64, 64) / 8))
    return net.case()


def tuned_on(device, partition, target, day=0):
    """Return records in which tensor cores are ten times as fast as every default."""
    (task,), machine, date = partition.tasks, Machine.of(target, device), START + timedelta(days=day)
    defaults, fast = default_schedules(task, target).values(), [*space_defaults(MMA, task, target)]
    entries = [
        Trial("trial", task.signature, machine, setting_of(own), "warm", device, date, (seconds,) * 5)
        for instances, seconds in ((defaults, 1e-4), (fast, 1e-5))
        for own in instances
    ]
    plan = schedules_of(partition, Choice("", Selection(target, {partition.groups[0]: fast[0]}), Costs(target)))
    return [*entries, PlanRecord(partition.signature, machine, True, plan.groups, (), 1e-4, 1e-5, date)]


@pytest.fixture(scope="module")
def recorded():
    partition = read_model(product_model().model)
    return partition, tuned_on("A100", partition, card())


def uses_tensor_cores(partition, target, entries, device=None):
    lookup = look_up(partition, target, Records(tuple(entries)), device)
    options = (option.instance for task in partition.tasks for option in lookup.costs.options(task))
    offered, chosen = (
        any(own.candidate.space == MMA.name for own in instances)
        for instances in (options, lookup.choice.selection.instances.values())
    )
    assert offered == chosen
    return chosen


@pytest.mark.parametrize("with_plan", [False, True])
def test_only_the_card_s_own_records_choose_tensor_cores(with_plan, recorded):
    partition, entries = recorded
    entries = entries if with_plan else entries[:-1]
    assert uses_tensor_cores(partition, card(), entries) and uses_tensor_cores(partition, card(), entries, "A100")
    assert not uses_tensor_cores(partition, card(), entries, "A30")
    # Without a device, a build is for the card that was measured last.
    later = replace(entries[0], machine=entries[0].machine._replace(device="A30"), date=START + timedelta(days=1))
    assert not uses_tensor_cores(partition, card(), [*entries, later])


def test_no_default_or_transfer_or_failed_trial_chooses_tensor_cores(recorded):
    partition, entries = recorded
    assert not uses_tensor_cores(partition, card(), [])
    assert not uses_tensor_cores(partition, card(86), entries, "A100")
    assert not uses_tensor_cores(read_model(product_model(72).model), card(), entries, "A100")
    failed = [replace(own, samples=(), failure="wrong_result") for own in entries[:-1] if own.setting.space == MMA.name]
    assert not uses_tensor_cores(partition, card(), [*entries[:-1], *failed], "A100")


@pytest.mark.parametrize("target", [card(75), card(half=0), extended(parse_target("opencl", 1), {"f16"})[0]])
def test_a_record_is_refused_where_the_card_or_the_precision_lacks_the_instruction(target, recorded):
    (task,) = recorded[0].tasks
    with pytest.raises(Rejected, match="has no tensor cores"):
        resolve(task, target, adapt(MMA, task, card(), {}).candidate)


@pytest.mark.parametrize("architecture", [75, 80])
def test_a_task_s_first_batch_tries_them_where_the_card_has_them(architecture, recorded):
    (task,), costs = recorded[0].tasks, Costs(card(architecture))
    history = TaskHistory(task, costs)
    seeds = Seeds(costs, costs, SimilarTasks([history]), Hints(()))
    for layouts in costs.defaults(task):
        first = seeds.untried(history, layouts, [])
        assert [own.candidate.space for own in first] == ["gpu-matmul", *[MMA.name] * (architecture == 80)]


@slow
def test_compile_ships_a_card_s_records_and_a_tune_on_another_card_does_not(tmp_path):
    net = Net()
    # Larger weights would saturate the 16-bit sums of ONNX Runtime on AVX2.
    left, right = net.random.integers(256, size=(9, 40), dtype=np.uint8), net.random.integers(-63, 64, (40, 24))
    net.MatMulInteger(net.feed(left), right.astype(np.int8))
    project = Project(net.case(), tmp_path)
    flags = ("--target", "cuda", "-o", project.library, tmp_path / "model.onnx")

    def ships_them(*command):
        project.stand_in.run("-m", "luthier", *command, *flags, cards="80")
        return b"mma.sync" in project.library.read_bytes()

    # They stay the latest records, and the one trial on the stand-in is of the default.
    records = tuned_on("A100", read_model(project.case.model), card(half=0), day=36500)
    append_records(tmp_path / "model.records.jsonl", records)
    assert ships_them("compile")
    project.check("80", 0)
    assert not ships_them("tune", "--trials", 1, "--tuner", "random")
