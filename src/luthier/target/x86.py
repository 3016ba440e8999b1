"""The x86-64 levels that code is generated for, and the level that each of LLVM's CPU names reaches."""

from luthier.target.hardware import Target

PLATFORM = "x86-64-linux"
TRIPLES = {
    PLATFORM: "x86_64-unknown-linux-gnu",
    "x86-64-android": "x86_64-unknown-linux-android24",
    "x86-64-windows": "x86_64-pc-windows-gnu",
}
_TRIPLE = TRIPLES[PLATFORM]

_V2 = frozenset({"cx16", "popcnt", "sahf", "sse2", "sse3", "sse4.1", "sse4.2", "ssse3"})
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"}
_V4 = _V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}

V2 = Target("x86-64-v2", PLATFORM, _TRIPLE, _V2, vector_bytes=16, registers=16, l2_bytes=256 << 10)
V3 = Target("x86-64-v3", PLATFORM, _TRIPLE, _V3, vector_bytes=32, registers=16)
V4 = Target("x86-64-v4", PLATFORM, _TRIPLE, _V4, vector_bytes=64, registers=32, l2_bytes=1 << 20)
LEVELS = (V2, V3, V4)

_CPU_NAMES = {
    V2: """x86-64 generic nehalem corei7 westmere sandybridge corei7-avx ivybridge core-avx-i silvermont slm goldmont
        goldmont-plus tremont btver2 bdver1 bdver2 bdver3""",
    V3: """haswell core-avx2 broadwell skylake alderlake raptorlake meteorlake arrowlake arrowlake-s lunarlake
        pantherlake gracemont sierraforest grandridge clearwaterforest knl knm bdver4 znver1 znver2 znver3""",
    V4: """skylake-avx512 skx cascadelake cooperlake cannonlake icelake-client icelake-server rocketlake tigerlake
        sapphirerapids emeraldrapids graniterapids graniterapids-d diamondrapids znver4 znver5""",
}
CPUS = {name: level for level, names in _CPU_NAMES.items() for name in (level.name, *names.split())}

# The level that asking for a feature selects. Features that came before a level's vectors do not select it:
# a CPU with `avx` or `fma` need not have AVX2.
FEATURES = {
    **dict.fromkeys(_V3 | {"64bit", "adx", "aes", "cmov", "crc32", "cx8", "fxsr", "mmx", "pclmul", "sse", "sse4a"}, V2),
    **dict.fromkeys(("avx2", "avxvnni"), V3),
    **dict.fromkeys(_V4 - _V3, V4),
    **dict.fromkeys(("avx512bf16", "avx512fp16", "avx512ifma", "avx512vbmi", "avx512vbmi2", "avx512vnni"), V4),
    **dict.fromkeys(("amx-bf16", "amx-int8", "amx-tile", "evex512"), V4),
}
