"""A schedule space asks named questions, and a candidate is a space's name with the answers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from luthier.graph.layouts import Halo, Layout
from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.schedules.kernel import Kernel
from luthier.target.hardware import Target

Answer = int | str | bool
AnswerType = TypeVar("AnswerType", bound=Answer)
Layouts = tuple[Layout, ...]  # of each input (plain for a constant), then of the result
Halos = Mapping[int, Halo]  # by the numbers of inputs
# Takes the schedule's task, or the same for a range of sizes. Raises Undecided for an extent that must not vary.
Lower = Callable[[Task, tuple[Operand, ...]], Kernel]


class Rejected(Exception):
    """Raised when the answers make no legal schedule. The message names the limit."""


class Choose(Protocol):
    """Picks one of the options. Later questions may depend on earlier answers. Numbers come in rising order."""

    def __call__(self, name: str, options: Sequence[AnswerType]) -> AnswerType: ...


class Shortlist(list[AnswerType]):
    """The options that an estimate finds worth trying. The others stay legal, so that records outlive the estimate."""

    def __init__(self, worthy: Iterable[AnswerType], legal: Iterable[AnswerType]) -> None:
        super().__init__(worthy)
        self.legal: tuple[AnswerType, ...] = tuple(legal)


class Added(list[AnswerType]):
    """The options of a knob that older records lack. Such a record means the first."""


class UserLoops(Protocol):
    """The loops that a user's template wrote, in a form that another process can lower."""

    def lower(self, task: Task, operands: tuple[Operand, ...]) -> Kernel: ...


@dataclass(frozen=True)
class Schedule:
    """One way to run a task, with its layouts and estimate. It is cheap to make, since only `lower` builds loops."""

    algorithm: str
    layouts: Layouts
    seconds: float  # the analytic estimate
    lower: Lower  # right on any views and sizes; fast on those that it asked for
    features: Mapping[str, float] = field(default_factory=dict)  # a name means the same in every space
    halos: Halos = field(default_factory=dict)  # that it would like on its inputs
    may_be_default: bool = True  # False if only a trial can show that it works well, or at all
    listing: UserLoops | None = None
    ranged_halos: Callable[[Task], Halos] | None = None  # if other sizes may need wider halos than the usual ones
    launch_seconds: tuple[float, ...] = ()  # on a GPU, the estimate of each phase

    def halos_for(self, task: Task) -> Halos:
        """Return the halos that it would like for the task that `lower` will get."""
        return self.ranged_halos(task) if self.ranged_halos else self.halos


@dataclass(frozen=True)
class Space:
    """A family of schedules. `make` builds one, asking `choose` for each knob."""

    name: str
    version: int  # raised when an answer changes its meaning
    applies: Callable[[Task], bool]
    make: Callable[[Task, Target, Choose], Schedule]
    rounds_more: bool = False  # saves multiplications at a cost in precision, so that --no-winograd bars it
    # Answers that may lead to a default that no change of a single knob would reach.
    starts: Callable[[Task, Target], Iterable[Mapping[str, Answer]]] = lambda task, target: ()


@dataclass(frozen=True)
class Candidate:
    """A point in a space: its name and an answer for each knob. Records store these."""

    space: str
    choices: tuple[tuple[str, Answer], ...]  # sorted by name
    listing: UserLoops | None = field(default=None, compare=False, repr=False)  # which the choices identify

    @staticmethod
    def of(space: str, choices: Mapping[str, Answer], listing: UserLoops | None = None) -> "Candidate":
        return Candidate(space, tuple(sorted(choices.items())), listing)


@dataclass(frozen=True, eq=False)
class Instance:
    """A candidate applied to one task and target: its schedule, and the questions that its space asked."""

    task: Task
    target: Target
    candidate: Candidate
    questions: Mapping[str, Sequence[Answer]]  # as asked, with their options
    schedule: Schedule


def is_layout_question(name: str) -> bool:
    """Whether a knob chooses a layout. Such knobs come first, and alone decide `Schedule.layouts`."""
    return name.endswith("layout")


def layout_answers(choices: Iterable[tuple[str, Answer]]) -> dict[str, Answer]:
    return {name: answer for name, answer in choices if is_layout_question(name)}


def other_answers(choices: Iterable[tuple[str, Answer]]) -> dict[str, Answer]:
    """Return the answers that leave the layouts alone."""
    return {name: answer for name, answer in choices if not is_layout_question(name)}


# Answers a question that has no usable answer yet.
Pick = Callable[[str, Sequence[Answer]], Answer]


def instantiate(space: Space, task: Task, target: Target, answers: Mapping[str, Answer], pick: Pick) -> Instance:
    """Run the space with these answers. `pick` replaces any that is missing or illegal. May raise Rejected."""
    questions: dict[str, Sequence[Answer]] = {}
    choices: dict[str, Answer] = {}

    def choose(name: str, options: Sequence[AnswerType]) -> AnswerType:
        if not options:
            raise Rejected(f'"{name}" has no legal value')
        if isinstance(options, Shortlist) and answers.get(name) not in options:
            options = [*options, *(other for other in options.legal if other == answers.get(name))]
        answer = answers[name] if name in answers and answers[name] in options else pick(name, options)
        questions[name] = options
        choices[name] = chosen = options[options.index(answer)]
        return chosen

    schedule = space.make(task, target, choose)
    return Instance(task, target, Candidate.of(space.name, choices, schedule.listing), questions, schedule)


def adapt(space: Space, task: Task, target: Target, answers: Mapping[str, Answer]) -> Instance:
    """Run the space with the nearest legal answers: the closest number, or the first option. May raise Rejected."""

    def nearest(name: str, options: Sequence[Answer]) -> Answer:
        wanted = answers.get(name)
        numbers = [option for option in options if isinstance(option, int)]
        if isinstance(wanted, int) and numbers:
            return min(numbers, key=lambda number: abs(number - wanted))
        return options[0]

    return instantiate(space, task, target, answers, nearest)
