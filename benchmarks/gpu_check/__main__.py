"""Tests Luthier on a GPU with random kernels and small models, and then times whole models beside PyTorch."""

import argparse
import logging
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import luthier
from benchmarks.gpu_check.kernels import check_kernels, report
from benchmarks.gpu_check.models import MODELS, SMALL_MODELS, TOKEN, decoder
from benchmarks.gpu_check.streams import check_streams, time_model
from benchmarks.models import Arrays
from luthier.checking.answers import reference
from luthier.checking.comparing.differences import difference
from luthier.checking.findings import TOLERANCES
from luthier.devices import Access, Device, open_device
from luthier.errors import DeviceError, DeviceLost, LuthierError, UsageError
from luthier.runtime.model import Model
from luthier.target import Target, host_platform, parse_target
from luthier.target.gpus import APIS

PRECISIONS = ("f32", "f16")


def find_targets(device: Device, asked: Sequence[str]) -> dict[str, Target]:
    """Return the targets asked for, or else one for each API that the device has."""
    targets, reasons = {}, []
    for text in asked or sorted(APIS):  # CUDA first, since the first is timed
        if not (target := parse_target(text, 1)).gpu:
            raise UsageError(f'"{text}" is not a GPU target', "give --target opencl or --target cuda")
        try:
            targets[text] = device.gpu_target(target)
        except DeviceError as error:
            if asked or isinstance(error, DeviceLost):
                raise
            reasons.append(error.message)
    if not targets:
        raise DeviceError("\n".join(["there is no GPU to check", *reasons]), "name another machine with --device")
    return targets


def describe(device: Device, target: Target) -> str:
    assert target.gpu
    facts, gpu = device.gpu(target.gpu.api), target.gpu
    lines = [
        f"{gpu.name} on {facts.name} ({facts.vendor}, driver {facts.driver}), device {device.link.name}",
        f"  work-groups of up to {gpu.most_threads} threads and {gpu.shared_bytes >> 10} KiB of local memory",
    ]
    if gpu.api == "opencl" and not facts.has_half:
        lines.append("  it lacks cl_khr_fp16, so f16 kernels store halves and multiply in float32")
    if facts.is_processor or device.hardware.emulated:
        lines.append("  this is a CPU implementation, not a GPU: its times say nothing about any GPU")
    return "\n".join(lines)


def compare(name: str, actual: Arrays, expected: Arrays, precision: str = "f32", remark: str = "") -> bool:
    gap = difference(actual, expected)
    return report(name, gap <= TOLERANCES[precision], f"off by {gap:.1e}{remark}")


def compile_for(target: Target, model: onnx.ModelProto, library: Path, precision: Any = "f32", **more: Any) -> str:
    """Builds the default kernels for this very GPU, and returns their variant's name."""
    gpu = target.gpu
    assert gpu
    text = f"cuda -arch=sm_{gpu.architecture}" if gpu.api == "cuda" else f"opencl -device={gpu.family.name}"
    text += f" -max_num_threads={gpu.most_threads} -max_shared_memory_per_block={gpu.shared_bytes}"
    text += f" -texture_spatial_limit={gpu.image_extent}" + f" -compute_units={gpu.units}" * bool(gpu.units)
    host = None if target.platform == host_platform() else target.platform.replace("x86-64-linux", "x86-64")
    return luthier.compile(model, library, targets=[text], target_host=host, precision=precision, **more).variants[0]


def check_models(device: Device, target: Target, folder: Path) -> bool:
    is_right = True
    for name, make in SMALL_MODELS.items():
        model, inputs = make()
        variant = compile_for(target, model, library := folder / f"{name}.so")
        try:
            # By the variant's name, so that no fallback to the processor can pass for the GPU.
            is_right &= compare(name, device.run_model(library, inputs, variant), reference(model, inputs))
        except DeviceLost:
            raise
        except DeviceError as error:
            is_right &= report(name, False, error.message)
    return is_right


def check_state(target: Target, folder: Path, gpu: int | None) -> bool:
    """Return whether a decoder's steps on this machine's GPU match those on its processor, also after a reset."""
    (model, state), tokens = decoder(), np.random.default_rng(0).standard_normal((2, 6, *TOKEN), np.float32)
    luthier.compile(model, folder / "processor.so", state=state)
    variant = compile_for(target, model, folder / "decoder.so", state=state)

    def steps(library: Model) -> Arrays:
        results = []
        with library:
            for sequence in tokens:
                results += [result for token in sequence for result in library.run({"input": token}).values()]
                library.reset()
        return {"steps": np.stack(results)}

    try:
        actual = steps(luthier.load(folder / "decoder.so", variant=variant, gpu=gpu))
    except LuthierError as error:
        return report("state", False, error.message)
    return compare("state", actual, steps(luthier.load(folder / "processor.so")))


def check_cuda(target: Target, folder: Path, gpu: int | None) -> bool:
    """Return whether graphs, streams and device tensors give what a first, plain run does."""
    model, words = SMALL_MODELS["attention"]()
    variant = compile_for(target, model, folder / "streams.so")
    try:
        with luthier.load(folder / "streams.so", variant=variant, gpu=gpu) as library:
            verdicts = [report(*outcome) for outcome in check_streams(library, words, gpu or 0)]
    except (LuthierError, RuntimeError) as error:
        return report("streams", False, str(error))
    return all(verdicts)


class Race:
    """One model in Luthier, untuned and tuned, and in PyTorch. All are held against Luthier's plain sums on the CPU."""

    def __init__(self, name: str, arguments: argparse.Namespace, folder: Path) -> None:
        self._name, self._arguments, self._folder = name, arguments, folder
        self._model, self._inputs = MODELS[name]()
        np.savez(folder / "inputs.npz", **self._inputs)
        luthier.compile(self._model, folder / "cpu.so", no_winograd=True)
        with luthier.load(folder / "cpu.so") as loaded:
            self._expected = loaded.run(self._inputs)

    def run(self, text: str, target: Target, precision: str) -> bool:
        print(f"\n{self._name} in {precision}", flush=True)
        is_right = True
        for entrant in (self._untuned, self._tuned, self._pytorch):
            try:
                is_right &= entrant(text, target, precision)
            except (LuthierError, RuntimeError) as error:  # time on a GPU is short, so the rest still runs
                is_right &= report(entrant.__name__.lstrip("_"), False, str(error))
        return is_right

    def _untuned(self, text: str, target: Target, precision: str) -> bool:
        library = self._folder / f"untuned_{precision}.so"
        variant = compile_for(target, self._model, library, precision)
        return self._measure("untuned", target, library, variant, precision)

    def _tuned(self, text: str, target: Target, precision: Any) -> bool:
        library, arguments = self._folder / f"tuned_{precision}.so", self._arguments
        options = {"trials": arguments.trials} if arguments.trials else {"time": arguments.time}
        options |= {"tuner": arguments.tuner, "seed": arguments.seed, "gpu": arguments.gpu}
        result = luthier.tune(
            self._model, library, targets=[text], devices=[arguments.device], precision=precision, **options
        )
        failures = "".join(f", {count} {kind}" for kind, count in result.failures.items())
        summary = f"{result.trials} trials{failures}, {len(result.unmeasured)} tasks not reached"
        is_right = report("tuning", result.trials > 0 and "wrong_result" not in result.failures, summary)
        return self._measure("tuned", target, library, result.variants[0], precision) and is_right

    def _pytorch(self, text: str, target: Target, precision: str) -> bool:
        if self._arguments.device != "local" or not find_spec("torch"):
            print("  PyTorch is left out: it must be installed, and the GPU must be this machine's")
            return True
        from benchmarks.gpu_check.pytorch import run_in_torch

        actual, speed = run_in_torch(self._model, self._inputs, precision, self._arguments.gpu or 0)
        return compare("PyTorch", actual, self._expected, precision, f", {speed}")

    def _measure(self, name: str, target: Target, library: Path, variant: str, precision: str) -> bool:
        """Checks the answers, and prints the profile and the latency."""
        spec, gpu = self._arguments.device, self._arguments.gpu
        with open_device(spec, Access(gpu=gpu)) as device:
            is_right = compare(name, device.run_model(library, self._inputs, variant), self._expected, precision)
        flags = ["--variant", variant, "--device", spec, "--gpu", str(gpu or 0), "--input", self._folder / "inputs.npz"]
        bench = subprocess.run([sys.executable, "-m", "luthier", "bench", library, "--profile", *flags])
        if spec == "local" and target.gpu and target.gpu.api == "cuda":
            with luthier.load(library, variant=variant, gpu=gpu) as model:
                print(f"  from Python, as PyTorch is timed: {time_model(model, self._inputs, gpu or 0)}", flush=True)
        return is_right and bench.returncode == 0


def check(arguments: argparse.Namespace) -> bool:
    passed, are_streams_right = {}, True
    with open_device(arguments.device, Access(gpu=arguments.gpu)) as device:
        targets = find_targets(device, arguments.target)
        for text, target in targets.items():
            with tempfile.TemporaryDirectory(prefix="luthier-") as folder:
                print(describe(device, target), flush=True)
                are_kernels_right = check_kernels(device, target, arguments.kernels, arguments.seed)
                is_state_right = arguments.device != "local" or check_state(target, Path(folder), arguments.gpu)
                if check_models(device, target, Path(folder)) and are_kernels_right and is_state_right:
                    passed[text] = target
                if arguments.device == "local" and target.gpu and target.gpu.api == "cuda":
                    are_streams_right &= check_cuda(target, Path(folder), arguments.gpu)
    is_right = len(passed) == len(targets) and are_streams_right
    if passed and arguments.time not in ("0", "0s"):
        text = next(iter(passed))
        for name in arguments.models:
            with tempfile.TemporaryDirectory(prefix="luthier-") as folder:
                race = Race(name, arguments, Path(folder))
                for precision in arguments.precisions:
                    is_right &= race.run(text, passed[text], precision)
    return is_right


def main(given: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--target", action="append", default=[], help="repeatable; by default cuda and opencl if found")
    parser.add_argument("--device", default="local", help="as for luthier tune, such as adb or ssh:HOST")
    parser.add_argument("--gpu", type=int, help="its index, as luthier devices lists them")
    parser.add_argument("--kernels", type=int, default=20, help="random kernels of each space (default 20)")
    parser.add_argument("--time", default="40s", help="for each tune (default 40s); 0 leaves all timing out")
    parser.add_argument("--trials", type=int, help="for each tune, in place of --time")
    parser.add_argument("--tuner", help="as for luthier tune; ga needs no XGBoost")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["resnet50", "mobilenetv2", "bert-base"])
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(given)
    if arguments.kernels < 1 or arguments.seed < 0:
        parser.error("--kernels must be 1 or more, and --seed 0 or more")
    try:
        is_right = check(arguments)
    except LuthierError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    print("all checks passed" if is_right else "some checks FAILED; please report this output")
    return 0 if is_right else 1


if __name__ == "__main__":
    # Tuning's notes say how to resume, in a folder that will be gone.
    logging.getLogger("luthier").addFilter(lambda note: "luthier tune" not in note.getMessage())
    sys.exit(main())
