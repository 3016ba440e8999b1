"""Whether the whole model runs on its inputs. Seeded ones may be refused, or may keep a loop from ending."""

from collections.abc import Callable

from luthier.devices.models import with_zero_integers
from luthier.errors import RunTimeout, UsageError
from luthier.graph.fusion import Partition
from luthier.tuning.session import Session

# Of the budget, for one inference. Timing and confirming take a dozen at least, and real inputs are worth an overrun.
_SEEDED_SHARE, _REAL_SHARE = 1 / 16, 1 / 4
_LEAST_LIMIT = 1.0


def run_limit(partition: Partition, session: Session) -> float:
    """Return the seconds allowed for an inference if data ends one of the model's loops, and else 0 for no limit."""
    loops = (node for graph in partition.all_graphs for node in graph.nodes if node.operator == "loop")
    if not any(loop.attributes["conditional"] or loop.inputs[0].constant is None for loop in loops):
        return 0.0
    share = _REAL_SHARE if session.has_real_inputs else _SEEDED_SHARE
    return max(_LEAST_LIMIT, round(share * session.seconds, 1))


def run_untuned(time_model: Callable[[], None], session: Session) -> None:
    """Time the untuned model. If it does not run, say why and clear `runs_whole`. Refused real inputs raise."""
    if not session.runs_whole:
        return
    try:
        _run(time_model, session)
    except (RunTimeout, UsageError) as error:
        if not session.has_real_inputs:
            cause, remedy = f"on seeded inputs, {error.message}", "pass real inputs with --input"
            remedy += ", and tune one shape at a time" * bool(session.real_inputs)
        elif isinstance(error, RunTimeout):
            cause, remedy = error.message, "raise --time, or pass an --input that ends the model's loops sooner"
        else:
            raise
        session.runs_whole = False
        session.note(f"{cause}\nkernels are tuned, but the whole model is not timed or checked: {remedy}")


def _run(time_model: Callable[[], None], session: Session) -> None:
    try:
        time_model()
    except UsageError:
        if session.real_inputs or not session.inputs:
            raise
        session.inputs = list(map(with_zero_integers, session.inputs))
        time_model()
