"""What compiling and linking need to know about each platform."""

from collections.abc import Mapping
from dataclasses import dataclass

from luthier.errors import UsageError


@dataclass(frozen=True)
class Platform:
    zig_target: str
    triple: str
    imports: Mapping[str, Mapping[str, tuple[str, ...]]]  # functions by system library and symbol version


# What the runtime calls (see system.h), and what a compiler may turn plain loops and comparisons into.
_LIBC = """bcmp calloc close free getenv getpid madvise memchr memcmp memmove memset mmap munmap nanosleep open
    read sched_yield snprintf strchr strcmp strlen strrchr strstr syscall vsnprintf"""
# What LLVM may lower a scalar operation to.
_LIBM = """acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh erf erfc exp exp10 exp2 expm1 floor fma fmax fmin
    fmod ldexp log log10 log1p log2 nearbyint pow remainder rint round sin sincos sinh sqrt tan tanh trunc"""

_PLATFORMS = {
    "x86-64-linux": Platform(
        zig_target="x86_64-linux-gnu.2.17",
        triple="x86_64-unknown-linux-gnu",
        imports={
            "libc.so.6": {
                "GLIBC_2.2.5": tuple(_LIBC.split()),
                "GLIBC_2.3.4": ("sched_getaffinity",),
                "GLIBC_2.14": ("memcpy",),
                "GLIBC_2.17": ("clock_gettime",),
            },
            "libm.so.6": {"GLIBC_2.2.5": tuple(name + suffix for name in _LIBM.split() for suffix in ("", "f"))},
            "libpthread.so.0": {"GLIBC_2.2.5": ("pthread_create", "pthread_join")},
        },
    ),
}


def find_platform(name: str) -> Platform:
    if name not in _PLATFORMS:
        raise UsageError(f"the platform {name!r} is not supported", f"build for {', '.join(_PLATFORMS)}")
    return _PLATFORMS[name]
