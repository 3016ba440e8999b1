"""A kernel's loops, each with its multiply-adds, its spills and its modelled cycles in one run."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.mca.assembly import Block, loops_of, uses_stack
from benchmarks.mca.cores import Code, cycles_of, peak

_NEGLIGIBLE = 3e-4  # of a kernel's instructions. Such a path is charged a cycle for each, and is not simulated


@dataclass(frozen=True)
class Loop:
    """The blocks of a loop that are in no loop inside it. It is hot if it has products."""

    label: str
    products: Mapping[str, float]  # by type
    cycles: float
    busy: float  # the cycles that its products take at the core's peak
    spills: int  # accesses of the stack
    instructions: int
    listing: tuple[tuple[int, Code], ...]  # each block, after the times that it runs

    @property
    def work(self) -> float:
        return sum(self.products.values())


def _paths(blocks: Sequence[Block], counts: Mapping[Block, int]) -> Iterator[tuple[Code, int]]:
    """Yield straight sequences and how often each runs. Together they run every block as often as it does."""
    levels = sorted({counts[block] for block in blocks})
    for below, level in zip([0, *levels], levels, strict=False):
        yield tuple(line for block in blocks if counts[block] >= level for line in block.instructions), level - below


def _useful_shares(counts: Mapping[Block, int], needed: int) -> dict[str, float]:
    """Return the share of each type's multiply-adds that is work. Those beyond the task's own are padding."""
    done = Counter[str]()
    for block, count in counts.items():
        done.update({kind: products * count for kind, products in block.products.items()})
    if done["int8"]:  # those in floats only scale the sums
        return {"int8": min(1, needed / done["int8"])}
    return {kind: min(1, needed / products) for kind, products in done.items() if products}


def modelled_loops(counts: Mapping[Block, int], needed: int, core: str) -> list[Loop]:
    """Return the loops that run. `needed` is the multiply-adds of the task's plain definition."""
    groups = [ran for blocks in loops_of([*counts]) if (ran := [block for block in blocks if counts[block]])]
    paths, shares = [[*_paths(blocks, counts)] for blocks in groups], _useful_shares(counts, needed)
    least = _NEGLIGIBLE * sum(count * len(block.instructions) for block, count in counts.items())
    cycles = cycles_of((code for own in paths for code, count in own if len(code) * count >= least), core)
    loops = []
    for blocks, own in zip(groups, paths, strict=True):
        totals = {kind: sum(block.products[kind] * counts[block] for block in blocks) for kind in shares}
        products = {kind: total * shares[kind] for kind, total in totals.items() if total}
        loop = Loop(
            next((block.labels[-1] for block in blocks if block.labels), blocks[0].function),
            products,
            sum(count * cycles.get(code, len(code)) for code, count in own),
            sum(total / peak(core, kind) for kind, total in products.items()),
            sum(count * sum(map(uses_stack, code)) for code, count in own),
            sum(count * len(code) for code, count in own),
            tuple((counts[block], tuple(block.instructions)) for block in blocks),
        )
        loops.append(loop)
    return loops
