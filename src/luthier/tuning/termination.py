"""SIGTERM and SIGHUP end a run only once it has removed its temporary files."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Terminated(BaseException):
    """Unwinds the stack, past every handler of errors."""


@contextmanager
def tidy_termination() -> Iterator[None]:
    """The process still dies of the signal. One that the program handles or ignores is left to it."""
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [each for each in (signal.SIGTERM, signal.SIGHUP) if is_main and signal.getsignal(each) == signal.SIG_DFL]
    received: list[int] = []

    def unwind(number: int, frame: object) -> None:
        received.append(number)
        if len(received) == 1:  # a closing terminal sends two, and the second must not cut the tidying short
            raise _Terminated

    try:
        for number in fatal:
            signal.signal(number, unwind)
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
