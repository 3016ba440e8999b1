"""Schedules that would be best on other hardware. They lie in valleys that a wrong estimate hides from small steps."""

from random import Random

from luthier.schedules.space import Instance
from luthier.tuning.search.tuners.moves import changed, knobs, sample

# The most cycles that a byte from each source may cost beyond the estimate. Most guesses are far lower.
_MOST_CYCLES = {"l2": 0.03, "l3": 0.2, "weight": 1.0, "exchanged": 1.0}
_SWEEPS = 2


def restart(start: Instance, random: Random) -> Instance:
    """Descend from a random schedule of the same space, by the estimate with random costs for moving data.

    A switch that decides which knobs follow stays as drawn, so each form of the algorithm gets its turn.
    """
    costs = {f"{source}_bytes_per_cycle": most * random.random() ** 2 for source, most in _MOST_CYCLES.items()}

    def seconds(instance: Instance) -> float:
        schedule = instance.schedule
        return schedule.seconds * (1 + sum(cost * schedule.features.get(name, 0.0) for name, cost in costs.items()))

    best = sample(start, start.target, random) or start
    for name in knobs(best) * _SWEEPS:
        options = best.questions.get(name, ())
        steps = [step for option in options if (step := changed(best, best.target, {name: option}))]
        if any(isinstance(option, bool) for option in options):
            steps = [step for step in steps if step.questions.keys() == best.questions.keys()]
        best = min([best, *steps], key=seconds)
    return best
