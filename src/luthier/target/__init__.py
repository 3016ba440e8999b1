"""Hardware as a small record, with its parsing and detection."""

from luthier.target.hardware import Target, architecture
from luthier.target.host import host_cpu_name, host_features, host_platform, host_processors, usable_cores
from luthier.target.levels import for_platform, level_name
from luthier.target.parsing import default_threads, host_target, parse_target, parse_targets, stated_threads

__all__ = [
    "Target",
    "architecture",
    "default_threads",
    "for_platform",
    "host_cpu_name",
    "host_features",
    "host_platform",
    "host_processors",
    "host_target",
    "level_name",
    "parse_target",
    "parse_targets",
    "stated_threads",
    "usable_cores",
]
