"""Interprets loop functions in NumPy. It is slow, but checks every access and needs no compiler."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from luthier.errors import LuthierError
from luthier.ir import loops
from luthier.ir.evaluate import REDUCERS, Array, Evaluator
from luthier.ir.expressions import Expr
from luthier.ir.index import Var


def interpret(function: loops.Function, arrays: Mapping[loops.Buffer, Array]) -> None:
    """Run each work item in turn, writing to the arrays in place.

    An access out of bounds is an IndexError, as is an index from data that is out of range. Each item finds
    its scratch full of NaN, or of the greatest integer.
    """
    memory = {buffer: _flat(buffer, arrays.get(buffer)) for buffer in function.parameters}
    with np.errstate(all="ignore"):
        for item in range(function.items):
            for buffer in function.scratch:
                poison = np.nan if buffer.dtype.is_float else buffer.dtype.limits[1]
                memory[buffer] = np.full(buffer.size, poison, buffer.dtype.numpy)
            positions = _Positions({function.item: np.int64(item)})
            if function.done:
                positions[function.done] = np.int64(0)
            _WorkItem(memory, positions).run(function.body)


def _flat(buffer: loops.Buffer, array: Array | None) -> Array:
    if array is None or array.dtype != buffer.dtype.numpy or array.size < buffer.size or not array.flags.c_contiguous:
        raise LuthierError(f"buffer {buffer.name!r} needs a contiguous array of at least {buffer.size} {buffer.dtype}")
    return array.reshape(-1)


class _Positions(dict[Var, Any]):
    def __missing__(self, variable: Var) -> Any:
        if not variable.is_lane:
            raise LuthierError(f"variable {variable.name!r} is not in scope")
        return self.setdefault(variable, np.arange(variable.extent))


class _WorkItem:
    def __init__(self, memory: Mapping[loops.Buffer, Array], positions: _Positions) -> None:
        self._memory, self._positions = memory, positions
        self._registers: dict[loops.Register, Array] = {}

    def run(self, block: loops.Block) -> None:
        for statement in block:
            # An evaluator remembers values, and any statement may change them.
            evaluator = Evaluator(self._positions, self._leaf)
            match statement:
                case loops.Assign(register, value):
                    shape = (register.lanes,) if register.lanes > 1 else ()
                    self._registers[register] = np.broadcast_to(evaluator.value(value), shape)
                case loops.Store(buffer, offset, value):
                    at = evaluator.checked(evaluator.index(offset), buffer.size, _outside(buffer, "written"))
                    self._memory[buffer][at] = evaluator.value(value)
                case loops.For(begin=begin, end=end, mask=mask):
                    turns = -1 if mask is None else int(evaluator.value(mask))
                    self._loop(statement, range(evaluator.index(begin), evaluator.index(end)), turns)
                case loops.If(conditions, body):
                    if all(evaluator.index(condition) >= 0 for condition in conditions):
                        self.run(body)

    def _loop(self, loop: loops.For, steps: range, turns: int) -> None:
        variable = loop.variable
        # Indices were simplified on the promise of this range.
        if steps and (steps.start < 0 or steps.stop > variable.extent):
            raise IndexError(f"loop {variable.name!r} runs over {steps}, outside [0, {variable.extent})")
        for step in (step for step in steps if turns >> step & 1):
            self._positions[variable] = np.int64(step)
            self.run(loop.body)
        self._positions.pop(variable, None)

    def _leaf(self, evaluator: Evaluator, expr: Expr) -> Any:
        match expr:
            case loops.Register() if expr in self._registers:
                return self._registers[expr]
            case loops.Load(buffer=buffer):
                at = evaluator.checked(evaluator.index(expr.indices[0]), buffer.size, _outside(buffer, "read"))
                return self._memory[buffer][at] if buffer.size else 0
            case loops.Narrow():
                vector = self._whole_vector(evaluator, expr.operands[0])
                return vector[: expr.lanes] if expr.lanes > 1 else vector[0]
            case loops.Pick():
                return self._whole_vector(evaluator, expr.operands[0])[expr.number]
            case loops.Rotate():
                return self._whole_vector(evaluator, expr.operands[0])[[*map(expr.source, range(expr.lanes))]]
            case loops.Shuffle():
                sides = [self._whole_vector(evaluator, side) for side in expr.operands]
                return np.array([sides[side][slot] for side, slot in expr.picks])
            case loops.LaneBits():
                holding = np.flatnonzero(self._whole_vector(evaluator, expr.operands[0]))
                return np.uint64(sum(1 << int(number) for number in holding))
            case loops.Across():
                return REDUCERS[expr.reducer].reduce(self._whole_vector(evaluator, expr.operands[0]))
        raise LuthierError(f"a {type(expr).__name__} has no value at this point of a loop function")

    def _whole_vector(self, evaluator: Evaluator, vector: Expr) -> Array:
        """Evaluate all lanes. An enclosing guard has another width, so it excludes either all of them or none."""
        inner = Evaluator(self._positions, self._leaf, live=np.any(evaluator.live))
        return np.broadcast_to(inner.value(vector), vector.lanes)


def _outside(buffer: loops.Buffer, verb: str) -> str:
    return f"buffer {buffer.name!r} of {buffer.size} elements is {verb} out of bounds"
