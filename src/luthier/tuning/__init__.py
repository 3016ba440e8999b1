"""Searching for schedules by measuring them."""

from luthier.tuning.model import tune_model
from luthier.tuning.options import TuneOptions
from luthier.tuning.progress import Observer, Progress, TaskProgress, TuneOutcome
from luthier.tuning.stations import Station

__all__ = ["Observer", "Progress", "Station", "TaskProgress", "TuneOptions", "TuneOutcome", "tune_model"]
