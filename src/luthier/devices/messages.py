"""The schemas of the agent's requests and answers, with those in jobs.py. runtime/c/agent has the same fields."""

from dataclasses import replace
from typing import Annotated, Final, get_args

from msgspec import Meta, Struct

from luthier.devices.jobs import Batch, Failure, Job, Measurement, Problem, Timing
from luthier.target import Target

FAILURES: Final[tuple[Failure | None, ...]] = (None, *get_args(Failure))  # as the agent numbers them


class HelloRequest(Struct):
    core_class: int  # as abi.CORE_CLASSES numbers them
    threads: int


class HelloAnswer(Struct):
    features: tuple[str, ...]
    allowed_cores: tuple[int, ...]
    chosen_cores: tuple[int, ...]
    usable_threads: Annotated[int, Meta(ge=1, le=1 << 16)]


class ReadRequest(Struct):
    """The answer is each file's text."""

    paths: tuple[str, ...]


class PeakRequest(Struct):
    threads: int
    vector_bytes: int
    l3_bytes: int


class PeakAnswer(Struct):
    flops: Measurement
    bytes_per_second: Measurement


class GpuRequest(Struct):
    """The answer is a `Status`, and then `GpuFacts` from its name on."""

    api: str
    index: int


class Status(Struct):
    code: int  # nothing follows unless it is 0
    message: str


class BatchRequest(Struct):
    library: bytes
    problem: Problem
    timing: Timing
    gpu: GpuRequest
    gpu_name: str
    jobs: tuple[Job, ...]

    @staticmethod
    def of(batch: Batch, own: Target) -> "BatchRequest":
        """Return the request for a device whose `own` target gives its cores and caches."""
        timing = replace(batch.timing, reference_threads=own.threads, l2_bytes=own.l2_bytes, l3_bytes=own.l3_bytes)
        api, index, name = (batch.gpu.api, batch.gpu.index, batch.gpu.name) if batch.gpu else ("", 0, "")
        return BatchRequest(batch.library, batch.problem, timing, GpuRequest(api, index), name, batch.jobs)


class JobAnswer(Struct):
    """The answer to a batch has one for each job."""

    failure: Annotated[int, Meta(ge=0, lt=len(FAILURES))]
    message: str
    samples: tuple[Measurement, ...]


class InputTensor(Struct):
    name: str
    dtype: int  # ONNX's number
    shape: tuple[int, ...]
    data: bytes


class OutputTensor(Struct):
    shape: tuple[int, ...]
    data: bytes


class Inference(Struct):
    """A library and its inputs. It has a `path`, or else is the head, the weights that the agent keeps and the tail."""

    path: bytes
    head: bytes
    tail: bytes
    threads: int
    gpu: int
    inputs: tuple[InputTensor, ...]


class TimedVariant(Struct):
    name: str
    kernel_count: int  # 0 unless it is to be profiled


class TimingRequest(Struct):
    """The answer is a `Status`, and then a `ModelTiming` for each variant."""

    inference: Inference
    variants: tuple[TimedVariant, ...]
    open_limit: float
    run_limit: float
    flushed_l2_bytes: int
    flushed_l3_bytes: int
    seconds: float
    number: int
    repeat: int


class RunRequest(Struct):
    """The answer is a `Status`, and then an `OutputTensor` for each output."""

    inference: Inference
    variant: str
    output_count: int
    output_bytes: int
    seed: int  # its 64 bits, as a signed number
