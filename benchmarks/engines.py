"""How each engine is opened and called. Each is imported only in the process that runs it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.models import Arrays, Unavailable
from luthier.checking.comparing.reference import open_session

AVX2 = "x86-64-v3"
REFERENCE = "onnxruntime"


@dataclass(frozen=True)
class Setup:
    path: Path  # what the engine opens: a library, an ONNX file or ncnn's folder
    shapes: Mapping[str, tuple[int, ...]]  # none leaves the file's dimensions open
    threads: int
    target: str
    precision: str = "f32"  # "int8" for a quantised model
    has_amx: bool = False


@dataclass(frozen=True)
class Session:
    run: Callable[[Arrays], Sequence[NDArray[Any]]]  # gives the outputs in the model's order
    version: str


@dataclass(frozen=True)
class Engine:
    title: str
    package: str
    open: Callable[[Setup], Session]
    peer: bool = True
    follows_target: bool = False  # whether it can be held to an instruction set below the machine's
    is_setting: bool = False  # of another engine, and timed with it where it applies

    def require(self) -> None:
        if find_spec(self.package) is None:
            raise Unavailable(f"{self.package} is not installed; `make benchmark` installs it")


def open_luthier(setup: Setup) -> Session:
    import luthier

    model = luthier.load(setup.path, threads=setup.threads)
    return Session(lambda inputs: list(model.run(inputs).values()), version("luthier"))


def open_onnxruntime(setup: Setup) -> Session:
    session = open_session(setup.path, setup.threads)
    return Session(lambda inputs: session.run(None, inputs), version("onnxruntime"))


def open_openvino(setup: Setup, hinted: bool = True, amx: bool = False) -> Session:
    """Open the model. Unless `hinted`, OpenVINO picks the precision of a quantised model's float operators."""
    if find_spec("openvino_telemetry"):
        raise Unavailable("OpenVINO would report usage on import: pip uninstall openvino-telemetry")
    if setup.target == AVX2:
        # One is for oneDNN's kernels, and the other for OpenVINO's own.
        os.environ.update(
            ONEDNN_MAX_CPU_ISA="AVX2_VNNI" if setup.precision == "int8" else "AVX2", OV_CPU_MAX_ISA="AVX2"
        )
    elif setup.has_amx and not amx:
        os.environ.update(ONEDNN_MAX_CPU_ISA="AVX512_CORE_BF16", OV_CPU_MAX_ISA="AVX512_CORE_BF16")
    import openvino

    core = openvino.Core()
    model = core.read_model(setup.path)
    if setup.shapes:
        model.reshape({name: list(shape) for name, shape in setup.shapes.items()})
    settings = {
        **({"INFERENCE_PRECISION_HINT": "bf16" if setup.precision == "bf16" else "f32"} if hinted else {}),
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": setup.threads,
    }
    compiled = core.compile_model(model, "CPU", settings)
    if setup.target == AVX2 or (setup.has_amx and not amx):
        operations = compiled.get_runtime_model().get_ordered_ops()
        confirm = require_avx2 if setup.target == AVX2 else require_no_amx
        confirm([operation.get_rt_info()["primitiveType"].astype(str) for operation in operations])
    request = compiled.create_infer_request()
    return Session(lambda inputs: request.infer(inputs, share_inputs=True).to_tuple(), version("openvino"))


def require_avx2(kernels: Sequence[str]) -> None:
    wider = sorted({name for name in kernels if "avx512" in name or "amx" in name})
    if wider:
        raise Unavailable(f"OpenVINO was not held to AVX2: it chose {', '.join(wider)}")
    if not any("avx2" in name for name in kernels):
        raise Unavailable(f"OpenVINO chose no AVX2 kernel, only {', '.join(sorted(set(kernels)))}")


def require_no_amx(kernels: Sequence[str]) -> None:
    if wider := sorted({name for name in kernels if "amx" in name}):
        raise Unavailable(f"OpenVINO was not held to AVX-512: it chose {', '.join(wider)}")


def open_ncnn(setup: Setup) -> Session:
    import ncnn

    network = ncnn.Net()
    network.opt.num_threads = setup.threads
    network.opt.use_vulkan_compute = False
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(network.opt, f"use_{option}", False)
    files = setup.path / "model.ncnn"
    if network.load_param(f"{files}.param") or network.load_model(f"{files}.bin"):
        raise Unavailable("ncnn cannot load the converted model")
    # pnnx numbers the outputs in the model's order, but ncnn lists them in the order of their layers.
    names = [f"out{index}" for index in range(len(network.output_names()))]

    def run_image(image: NDArray[Any]) -> list[NDArray[Any]]:
        with network.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image))
            return [np.array(extractor.extract(name)[1]) for name in names]

    def run(inputs: Arrays) -> Sequence[NDArray[Any]]:
        (images,) = inputs.values()
        results = [run_image(image) for image in images]
        return results[0] if len(results) == 1 else [np.stack(parts) for parts in zip(*results, strict=True)]

    return Session(run, version("ncnn"))


ENGINES: Mapping[str, Engine] = {
    "untuned": Engine("Luthier untuned", "luthier", open_luthier, peer=False, follows_target=True),
    "tuned": Engine("Luthier tuned", "luthier", open_luthier, peer=False, follows_target=True),
    "onnxruntime": Engine("ONNX Runtime", "onnxruntime", open_onnxruntime),
    "openvino": Engine("OpenVINO", "openvino", open_openvino, follows_target=True),
    "openvino-default": Engine(
        "OpenVINO, default precision",
        "openvino",
        partial(open_openvino, hinted=False),
        follows_target=True,
        is_setting=True,
    ),
    "openvino-amx": Engine(
        "OpenVINO with AMX", "openvino", partial(open_openvino, hinted=False, amx=True), is_setting=True
    ),
    "ncnn": Engine("ncnn", "ncnn", open_ncnn),
}
