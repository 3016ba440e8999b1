"""A decoder in each engine, behind the same two calls. Each engine is imported only in the process that runs it."""

from collections.abc import Collection, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.engines import Setup
from benchmarks.models import Arrays
from luthier.checking.comparing.reference import TAKING_TURNS, open_session

CONTEXT = 2048  # the most tokens that a cache holds


class Decoder:
    version: str
    inputs: Collection[str]
    cached = 0
    heard: NDArray[Any] | None = None  # the encoder's output

    def start(self, features: NDArray[Any] | None = None) -> None:
        """Empty the caches, and run the encoder if there is one."""
        self.cached = 0

    def step(self, tokens: Sequence[int]) -> NDArray[Any]:
        """Return the logits of these further tokens. They last until the next call."""
        total = self.cached + len(tokens)
        feed = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(self.cached, total)[None],
            "use_cache_branch": np.array([self.cached > 0]),
            "encoder_hidden_states": self.heard,
        }
        logits = self._logits({name: value for name, value in feed.items() if name in self.inputs}, total)
        self.cached = total
        return logits[0]

    def run(self, inputs: Arrays) -> list[NDArray[Any]]:
        """Start afresh on a prompt. After sound, give the tokens one at a time, as a transcription does."""
        self.start(inputs.get("features"))
        for tokens in inputs["tokens"].reshape((-1, 1) if "features" in inputs else (1, -1)):
            logits = self.step(tokens)
        return [logits[-1]]

    def _logits(self, feed: Arrays, total: int) -> NDArray[Any]:
        raise NotImplementedError


class Luthier(Decoder):
    def __init__(self, setup: Setup, encoder: Path | None = None) -> None:
        import luthier

        self.version = version("luthier")
        self._model = luthier.load(setup.path, threads=setup.threads)
        self._encoder = encoder and luthier.load(encoder, threads=setup.threads)
        self.inputs = {tensor.name for tensor in self._model.inputs}

    def start(self, features: NDArray[Any] | None = None) -> None:
        super().start()
        self._model.reset()
        if self._encoder:
            (self.heard,) = self._encoder.run({"input_features": features}).values()

    def _logits(self, feed: Arrays, total: int) -> NDArray[Any]:
        return self._model.run(feed)["logits"]


class OnnxRuntime(Decoder):
    """Caches and logits are bound to buffers that are allocated once.

    With `shared`, which GroupQueryAttention allows, a cache's past and present are one buffer.
    Otherwise two buffers take turns. The caches of an encoder's output are written by the first run alone.
    """

    def __init__(self, setup: Setup, encoder: Path | None = None, head_size: int = 0, shared: bool = False) -> None:
        self.version, self._shared = version("onnxruntime"), shared
        self._session = open_session(setup.path, setup.threads)
        self._encoder = encoder and open_session(encoder, setup.threads, TAKING_TURNS)
        self._binding = self._session.io_binding()
        shapes = {tensor.name: tensor.shape for tensor in self._session.get_inputs()}
        self.inputs = set(shapes)
        self._caches = {
            name: np.zeros((2, 1, shape[1], CONTEXT, head_size or shape[3]), np.float32)
            for name, shape in shapes.items()
            if name.startswith("past_key_values")
        }
        self._vocabulary = self._session.get_outputs()[0].shape[-1]
        self._output, self._turn = np.empty(0, np.float32), 0

    def start(self, features: NDArray[Any] | None = None) -> None:
        super().start()
        if self._encoder:
            (self.heard,) = self._encoder.run(None, {"input_features": features})

    def _logits(self, feed: Arrays, total: int) -> NDArray[Any]:
        if not (self._shared and self.cached):
            self._bind_caches(total)
        for name, value in feed.items():
            self._binding.bind_cpu_input(name, value)
        shape = (1, total - self.cached, self._vocabulary)
        if self._output.shape != shape:
            self._output = np.empty(shape, np.float32)
        self._binding.bind_output("logits", "cpu", 0, np.float32, shape, self._output.ctypes.data)
        self._session.run_with_iobinding(self._binding)
        return self._output

    def _bind_caches(self, total: int) -> None:
        def bind(method: Any, name: str, buffer: NDArray[Any], length: int) -> None:
            method(name, "cpu", 0, np.float32, (*buffer.shape[:2], length, buffer.shape[3]), buffer.ctypes.data)

        self._turn = 1 - self._turn
        self._binding.clear_binding_outputs()
        for name, buffers in self._caches.items():
            if self._shared:
                past = present = buffers[0], CONTEXT
            elif ".encoder." not in name:
                past, present = (buffers[self._turn], self.cached), (buffers[1 - self._turn], total)
            elif self.cached:
                past, present = (buffers[0], self.heard.shape[1]), None
            else:
                past, present = (buffers[1], self.heard.shape[1]), (buffers[0], self.heard.shape[1])
            bind(self._binding.bind_input, name, *past)
            if present:
                bind(self._binding.bind_output, name.replace("past_key_values", "present"), *present)
