"""Schedule spaces for GPUs. None is written for one family: a family only changes the estimate and what is offered."""
