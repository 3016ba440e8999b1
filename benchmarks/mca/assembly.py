"""AArch64 assembly as basic blocks, the loops that they form, and the multiply-adds in them."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

_BRANCH = re.compile(r"(b|b\.\w+|[ct]bn?z|br|ret)\b")
_MULTIPLY_ADD = re.compile(r"(fml[as]|fn?m(?:add|sub)|[su]ml[as]l2?|mla|[su]dot|smmla|bfmmla|bfdot)\s+(\S+),")
_STACK = re.compile(r"(?:ld|st)\w+\s.*\[sp\b|add\s+x\d+, sp\b")
_TERMS = {"sdot": 4, "udot": 4, "smmla": 8, "bfmmla": 4, "bfdot": 2}  # that each lane of the result gains


def multiply_adds(instruction: str) -> tuple[str, int] | None:
    """Return the type that an instruction multiplies, and how many products it adds."""
    if not (found := _MULTIPLY_ADD.match(instruction)):
        return None
    name, result = found.groups()
    arrangement = result.partition(".")[2] or f"1{result[0]}"
    kind = "bf16" if name[0] == "b" else "int8" if name[0] != "f" else "f16" if arrangement[-1] == "h" else "f32"
    return kind, int(arrangement[:-1]) * _TERMS.get(name, 1)


def uses_stack(instruction: str) -> bool:
    """Kernels keep their buffers in scratch, so whatever is on the stack was spilled."""
    return bool(_STACK.match(instruction))


@dataclass(eq=False)
class Block:
    function: str
    line: int  # of its first instruction
    labels: list[str]
    instructions: list[str] = field(default_factory=list)

    @property
    def products(self) -> Counter[str]:
        found = Counter[str]()
        for kind, count in filter(None, map(multiply_adds, self.instructions)):
            found[kind] += count
        return found


def blocks_of(assembly: str) -> list[Block]:
    blocks: list[Block] = []
    function, labels, is_open = "", list[str](), False
    for number, line in enumerate(map(str.strip, assembly.splitlines())):
        if line.endswith(":"):
            function, labels, is_open = function if line[0] == "." else line[:-1], [*labels, line[:-1]], False
        elif line and line[0] not in "./":
            if not is_open:
                blocks.append(Block(function, number, labels))
            blocks[-1].instructions.append(line)
            labels, is_open = [], not _BRANCH.match(line)
    return blocks


def _successors(blocks: Sequence[Block]) -> dict[Block, list[Block]]:
    labelled, found = {label: block for block in blocks for label in block.labels}, {}
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        words = block.instructions[-1].split()
        name, last = words[0], words[-1]
        found[block] = [following] if following and name not in ("b", "br", "ret") else []
        if _BRANCH.match(name) and last.startswith(".") and last in labelled:
            found[block].append(labelled[last])
    return found


def _back_edges(entry: Block, successors: Mapping[Block, Sequence[Block]]) -> Iterator[tuple[Block, Block]]:
    path, seen = {entry: iter(successors[entry])}, {entry}
    while path:
        block = next(reversed(path))
        if (following := next(path[block], None)) is None:
            del path[block]
        elif following in path:
            yield block, following
        elif following not in seen:
            seen.add(following)
            path[following] = iter(successors[following])


def loops_of(blocks: Sequence[Block]) -> list[list[Block]]:
    """Group the blocks by the innermost loop around them. Those of a function that are in no loop are a group too."""
    successors, predecessors = _successors(blocks), {block: list[Block]() for block in blocks}
    for block in blocks:
        for following in successors[block]:
            predecessors[following].append(block)
    bodies: dict[Block, set[Block]] = {}
    for entry in (block for block in blocks if block.function in block.labels):
        for latch, head in _back_edges(entry, successors):
            body, waiting = bodies.setdefault(head, {head}), [latch]
            while waiting:
                if (block := waiting.pop()) not in body:
                    body.add(block)
                    waiting += predecessors[block]
    innermost = {block: head for head in sorted(bodies, key=lambda head: -len(bodies[head])) for block in bodies[head]}
    groups: dict[Block | str, list[Block]] = {}
    for block in blocks:
        groups.setdefault(innermost.get(block, block.function), []).append(block)
    return list(groups.values())
