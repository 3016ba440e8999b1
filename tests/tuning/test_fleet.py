"""Fleets of made-up devices that disagree about the best schedule."""

import itertools
import random
from math import exp

import numpy as np
import pytest

from luthier.compiler.pipeline import Assembler
from luthier.compiler.select.choice import Choice, scheduled_launches
from luthier.compiler.select.plans import schedules_of
from luthier.compiler.variants import Chooser, Wanted
from luthier.devices import ModelTiming
from luthier.fleet.minimax import minimax
from luthier.fleet.tuner import RUNNERS_UP, FleetTuner
from luthier.records import Machine, PlanRecord, append_records, read_records
from luthier.records.entries import now
from luthier.records.maintenance import merge, write_best
from luthier.resolver.variants import resolve_variants
from luthier.target import parse_target
from tests.frontend.models import Net
from tests.tuning.replay import TARGET, MadeUp, Tuned


def layers():
    net = Net()
    value = net.input(24, 48)
    for shape in ((48, 64), (64, 80), (80, 40)):
        value = net.MatMul(value, net.normal(*shape))
    return net.case().model


def seconds_on(device, instance):
    errors = (random.Random(f"{device} {choice}").gauss(0, 0.2) for choice in instance.candidate.choices)
    return instance.schedule.seconds * exp(sum(errors))


def total(device, instances):
    return sum(seconds_on(device, each) for each in instances)


class Lab:
    def __init__(self, path):
        self.path, self.tuned, self.batches = path, {}, 0

    def tune(self, device, target=TARGET):
        made_up = MadeUp(lambda instance: seconds_on(device, instance))
        self.tuned[device] = tuned = Tuned(layers(), self.path, 45, made_up, target, device, tuner="random")
        plans = tuned.search.plans
        choice = Choice(target.name, plans.best, plans.costs)
        self.partition, machine = tuned.partition, Machine.of(target, device)
        seconds, kernels = total(device, choice.selection.instances.values()), schedules_of(self.partition, choice)[2:]
        append_records(
            self.path, [PlanRecord(self.partition.signature, machine, True, *kernels, seconds, seconds, now())]
        )
        return machine

    def chooser(self, targets=(TARGET,), are_named=False, threads=None):
        return Chooser(self.partition, Wanted(targets, are_named, threads))

    def compare(self, *attached):
        chooser, records = self.chooser(), read_records([self.path])
        tuner = FleetTuner(chooser, records, attached, self.time, 4, 1.0)
        append_records(self.path, list(tuner.compare(lambda: 1.0, now)))
        return tuner

    def time(self, member, choices, seconds):
        """The device's speed differs from batch to batch."""
        assert len(choices) <= 4 and all(each.selection.target.features <= member.features for each in choices)
        self.batches += 1
        launches = (scheduled_launches(self.partition, each.selection, each.costs) for each in choices)
        times = [tuple((1 + self.batches % 3) * seconds_on(member.device, x) for _, x in each) for each in launches]
        return [ModelTiming((sum(each),), each, each) for each in times]

    def variants(self, path=None, **wanted):
        return resolve_variants(self.chooser(**wanted), read_records([path or self.path]), None)


def kernels(choice):
    return list(choice.selection.instances.values())


def candidates(instances):
    return [each.candidate for each in instances]


@pytest.mark.parametrize("seed", range(3))
def test_the_portable_plan_is_the_brute_force_minimax(tmp_path, seed):
    lab, devices = Lab(tmp_path / "r.jsonl"), [f"{name}{seed} x2" for name in ("Ash", "Birch", "Cedar")]
    finalists = lab.compare(*map(lab.tune, devices)).finalists()
    by_layer = [
        {each.candidate: each for each in layer} for layer in zip(*map(kernels, finalists.values()), strict=True)
    ]
    for device, tuned in lab.tuned.items():
        for layer, history in zip(by_layer, tuned.search.histories.values(), strict=True):
            fastest = sorted((each.instance for each in history.measured), key=lambda each: seconds_on(device, each))
            assert set(candidates(fastest[:RUNNERS_UP])) <= set(layer)

    plans = list(itertools.product(*(layer.values() for layer in by_layer)))
    fastest = {device: min(total(device, plan) for plan in plans) for device in devices}

    def worst(plan):
        return max(total(device, plan) / fastest[device] for device in devices)

    expected = min(plans, key=worst)
    variants = lab.variants()
    chosen = {choice.name: choice for choice in variants.choices}
    assert candidates(kernels(chosen["x86-64-v3"])) == candidates(expected)
    assert worst(expected) < min(worst(kernels(each)) for each in finalists.values())
    assert list(chosen) == [
        *(f"x86-64-v3@{each.lower().replace(' ', '-')}" for each in devices),
        "x86-64-v3",
        "x86-64-v2",
    ]
    for device, choice in zip(devices, variants.choices, strict=False):
        assert total(device, kernels(choice)) <= 1.011 * fastest[device]
    portable = variants.fleet["plans"][variants.fleet["portable"]]
    assert portable["slowdowns"] == pytest.approx(
        [total(each, expected) / fastest[each] for each in devices], rel=0.002
    )


def cells(variants):
    return {
        plan["name"]: [each if isinstance(each, str) else "x" for each in plan["slowdowns"]]
        for plan in variants.fleet["plans"]
    }


def test_devices_tuned_on_different_days_fill_in_the_matrix(tmp_path):
    lab = Lab(tmp_path / "r.jsonl")
    ash = lab.tune("Ash x2")
    assert lab.variants().fleet is None
    birch = lab.tune("Birch x2")
    assert cells(lab.variants()) == {"tuned on Ash x2": ["x", "unmeasured"], "tuned on Birch x2": ["unmeasured", "x"]}

    lab.compare(birch)
    variants = lab.variants()
    assert cells(variants) == {"tuned on Ash x2": ["x", "x"], "tuned on Birch x2": ["unmeasured", "x"]}
    assert variants.fleet["portable"] == 0
    assert "unmeasured on Ash x2." in variants.notes[0]

    lab.compare(ash)
    variants = lab.variants()
    assert {cell for row in cells(variants).values() for cell in row} == {"x"} and not variants.notes
    worst = [max(plan["slowdowns"]) for plan in variants.fleet["plans"]]
    assert variants.fleet["portable"] == worst.index(min(worst))


def test_the_portable_plan_runs_everywhere_and_named_targets_get_their_own(tmp_path):
    lab, wide = Lab(tmp_path / "r.jsonl"), parse_target("x86-64-v4", 2)
    lab.compare(lab.tune("Ash x2", wide), lab.tune("Birch x2"))
    variants = lab.variants()
    assert [each.name for each in variants.choices] == [
        "x86-64-v4@ash-x2",
        "x86-64-v3@birch-x2",
        "x86-64-v3",
        "x86-64-v2",
    ]
    assert cells(variants)["tuned on Ash x2"] == ["x", "cannot run"]
    assert variants.fleet["plans"][variants.fleet["portable"]]["target"] == "x86-64-v3"
    named = lab.variants(targets=(wide, TARGET), are_named=True)
    assert [each.name for each in named.choices][2:] == ["x86-64-v4", "x86-64-v3", "x86-64-v2"]
    narrow = lab.variants(are_named=True)
    assert all(each.selection.target.features <= TARGET.features for each in narrow.choices)
    assert lab.variants(threads=1).fleet is None

    program = Assembler(lab.partition).program(variants.choices)
    distinct = {(each.selection.target.name, x.task, x.candidate) for each in variants.choices for x in kernels(each)}
    assert len(set(program.objects)) == len(program.objects) <= 2 * len(distinct)  # a product and its packer
    assert [len(each.cores) for each in program.variants] == [1, 1, 0, 0]


def test_merging_shuffling_and_distilling_records_changes_nothing(tmp_path):
    lab = Lab(tmp_path / "r.jsonl")
    lab.compare(lab.tune("Ash x2"), lab.tune("Birch x2"))
    lines = lab.path.read_text().splitlines(keepends=True)
    random.Random(0).shuffle(lines)
    for name, part in (("a", lines[::2]), ("b", lines[1::2])):
        (tmp_path / name).write_text("".join(part))
    merge([tmp_path / "a", tmp_path / "b"], tmp_path / "merged")
    write_best([lab.path], tmp_path / "best")
    expected = lab.variants()
    for found in (lab.variants(tmp_path / "merged"), lab.variants(tmp_path / "best")):
        assert found.fleet == expected.fleet
        assert [candidates(kernels(each)) for each in found.choices[:3]] == [
            candidates(kernels(each)) for each in expected.choices[:3]
        ]


def test_one_device_s_variants_and_an_emulator_make_no_fleet(tmp_path):
    lab = Lab(tmp_path / "r.jsonl")
    for device, target in (("Ash x2", parse_target("x86-64-v2", 1)), ("Ash x2", TARGET), ("emulated max x2", TARGET)):
        lab.tune(device, target)
    assert [each.name for each in lab.variants().choices] == ["x86-64-v3"]


@pytest.mark.parametrize("seed", range(40))
def test_minimax_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    devices = rng.integers(1, 5)
    parts = [rng.random((rng.integers(1, 5), devices)) * rng.random() for _ in range(rng.integers(0, 7))]
    fixed = rng.random(devices)
    picks, worst = minimax(parts, fixed)
    assert worst == pytest.approx(min(sum(each, fixed).max() for each in itertools.product(*parts)))
    assert worst == pytest.approx(sum((part[pick] for part, pick in zip(parts, picks, strict=True)), fixed).max())


def test_each_thread_count_of_a_fleet_s_device_keeps_its_plan(tmp_path):
    lab = Lab(tmp_path / "r.jsonl")
    for device, target in (("Ash x2", TARGET), ("Ash x2", parse_target("x86-64-v3", 1)), ("Birch x2", TARGET)):
        lab.tune(device, target)
    known = {each.name: each.selection.target.threads for each in lab.variants().choices if each.known}
    assert known == {"x86-64-v3@ash-x2-2t": 2, "x86-64-v3@ash-x2-1t": 1, "x86-64-v3@birch-x2": 2}


def test_trials_after_a_device_s_last_plan_are_used(tmp_path):
    lab = Lab(tmp_path / "r.jsonl")
    lab.compare(lab.tune("Ash x2"), lab.tune("Birch x2"))
    before = kernels(lab.variants().choices[0])
    made_up = MadeUp(lambda instance: seconds_on("Ash x2", instance))
    later = Tuned(layers(), lab.path, 150, made_up, TARGET, "Ash x2", tuner="random", seed=1)
    after = kernels(lab.variants().choices[0])
    assert candidates(after) == candidates(later.chosen())
    assert total("Ash x2", after) < total("Ash x2", before)
