"""A machine that measures: the client's side of the agent."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from numpy.typing import NDArray

from luthier.devices import models
from luthier.devices.jobs import Batch, ModelTiming, Outcome
from luthier.devices.link import Link
from luthier.devices.messages import GpuRequest, PeakAnswer, PeakRequest, Status
from luthier.devices.protocol import Kind, Reader
from luthier.errors import DeviceError, DeviceLost, RunTimeout, UsageError
from luthier.library.abi import MOST_THREADS, NO_GPU
from luthier.target import Target, default_threads, usable_cores
from luthier.target.gpu_fitting import GpuFacts, on_device
from luthier.target.levels import gpu_target

MOST_REPEATS = 1_000_000
_MOST_GPUS = 64
_API_NAMES = {"opencl": "OpenCL", "cuda": "CUDA"}

Arrays = Mapping[str, NDArray[Any]]


class _NoGpu(DeviceError):
    """There is no driver, or no such device."""


class Device:
    """An open device. An agent that is lost, or interrupted in mid-request, is replaced at the next request."""

    def __init__(self, link: Link, cores: str | None = None, gpu_index: int = 0) -> None:
        self.link, self.core_class, self.gpu_index = link, cores, gpu_index
        self.hardware = replace(link.hardware, probe=self)
        self._gpus: dict[str, GpuFacts | DeviceError] = {}
        self.features = self.hardware.features
        self.cores = self.hardware.target.threads  # that may be used
        self.identity = self.hardware.identity

    def target(self, threads: int | None = None) -> Target:
        """Return the best target that the device runs, for `threads`. A device's own limit outranks the environment."""
        if threads is None:
            is_this_machine = self.link.is_local and self.cores == usable_cores(self.core_class)
            threads = default_threads(self.core_class) if is_this_machine else self.cores
        _require("the number of threads", threads, 1, MOST_THREADS)
        return replace(self.hardware.target, threads=threads)

    def gpu(self, api: str) -> GpuFacts:
        """Return the GPU that --gpu chose, or raise DeviceError. The first call loads its driver."""
        if api not in self._gpus:
            try:
                self._gpus[api] = self._describe_gpu(api, self.gpu_index)
            except DeviceLost:
                raise
            except DeviceError as error:
                self._gpus[api] = error
        if isinstance(found := self._gpus[api], DeviceError):
            raise found
        return found

    def list_gpus(self, api: str) -> list[GpuFacts | DeviceError]:
        """Return each GPU or its error. A driver may crash at every index, so two errors in a row end the list."""
        found: list[GpuFacts | DeviceError] = []
        for index in range(_MOST_GPUS):
            try:
                found.append(self._describe_gpu(api, index))
            except _NoGpu:
                break
            except DeviceError as error:
                if found and isinstance(found[-1], DeviceError):
                    break
                found.append(error)
        return found

    def refusal(self, library: Path, variant: str) -> str | None:
        """Return why a variant cannot open here, or None if it can."""
        try:
            self.time_model(library, [variant], seconds=0, repeat=1)
        except DeviceLost:
            raise
        except (UsageError, RunTimeout):
            pass  # the inputs or the weights are at fault, which the run itself will report
        except DeviceError as error:
            return error.message
        return None

    def gpu_target(self, target: Target) -> Target:
        """Return the GPU target completed from this device, or raise DeviceError if it cannot run here."""
        assert target.gpu
        facts = self.gpu(target.gpu.api)
        gpu = on_device(target.gpu, facts)
        if gpu.architecture > facts.architecture:
            raise DeviceError(
                f"device {self.link.name!r} cannot run {gpu.name}: its {facts.name} is sm_{facts.architecture}",
                "leave -arch and -model out, or use `luthier compile`, which measures nothing",
            )
        return gpu_target(gpu, self.hardware.target.platform)

    def identity_for(self, target: Target) -> str:
        """Return the name in records of the hardware that runs this target's kernels."""
        if not target.gpu:
            return self.identity
        return "emulated " * self.hardware.emulated + " ".join(self.gpu(target.gpu.api).name.split())

    def can_run(self, target: Target) -> bool:
        return target.platform == self.hardware.target.platform and target.features <= self.features

    def measure(self, batch: Batch) -> list[Outcome]:
        """Check and time the jobs, and return an outcome for each. A dropped job has fewer samples.

        If the library does not load or the reference fails, every job fails, with that cause as its message.
        """
        timing = batch.timing
        _require("the number of threads", timing.threads, 1, MOST_THREADS)
        _require("--number", timing.number, 0, MOST_REPEATS)
        _require("--repeat", timing.repeat, 1, MOST_REPEATS)
        _require("--min-repeat-ms", timing.min_repeat_seconds * 1e3, 0)
        _require("--timeout", timing.timeout, 0)
        return self.link.measure(batch)

    def time_model(
        self,
        library: Path | str,
        variants: Sequence[str | None] = (None,),
        threads: int | None = None,
        inputs: Arrays | None = None,
        seconds: float = 1.0,
        profile: bool = False,
        *,
        number: int = 0,
        repeat: int = 0,
        weights: Path | None = None,
        conditions: models.Conditions | None = None,
    ) -> list[ModelTiming]:
        """Time whole inferences of the named variants, interleaved. None is the variant that `open` picks.

        All get the same number of samples: `repeat`, or as many as fit in `seconds` and three at least.
        A sample is the mean of `number` runs; with 0 that is one run, or more for a model of microseconds.
        `weights` is a .params file in place of the one beside the library.
        """
        _require("the time to measure for", seconds, 0)
        _require("--number", number, 0, MOST_REPEATS)
        _require("--repeat", repeat, 0, MOST_REPEATS)
        if not variants:
            return []
        where = self.hardware, self.target(threads).threads, self.link.is_local
        model = models.ModelRequests(Path(library), variants, inputs, *where, weights, self.gpu_index)
        request = model.timing_request(profile, conditions or models.Conditions(), seconds, number, repeat)
        return self.link.request(Kind.MODEL, request, model.read_timings, model.weights)

    def run_model(
        self,
        library: Path | str,
        inputs: Arrays,
        variant: str | None = None,
        threads: int | None = None,
        weights: Path | None = None,
        seed: int = 0,
    ) -> dict[str, NDArray[Any]]:
        where = self.hardware, self.target(threads).threads, self.link.is_local
        model = models.ModelRequests(Path(library), [variant], inputs, *where, weights, self.gpu_index)
        return self.link.request(Kind.RUN, model.run_request(seed), model.read_outputs, model.weights)

    def peak(self, threads: int | None = None) -> tuple[float, float]:
        """Return the FLOP/s of float32 multiply-adds, and the bytes/s read from memory."""
        target = self.target(threads)
        request = PeakRequest(target.threads, target.vector_bytes, target.l3_bytes)
        peak = self.link.request(Kind.PEAK, request, lambda answer: answer.read(PeakAnswer))
        return peak.flops, peak.bytes_per_second

    def close(self) -> None:
        self.link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _describe_gpu(self, api: str, index: int) -> GpuFacts:
        def read(answer: Reader) -> GpuFacts:
            if (status := answer.read(Status)).code:
                raise (_NoGpu if status.code == NO_GPU else DeviceError)(
                    f"device {self.link.name!r} cannot use {_API_NAMES[api]} device {index}: {status.message}",
                    "`luthier devices` lists the GPUs; install the maker's driver, or choose another GPU with --gpu",
                )
            return answer.read(GpuFacts, api=api, index=index)

        return self.link.request(Kind.GPU, GpuRequest(api, index), read)


def _require(name: str, value: float, lowest: float, highest: float = math.inf) -> None:
    if not (lowest <= value <= highest and math.isfinite(value)):
        choices = f"of {lowest} or more" if highest == math.inf else f"from {lowest} to {highest}"
        raise UsageError(f"{name} cannot be {value}", f"give a number {choices}")
