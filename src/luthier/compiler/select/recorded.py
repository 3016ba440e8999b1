"""Restores recorded schedules, and prices them from a task's trials."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Literal

from luthier.compiler.select.costs import Costs, Option
from luthier.graph.fusion import Partition
from luthier.graph.tasks import Task
from luthier.records import Setting, Trial
from luthier.records.ranking import BARRING_FAILURES, Score
from luthier.schedules.catalogue import SPACES, resolve, spaces_for
from luthier.schedules.space import Candidate, Instance, Layouts, Rejected, is_layout_question
from luthier.target.hardware import Target

# How much slower a default is made to look once it has crashed or given a wrong result.
_BROKEN = 1e3
# In a model a conversion finds its tensors colder than it does alone, and pushes the next kernel's out of the cache.
_COPY_MARGIN = 1.5
_CLOSE = 1.1


def setting_of(instance: Instance) -> Setting:
    candidate = instance.candidate
    return Setting(candidate.space, SPACES[candidate.space].version, candidate.choices)


def restore(task: Task, target: Target, setting: Setting) -> Instance:
    """Return the setting's schedule. Raises Rejected, with the reason, if its meaning has changed."""
    space = SPACES.get(setting.space)
    if space and space.version != setting.version:
        raise Rejected(f'it is for version {setting.version} of the space "{space.name}", which is at {space.version}')
    instance = resolve(task, target, Candidate(setting.space, setting.choices))
    if extra := next((name for name, _ in setting.choices if name not in instance.questions), None):
        raise Rejected(f'the space "{setting.space}" has no choice {extra!r} here')
    return instance


class Restorer:
    """Restores one task's settings, each once, and remembers why any could not be."""

    def __init__(self, task: Task, target: Target) -> None:
        self._task, self._target = task, target
        self._instances: dict[Setting, Instance] = {}
        self.problems: dict[Setting, str] = {}

    def add(self, instance: Instance) -> Setting:
        setting = setting_of(instance)
        self._instances[setting] = instance
        return setting

    def get(self, setting: Setting) -> Instance | None:
        if setting not in self._instances and setting not in self.problems:
            try:
                self._instances[setting] = restore(self._task, self._target, setting)
            except Rejected as reason:
                self.problems[setting] = str(reason)
        return self._instances.get(setting)

    def screen(self, trials: Iterable[Trial]) -> None:
        """Find missing knobs and old versions quickly, by restoring one trial for each set of knobs' names."""
        sound = set()
        for trial in trials:
            setting = trial.setting
            form = (setting.space, setting.version, *dict(setting.choices))
            if form not in sound and self.get(setting):
                sound.add(form)

    def skipped(self, trials: Iterable[Trial]) -> list[str]:
        bad = (trial for trial in trials if trial.setting in self.problems) if self.problems else ()
        return [f"skipped {trial.origin}: {self.problems[trial.setting]}" for trial in bad]


def measured_options(
    scores: Mapping[Setting, Score], restorer: Restorer, defaults: Iterable[Instance], trials: Sequence[Trial]
) -> list[Option]:
    """Return the best schedule for each combination of layouts. A default is kept unless beaten beyond noise.

    Each is priced at what it can be trusted to reach, so that one lucky batch does not change a layout.
    """
    kept = {setting_of(instance): instance for instance in defaults}
    margin = _COPY_MARGIN if trials and trials[0].kind == "conversion" else 1.0

    def seconds(setting: Setting) -> float:
        return scores[setting].trusted_seconds(setting in kept)

    def rivals(best: Setting) -> list[Option]:
        close = (setting for setting in scores if seconds(setting) < _CLOSE * seconds(best))
        found = ((restorer.get(setting), margin * scores[setting].cautious_seconds) for setting in close)
        return [Option(instance, own) for instance, own in found if instance]

    is_layout = cache(is_layout_question)
    restored: set[tuple[object, ...]] = set()
    options: dict[Layouts, Option] = {}
    for setting in sorted(scores, key=seconds):
        key = (setting.space, *[choice for choice in setting.choices if is_layout(choice[0])])
        if key not in restored and (instance := restorer.get(setting)):
            restored.add(key)
            option = Option(instance, margin * scores[setting].cautious_seconds, partial(rivals, setting))
            options.setdefault(instance.schedule.layouts, option)
    if not options:
        return []
    slowest = max(option.seconds for option in options.values())
    broken = {trial.setting for trial in trials if trial.failure in BARRING_FAILURES}
    if any(trial.machine.api and trial.setting in kept for trial in trials if trial.setting in broken):
        # A driver that refused one default is likely to refuse those that were never tried.
        broken |= kept.keys() - scores.keys()
    return [*options.values(), *(Option(kept[setting], _BROKEN * slowest) for setting in kept if setting in broken)]


def plain_costs(partition: Partition, base: Costs, measured: Mapping[Task, Sequence[Option]]) -> Costs:
    """Return costs whose defaults keep to plain sums, for a plan that others are checked against."""
    target = base.target
    fast = (task for task in partition.tasks if any(space.rounds_more for space in spaces_for(task, target)))
    plain = {task: base.defaults_among(task, spaces_for(task, target, allow_winograd=False)) for task in fast}
    return base.derived(measured, plain)


def model_coldness(partition: Partition, target: Target) -> Literal["warm", "shared", "flush"]:
    """Return how cold a layer's weights are by its next run. Other programs use the shared cache too."""
    if target.gpu:
        return "warm"  # no driver offers a way to empty a GPU's caches
    weights = {value for group in partition.groups for value in group.inputs if value.constant is not None}
    activations = [
        sum(partition.at_usual[value].bytes for value in (*group.inputs, group.output) if value not in weights)
        for group in partition.groups
    ]
    working_set = sum(value.bytes for value in weights) + max(activations, default=0)
    if working_set <= target.l2_bytes:
        return "warm"
    return "shared" if working_set <= target.l3_bytes // 2 else "flush"
