"""Made-up records."""

from datetime import UTC, datetime, timedelta

from luthier.records import Incumbent, Machine, Setting, Trial

MACHINE = Machine("x86-64-linux", frozenset({"avx2", "fma"}), 2, "made-up x2")
START = datetime(2025, 1, 1, tzinfo=UTC)


def setting(number):
    return Setting("space", 1, (("flag", True), ("layout", "plain"), ("size", number)))


def trial(number, seconds=1e-3, batch=None, beside=None, **fields):
    """`beside` is the incumbent's number and its seconds."""

    def samples(value):
        return value if isinstance(value, tuple) else (value,) * 5

    incumbent = beside and Incumbent(setting(beside[0]), samples(beside[1]))
    fields = {"samples": () if "failure" in fields else samples(seconds), "incumbent": incumbent, **fields}
    date = START + timedelta(seconds=number)
    return Trial("trial", "task", MACHINE, setting(number), "warm", batch or f"b{number}", date, **fields)
