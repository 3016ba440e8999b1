"""What differs between OpenCL C 1.2 and CUDA C."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from luthier.ir.types import FLOAT16, DType


@dataclass(frozen=True)
class Dialect:
    types: Mapping[str, str]
    kernel: str  # before a kernel's name
    bounds: str  # tells the compiler the size of a work-group
    global_space: str
    shared_space: str
    restrict: str
    shared_array: str
    group: str
    thread: str
    position: str  # among the threads of all groups
    barrier: str
    maths_suffix: str
    uint64_suffix: str
    has_vectors: bool  # in arithmetic. Without them, a vector is as many scalars
    multiply_add: str
    float_from_bits: str
    bits_from_float: str
    atomic_max: str
    shuffle: str
    half: str  # what memory holds for a float16
    half_value: str  # what a variable holds for one. As a float, it is rounded only when it is stored
    vector_of: str  # from a type and its parts
    exact: Mapping[str, str]  # in place of the operations on floats that may miss a result that a float can hold
    # The preprocessor's test for subgroups, and what asks for their size. Empty where they always exist.
    subgroups_exist: str = ""
    subgroup_size: str = ""
    # OpenCL's functions for a vector of float16, by its lanes.
    load_halves: str = "vload_half{}"
    store_halves: str = "vstore_half{}_rte"

    def type(self, dtype: DType) -> str:
        """Return the C type of a value."""
        return self.half_value if dtype == FLOAT16 else self.types[dtype.name]

    def element(self, dtype: DType) -> str:
        """Return the C type of a buffer's elements."""
        return self.half if dtype == FLOAT16 else self.type(dtype)

    def unsigned(self, dtype: DType) -> str:
        """Return the unsigned type in which this type's arithmetic can wrap without undefined behaviour."""
        return self.types["uint64" if dtype.bytes == 8 else "uint32"]


def _types(byte: str, wide: str) -> dict[str, str]:
    signed = {"int8": byte, "int16": "short", "int32": "int", "int64": wide}
    unsigned = {f"u{name}": f"unsigned {kind.removeprefix('signed ')}" for name, kind in signed.items()}
    return {"float32": "float", "bfloat16": "unsigned short", "bool": "unsigned char", **signed, **unsigned}


OPENCL = Dialect(
    _types("char", "long"),
    kernel="__kernel void",
    bounds="__attribute__((reqd_work_group_size({}, 1, 1)))",
    global_space="__global ",
    shared_space="__local ",
    restrict="restrict",
    shared_array="__local {} __attribute__((aligned(16)))",
    group="get_group_id(0)",
    thread="get_local_id(0)",
    position="get_global_id(0)",
    barrier="barrier(CLK_LOCAL_MEM_FENCE);",
    maths_suffix="",
    uint64_suffix="UL",
    has_vectors=True,
    # The compiler fuses this where the hardware can. `fma` would be emulated where it cannot.
    multiply_add="{} * {} + {}",
    float_from_bits="as_float({})",
    bits_from_float="as_int({})",
    atomic_max="atomic_max",
    shuffle="intel_sub_group_shuffle_xor({}, {})",
    half="half",
    half_value="float",
    vector_of="({})({})",
    exact={
        **{name: f"luthier_{name}{{lanes}}({{}})" for name in ("sqrt", "tanh", "erf", "sin", "cos")},
        **{name: f"luthier_{name}{{lanes}}({{}}, {{}})" for name in ("divide", "power")},
    },
    subgroups_exist="defined(cl_intel_subgroups) && defined(cl_intel_required_subgroup_size)",
    subgroup_size="__attribute__((intel_reqd_sub_group_size({})))",
)
# For a kernel that multiplies in float16. See c_products.py.
OPENCL_WITH_HALVES = replace(
    OPENCL, half_value="luthier_half", load_halves="luthier_load{}", store_halves="luthier_store{}"
)
CUDA = Dialect(
    _types("signed char", "long long"),
    kernel='extern "C" __global__ void',
    bounds="__launch_bounds__({})",
    global_space="",
    shared_space="",
    restrict="__restrict__",
    shared_array="__shared__ __align__(16) {}",
    group="blockIdx.x",
    thread="threadIdx.x",
    position="(blockIdx.x * (unsigned long long)blockDim.x + threadIdx.x)",
    barrier="__syncthreads();",
    maths_suffix="f",
    uint64_suffix="ULL",
    has_vectors=False,
    multiply_add="fmaf({}, {}, {})",
    float_from_bits="__int_as_float({})",
    bits_from_float="__float_as_int({})",
    atomic_max="atomicMax",
    shuffle="__shfl_xor_sync(0xffffffffu, {}, {})",
    half="unsigned short",
    half_value="unsigned short",
    vector_of="{}{{{}}}",
    # Division and square roots are correctly rounded, but `powf` is not.
    exact={"power": "(float)pow((double){}, (double){})"},
)
DIALECTS = {"opencl": OPENCL, "cuda": CUDA}
