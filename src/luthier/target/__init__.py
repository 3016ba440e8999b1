"""Hardware as a small record, with its parsing and detection."""

from luthier.target.hardware import Target
from luthier.target.host import host_cpu_name, host_features, usable_cores
from luthier.target.parsing import default_threads, host_target, parse_target, parse_targets

__all__ = [
    "Target",
    "default_threads",
    "host_cpu_name",
    "host_features",
    "host_target",
    "parse_target",
    "parse_targets",
    "usable_cores",
]
