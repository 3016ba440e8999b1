"""Checks and times what only CUDA has: graphs, streams, and tensors that stay on the device."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.models import Arrays
from luthier.errors import UsageError
from luthier.runtime.cuda import Block, Card
from luthier.runtime.device_arrays import DeviceArray
from luthier.runtime.dlpack import LEGACY_STREAM
from luthier.runtime.model import Model

_MOST_RUNS, _WARM_UPS, _MOST_SECONDS = 200, 3, 1.0


def has_torch_cuda() -> bool:
    if not find_spec("torch"):
        return False
    import torch

    return torch.cuda.is_available()


def to_device(inputs: Arrays, gpu: int) -> dict[str, Any]:
    """Return them as PyTorch's tensors if it has CUDA, and otherwise as Luthier's own arrays."""
    if has_torch_cuda():
        import torch

        torch.cuda.set_device(gpu)
        return {name: torch.from_numpy(array).cuda() for name, array in inputs.items()}
    card, placed = Card(gpu), {}
    for name, array in inputs.items():
        block = Block(card, array.nbytes)
        card.call("MemcpyHtoDAsync_v2", block.address, array.ctypes.data, array.nbytes, LEGACY_STREAM)
        card.call("StreamSynchronize", LEGACY_STREAM)
        placed[name] = DeviceArray(block, array.shape, array.dtype, None)
    return placed


def latencies(from_host: Callable[[], object], on_device: Callable[[], object]) -> str:
    """Time both engines alike. Each function runs once and waits."""

    def milliseconds(run: Callable[[], object]) -> float:
        for _ in range(_WARM_UPS):
            run()
        seconds: list[float] = []
        while len(seconds) < _MOST_RUNS and sum(seconds) < _MOST_SECONDS:
            start = perf_counter()
            run()
            seconds.append(perf_counter() - start)
        return 1e3 * median(seconds)

    return f"{milliseconds(from_host):.3f} ms with transfers, {milliseconds(on_device):.3f} ms on device tensors"


def time_model(model: Model, inputs: Arrays, gpu: int) -> str:
    placed = to_device(inputs, gpu)
    return latencies(lambda: model.run(inputs), lambda: model.run(placed))


def _are_same(actual: list[dict[str, Any]], expected: list[Arrays]) -> bool:
    pairs = zip(actual, expected, strict=True)
    return all(np.array_equal(got[name], array) for got, wanted in pairs for name, array in wanted.items())


def check_streams(model: Model, words: Arrays, gpu: int) -> Iterator[tuple[str, bool, str]]:
    """Yield each check's name, verdict and details. The model has one input, of indices, and has not run yet."""
    ((name, indices),), context = words.items(), model._context
    samples = [{name: np.roll(indices, shift)} for shift in range(4)]
    expected = [model.run(inputs) for inputs in samples]  # the first without a graph
    before = context.table.graph_launches(context.handle)
    is_same = _are_same([model.run(inputs) for inputs in samples], expected)
    launches = context.table.graph_launches(context.handle) - before
    yield "graphs", is_same and launches == len(samples), f"{launches} launches in {len(samples)} runs"

    placed = [to_device(inputs, gpu) for inputs in samples]
    results = [model.run(inputs) for inputs in placed] + [model.run(inputs, stream=0) for inputs in placed]
    is_same = _are_same(results, expected * 2)
    model.run(to_device({name: indices + 10**6}, gpu), stream=0)
    try:
        model.synchronize()
        yield "streams", False, "a bad index was not reported"
    except UsageError:
        yield "streams", is_same, "device tensors, with and without a wait, and a bad index"
    if has_torch_cuda():
        yield "DLPack", _are_same(_through_pytorch(model, name, samples), expected), "PyTorch's views and streams"


def _through_pytorch(model: Model, name: str, samples: list[Arrays]) -> list[Arrays]:
    """Each input is a view, written late on one stream. The model runs on a second, and a third reads its results."""
    import torch

    writer, runner, reader = (torch.cuda.Stream() for _ in range(3))
    results = []
    for inputs in samples:
        with torch.cuda.stream(writer):
            given, delay = torch.from_numpy(inputs[name]).cuda(), torch.ones(4096, 4096, device="cuda")
            delay @ delay
            outputs = model.run({name: torch.stack([given + 1, given], -1)[..., 1]}, stream=runner)
        with torch.cuda.stream(reader):
            results.append({key: torch.from_dlpack(output).clone() for key, output in outputs.items()})
    torch.cuda.synchronize()
    return [{key: tensor.cpu().numpy() for key, tensor in outputs.items()} for outputs in results]
