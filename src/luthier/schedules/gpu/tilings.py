"""The ways to cut a product into tiles and work-groups on a GPU."""

from dataclasses import dataclass, replace
from math import prod

from luthier.graph.layouts import storage_of
from luthier.graph.tasks import Task
from luthier.ir.extents import most
from luthier.ir.index import Index
from luthier.ir.loops import TEXEL
from luthier.ir.tensors import Shape
from luthier.ir.types import FLOAT16, INT32, UINT32
from luthier.schedules.dots import FLOATS, HALVES, Dot
from luthier.schedules.gpu.grids import (
    arithmetic_cycles,
    choose_lanes,
    choose_threads,
    common_divisor,
    powers_of_two,
)
from luthier.schedules.gpu.layouts import may_halve
from luthier.schedules.space import Added, Choose, Layouts, Rejected
from luthier.schedules.splitting import ceil_divide
from luthier.target.gpus import Gpu

_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 14)
_MOST_VECTORS = 4
_MOST_NARROWED_VECTORS = 8
_MOST_PRODUCTS = 1024  # instructions in an unrolled step: drivers are slow to build more
_MOST_COPIES = 64  # loads of one thread for a stage, which it holds in registers
_STAGES = (3, 4, 8, 16, 32, 64, 128)
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 9, 12, 16, 18, 24, 32, 48, 64)
_FEWEST_TERMS = 4  # in one part of a split sum
_MOST_PARTS = 1 << 23  # partial sums in global memory
MOST_ADDING_THREADS = 64  # in a group of the launch that adds the parts
IMAGE_WIDTH = 1024  # texels


@dataclass(frozen=True)
class GpuExtents:
    """result[batch, row, column] sums left[batch, row, taps, depth] * right[batch, taps, depth, column]."""

    batches: int
    rows: int
    columns: int
    depth: int
    taps: Shape = ()
    run: int = 0  # of columns that a vector must stay within, if not all

    @property
    def results(self) -> int:
        return self.batches * self.rows * self.columns

    @property
    def terms(self) -> int:
        return prod(self.taps) * self.depth

    def in_steps(self, dot: Dot) -> "GpuExtents":
        """Return the extents with a word of bytes as one term."""
        return replace(self, depth=dot.steps(self.depth)) if dot.group > 1 else self


@dataclass(frozen=True)
class GpuTiling:
    extents: GpuExtents  # in steps of `dot`
    lanes: int
    vectors: int  # of a thread's tile
    rows: int
    across: int  # threads of a group, along the columns
    down: int
    unroll: int
    left_lanes: int  # steps of the depth that one load takes
    stage: int  # steps of the depth in local memory; 0 without staging
    rows_first: bool  # neighbouring groups share columns
    storage: str  # of the packed right side: "buffer", "image" or "halves"
    buffers: int = 1  # for stages in local memory. With two, the next is loaded during this one's products
    fetch_lanes: int = 1  # steps of the depth that one load of the left side takes, to stage them
    slices: int = 1  # of a group's threads, which split its terms
    splits: int = 1  # groups that split the terms of the same results
    sum_lanes: int = 1  # of the launch that adds their parts
    dot: Dot = FLOATS

    @property
    def threads(self) -> int:
        return self.slices * self.down * self.across

    @property
    def staged_lefts(self) -> int:
        """The elements of the left side's stage. Its padding spreads neighbouring threads over the banks."""
        if self.left_lanes > 1:
            return self.group_rows * (self.stage + self.left_lanes)
        return self.stage * (self.group_rows + 1)

    def staged_left(self, row: Index, step: Index) -> Index:
        return (
            row * (self.stage + self.left_lanes) + step if self.left_lanes > 1 else step * (self.group_rows + 1) + row
        )

    @property
    def shared_bytes(self) -> int:
        staged = self.buffers * (self.staged_lefts + self.stage * self.group_columns) if self.stage else 0
        joined = self.slices * self.group_rows * self.group_columns * (self.slices > 1)
        return self.dot.packed.bytes * staged + 4 * joined

    @property
    def copies(self) -> tuple[int, int]:
        """The loads of the left and of the right side that one thread makes for a stage."""
        lefts, rights = self.group_rows * self.stage // self.fetch_lanes, self.stage * self.vectors * self.across
        return ceil_divide(lefts, self.threads), ceil_divide(rights, self.threads)

    @property
    def group_rows(self) -> int:
        return self.rows * self.down

    @property
    def group_columns(self) -> int:
        return self.lanes * self.vectors * self.across

    @property
    def blocks(self) -> tuple[int, int]:
        return ceil_divide(self.extents.rows, self.group_rows), ceil_divide(self.extents.columns, self.group_columns)

    @property
    def packed_size(self) -> int:
        """The elements of the packed right side, including the padding of its last panel."""
        return self.extents.batches * self.blocks[1] * self.extents.terms * self.group_columns

    @property
    def image_rows(self) -> int:
        return ceil_divide(self.packed_size, IMAGE_WIDTH * TEXEL) if self.storage == "image" else 0

    def resized(self, extents: GpuExtents) -> "GpuTiling":
        """Return the same tiling of extents that may vary. If vectors must be narrower, a tile has more of them."""
        lanes = common_divisor(self.lanes, extents.run or extents.columns)
        vectors = min(self.vectors * self.lanes // lanes, _MOST_NARROWED_VECTORS)
        extents, splits = extents.in_steps(self.dot), affordable_splits(extents, self.splits)
        sum_lanes = min(self.sum_lanes, lanes)
        return replace(self, extents=extents, lanes=lanes, vectors=vectors, splits=splits, sum_lanes=sum_lanes)


def split_counts(extents: GpuExtents, pieces: int) -> list[int]:
    """Return the numbers of groups that may split sums of so many pieces."""
    most_splits = min(pieces, extents.terms // _FEWEST_TERMS, _MOST_PARTS // max(extents.results, 1))
    return [count for count in _SPLITS if count <= max(most_splits, 1)]


def affordable_splits(extents: GpuExtents, splits: int) -> int:
    """Return fewer splits where the parts would take too much memory at the largest sizes."""
    return max(1, min(splits, 4 * _MOST_PARTS // max(most(extents.results), 1)))


def narrowest_dot(task: Task, gpu: Gpu, layouts: Layouts) -> Dot:
    """Return the instruction that the operands of a task's product allow."""
    left, right = task.steps[0].inputs[:2]
    source, weights = task.inputs[left], task.inputs[right]
    if source.dtype.bytes == 1:
        return Dot(source.dtype.name, 4, INT32, packed=UINT32)
    # Bytes get their scale after the sum, which float16 could not hold.
    has_halves = weights.dtype.bytes > 1 if weights.constant else storage_of(layouts[right])
    return HALVES if gpu.multiplies_halves and storage_of(layouts[left]) and has_halves else FLOATS


def choose_tiling(
    choose: Choose,
    gpu: Gpu,
    extents: GpuExtents,
    result_is_image: bool = False,
    left_runs_deep: bool = True,
    packs_right: bool = False,
    prefix: str = "",
    may_round_right: bool = True,
    dot: Dot = FLOATS,
) -> GpuTiling:
    """Choose the tile, work-group and staging. `left_runs_deep` says that the left side's depth is contiguous."""
    extents, packs_floats = extents.in_steps(dot), packs_right and dot.packed.is_float
    family, depth = gpu.family, extents.depth
    # With room for a usual last panel. The exact size is known only once the tiles are.
    texels = extents.batches * extents.terms * (extents.columns + 512) // TEXEL
    may_be_image = packs_floats and extents.columns % TEXEL == 0 and gpu.image_extent >= IMAGE_WIDTH
    storages = ["image", "buffer"] if may_be_image and texels <= IMAGE_WIDTH * gpu.image_extent else ["buffer"]
    if packs_floats and may_round_right and may_halve(gpu, extents.batches * extents.terms * extents.columns):
        storages.insert(0, "halves")
    storage = choose(f"{prefix}weights", storages)
    if dot.packed == FLOAT16:
        offered = ("f32", "f16") if storage == "halves" or not packs_right else ("f32",)
        dot = HALVES if choose(f"{prefix}arithmetic", Added(offered)) == "f16" else FLOATS
    is_image = result_is_image or storage == "image"
    lanes = choose_lanes(choose, gpu, extents.run or extents.columns, is_image, f"{prefix}lanes")
    vectors = choose(f"{prefix}vectors", range(1, min(_MOST_VECTORS, extents.columns // lanes) + 1))
    rows = choose(f"{prefix}rows", [count for count in _ROWS if count <= extents.rows])
    across = choose_threads(choose, ceil_divide(extents.columns, lanes * vectors), f"{prefix}threads_across", 64)
    down = choose_threads(choose, ceil_divide(extents.rows, rows), f"{prefix}threads_down", 64)
    has_local = family.shared_cycles is not None
    slices = choose(
        f"{prefix}slices", Added(powers_of_two(max(1, min(32 * has_local, extents.terms // _FEWEST_TERMS))))
    )
    stages = [steps for steps in _STAGES if steps % slices == 0 and (depth % steps == 0 or 3 < steps < extents.terms)]
    stage = choose(f"{prefix}stage", [0, *stages] if has_local and across * down * slices > 1 else [0])
    buffers = choose(f"{prefix}buffers", Added((1, 2) if stage else (1,)))
    unroll = choose(f"{prefix}unroll", [count for count in (1, 2, 3, 4, 8) if (stage // slices or depth) % count == 0])
    pieces = ceil_divide(extents.terms, stage) if stage else depth // unroll // slices
    splits = choose(f"{prefix}splits", Added(split_counts(extents, pieces)))
    sum_lanes = choose(f"{prefix}sum_lanes", [lanes] if result_is_image else powers_of_two(lanes)) if splits > 1 else 1
    rows_first = choose(f"{prefix}rows_first", (True, False))
    if rows * vectors * max(lanes, family.simd) > 2 * family.registers:
        raise Rejected(f"a tile of {rows}x{vectors * lanes} sums is far above the registers of a thread")
    if rows * vectors * arithmetic_cycles(family, lanes) * unroll > _MOST_PRODUCTS:
        raise Rejected(f"an unrolled step has more than {_MOST_PRODUCTS} multiplications")
    # A processor multiplies by a value straight from memory, and gains nothing from loading four.
    is_contiguous = buffers > 1 if stage else left_runs_deep
    left_lanes = 4 if is_contiguous and unroll % 4 == 0 and family.wave > 1 else 1
    fetch_lanes = common_divisor(left_lanes, depth) if stage and left_runs_deep else 1
    tile = (lanes, vectors, rows, across, down, unroll, left_lanes, stage, rows_first, storage)
    tiling = GpuTiling(extents, *tile, buffers, fetch_lanes, slices, splits, sum_lanes, dot)
    if buffers > 1 and sum(tiling.copies) > _MOST_COPIES:
        raise Rejected(f"a thread would hold more than {_MOST_COPIES} loads for the next stage")
    if tiling.image_rows > gpu.image_extent:
        raise Rejected(f"an image of {tiling.image_rows} rows is above the device's limit of {gpu.image_extent}")
    return tiling
