"""Registers a template as a schedule space, and runs its function for each candidate."""

import re
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, TypeVar

from luthier.errors import UsageError, quoted
from luthier.frontend.wording import plain
from luthier.graph.layouts import CHANNELS_LAST, PLAIN, canonical
from luthier.graph.tasks import Task
from luthier.ir import tensors as ir
from luthier.schedules.catalogue import SPACES, USERS
from luthier.schedules.defaults import default_schedules
from luthier.schedules.gpu.automatic import runs_on_gpu
from luthier.schedules.layouts import layouts_like_result
from luthier.schedules.listing import CODE, Listing
from luthier.schedules.space import Choose, Rejected, Schedule, Space
from luthier.target import Target
from luthier.te.tensors import Tensor
from luthier.te.uses import Use
from luthier.template.arrays import Array
from luthier.template.matching import Matcher, matcher
from luthier.template.nest import Nest
from luthier.template.writer import Writer, is_ours

Write = TypeVar("Write", bound=Callable[..., None])
_LONGEST_FAULT = 1000
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))


def register(
    name: str,
    operator: str | Tensor,
    *,
    domain: str = "",
    inputs: Sequence[Tensor] = (),
    version: int = 1,
    layout: Literal["plain", "channels-last"] = "plain",
) -> Callable[[Write], Write]:
    """Decorate a function `(nest, *arrays)` that writes an operator's loops, for all that this process builds.

    `operator` is "MatMul" or "Conv"; or the name and `domain` that `te.register` was given; or a `te` formula, with
    its placeholders and constants as `inputs`. `layout` is how the first input and the output lie in memory.
    A second registration of a name replaces the first.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name)):
        raise UsageError(
            f"a template is called {name!r:.80}",
            'write @template.register("my-matmul", "MatMul"), with up to 64 letters, digits, "_", "." and "-"',
        )
    if type(version) is not int or not 0 < version < 2**31:
        raise UsageError(f"the version of {quoted(name)} is {version!r:.80}", "give a whole number above 0")
    if layout not in (PLAIN, CHANNELS_LAST):
        raise UsageError(f"the layout of {quoted(name)} is {layout!r:.80}", f'use "{PLAIN}" or "{CHANNELS_LAST}"')
    match = matcher(operator, domain, inputs)

    def decorate(function: Write) -> Write:
        if not callable(function):
            raise UsageError(f"the template {quoted(name)} is {function!r:.80}", "give a function of (nest, *arrays)")
        template = _Template(name, function, match, layout)
        SPACES[USERS + name] = Space(USERS + name, version, template.applies, template.make)
        return function

    return decorate


@dataclass(frozen=True)
class _Template:
    name: str
    function: Callable[..., None]
    match: Matcher
    layout: str

    def applies(self, task: Task) -> bool:
        return self.match(task) is not None

    def make(self, task: Task, target: Target, choose: Choose) -> Schedule:
        """Run the user's function. A mistake in it gives a candidate that fails to build, and the search goes on."""
        use = self.match(task)
        assert use
        if target.gpu and not runs_on_gpu(task):
            raise Rejected("the task has types that GPUs lack")
        try:
            listing = self._listing(task, use, target, choose)
        except Rejected:
            raise
        except Exception as error:
            listing = Listing(fault=self._explain(error)[:_LONGEST_FAULT])
        choose(CODE, [listing.digest])
        return Schedule(
            USERS + self.name,
            self._layouts(task, use),
            _default_seconds(task, target),
            listing.lower,
            may_be_default=False,
            listing=listing,
        )

    def _layouts(self, task: Task, use: Use) -> tuple[str, ...]:
        numbers = task.steps[0].inputs
        given = dict.fromkeys(numbers, PLAIN)
        first = numbers[next(place for place in use.arguments if place is not None)]
        given[first] = canonical(self.layout, task.inputs[first].shape)
        return layouts_like_result(task, canonical(self.layout, task.output.shape), given)

    def _listing(self, task: Task, use: Use, target: Target, choose: Choose) -> Listing:
        sources = [task.inputs[number] for number in task.steps[0].inputs]
        tensors = [
            ir.placeholder(f"input {use.arguments.index(place)}", source.shape, source.dtype)
            for place, source in enumerate(sources)
        ]
        anchor = task.tensors[len(task.inputs)]
        result = ir.placeholder("output", anchor.shape, anchor.dtype)
        writer = Writer(tensors, result)
        constants = [tensor for tensor, source in zip(tensors, sources, strict=True) if source.constant]
        nest = Nest(writer, target, choose, Array(writer, result, is_writable=True), use.attributes, constants)
        arrays = (None if at is None else Array(writer, tensors[at], sources[at].constant) for at in use.arguments)
        self.function(nest, *arrays)
        return writer.listing()

    def _explain(self, error: Exception) -> str:
        """Return the error's text, located at the user's innermost line, or else at the start of their function."""
        code = getattr(self.function, "__code__", None)
        places = [(code.co_filename, code.co_firstlineno)] if code else []
        for frame, line in traceback.walk_tb(error.__traceback__):
            path = frame.f_code.co_filename
            if not is_ours(frame.f_globals.get("__name__")) and (
                frame.f_code is code or not path.startswith(_LIBRARIES)
            ):
                places.append((path, line))
        where = f"{plain(places[-1][0])}, line {places[-1][1]}: " if places else ""
        if isinstance(error, UsageError):
            return where + str(error)
        return f"{where}{type(error).__name__}: {error if str(error).isprintable() else ascii(str(error))}"


@lru_cache(maxsize=1024)
def _default_seconds(task: Task, target: Target) -> float:
    """Return the default schedule's estimate as a stand-in, so that a template's times do not skew the cost model."""
    return min(default.schedule.seconds for default in default_schedules(task, target).values())
