"""Shares the arrays of constants among the graphs of a model's shapes."""

import hashlib
from collections.abc import Callable
from weakref import WeakValueDictionary

import numpy as np

from luthier.ir.evaluate import Array


class ArrayPool:
    """Finds an array by the recipe that made it. It holds them weakly, so one that no graph uses is freed."""

    def __init__(self) -> None:
        self._arrays: WeakValueDictionary[bytes, Array] = WeakValueDictionary()
        self._keys: dict[int, bytes] = {}  # by an array's id, which a later array may reuse

    def get(self, recipe: object, make: Callable[[], Array]) -> Array:
        """Return the array of this recipe, made only if none is alive. The recipe's repr must decide the array."""
        key = hashlib.sha256(repr(recipe).encode()).digest()
        if (array := self._arrays.get(key)) is None:
            self._arrays[key] = array = np.asarray(make(), order="C")
            if not self._has_key(array):
                self._keys[id(array)] = key
        return array

    def key(self, array: Array) -> bytes:
        """Return what stands for an array in a recipe: a hash of its own recipe, or else of its contents."""
        if self._has_key(array):
            return self._keys[id(array)]
        digest = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
        digest.update(array.ravel().view(np.uint8).data)
        return digest.digest()

    def _has_key(self, array: Array) -> bool:
        return self._arrays.get(self._keys.get(id(array), b"")) is array
