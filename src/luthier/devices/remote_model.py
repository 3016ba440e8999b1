"""A library that runs on another device, with what the commands use of a loaded model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from luthier.devices.device import Device
from luthier.runtime import describe
from luthier.runtime.tensors import inputs_of, tensors_of


class RemoteModel:
    def __init__(
        self, device: Device, library: Path, variant: str, threads: int, weights: Path | None = None, seed: int = 0
    ) -> None:
        self._device, self._library, self._weights, self._seed = device, library, weights, seed
        self.description, self.variant, self.threads = describe(library), variant, threads
        self.inputs, self.outputs = inputs_of(self.description), tensors_of(self.description["outputs"])

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        return self._device.run_model(self._library, inputs, self.variant, self.threads, self._weights, self._seed)
