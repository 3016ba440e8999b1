"""Compiles and tunes the library of a recipe."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from msgspec import structs

from luthier.api.compiling import build
from luthier.api.tuning import TuneResult, Tuning
from luthier.errors import ModelError
from luthier.frontend.refusals import UndecidedShape
from luthier.ir.extents import Dim
from luthier.options.building import BuildOptions, CompileOptions
from luthier.options.tuning import DeviceOptions, TuneOptions
from luthier.resolver.targets import targets_without_device
from luthier.session.interface import Feed
from luthier.session.recipes import Recipe
from luthier.tuning.progress import Observer

_MOST_CONSTANT = 16  # elements. A larger input is what the model works on, and would need a build for each run
_LONE_BOUND, _SHARED_BOUND = 1024, 32


@dataclass(frozen=True)
class Compiler:
    model: Path
    records: Path
    threads: int
    output: Path

    def compile(self, recipe: Recipe, feed: Feed) -> Recipe:
        """Write the library, and return its recipe, which has any bounds and constants that the model needed."""
        options = self._options(recipe, feed, (self.records,) if self.records.exists() else ())
        try:
            build(options, targets_without_device(options), CompileOptions())
        except UndecidedShape as error:
            failure = ModelError(error.message, "export the model with it as a constant")
            for decided in _decided(recipe, feed, error):
                try:
                    return self.compile(decided, feed)
                except ModelError as later:
                    failure = later
            raise failure from None
        return recipe

    def tune(self, recipe: Recipe, feed: Feed, search: TuneOptions) -> TuneResult:
        """Write the tuned library. Whole plans are confirmed on `feed`, or on seeded inputs if that is empty."""
        started, options = monotonic(), self._options(recipe, feed, (self.records,))
        inputs = {name: feed[name] for name in recipe.ranges} if feed else None
        with Tuning(options, search, DeviceOptions(input=inputs)) as tuning:
            return tuning.run(Observer(), started, command="session.tune()")

    def _options(self, recipe: Recipe, feed: Feed, records: tuple[Path, ...]) -> BuildOptions:
        # Names in files are unreliable, so each axis has a range of its own until an operator ties it to another.
        shapes = {
            name: [
                tuple(
                    Dim(low, high, tuple(usual[name][axis] for usual in recipe.usual)) if low < high else low
                    for axis, (low, high) in enumerate(axes)
                )
            ]
            for name, axes in recipe.ranges.items()
        }
        dims = {name: Dim(0, most, (usual,)) for name, (usual, most) in recipe.bounds.items()}
        consts = {name: feed[name] for name in recipe.consts}
        return BuildOptions(
            self.model, self.output, shapes=shapes, dims=dims, consts=consts, threads=self.threads, records=records
        )


def _decided(recipe: Recipe, feed: Feed, error: UndecidedShape) -> Iterator[Recipe]:
    """Yield the recipe with bounds for the sizes that data decides, and then with the inputs that decide them."""
    if unbounded := [name for name in error.unbounded if name not in recipe.bounds]:
        most = _LONE_BOUND if len(unbounded) < 3 else _SHARED_BOUND
        if len(unbounded) == 1:  # it may be several times an input's length, as frames of speech are to phonemes
            most = max((most, *(min(8 * high, 8 * most) for axes in recipe.ranges.values() for _, high in axes)))
        yield structs.replace(recipe, bounds=recipe.bounds | dict.fromkeys(unbounded, (round(most**0.6), most)))
    consts = {name: feed[name] for name in error.inputs if name in recipe.ranges}
    if consts and all(array.size <= _MOST_CONSTANT for array in consts.values()):
        yield recipe.with_consts(consts)
