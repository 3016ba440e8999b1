"""Checks random kernels of every space, and of every instruction, against plain loops on the device's processor."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from benchmarks.gpu_check.models import SMALL_MODELS, narrow_products
from luthier.compiler.pipeline import read_model
from luthier.devices import Device, Timing
from luthier.errors import DeviceError
from luthier.graph.tasks import Task
from luthier.schedules.catalogue import SPACES, spaces_for, unproven_spaces_for
from luthier.schedules.space import Instance, Rejected, Space, instantiate
from luthier.target import Target
from luthier.target.extensions import extended
from luthier.tuning.measure.builder import KernelBuilder
from luthier.tuning.measure.runner import KernelRunner

_MOST_TRIES = 1000
_PRODUCTS = ("gpu-direct", "gpu-matmul", "cuda-mma")


@dataclass(frozen=True)
class Form:
    """A space's kernels for one type."""

    name: str
    space: Space
    target: Target
    tasks: Sequence[Task]
    suffix: str = ""  # of their algorithms


def forms_of(target: Target) -> Iterator[Form]:
    def fitting(names: Sequence[str], own: Target, tasks: Sequence[Task], label: str, suffix: str) -> Iterator[Form]:
        for space in (SPACES[name] for name in names):
            if found := [task for task in tasks if space in (*spaces_for(task, own), *unproven_spaces_for(task, own))]:
                yield Form(space.name + label, space, own, found, suffix)

    tasks = [task for make in SMALL_MODELS.values() for task in read_model(make()[0]).tasks]
    yield from fitting([name for name in SPACES if name.startswith("gpu-")], target, tasks, "", "")
    for label, signed in ((":uint8", False), (":int8", True)):
        tasks = [task for model in narrow_products(np.uint8) for task in read_model(model, signed=signed).tasks]
        yield from fitting(("gpu-depthwise", *_PRODUCTS), target, tasks, label, "int8")
    in_halves = extended(target, {"f16"})[0]
    if in_halves.gpu and in_halves.gpu.multiplies_halves:
        tasks = [task for model in narrow_products(np.float32) for task in read_model(model).tasks]
        yield from fitting(_PRODUCTS, in_halves, tasks, ":f16", "f16")


def random_instance(form: Form, task: Task, random: np.random.Generator) -> Instance:
    reason = f"none is of {form.suffix}"
    for _ in range(_MOST_TRIES):
        try:
            found = instantiate(form.space, task, form.target, {}, lambda _, own: own[random.integers(len(own))])
        except Rejected as rejection:
            reason = str(rejection)
        else:
            if found.schedule.algorithm.endswith(form.suffix):
                return found
    raise DeviceError(f"no {form.name} schedule of {task.summary} fits this GPU: {reason}")


def check_kernels(device: Device, target: Target, count: int, seed: int) -> bool:
    """Return whether so many kernels of each form are right."""
    random, is_right = np.random.default_rng(seed), True
    timing = Timing(1, number=1, repeat=1, timeout=60, drop_ratio=0)
    with closing(KernelBuilder(timeout=120)) as builder:
        for form in forms_of(target):
            runner, outcomes, problems = KernelRunner(device, builder, form.target), Counter[str](), []
            for number, share in Counter(random.integers(len(form.tasks), size=count)).items():
                instances = [random_instance(form, form.tasks[number], random) for _ in range(share)]
                for instance, result in zip(instances, runner.measure(instances, timing), strict=True):
                    # A limit that shows only in the compiled kernel is no fault: tuning passes over such a candidate.
                    outcomes[{None: "right", "invalid": "beyond a limit"}.get(result.failure, result.failure)] += 1
                    if result.failure not in (None, "invalid"):
                        problems.append(f"{instance.task.summary}, {instance.candidate}: {result.message}")
            has_passed = outcomes["right"] > 0 and not problems
            report(form.name, has_passed, ", ".join(f"{number} {kind}" for kind, number in outcomes.most_common()))
            for problem in problems[:3]:
                print(f"      {problem}")
            is_right &= has_passed
    return is_right


def report(name: str, has_passed: bool, details: str) -> bool:
    print(f"  {'ok' if has_passed else 'FAILED':6} {name:20} {details}", flush=True)
    return bool(has_passed)
