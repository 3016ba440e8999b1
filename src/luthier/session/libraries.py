"""A session's libraries: finds the one that takes a run's inputs, among those open or cached, or builds it."""

from __future__ import annotations

import hashlib
import logging
import os
import secrets
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from luthier.errors import DeviceError, ModelError, UsageError, outside_range
from luthier.folders import work_folder
from luthier.scratch import put_in_place
from luthier.session.cache import Entry, source_digest
from luthier.session.contexts import Contexts
from luthier.session.interface import Feed
from luthier.session.models import StoredModel
from luthier.session.recipes import LARGEST_BOUND, Recipe, grown
from luthier.session.traffic import Traffic
from luthier.target import host_cpu_name, host_features

if TYPE_CHECKING:
    from luthier.api.tuning import TuneResult
    from luthier.options.tuning import TuneOptions
    from luthier.options.values import Duration
    from luthier.session.compiling import Compiler

_RECIPES = "recipes.json"
_MOST_RECIPES = 16  # of a model that needs a library for each size
_NOISE = 1.01  # of a comparison of two libraries


@dataclass(frozen=True)
class Library:
    recipe: Recipe
    contexts: Contexts
    traffic: Traffic = field(default_factory=Traffic)

    def inputs(self, feed: Feed) -> Feed:
        """Return the feed without the inputs that are compiled in."""
        return {name: feed[name] for name in self.recipe.ranges} if self.recipe.consts else feed

    def run(self, feed: Feed) -> Feed:
        return self.contexts.run(self.inputs(feed))


class Libraries:
    def __init__(self, model: StoredModel, threads: int) -> None:
        self._model, self._interface, self._threads = model, model.interface, threads
        self._machine = f"{host_cpu_name()} {sorted(host_features())} {threads} {source_digest()}"
        self._open: list[Library] = []  # the newest first. Replaced and never changed, so that runs need no lock
        self._seeds, self._token = count(), secrets.token_hex()
        self._locks: dict[int, Lock] = {}  # by process, since a fork may leave a holder behind

    @property
    def _entry(self) -> Entry:
        return self._model.entry

    @property
    def paths(self) -> list[Path]:
        return [library.contexts.path for library in self._open]

    def run(self, feed: Feed) -> Feed:
        signature = tuple([array.shape for array in feed.values()])
        refused: list[Recipe] = []
        for library in self._open:
            if signature in library.traffic.met and not library.recipe.consts:
                break
        else:
            library = self._library_for(feed, refused)
        while True:
            recipe = library.recipe
            try:
                results = library.run(feed)
                break
            except UsageError as error:
                passed = [name for name in recipe.bounds if outside_range(name) in error.message]
                refused.append(recipe)
                if passed and recipe.bounds[passed[0]][1] < LARGEST_BOUND:
                    with self._building():  # another thread or process may have widened it already
                        wider = [recipe.with_wider_bound(passed[0])]
                        library = self._existing(feed, refused) or self._first_of(wider, feed, recipe)
                elif recipe.is_exact or library.contexts.takes(library.inputs(feed)):
                    raise
                else:  # a range may leave out sizes at which the model is valid, as where two axes broadcast
                    library = self._library_for(feed, refused)
        library.traffic.note(signature, feed)
        return results

    def tune(self, time: Duration | None, trials: int | None) -> TuneResult:
        """Share the budget among the libraries that have run, by their runs. Return the busiest one's result."""
        from luthier.options.tuning import DEFAULT_SECONDS, TuneOptions

        budget = TuneOptions(DEFAULT_SECONDS if time is None and trials is None else time, trials)  # type: ignore[arg-type]
        used = sorted((x for x in self._open if x.traffic.sample), key=lambda x: -x.traffic.met.total())
        used = used or [self._without_a_run()]
        shares = [x.traffic.met.total() + 1 for x in used]
        results = []
        self._model.restore()
        for library, share in zip(used, np.divide(shares, sum(shares)).tolist(), strict=True):
            own = replace(budget, time=budget.time and budget.time * share, trials=trials and round(trials * share))
            results.append(self._tune(library, own))
            if results[-1].interrupted:
                raise KeyboardInterrupt
        return results[0]

    def _tune(self, library: Library, budget: TuneOptions) -> TuneResult:
        traffic = library.traffic
        recipe = library.recipe.tuned_for(traffic.met.copy(), list(traffic.sample))
        with work_folder(self._entry.cache) as folder:
            result = self._compiler(folder).tune(recipe, traffic.sample, budget)
            # A tune beats the defaults for its own size classes, which may be behind those for the present ones.
            may_lose = recipe.usual != library.recipe.usual and not (result.interrupted or result.refused_error)
            if may_lose and self._is_slower(Library(recipe, Contexts(result.library, self._threads, count())), library):
                logging.getLogger("luthier").warning(note := "the tuned library is slower, so the present one is kept")
                result = replace(result, notes=(*result.notes, note))
            else:
                with self._building():
                    library = self._keep(recipe, result.library, library.recipe)
        path = library.contexts.path
        return replace(result, library=path, header=path.with_suffix(".h"), files=(path, path.with_suffix(".h")))

    @staticmethod
    def _is_slower(new: Library, old: Library) -> bool:
        after, before = old.traffic.seconds([new.run, old.run])
        return after > _NOISE * before

    def _without_a_run(self) -> Library:
        inputs = self._interface.inputs
        if not all(x.has_rank and not any(map(x.is_open, range(len(x.shape)))) for x in inputs):
            raise UsageError("this session has met no sizes to tune for", "run it on some usual inputs first")
        zeros = {x.name: np.zeros(x.shape, x.dtype) for x in inputs}  # type: ignore[arg-type]
        if (library := self._library_for(zeros, [])).recipe.consts:
            raise UsageError("this model's shapes depend on its inputs' values", "run it on some usual inputs first")
        return library

    def _library_for(self, feed: Feed, refused: list[Recipe]) -> Library:
        for name, array in feed.items():
            self._interface.by_name[name].check(array.shape)
        if library := self._existing(feed, refused):
            return library
        with self._building():
            if library := self._existing(feed, refused):  # which was built while we waited
                return library
            like = [recipe for recipe in self._recipes() if recipe not in refused and recipe.is_like(feed)]
            # One that takes the inputs already was built for another processor or version, or its file has gone.
            if stored := next((recipe for recipe in like if recipe.takes(feed)), None):
                with suppress(ModelError):
                    return self._first_of([stored], feed, stored)
            base = next((recipe for recipe in like if not recipe.is_exact), like[0] if like else None)
            if not refused and (wider := list(grown(base, feed, self._interface))):
                with suppress(ModelError, DeviceError):
                    return self._first_of(wider, feed, base)
            return self._first_of([Recipe.exactly(feed, self._interface)], feed, None)

    def _existing(self, feed: Feed, refused: list[Recipe]) -> Library | None:
        with self._opening():
            for library in self._open:
                if library.recipe not in refused and library.recipe.takes(feed):
                    return library
            for recipe in self._recipes():
                if recipe not in refused and recipe.takes(feed):
                    with suppress(UsageError, OSError):  # a file that is missing or damaged is built again
                        os.utime(self._path(recipe))
                        return self._add(recipe, Contexts(self._path(recipe), self._threads, self._seeds), None)
        return None

    def _opening(self) -> Lock:
        """Threads take turns to open libraries. Otherwise each would pack its own copy of the weights."""
        return self._locks.setdefault(os.getpid(), Lock())

    def _building(self) -> AbstractContextManager[None]:
        self._model.restore()
        return self._entry.building()

    def _first_of(self, recipes: list[Recipe], feed: Feed, replaced: Recipe | None) -> Library:
        """Build and open the first recipe that can be. The caller has the turn to build."""
        logging.getLogger("luthier").info("compiling %s", self._interface.file_name)
        with work_folder(self._entry.cache) as folder:
            compiler = self._compiler(folder)
            for recipe in recipes[:-1]:
                with suppress(ModelError, DeviceError):  # such as a tensor that would be too large
                    return self._keep(compiler.compile(recipe, feed), compiler.output, replaced)
            return self._keep(compiler.compile(recipes[-1], feed), compiler.output, replaced)

    def _keep(self, recipe: Recipe, draft: Path, replaced: Recipe | None) -> Library:
        """Open a new library, and move it into the cache, where it may be removed at any time."""
        contexts = Contexts(draft, self._threads, self._seeds)
        contexts.path = self._path(recipe)
        recipes = [recipe, *(x for x in self._recipes() if x not in (recipe, replaced))][:_MOST_RECIPES]
        with self._opening():  # so that no other thread opens it too
            put_in_place({draft.with_suffix(".h"): contexts.path.with_suffix(".h"), draft: contexts.path})
            self._entry.write(_RECIPES, recipes)
            library = self._add(recipe, contexts, replaced)
        for file in (*self._entry.folder.glob("*.so"), *self._entry.folder.glob("*.h")):
            if not file.name.startswith(tuple(map(_digest, recipes))):
                file.unlink(missing_ok=True)
        self._entry.trim_cache(spared=contexts.path)
        return library

    def _add(self, recipe: Recipe, contexts: Contexts, replaced: Recipe | None) -> Library:
        """Put a library first. It takes over from those that it makes needless, whose memory is then freed."""
        library, kept = Library(recipe, contexts), []
        for other in self._open:
            if other.recipe == replaced or recipe.covers(other.recipe):
                library.traffic.include(other.traffic)
            else:
                kept.append(other)
        self._open = [library, *kept][:_MOST_RECIPES]
        return library

    def _recipes(self) -> list[Recipe]:
        return self._entry.read(_RECIPES, list[Recipe]) or []

    def _path(self, recipe: Recipe) -> Path:
        # Nothing tells whether a user's function still means the same, so such a library serves only this session.
        owner = self._token if self._interface.has_registered_operators else self._machine
        return self._entry.folder / f"{_digest(recipe)}-{_digest(owner)}.so"

    def _compiler(self, folder: Path) -> Compiler:
        from luthier.session.compiling import Compiler

        return Compiler(self._model.path, self._entry.records, self._threads, folder / "model.so")


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:16]
