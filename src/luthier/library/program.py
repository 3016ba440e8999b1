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
from enum import IntEnum
from typing import Any, Literal

from numpy.typing import NDArray

# The last five are a GPU's memory. It has its own copy of each weight and packing that is addressed there.
# In "gpu_state", the n-th state's input is number 2n, and its output is number 2n + 1.
Space = Literal[
    "input", "output", "weight", "packed", "arena", "stream",
    "gpu_weight", "gpu_packed", "gpu_arena", "gpu_state", "image",
]  # fmt: skip
GPU_SPACES = ("gpu_weight", "gpu_packed", "gpu_arena", "gpu_state", "image")
TEXEL_BYTES = 16


class Operation(IntEnum):
    """What a formula is made of. runtime/c/core/sizes.c says what follows each."""

    SIZE, SUM, MULTIPLY, DIVIDE, MODULO, LEAST, GREATEST = range(7)


@dataclass(frozen=True)
class Formula:
    """A number that a run works out from its table of sizes, which starts the arena."""

    code: tuple[int, ...]
    text: str


Amount = int | Formula


@dataclass(frozen=True)
class Check:
    """Ends the run with the message if the condition is negative."""

    condition: Formula
    message: str


@dataclass(frozen=True)
class Address:
    """`offset` bytes into the `index`-th input, output, weight, packing or image, or into an arena."""

    space: Space
    index: int = 0
    offset: int = 0


@dataclass(frozen=True)
class Call:
    """Runs `items` work items of a function on the pool. The next step starts when all are done."""

    symbol: str
    items: Amount
    arguments: tuple[Address, ...]
    kernel: int = -1  # which of the plan's kernels a profile charges the time to
    errors: tuple[str, ...] = ()
    alternates: bool = False  # in a loop's odd turns, each thread does its items backwards
    is_undo: bool = False  # it restores the state that the step before overwrote, and runs only if the run then fails
    result: int | None = None  # if it completes its kernel's result: which argument that is


@dataclass(frozen=True)
class GpuFunction:
    symbol: str
    threads: int  # in a work-group
    is_cooperative: bool = False  # so that a work-group cannot be smaller
    shared_bytes: int = 0


@dataclass(frozen=True)
class Dispatch:
    """Queues work-groups of a function on the GPU."""

    function: GpuFunction
    groups: Amount
    arguments: tuple[Address, ...]
    kernel: int = -1
    errors: tuple[str, ...] = ()
    is_undo: bool = False  # as in a `Call`
    result: int | None = None  # likewise


@dataclass(frozen=True)
class Module:
    """Some kernels for a GPU: OpenCL C, or PTX with cubins, laid out as runtime/c/include/gpu.h says."""

    text: bytes
    binary: bytes = b""


@dataclass(frozen=True)
class Copy:
    """Either side may be on the GPU. An image is copied whole, to or from the host."""

    source: Address
    destination: Address
    size: Amount


@dataclass(frozen=True)
class Stack:
    """Copies into the slot of `size` bytes that `counter`, an int64, numbers."""

    source: Address
    destination: Address
    counter: Address
    size: Amount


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
    is_counted: bool = False  # constants and sizes alone decide how often it runs


Step = Call | Dispatch | Copy | Stack | Branch | Loop | Check


@dataclass(frozen=True)
class Packing:
    """Weights rearranged at open. Its calls read weights and write this packing, which starts as zeros."""

    size: int
    calls: tuple[Call, ...]
    width: int = 0  # in texels, if a GPU holds it as an image


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: int  # ONNX's number
    shape: tuple[int, ...]  # the largest
    varying: tuple[int, ...] = ()  # the axes of an output whose extent data decides
    formulas: Mapping[int, Formula] = field(default_factory=dict)  # by axis. An input's is one size


@dataclass(frozen=True)
class SizeInfo:
    name: str
    low: int
    high: int
    usual: int  # that the plan was scheduled for
    from_data: bool
    sum_of: Formula | None = None  # what a run must give it, as a mask's length must be the cache's plus the tokens'


@dataclass(frozen=True)
class KernelFormulas:
    """The numbers that a profile shows of a kernel whose sizes vary, each as the code of a `Formula`."""

    source: tuple[tuple[int, ...], ...]  # the two shapes in its summary
    result: tuple[tuple[int, ...], ...]
    flops: tuple[int, ...]


@dataclass(frozen=True)
class KernelResult:
    """How a kernel's result lies in its buffer. A number that varies is given as the code of a `Formula`."""

    node: str  # the last of the kernel's nodes in the user's model
    dtype: str  # in memory
    shape: tuple[int | tuple[int, ...], ...]
    strides: tuple[int | tuple[int, ...], ...]  # in elements; that of a blocked axis steps from block to block
    offset: int | tuple[int, ...]
    block: int  # channels, or 0


@dataclass(frozen=True)
class KernelInfo:
    """One kernel of a plan, as profiles and `inspect` show it."""

    name: str  # the first node's name in the user's model
    summary: str
    algorithm: str
    layouts: tuple[str, ...]  # of the inputs that are not weights, then of the output
    flops: int  # of the operator's definition, whatever the algorithm
    task: int = -1  # number of the task; -1 for a layout conversion or a copy
    on_host: bool = True  # some of it, at least
    formulas: KernelFormulas | None = None
    streamed_bytes: int = 0  # of weights, as they are packed, if reading them is what its time goes on
    result: KernelResult | None = None  # None if it cannot be observed


@dataclass(frozen=True)
class Image:
    """Texels of four floats."""

    width: int
    height: int

    @property
    def size(self) -> int:
        return TEXEL_BYTES * self.width * self.height


@dataclass(frozen=True)
class SideInfo:
    """The runs that a plan serves: those in which an input of one boolean has this value."""

    switch: str
    value: bool
    ignored: tuple[str, ...]  # inputs that the plan does not read, which may have any shape


@dataclass(frozen=True)
class Plan:
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    steps: tuple[Step, ...]
    arena_size: int
    scratch_size: int  # per thread, for steps and packings alike
    kernels: tuple[KernelInfo, ...]
    gpu_arena_size: int = 0
    images: tuple[Image, ...] = ()
    sizes: tuple[SizeInfo, ...] = ()
    checks: tuple[Check, ...] = ()  # of the inputs' sizes
    class_limit: Formula | None = None  # where it is negative, a later plan is faster
    class_sizes: tuple[str, ...] = ()  # whose product that limits
    swaps: tuple[bool, ...] = ()  # for each state, whether its output goes to a second buffer, and not in place
    side: SideInfo | None = None


@dataclass(frozen=True)
class StateInfo:
    """An input and an output that stay in the context. The states are the last inputs and outputs of every plan."""

    input: str
    output: str
    dtype: int
    shape: tuple[int, ...]  # the largest, which gives the strides
    growing: tuple[int, ...]  # the axes that are 0 after a reset


@dataclass(frozen=True)
class Core:
    """A kind of core, as a library recognises it at open: by its brand on x86, and by its design on ARM."""

    brand: str = ""  # with single spaces
    design: int = 0  # the implementer's number << 12 | the part's
    megahertz: int = 0  # the highest, to within 10; 0 for any


@dataclass(frozen=True)
class GpuInfo:
    """The GPU that a variant was planned for. A device needs only as much of each limit as the kernels use."""

    api: str
    family: str
    most_threads: int
    shared_bytes: int
    image_extent: int = 0
    architecture: int = 0
    half: int = 0  # 1 if its kernels may store float16


@dataclass(frozen=True)
class Variant:
    name: str
    features: frozenset[str]
    threads: int  # that it was planned for
    plans: tuple[Plan, ...]  # one per input shape
    cores: tuple[Core, ...] = ()  # if any, it is for the devices whose cores in use include all these kinds
    device: str = ""  # that it is for, as records name it
    gpu: GpuInfo | None = None
    modules: tuple[Module, ...] = ()  # that define every function dispatched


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
    states: tuple[StateInfo, ...] = ()
