"""Converts a whole model's schedules to a `plan` record, and back."""

from luthier.compiler.select.choice import Choice, scheduled_launches
from luthier.compiler.select.costs import Costs, Option
from luthier.compiler.select.recorded import restore, setting_of
from luthier.compiler.select.selection import Selection, running_groups
from luthier.graph.fusion import Partition
from luthier.graph.tasks import Task, conversion_task
from luthier.records import Schedules, Setting
from luthier.schedules.catalogue import barred_spaces
from luthier.schedules.space import Instance, Rejected, layout_answers


def schedules_of(partition: Partition, choice: Choice) -> Schedules:
    instances, target = choice.selection.instances, choice.selection.target
    groups = tuple(setting_of(instances[group]) if group in instances else None for group in partition.all_groups)
    launches = scheduled_launches(partition, choice.selection, choice.costs)
    found = ((launch.task.signature, setting_of(instance)) for launch, instance in launches if launch.group is None)
    return Schedules(target.tags, target.threads, groups, tuple(dict.fromkeys(found)))


def conversion_tasks(partition: Partition) -> dict[str, Task]:
    """Return every conversion that the model could need, by signature."""
    values = [value for group in partition.groups for value in (*group.inputs, group.output)]
    forms = dict.fromkeys((partition.at_usual[value].shape, value.dtype) for value in (*values, *partition.exits))
    return {task.signature: task for task in (conversion_task(*form) for form in forms)}


def restore_plan(plan: Schedules, partition: Partition, base: Costs) -> Choice:
    """Return the recorded plan's choice. Raises Rejected, with the reason, if it can no longer be built."""
    target = base.target
    # Chains come last, and a plan need not name them.
    if not 0 <= len(partition.all_groups) - len(plan.groups) <= sum(block.is_chain for block in partition.blocks):
        raise Rejected(f"it has {len(plan.groups)} kernels, and the model has {len(partition.all_groups)}")
    stored = {group: setting for group, setting in zip(partition.all_groups, plan.groups, strict=False) if setting}
    groups = running_groups(partition, [block.whole for block in partition.blocks if block.whole in stored])
    if set(groups) != set(stored):
        raise Rejected("its kernels do not cover the model")
    instances = {group: _allowed(group.task, stored[group], base) for group in groups}
    known = conversion_tasks(partition)
    conversions: dict[Task, list[Option]] = {}
    for signature, setting in plan.conversions:
        if signature not in known:
            raise Rejected("it converts a tensor that the model does not have")
        instance = restore(known[signature], target, setting)
        conversions.setdefault(instance.task, []).append(Option(instance, instance.schedule.seconds))
    return Choice(target.name, Selection(target, instances), base.derived(conversions))


def _allowed(task: Task, setting: Setting, costs: Costs) -> Instance:
    """Return the recorded schedule or, if that is unsafe for the task, the fastest with the same layouts."""
    if setting.space not in barred_spaces(task):
        return restore(task, costs.target, setting)

    def misfit(option: Option) -> tuple[bool, float]:
        return layout_answers(option.instance.candidate.choices) != layout_answers(setting.choices), option.seconds

    return min(costs.options(task), key=misfit).instance
