"""Measuring kernels and whole models on a device, through the agent that runs there."""

from luthier.devices.device import Device, open_device
from luthier.devices.jobs import Batch, Coldness, Input, Invocation, Job, ModelTiming, Outcome, Problem, Timing

__all__ = [
    "Batch",
    "Coldness",
    "Device",
    "Input",
    "Invocation",
    "Job",
    "ModelTiming",
    "Outcome",
    "Problem",
    "Timing",
    "open_device",
]
