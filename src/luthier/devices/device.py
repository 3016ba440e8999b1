"""A machine that measures: the client's side of the agent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from luthier.devices.jobs import Batch, ModelTiming, Outcome
from luthier.target.hardware import Target


class Device:
    """One agent and what it says about its hardware. One thread uses it at a time."""

    identity: str  # the hardware alone, as records name it
    features: frozenset[str]  # under LLVM's names
    cores: int  # that may be used

    def target(self, threads: int | None = None) -> Target:
        """The best target that the device runs, planned for `threads` (default: all its cores)."""
        raise NotImplementedError

    def measure(self, batch: Batch) -> list[Outcome]:
        """Checks and times the jobs: an outcome for each, in order. A dropped job has fewer samples."""
        raise NotImplementedError

    def time_model(
        self,
        library: Path | str,
        variants: Sequence[str | None] = (None,),
        threads: int | None = None,
        inputs: Mapping[str, NDArray[Any]] | None = None,
        seconds: float = 1.0,
        profile: bool = False,
        *,
        number: int = 0,
        repeat: int = 0,
    ) -> list[ModelTiming]:
        """Times whole inferences of the named variants, interleaved. None is the variant that `open` picks."""
        raise NotImplementedError

    def peak(self, threads: int | None = None) -> tuple[float, float]:
        """FLOP/s of float32 multiply-adds, and bytes/s read from memory."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Device:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open_device(spec: str = "local") -> Device:
    """Starts the agent on the device that `spec` names: `local`, or with limits, `local:threads=1,isa=v3`."""
    raise NotImplementedError
