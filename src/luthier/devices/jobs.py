"""What a device is asked to measure, and what it answers.

The agent depends on the order of the words in `Coldness` and `Failure`, and of the fields that messages.py sends.
"""

from dataclasses import dataclass
from math import inf
from statistics import median
from typing import Annotated, Literal

from msgspec import Meta

from luthier.library.program import Module
from luthier.target.gpu_fitting import GpuFacts

# How cold the weights are before each timed call: left alone, pushed out of the cores' own caches, or out of all.
Coldness = Literal["warm", "shared", "flush"]
# "bad_inputs" is no fault of a job's: the reference has refused the problem's inputs, as for an index out of range.
Failure = Literal["crashed", "timeout", "wrong_result", "invalid", "device_build_failed", "build_timeout", "bad_inputs"]
Measurement = Annotated[float, Meta(ge=1e-15, le=1e18)]  # a time or a rate, within the limits of records


@dataclass(frozen=True)
class Input:
    """A buffer that the device fills with seeded, uniform values in [low, high)."""

    dtype: int  # ONNX's number
    count: int
    low: float
    high: float
    rectified: bool = False  # negative values become zeros


@dataclass(frozen=True)
class WorkGroups:
    """How a function is launched on a GPU, with a work-group for each item."""

    threads: int
    is_cooperative: bool
    reports_errors: bool
    widths: tuple[int, ...]  # for each buffer: in texels if it is an image, and otherwise 0


@dataclass(frozen=True)
class Invocation:
    """A generated function on numbered buffers: the problem's inputs, then the job's own."""

    symbol: str
    items: int
    buffers: tuple[int, ...]
    groups: WorkGroups | None = None  # only among a job's timed calls


@dataclass(frozen=True)
class Job:
    """One way to compute a problem's result. Its buffers start as zeros, aligned to 64 bytes."""

    sizes: tuple[int, ...]  # bytes of the job's own buffers
    scratch_size: int
    setup: tuple[Invocation, ...]  # packs weights and lays inputs out
    timed: tuple[Invocation, ...]
    finish: tuple[Invocation, ...]  # brings the result to the plain layout
    poisoned: tuple[int, ...]  # set to 0xFF bytes (NaN) before the checked run
    cold: tuple[int, ...]  # the weights
    result: int
    # For each of its own buffers, or for none. Buffers of one size and one label above 0 may be the same memory in all
    # of a batch's jobs, and so need not start as zeros: fresh memory can cost more than the timing does.
    # Weights with one label must have the same set-up calls, on the problem's inputs alone. Those then run once.
    labels: tuple[int, ...] = ()
    module: Module | None = None  # with the functions that run on a GPU, which write only poisoned buffers


@dataclass(frozen=True)
class Problem:
    key: str  # the device keeps inputs and the reference's result under this key
    inputs: tuple[Input, ...]
    reference: Job
    result_dtype: int
    result_count: int
    tolerance: float  # largest error over the reference's largest magnitude


@dataclass(frozen=True)
class Timing:
    threads: int
    # These three describe the device, and its link fills them in.
    reference_threads: int = 0
    l2_bytes: int = 0
    l3_bytes: int = 0
    coldness: Coldness = "warm"
    number: int = 0  # calls per sample; 0 lets the agent choose, so that a sample lasts `min_repeat_seconds`
    repeat: int = 5  # samples per job
    keep: int = 0  # this many jobs at the start of the batch are never dropped, such as the incumbent
    min_repeat_seconds: float = 0.0
    timeout: float = 10.0  # for one pass over a job's timed calls; set-up and checking have their own allowance
    drop_ratio: float = 1.3  # a job this much slower than the batch's best stops early; 0 keeps all
    warm_up_seconds: float = 0.0  # of untimed calls, between the checks and the samples
    build_timeout: float = 30.0  # for a GPU's driver to build one job
    patience: float = inf  # seconds after which a job that is not kept is left out, with neither samples nor a failure


@dataclass(frozen=True)
class Batch:
    """Jobs for one problem, all in one library. Their samples are interleaved, so drift falls on all alike."""

    library: bytes
    problem: Problem
    jobs: tuple[Job, ...]
    timing: Timing
    gpu: GpuFacts | None = None


@dataclass(frozen=True)
class Outcome:
    samples: tuple[float, ...] = ()  # seconds per call, in the order of the rounds
    failure: Failure | None = None
    message: str = ""


@dataclass(frozen=True)
class ModelTiming:
    samples: Annotated[tuple[Measurement, ...], Meta(min_length=1)]  # seconds per inference
    kernel_seconds: tuple[float, ...] = ()  # median per kernel of the plan, when profiled
    quiet_kernel_seconds: tuple[float, ...] = ()  # the lower quartiles, which disturbances seldom reach
    deviation: float = 0.0  # of its floating outputs from the first variant's, over each one's largest magnitude
    kernel_turns: tuple[float, ...] = ()  # how often each kernel ran, as a median; empty if the library cannot count

    @property
    def quiet_seconds(self) -> float:
        """An inference's time, summed kernel by kernel: on a busy machine few whole runs go undisturbed."""
        return sum(self.quiet_kernel_seconds) or median(self.samples)
