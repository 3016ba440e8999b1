"""CUDA C to PTX and a cubin through NVRTC, which needs neither a GPU nor a driver."""

import ctypes
import functools
import re
import struct
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass

from luthier.errors import ToolchainError, UsageError, extra_hint, install_command
from luthier.target import usable_cores
from luthier.target.nvrtc import find_nvrtc

_WARP, _REGISTER_GRANULE, _WARP_GRANULE = 32, 8, 4
_SMALL_REGISTER_FILES = (53, 62)  # Tegra X1 and X2


@dataclass(frozen=True)
class Usage:
    """The resources that a kernel uses."""

    registers: int  # of one thread
    spilled_bytes: int  # that a thread stores because the registers ran out
    shared_bytes: int = 0  # of one block


@dataclass(frozen=True)
class Compiled:
    ptx: bytes
    cubin: bytes
    usage: Mapping[str, Usage]  # by kernel

    @property
    def spilled_bytes(self) -> int:
        return sum(usage.spilled_bytes for usage in self.usage.values())


def block_registers(registers: int, threads: int) -> int:
    """Return the registers that a block takes, as the hardware rounds them."""
    warps = -(-threads // (_WARP * _WARP_GRANULE)) * _WARP_GRANULE
    return warps * _WARP * -(-registers // _REGISTER_GRANULE) * _REGISTER_GRANULE


def most_block_registers(architecture: int) -> int:
    return 32 << 10 if architecture in _SMALL_REGISTER_FILES else 64 << 10


def _architectures() -> list[int]:
    library, count = _library(), c_int()
    library.nvrtcGetNumSupportedArchs(byref(count))
    library.nvrtcGetSupportedArchs(known := (c_int * count.value)())
    return list(known)


def check_architecture(architecture: int) -> None:
    if architecture in (known := _architectures()):
        return
    hint = f"choose one of {', '.join(f'sm_{number}' for number in known)}; what is built also runs on newer cards"
    if _version() >= (13, 0) and architecture < min(known):
        hint = f"NVRTC 13 starts at sm_{min(known)}, so for older cards {extra_hint('cuda')}"
    raise UsageError(f"NVRTC cannot build for sm_{architecture}", hint)


def compile_cuda(text: str, architecture: int) -> Compiled:
    """Compile for one architecture. The same text and NVRTC give the same bytes."""
    check_architecture(architecture)
    compiled = _compile(text, architecture)
    if not compiled.spilled_bytes:
        return compiled
    # The compiler may spill so that one more block fits on a multiprocessor. Told that one is enough, it takes every
    # register that it can get, so this is only the second choice.
    roomy = _compile(re.sub(r"(__launch_bounds__\(\d+)\)", r"\1, 1)", text), architecture)
    return roomy if roomy.spilled_bytes < compiled.spilled_bytes else compiled


def compile_for_cards(text: str, architecture: int, later: Sequence[int] = ()) -> tuple[Compiled, bytes]:
    """Return the result for `architecture`, and a binary of its cubin and those of the `later` ones NVRTC knows."""
    every = [architecture, *(number for number in later if number in _architectures())]
    with ThreadPoolExecutor(usable_cores()) as pool:
        results = list(pool.map(functools.partial(compile_cuda, text), every))
    cubins = zip(every, (result.cubin for result in results), strict=True)
    return results[0], b"".join(struct.pack("<II", number, len(cubin)) + cubin for number, cubin in cubins)


def _compile(text: str, architecture: int) -> Compiled:
    library, program = _library(), c_void_p()
    # Denormals are flushed on processors too.
    options = [f"--gpu-architecture=sm_{architecture}", "--ftz=true", "--disable-warnings", "--ptxas-options=-v"]
    # As on processors, only `fmaf` is fused. Otherwise floor(x * 0.1 + 0.5) could differ from the model's own.
    options.append("--fmad=false")
    if _version() >= (12, 9):
        # Its cache would start the GPU's driver in this process, and leave out the counts of registers.
        options.append("--no-cache")
    _check(library.nvrtcCreateProgram(byref(program), text.encode(), b"kernels.cu", 0, None, None))
    try:
        code = library.nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*map(str.encode, options)))
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        _check(code, log)
        return Compiled(_fetch(program, "PTX").rstrip(b"\0"), _fetch(program, "CUBIN"), _usage(log))
    finally:
        library.nvrtcDestroyProgram(byref(program))


def _version() -> tuple[int, int]:
    _library().nvrtcVersion(byref(major := c_int()), byref(minor := c_int()))
    return major.value, minor.value


@functools.cache
def _library() -> ctypes.CDLL:
    if not (path := find_nvrtc()):
        raise ToolchainError('CUDA targets need NVRTC, from the extra "cuda"', extra_hint("cuda"))
    try:
        # NVRTC asks for this one by name, in folders that do not include its own.
        for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
        library = ctypes.CDLL(str(path))
    except OSError as error:
        command = install_command("--force-reinstall", "nvidia-cuda-nvrtc-cu12")
        raise ToolchainError(f"cannot load NVRTC: {error}", f"reinstall it with: {command}") from None
    library.nvrtcGetErrorString.restype = c_char_p
    return library


def _check(code: int, log: str = "") -> None:
    if code:
        name = _library().nvrtcGetErrorString(code).decode()
        raise ToolchainError(f"NVRTC failed with {name}\n{log[:2000]}".strip(), "report this as a bug in Luthier")


def _fetch(program: c_void_p, what: str) -> bytes:
    size = c_size_t()
    _check(_library()[f"nvrtcGet{what}Size"](program, byref(size)))
    _check(_library()[f"nvrtcGet{what}"](program, contents := ctypes.create_string_buffer(size.value)))
    return contents.raw


def _usage(log: str) -> dict[str, Usage]:
    usage = {}
    for part in log.split("Compiling entry function '")[1:]:
        name = part.partition("'")[0]
        registers, spills = re.search(r"Used (\d+) registers", part), re.search(r"(\d+) bytes spill stores", part)
        if registers and spills:
            shared = re.search(r"(\d+) bytes smem", part)
            usage[name] = Usage(int(registers[1]), int(spills[1]), int(shared[1]) if shared else 0)
    return usage
