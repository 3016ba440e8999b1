"""What tuning has measured: the format, its files, and ranking."""

from luthier.records.entries import Entry, Hint, Incumbent, Machine, Plan, Setting, Trial
from luthier.records.storage import Records, append_records, read_records

__all__ = [
    "Entry",
    "Hint",
    "Incumbent",
    "Machine",
    "Plan",
    "Records",
    "Setting",
    "Trial",
    "append_records",
    "read_records",
]
