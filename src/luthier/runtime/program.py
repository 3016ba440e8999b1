"""What a library holds: weights, and for each variant and shape a plan over one arena.

Every generated function has one signature:

    int32_t function(void *const *arguments, int64_t begin, int64_t end, void *scratch, int64_t done);

It does the work items in [begin, end) and returns 0, or n to report `Call.errors[n - 1]`. Items are
independent, so any thread may do any range. `scratch` is that thread's own memory, aligned to 64 bytes.
`done` is the end of the range that this thread did last in the same call, and scratch is as that range left
it. If it is 0, scratch holds nothing.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from numpy.typing import NDArray

Space = Literal["input", "output", "weight", "packed", "arena"]


@dataclass(frozen=True)
class Address:
    """A place in memory: `offset` bytes into the `index`-th input, output, weight or packing, or into the arena."""

    space: Space
    index: int = 0
    offset: int = 0


@dataclass(frozen=True)
class Call:
    """Runs `items` work items of a function on the pool. The next step starts when all are done."""

    symbol: str
    items: int
    arguments: tuple[Address, ...]
    kernel: int = -1  # which of the plan's kernels a profile charges the time to
    errors: tuple[str, ...] = ()


@dataclass(frozen=True)
class Module:
    """Some kernels for a GPU: OpenCL C, or PTX with the cubin for one architecture."""

    text: bytes
    binary: bytes = b""


@dataclass(frozen=True)
class Copy:
    source: Address
    destination: Address
    size: int


@dataclass(frozen=True)
class Stack:
    """Copies into the slot of `size` bytes that `counter`, an int64, numbers."""

    source: Address
    destination: Address
    counter: Address
    size: int


@dataclass(frozen=True)
class Branch:
    condition: Address  # one bool
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...]


@dataclass(frozen=True)
class Loop:
    """Runs `body` while `condition` (a bool) holds and `counter` (an int64, set from 0 up) is below `limit`."""

    counter: Address
    limit: Address | None
    condition: Address | None
    body: tuple[Step, ...]


Step = Call | Copy | Stack | Branch | Loop


@dataclass(frozen=True)
class Packing:
    """Weights rearranged at open. Its calls read weights and write this packing, which starts as zeros."""

    size: int
    calls: tuple[Call, ...]


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: int  # ONNX's number
    shape: tuple[int, ...]
    varying: tuple[int, ...] = ()  # the axes of an output on which the shape is only a bound


@dataclass(frozen=True)
class Extent:
    """Where a run leaves the true extent of an output's axis, as an int64."""

    output: int
    axis: int
    address: Address


@dataclass(frozen=True)
class KernelInfo:
    """One kernel of a plan, as profiles and `inspect` show it."""

    name: str  # the first node's name in the user's model
    summary: str
    algorithm: str
    layouts: tuple[str, ...]  # of the inputs that are not weights, then of the output
    flops: int  # of the operator's definition, whatever the algorithm
    task: int = -1  # number of the task; -1 for a layout conversion or a copy


@dataclass(frozen=True)
class Plan:
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    steps: tuple[Step, ...]
    arena_size: int
    scratch_size: int  # per thread, for steps and packings alike
    kernels: tuple[KernelInfo, ...]
    extents: tuple[Extent, ...] = ()


@dataclass(frozen=True)
class Core:
    """A kind of core, as a library recognises it at open: by its brand on x86, and by its design on ARM."""

    brand: str = ""  # with single spaces
    design: int = 0  # the implementer's number << 12 | the part's
    megahertz: int = 0  # the highest, to within 10; 0 for any


@dataclass(frozen=True)
class Variant:
    name: str
    features: frozenset[str]
    threads: int  # that it was planned for
    plans: tuple[Plan, ...]  # one per input shape
    cores: tuple[Core, ...] = ()  # if any, it is for the devices whose cores in use include all these kinds
    device: str = ""  # that it is for, as records name it


@dataclass(frozen=True)
class Structure:
    """What a model must be like for its weights to fit a library."""

    operations: tuple[tuple[str, str], ...] = ()  # in words, and a digest of each one's attributes and wiring
    uses: tuple[int, ...] = ()  # for each time that an operation reads a constant, which weight that is
    names: tuple[str, ...] = ()  # of the weights, for listings only


@dataclass(frozen=True)
class Program:
    platform: str
    variants: tuple[Variant, ...]  # in order of preference
    weights: tuple[NDArray[Any], ...]
    packings: tuple[Packing, ...]  # shared by all variants; open prepares only those that the chosen one uses
    objects: tuple[bytes, ...]  # object files that define every symbol called
    folded_inputs: tuple[str, ...] = ()  # inputs of the model that became constants, so feeding one is refused
    notes: Mapping[str, Any] = field(default_factory=dict)  # more JSON for `describe`
    structure: Structure = Structure()
