"""Schedules that would be best on other hardware. They lie in valleys that a wrong estimate hides from small steps."""

from random import Random

from luthier.schedules.space import Instance
from luthier.tuning.search.tuners.moves import changed, knobs, sample

# The most cycles that a byte from each source may cost beyond the estimate. Most guesses are far lower.
_MOST_CYCLES = {"l2": 0.03, "l3": 0.2, "weight": 1.0, "exchanged": 1.0}
_SWEEPS = 2


def restart(start: Instance, random: Random) -> Instance:
    """Descend from a random schedule of the same space, by the estimate with random costs for moving data.

    The knobs that are asked stay the same, so each form of the algorithm gets its turn, whatever its estimate.
    """
    costs = {f"{source}_bytes_per_cycle": most * random.random() ** 2 for source, most in _MOST_CYCLES.items()}

    def seconds(instance: Instance) -> float:
        schedule = instance.schedule
        return schedule.seconds * (1 + sum(cost * schedule.features.get(name, 0.0) for name, cost in costs.items()))

    best = sample(start, start.target, random) or start
    for name in knobs(best) * _SWEEPS:
        steps = (changed(best, best.target, {name: option}) for option in best.questions[name])
        best = min(
            [best, *(step for step in steps if step and step.questions.keys() == best.questions.keys())], key=seconds
        )
    return best
