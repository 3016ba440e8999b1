"""How a tensor lies in memory. A layout is an order of axes; a view adds strides, an offset and a halo."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import permutations
from math import prod

from luthier.ir.extents import extent_of, varies
from luthier.ir.index import Index, IndexLike, weighted_sum
from luthier.ir.tensors import Shape
from luthier.ir.types import FLOAT16, UINT16, DType

# A layout is its name, as records store it:
#   "plain"          the model's own order
#   "channels-last"  axis 1 innermost
#   "blocked16"      axis 1 split in blocks of 16, which it must fill, with the position in a block innermost
#   "blocked4-image" the same with blocks of 4, which a GPU holds as the texels of an image
#   "order-0.2.1.3"  any other order, outermost axis first
# After any of them, ":bf16" or ":f16" says that float32 elements are stored rounded to 16 bits,
# and ":u16" that uint8 elements are stored widened.
Layout = str
PLAIN = "plain"
CHANNELS_LAST = "channels-last"
IMAGE = "blocked4-image"
# A smaller tensor saves nothing in 16 bits, and may well hold masks or statistics, which need all 32.
FEWEST_HALVED = 4096

# For each axis, how many zeros lie before and after it. Empty if there are none.
Halo = tuple[tuple[int, int], ...]


def blocked(width: int) -> Layout:
    return f"blocked{width}"


def stored_as(layout: Layout, storage: str) -> Layout:
    """Return the layout with elements stored as "f16", "bf16" or "u16", or in their own type if `storage` is empty."""
    return arrangement_of(layout) + f":{storage}" * bool(storage)


def storage_of(layout: Layout) -> str:
    return layout.partition(":")[2]


def arrangement_of(layout: Layout) -> Layout:
    return layout.partition(":")[0]


def with_storage(layouts: Sequence[Layout], storage: str) -> list[Layout]:
    """Return the layouts and, if `storage` names a 16-bit form, each that is not blocked in that form too."""
    return [*layouts, *(stored_as(layout, storage) for layout in layouts if storage and not block_width(layout))]


def block_width(layout: Layout) -> int:
    """Return the number of channels in a block, or 0 if the layout is not blocked."""
    return (
        int(arrangement_of(layout).removeprefix("blocked").removesuffix("-image"))
        if layout.startswith("blocked")
        else 0
    )


def fits(layout: Layout, shape: Shape) -> bool:
    """Whether the layout allows for the shape's extents that vary. Blocks need fixed channels, and images all."""
    return not (block_width(layout) and varies(*shape if layout == IMAGE else shape[1:2]))


def axis_order(layout: Layout, rank: int) -> Shape:
    layout = arrangement_of(layout)
    if layout.startswith("order-"):
        return tuple(int(axis) for axis in layout.removeprefix("order-").split("."))
    if layout == CHANNELS_LAST and rank > 2:
        return (0, *range(2, rank), 1)
    return tuple(range(rank))


def ordered(order: Sequence[int], shape: Shape) -> Layout:
    """Return the simplest layout with this order of axes. Axes of extent 1 do not count."""
    moving = [axis for axis in order if shape[axis] != 1]
    for layout in (PLAIN, CHANNELS_LAST):
        if moving == [axis for axis in axis_order(layout, len(shape)) if shape[axis] != 1]:
            return layout
    return "order-" + ".".join(map(str, [axis for axis in range(len(shape)) if shape[axis] == 1] + moving))


@lru_cache(maxsize=4096)
def canonical(layout: Layout, shape: Shape) -> Layout:
    """Return the one name of all layouts that are equivalent for this shape. An unusable block gives channels-last."""
    if storage := storage_of(layout):
        return stored_as(canonical(arrangement_of(layout), shape), storage)
    if width := block_width(layout):
        if (
            len(shape) > 2
            and fits(layout, shape)
            and shape[1] > width
            and shape[1] % width == 0
            and prod(shape[2:]) != 1
        ):
            return layout
        layout = CHANNELS_LAST
    return ordered(axis_order(layout, len(shape)), shape)


def common_layouts(shape: Shape) -> list[Layout]:
    """Return the layouts that kernels offer. A block of 16 floats is a cache line, and whole vectors on any target."""
    return list(dict.fromkeys(canonical(layout, shape) for layout in (CHANNELS_LAST, blocked(16), PLAIN)))


@lru_cache(maxsize=1024)
def head_layouts(shape: Shape) -> list[Layout]:
    """Heads that a reshape and a transpose cut out of wider rows can stay where they are."""
    rank = len(shape)
    interleaved = ordered((*range(rank - 3), rank - 2, rank - 3, rank - 1), shape) if rank > 2 else PLAIN
    return list(dict.fromkeys((interleaved, PLAIN)))


def all_layouts(shape: Shape) -> list[Layout]:
    """Return the layouts that a conversion offers: the common ones, and all orders of up to six axes longer than 1."""
    fixed = [axis for axis, extent in enumerate(shape) if extent == 1]
    moving = [axis for axis, extent in enumerate(shape) if extent != 1]
    orders = permutations(moving) if len(moving) <= 6 else ()
    return list(dict.fromkeys([*common_layouts(shape), *(ordered((*fixed, *order), shape) for order in orders)]))


@dataclass(frozen=True)
class View:
    """Maps the indices of a tensor to offsets in a buffer."""

    shape: Shape
    layout: Layout
    strides: Shape  # in elements; that of a blocked axis steps from block to block
    offset: int = 0
    halo: Halo = ()

    @staticmethod
    def dense(shape: Shape, layout: Layout = PLAIN, halo: Halo = ()) -> "View":
        """Return the view of a tensor that has a buffer to itself, with nothing around it but its halo."""
        margins = halo or ((0, 0),) * len(shape)
        width = block_width(layout)
        strides, step = [0] * len(shape), width or 1
        for axis in reversed(axis_order(layout, len(shape))):
            strides[axis] = step
            step *= shape[axis] // width if width and axis == 1 else shape[axis] + sum(margins[axis])
        offset = sum(stride * before for stride, (before, _) in zip(strides, margins, strict=True))
        return View(shape, layout, tuple(strides), offset, halo)

    def address(self, indices: Sequence[IndexLike]) -> Index:
        if width := block_width(self.layout):
            channel = Index.of(indices[1])
            parts = [indices[0], channel // width, *indices[2:], channel % width]
            return weighted_sum(parts, (*self.strides, 1), self.offset)
        return weighted_sum(indices, self.strides, self.offset)

    def element(self, dtype: DType) -> DType:
        """Return the type in memory of a tensor of this type. A bfloat16 is stored as a uint16."""
        return {"bf16": UINT16, "f16": FLOAT16, "u16": UINT16}.get(storage_of(self.layout), dtype)

    def margin(self, axis: int) -> tuple[int, int]:
        return self.halo[axis] if self.halo else (0, 0)

    @property
    def span(self) -> int:
        """How many elements a buffer needs to hold this view."""
        if 0 in self.shape:
            return 0
        last = [extent - 1 + self.margin(axis)[1] for axis, extent in enumerate(self.shape)]
        return extent_of(self.address(last)) + 1

    @property
    def is_dense(self) -> bool:
        """Whether the elements lie in one run, in the layout's order."""
        packed = View.dense(self.shape, self.layout).strides
        return all(a == b for a, b, extent in zip(self.strides, packed, self.shape, strict=True) if extent != 1)

    def part(self, starts: Shape, shape: Shape, steps: Shape | None = None) -> "View":
        """Return the view of a slice. On a blocked axis it must consist of whole, consecutive blocks."""
        strides = tuple(stride * step for stride, step in zip(self.strides, steps or (1,) * len(shape), strict=True))
        return replace(self, shape=shape, strides=strides, offset=extent_of(self.address(starts)), halo=())
