"""Ways to pick the next candidates, by the names that `--tuner` takes."""

from collections.abc import Callable, Mapping, Sequence
from random import Random

from luthier.tuning.history import TaskHistory
from luthier.tuning.tuners.descent import DescentTuner
from luthier.tuning.tuners.genetic import GeneticTuner
from luthier.tuning.tuners.grid import GridTuner
from luthier.tuning.tuners.interface import Request, Tuner
from luthier.tuning.tuners.learned import LearnedTuner
from luthier.tuning.tuners.sampling import RandomTuner

TUNERS: Mapping[str, Callable[[Random, Sequence[TaskHistory]], Tuner]] = {
    "xgb": LearnedTuner,
    "ga": GeneticTuner,
    "random": RandomTuner,
    "gridsearch": GridTuner,
    "descent": DescentTuner,
}

__all__ = ["TUNERS", "Request", "Tuner"]
