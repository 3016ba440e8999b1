"""Where the search for a default tiling starts. Tiles, groups and splits must change together to fill a device."""

from collections.abc import Iterator
from itertools import product

from luthier.schedules.gpu.tilings import GpuExtents
from luthier.schedules.space import Answer
from luthier.schedules.splitting import ceil_divide
from luthier.target.gpus import Gpu

_FEWEST_PRODUCTS = 1 << 22  # below this, the launch takes longer than any tiling can save
_LANES = 4
# Rows and vectors.
_STAGED_TILES = ((4, 1), (5, 1), (6, 1), (7, 1), (8, 1), (4, 2), (5, 2), (7, 2), (8, 2))
_PLAIN_TILES = ((4, 1), (5, 1), (3, 2), (4, 2))
# Threads down and across, and slices.
_STAGED_GROUPS = (
    (16, 32, 1),
    (16, 16, 1),
    (8, 32, 1),
    (8, 16, 1),
    (16, 8, 2),
    (8, 16, 2),
    (8, 8, 2),
    (8, 8, 4),
    (8, 4, 4),
    (4, 8, 4),
)
_PLAIN_GROUPS = ((16, 8, 1), (8, 8, 1), (4, 16, 1))


def tiling_starts(gpu: Gpu, extents: GpuExtents, prefix: str = "") -> Iterator[dict[str, Answer]]:
    """Yield the usual tilings, each unsplit, and split to give every compute unit one, two or three groups."""
    if extents.results * extents.terms < _FEWEST_PRODUCTS or gpu.family.wave == 1:
        return
    is_staged = gpu.api == "cuda"  # a default on OpenCL cannot count on groups that are large enough
    shapes = product(_STAGED_TILES, _STAGED_GROUPS) if is_staged else product(_PLAIN_TILES, _PLAIN_GROUPS)
    for (rows, vectors), (down, across, slices) in shapes:
        sides = rows * down, _LANES * vectors * across
        groups = extents.batches * ceil_divide(extents.rows, sides[0]) * ceil_divide(extents.columns, sides[1])
        stage = is_staged * (64 if sum(sides) <= 64 else 32 if sum(sides) * (1 + slices) <= 288 else 16)
        for splits in sorted({1, *(max(1, each * gpu.unit_count // groups) for each in (1, 2, 3))}):
            tile = {"lanes": _LANES, "vectors": vectors, "rows": rows, "unroll": 4, "stage": stage, "buffers": 2}
            group = {"threads_down": down, "threads_across": across, "slices": slices, "splits": splits}
            yield {prefix + name: answer for name, answer in (tile | group | {"sum_lanes": _LANES}).items()}
