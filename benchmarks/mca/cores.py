"""The modelled cores, and llvm-mca's cycles on them."""

import re
import shutil
import subprocess
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path

from benchmarks.mca.assembly import multiply_adds
from benchmarks.models import Unavailable
from luthier.toolchain.cache import cached

# The extensions that each lacks.
CORES = {"neoverse-n1": frozenset({"i8mm", "bf16"}), "neoverse-v2": frozenset[str]()}
# For each type, the instructions that may set its peak, with the extension that each needs.
_FASTEST = {
    "f32": {"fmla v{}.4s, v30.4s, v31.s[0]": "neon"},
    "f16": {"fmla v{}.8h, v30.8h, v31.8h": "fullfp16"},
    "bf16": {"bfmmla v{}.4s, v30.8h, v31.8h": "bf16"},
    "int8": {"sdot v{}.4s, v30.16b, v31.4b[0]": "dotprod", "smmla v{}.4s, v30.16b, v31.16b": "i8mm"},
}
_SIMULATED = 4096  # instructions at least, so that filling the pipeline adds about 1%

Code = tuple[str, ...]


def llvm_tool(name: str) -> str:
    if path := shutil.which(f"{name}-22") or shutil.which(name):
        return path
    raise Unavailable(f"{name} is not installed: apt-get install llvm-22")


def output_of(command: Sequence[str | Path], given: bytes = b"") -> bytes:
    done = subprocess.run(command, input=given, capture_output=True)
    if done.returncode or b"error:" in done.stderr:
        raise RuntimeError(f"{command[0]} failed with status {done.returncode}:\n{done.stderr[-2000:].decode()}")
    return done.stdout


@cache
def _version() -> str:
    return output_of([llvm_tool("llvm-mca"), "--version"]).decode()


def remembered(compute: Callable[[], bytes], *inputs: str) -> bytes:
    """Return what `compute` makes of these inputs. It is kept, so a later run costs only the kernels that changed."""
    return cached("mca", (_version(), *inputs), lambda path: path.write_bytes(compute())).read_bytes()


def _portable(instruction: str) -> str:
    """Return the instruction without its symbols. A call becomes a jump, as llvm-mca would charge it 100 cycles."""
    return re.sub(r"^bl\s.*", "b .", re.sub(r"(?<!:)\.L\w+", ".", instruction))


def cycles_of(sequences: Iterable[Code], core: str) -> dict[Code, float]:
    """Return the cycles for one turn of each sequence, when it runs over and over."""
    batches: dict[int, list[Code]] = {}
    for code in dict.fromkeys(sequences):
        batches.setdefault(max(2, 1 << (_SIMULATED // len(code)).bit_length()), []).append(code)
    cycles = {}
    for turns, batch in batches.items():
        text = "".join("\n".join(("# LLVM-MCA-BEGIN", *map(_portable, code), "# LLVM-MCA-END\n")) for code in batch)
        flags = ("-mtriple=aarch64", f"-mcpu={core}", f"-iterations={turns}", "-all-views=0", "-summary-view")
        report = remembered(partial(output_of, [llvm_tool("llvm-mca"), *flags], text.encode()), *flags, text)
        totals = re.findall(rb"Total Cycles: +(\d+)", report)
        cycles |= {code: int(total) / turns for code, total in zip(batch, totals, strict=True)}
    return cycles


@cache
def peak(core: str, kind: str) -> float:
    """Return the multiply-adds a cycle of the core's best instruction for this type, on independent sums."""
    offered = (form for form, feature in _FASTEST[kind].items() if feature not in CORES[core])
    blocks = [tuple(form.format(number % 30) for number in range(30 * 512)) for form in offered]
    return max(len(code) * multiply_adds(code[0])[1] / cycles for code, cycles in cycles_of(blocks, core).items())
