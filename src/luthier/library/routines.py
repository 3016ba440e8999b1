"""Nested steps to the flat routines, with jumps, that the runtime interprets (see program.h)."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from luthier.library.program import (
    GPU_SPACES,
    Address,
    Amount,
    Branch,
    Call,
    Check,
    Copy,
    Dispatch,
    Loop,
    Program,
    Stack,
    Step,
)

_COUNTER_BYTES = 8

Operation = Literal[
    "CALL",
    "COPY",
    "STACK",
    "RELEASE",
    "JUMP",
    "JUMP_UNLESS",
    "JUMP_IF_REACHED",
    "INCREMENT",
    "CLEAR",
    "CHECK",
    "DISPATCH",
    "GPU_COPY",
    "GPU_STACK",
]


@dataclass(frozen=True)
class Instruction:
    operation: Operation
    addresses: tuple[Address, ...] = ()
    amount: Amount = 0  # items, groups, bytes, a condition, or the instruction to jump to
    call: Call | None = None
    dispatch: Dispatch | None = None
    message: str = ""  # of a check


def flatten(steps: Sequence[Step], start: int = 0) -> list[Instruction]:
    """Return the instructions for `steps`, of which the first will be number `start`."""
    routine: list[Instruction] = []
    for step in steps:
        here = start + len(routine)
        match step:
            case Call():
                routine.append(Instruction("CALL", step.arguments, step.items, step))
            case Dispatch():
                routine.append(Instruction("DISPATCH", step.arguments, step.groups, dispatch=step))
            case Copy():
                routine.append(_copy(step.source, step.destination, step.size))
            case Stack():
                operation: Operation = "GPU_STACK" if _reaches_gpu(step.source, step.destination) else "STACK"
                routine.append(Instruction(operation, (step.source, step.destination, step.counter), step.size))
            case Check():
                routine.append(Instruction("CHECK", amount=step.condition, message=step.message))
            case Branch():
                routine += _branch(step, here)
            case Loop():
                routine += _loop(step, here)
    return routine


def _reaches_gpu(*addresses: Address) -> bool:
    return any(address.space in GPU_SPACES for address in addresses)


def _copy(source: Address, destination: Address, size: Amount) -> Instruction:
    return Instruction("GPU_COPY" if _reaches_gpu(source, destination) else "COPY", (source, destination), size)


def _branch(branch: Branch, start: int) -> list[Instruction]:
    then = flatten(branch.then, start + 1)
    middle = start + len(then) + 2
    otherwise = flatten(branch.otherwise, middle)
    test = Instruction("JUMP_UNLESS", (branch.condition,), middle)
    return [test, *then, Instruction("JUMP", amount=middle + len(otherwise)), *otherwise]


def _loop(loop: Loop, start: int) -> list[Instruction]:
    tests = []
    if loop.limit is not None:
        tests.append(Instruction("JUMP_IF_REACHED", (loop.counter, loop.limit)))
    if loop.condition is not None:
        tests.append(Instruction("JUMP_UNLESS", (loop.condition,)))
    body = flatten(loop.body, start + 1 + len(tests))
    body += [Instruction("INCREMENT", (loop.counter,)), Instruction("JUMP", amount=start + 1)]
    end = start + 1 + len(tests) + len(body)
    reset = Instruction("CLEAR", (loop.counter,), _COUNTER_BYTES)
    return [reset, *(replace(test, amount=end) for test in tests), *body]


def used(space: str, instructions: Iterable[Instruction]) -> list[int]:
    """Return the numbers of the weights or packings that are addressed, in order of first use."""
    addresses = (address for instruction in instructions for address in instruction.addresses)
    return list(dict.fromkeys(address.index for address in addresses if address.space == space))


def preparation(program: Program, packings: Iterable[int], copies: Mapping[int, int]) -> list[Instruction]:
    """Return the routine that makes the packings.

    `copies` gives the further packing that each of some weights is copied into as it is.
    """
    jobs = [flatten(program.packings[index].calls) for index in packings]
    for weight, index in copies.items():
        jobs.append([_copy(Address("weight", weight), Address("packed", index), program.weights[weight].nbytes)])
    # A job holds its weights twice until it ends. So the largest go first, while little else is in memory.
    jobs.sort(key=lambda job: -sum(program.weights[weight].nbytes for weight in used("weight", job)))
    return _releasing(program, jobs)


def uploading(program: Program, instructions: Sequence[Instruction]) -> list[Instruction]:
    """Return the routine that gives the GPU what `instructions` read there. Each packing is made in host memory."""
    jobs = []
    for index in used("gpu_packed", instructions):
        packing, made = program.packings[index], Address("packed", index)
        steps: list[Step] = [*packing.calls, Copy(made, Address("gpu_packed", index), packing.size)]
        jobs.append([Instruction("CLEAR", (made,), packing.size), *flatten(steps)])
    for index in used("gpu_weight", instructions):
        jobs.append([_copy(Address("weight", index), Address("gpu_weight", index), program.weights[index].nbytes)])
    return _releasing(program, jobs)


def _releasing(program: Program, jobs: Iterable[Sequence[Instruction]]) -> list[Instruction]:
    """Return the jobs, each followed by the release of its weights, so that those are never in memory twice."""
    routine: list[Instruction] = []
    for job in jobs:
        routine += job
        for weight in used("weight", job):
            routine.append(Instruction("RELEASE", (Address("weight", weight),), program.weights[weight].nbytes))
    return routine


def reading_copies(routine: Iterable[Instruction], copies: Mapping[int, int]) -> list[Instruction]:
    """Return the routine with those packings in place of the weights."""

    def moved(address: Address) -> Address:
        is_copied = address.space == "weight" and address.index in copies
        return Address("packed", copies[address.index], address.offset) if is_copied else address

    return [replace(step, addresses=tuple(map(moved, step.addresses))) for step in routine]
