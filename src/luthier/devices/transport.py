"""What a way of reaching a device must supply."""

from dataclasses import dataclass

from luthier.target import Target


@dataclass(frozen=True)
class Transport:
    name: str  # as the user wrote it
    command: tuple[str, ...]  # starts the agent there, with its standard input and output piped here
    cpu: str
    features: frozenset[str]
    target: Target  # the best that it runs, with its caches, on all the cores that may be used
    patience: float = 30.0  # seconds of silence after which the agent counts as lost
