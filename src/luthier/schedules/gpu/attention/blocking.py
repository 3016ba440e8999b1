"""The ways to cut attention into work-groups and register tiles on a GPU."""

from dataclasses import dataclass

from luthier.ir.extents import most
from luthier.schedules.gpu.grids import common_divisor
from luthier.schedules.splitting import ceil_divide
from luthier.target.gpus import Gpu


@dataclass(frozen=True)
class Blocking:
    """A work-group is `down` teams of `across` threads. A team owns some rows, and its members share out the keys."""

    gpu: Gpu
    depth: int
    width: int
    across: int = 1
    down: int = 1
    rows: int = 1  # of a team
    keys: int = 1  # that a thread scores in each block
    stages: bool = False  # keys and values go through local memory
    unroll: int = 1

    @property
    def threads(self) -> int:
        return self.across * self.down

    @property
    def group_rows(self) -> int:
        return self.rows * self.down

    @property
    def block(self) -> int:
        """The keys that a work-group takes at a time."""
        return self.keys * self.across

    @property
    def depth_lanes(self) -> int:
        return common_divisor(self.gpu.family.load_lanes, self.depth)

    @property
    def width_lanes(self) -> int:
        return common_divisor(self.gpu.family.load_lanes, self.width)

    @property
    def mixers(self) -> int:
        """The members of a team that share out a value's columns."""
        return min(self.across, 1 << (most(self.width) // self.width_lanes - 1).bit_length())

    @property
    def slices(self) -> int:
        """If a team has more members than that, each slice of it mixes other keys."""
        return self.across // self.mixers

    @property
    def vectors(self) -> int:
        """Of columns, for each thread."""
        return ceil_divide(most(self.width) // self.width_lanes, self.mixers)

    @property
    def run(self) -> int:
        """The neighbouring keys whose weights a thread loads at once."""
        return min(4, self.block // self.slices)

    @property
    def shuffling(self) -> int:
        """The members of a team that pass values without memory."""
        subgroup = self.gpu.family.subgroup if self.gpu.api == "cuda" else 0
        return min(self.across, subgroup) if subgroup and self.threads % subgroup == 0 else 1

    # Strides in local memory are an odd number of vectors, which spreads a column over the banks.
    @property
    def depth_stride(self) -> int:
        return (most(self.depth) // self.depth_lanes | 1) * self.depth_lanes

    @property
    def weight_stride(self) -> int:
        return (self.block // self.run | 1) * self.run

    @property
    def shared(self) -> dict[str, int]:
        """The floats of each buffer in local memory. The tile holds keys, then values, and at last the slices' sums."""
        staged = self.block * max(self.depth_stride, most(self.width)) * self.stages
        return {
            "queries": self.group_rows * self.depth_stride,
            "tile": max(staged, self.threads * self.rows * self.width_lanes * (self.slices > 1)),
            "weights": (self.group_rows + self.down) * self.weight_stride,
            "posts": self.group_rows * self.across // self.shuffling,
            "spans": 2 * self.down,
        }

    @property
    def shared_bytes(self) -> int:
        return sum(16 * ceil_divide(size, 4) for size in self.shared.values())

    @property
    def fits(self) -> bool:
        return self.threads <= self.gpu.most_threads and self.shared_bytes <= self.gpu.shared_bytes
