"""TVM's strings for GPUs, such as "opencl -device=mali" and "cuda -model=1080ti"."""

import re
from collections.abc import Mapping
from dataclasses import replace

from luthier.errors import UsageError
from luthier.target.compute_units import CARDS
from luthier.target.gpus import FAMILIES, Gpu
from luthier.target.nvrtc import default_architecture
from luthier.target.tvm_strings import check_options, unknown

_USUAL_IMAGE_EXTENT = 8192
_USUAL_CUDA = Gpu("cuda", FAMILIES["nvidia"], 1024, 48 << 10)
# PTX needs a driver as new as NVRTC. A cubin needs only its major version, and serves its whole generation.
_LATER_GENERATIONS = (60, 70, 80, 90, 100, 120)
_OLDEST_ARCHITECTURE = 50
_DEVICES = {"midgard": "mali", "intel-graphics": "intel_graphics", **{name: name for name in FAMILIES}}
_USUAL_MULTIPROCESSORS = 80  # of a card that is not named: more likely a recent one than the oldest
_OLD_JETSONS = re.compile("(jetson[-_]?)?(nano|tx1|tx2)")
# The field that each option sets, and its least value.
_LIMITS = {
    "max_num_threads": ("most_threads", 1),
    "max_threads_per_block": ("most_threads", 1),
    "max_shared_memory_per_block": ("shared_bytes", 0),
    "texture_spatial_limit": ("image_extent", 0),
    "compute_units": ("units", 1),
}
_OPTIONS = ("arch", "device", "keys", "libs", "model", "tag", "thread_warp_size", *_LIMITS)


def parse_gpu(text: str, api: str, options: Mapping[str, str]) -> Gpu:
    """Return the GPU that a string names. What it omits gets a safe default, which a device or record may replace."""
    check_options(options, _OPTIONS)
    gpu = _cuda(text, options) if api == "cuda" else _opencl(text, options)
    if "thread_warp_size" in options:
        _number(text, "thread_warp_size", options, 1)  # the family gives it, and no kernel's result depends on it
    limits: dict[str, int] = {}
    for key, (name, least) in _LIMITS.items():
        if key in options:
            number = _number(text, key, options, least)
            limits[name] = min(number, limits.get(name, number))
    gpu = replace(gpu, stated=gpu.stated | limits.keys(), **limits)  # type: ignore[arg-type]
    if not gpu.family.has_images:
        return replace(gpu, image_extent=0)
    return gpu if "image_extent" in gpu.stated else replace(gpu, image_extent=_USUAL_IMAGE_EXTENT)


def _opencl(text: str, options: Mapping[str, str]) -> Gpu:
    if "arch" in options:
        raise UsageError(f"-arch is for CUDA, and target {text!r} is OpenCL", "leave -arch out")
    if "device" not in options:
        return Gpu("opencl", FAMILIES["generic"])
    if options["device"] not in _DEVICES:
        raise unknown("GPU family", options["device"], _DEVICES, f"use one of {', '.join(FAMILIES)}")
    return Gpu("opencl", FAMILIES[_DEVICES[options["device"]]], stated=frozenset({"family"}))


def _cuda(text: str, options: Mapping[str, str]) -> Gpu:
    if options.get("device", "nvidia") not in ("nvidia", "cuda", "gpu"):
        raise UsageError(f"target {text!r} names a GPU that CUDA does not run on", "leave -device out, or use opencl")
    model = options.get("model", "").lower()
    if _OLD_JETSONS.match(model):
        raise UsageError(
            f"target {text!r} names a Jetson whose drivers end at CUDA 10.2, and Luthier's kernels need CUDA 12",
            "build for its processor with --target aarch64-linux",
        )
    architecture, units = CARDS.get(model, (None, 0))
    if "arch" in options:
        if not (found := re.fullmatch("(?:sm|compute)_?([0-9]{2,3})a?", options["arch"])):
            raise UsageError(f"-arch is {options['arch']!r} in target {text!r}", "write it as -arch=sm_61")
        if (architecture := int(found[1])) < _OLDEST_ARCHITECTURE:
            raise UsageError(
                f"target {text!r} is below sm_{_OLDEST_ARCHITECTURE}, the oldest that NVRTC builds for",
                "use --target opencl for such a card",
            )
    if architecture is None:
        # Those that NVRTC does not know are left out when it compiles.
        later, units = _LATER_GENERATIONS, _USUAL_MULTIPROCESSORS
        return replace(_USUAL_CUDA, architecture=default_architecture(), units=units, later_architectures=later)
    return replace(_USUAL_CUDA, architecture=architecture, units=units, stated=frozenset({"architecture"}))


def _number(text: str, key: str, options: Mapping[str, str], least: int) -> int:
    if not re.fullmatch("[0-9]{1,9}", options[key]) or int(options[key]) < least:
        raise UsageError(f"-{key} is {options[key]!r} in target {text!r}", f"give a whole number, {least} or more")
    return int(options[key])
