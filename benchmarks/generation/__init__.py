"""Models that keep a cache from step to step. Run `python -m benchmarks.generation --help`."""
