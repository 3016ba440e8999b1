"""The auto-scheduler: a schedule space for any tensor expression, which knows no operator."""

from luthier.schedules.automatic.space import SPACE, kernel_for_views

__all__ = ["SPACE", "kernel_for_views"]
