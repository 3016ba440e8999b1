"""What a session's library is built for, and how that grows to take new sizes."""

import hashlib
from collections.abc import Iterator, Mapping
from math import ceil, prod
from typing import Any

from msgspec import Struct, structs
from numpy.typing import NDArray

from luthier.session.interface import Feed, Interface

Shapes = dict[str, tuple[int, ...]]  # by input

# How far a range reaches past a new size, by how many axes grow at once. Memory is reserved for their product.
_GROWTH = (8, 8, 4, 2)
_LEAST_GROWTH = 1.25  # for a model that is too large with those
_LONGEST_AXIS = 2**31 - 1
LARGEST_BOUND = 1 << 24  # of a size that data decides
_CLASS_RATIO = 4  # of the largest inputs that one size class suits to the smallest
_MOST_CLASSES = 4
_LEAST_SHARE = 0.03  # of the work, for which a class is worth its part of a tune


class Recipe(Struct, frozen=True):
    ranges: dict[str, tuple[tuple[int, int], ...]]  # of each axis of each input, both ends included
    usual: tuple[Shapes, ...]  # that the size classes are scheduled for
    consts: dict[str, str]  # the digests of the inputs whose values are compiled in
    bounds: dict[str, tuple[int, int]] = {}  # the usual and the greatest value of each size that data decides
    tunes: int = 0

    @staticmethod
    def exactly(feed: Feed, interface: Interface) -> "Recipe":
        shapes = {tensor.name: feed[tensor.name].shape for tensor in interface.inputs}
        ranges = {name: tuple(zip(shape, shape, strict=True)) for name, shape in shapes.items()}
        return Recipe(ranges, (shapes,), {name: _digest(feed[name]) for name in feed if name not in shapes})

    @property
    def is_exact(self) -> bool:
        return all(low == high for axes in self.ranges.values() for low, high in axes)

    def is_like(self, feed: Feed) -> bool:
        """Whether only the ranges could keep it from taking these inputs."""
        return (
            feed.keys() == {*self.ranges, *self.consts}
            and all(feed[name].ndim == len(axes) for name, axes in self.ranges.items())
            and all(_digest(feed[name]) == digest for name, digest in self.consts.items())
        )

    def takes(self, feed: Feed) -> bool:
        return self.is_like(feed) and all(
            low <= extent <= high
            for name, axes in self.ranges.items()
            for (low, high), extent in zip(axes, feed[name].shape, strict=True)
        )

    def covers(self, other: "Recipe") -> bool:
        """Whether it takes all that the other does. An exact one may serve a shape that a range leaves out."""
        if other.is_exact or (self.consts, self.ranges.keys()) != (other.consts, other.ranges.keys()):
            return self == other
        return all(
            len(axes) == len(other.ranges[name])
            and all(a <= c and d <= b for (a, b), (c, d) in zip(axes, other.ranges[name], strict=True))
            for name, axes in self.ranges.items()
        )

    def with_consts(self, consts: Feed) -> "Recipe":
        return structs.replace(
            self,
            ranges={name: axes for name, axes in self.ranges.items() if name not in consts},
            consts=self.consts | {name: _digest(array) for name, array in consts.items()},
        )

    def with_wider_bound(self, name: str) -> "Recipe":
        usual, most = self.bounds[name]
        return structs.replace(self, bounds=self.bounds | {name: (usual, min(most * _GROWTH[1], LARGEST_BOUND))})

    def tuned_for(self, met: Mapping[tuple[tuple[int, ...], ...], int], names: list[str]) -> "Recipe":
        """Return it with size classes where the work was. `met` counts the runs at each set of the inputs' shapes."""
        runs = [(dict(zip(names, shapes, strict=True)), count) for shapes, count in met.items()]
        runs.sort(key=lambda run: -_volume(run[0]))
        prompts = [(shapes, count * _volume(shapes)) for shapes, count in runs if _is_prompt(shapes)]
        classes: list[list[tuple[Shapes, int]]] = []
        for shapes, count in (run for run in runs if not _is_prompt(run[0])):
            if not classes or _volume(shapes) * _CLASS_RATIO < _volume(classes[-1][0][0]):
                classes.append([])
            classes[-1].append((shapes, count * _volume(shapes)))
        classes.sort(key=_work, reverse=True)
        least = _LEAST_SHARE * sum(map(_work, classes))
        usual = [_median(members) for members in classes if _work(members) >= least][: _MOST_CLASSES - bool(prompts)]
        usual += [_median(prompts)] if prompts else []
        return structs.replace(self, usual=tuple(usual) or self.usual, tunes=self.tunes + 1)


def grown(base: Recipe | None, feed: Feed, interface: Interface) -> Iterator[Recipe]:
    """Yield recipes that take these inputs and all that `base` does, the widest first."""
    start = base or Recipe.exactly(feed, interface)
    shapes = {name: feed[name].shape for name in start.ranges}
    # Sizes tend to rise together, as a cache's and its mask's do. So those that near their ends grow in the same build.
    growing = {
        (name, axis): extent
        for name, axes in start.ranges.items()
        for axis, ((low, high), extent) in enumerate(zip(axes, shapes[name], strict=True))
        if interface.by_name[name].is_open(axis) and not (base and low <= extent <= high // 2)
    }
    if not growing:
        return
    longest = max(1, *growing.values())  # a cache that starts empty is about to be as long
    ratios = (_volume(shapes) / _volume(usual) for usual in start.usual)
    is_far = all(max(ratio, 1 / ratio) >= _CLASS_RATIO for ratio in ratios)
    usual = (*start.usual, shapes) if is_far and len(start.usual) < _MOST_CLASSES else start.usual
    most_axes = max(sum(name == own for own, _ in growing) for name in shapes)
    for growth in (_GROWTH[min(most_axes, len(_GROWTH) - 1)], _LEAST_GROWTH):
        ranges = {name: list(axes) for name, axes in start.ranges.items()}
        for (name, axis), extent in growing.items():
            low, high = ranges[name][axis]
            least = int(extent / growth) if growth == _LEAST_GROWTH else 1  # small sizes cost no memory
            most = max(high, ceil((extent or longest) * growth)) if extent >= high // 2 else high
            ranges[name][axis] = min(low, extent, max(least, 1)), min(most, max(extent, _LONGEST_AXIS))
        yield structs.replace(start, ranges={name: tuple(axes) for name, axes in ranges.items()}, usual=usual)


def _digest(array: NDArray[Any]) -> str:
    return f"{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"


def _volume(shapes: Shapes) -> int:
    """Return the size of the largest input, by which the work is judged."""
    return max((1, *map(prod, shapes.values())))


def _is_prompt(shapes: Shapes) -> bool:
    """Whether it looks like a decoder's first run. Its caches are empty, so its inputs understate its work."""
    return _volume(shapes) > 1 and any(0 in shape for shape in shapes.values())


def _work(runs: list[tuple[Shapes, int]]) -> int:
    return sum(work for _, work in runs)


def _median(runs: list[tuple[Shapes, int]]) -> Shapes:
    """Return the shapes below and above which half of the work lies."""
    left = _work(runs) / 2
    return next(shapes for shapes, work in runs if (left := left - work) <= 0)
