"""Vector accesses whose lanes lie fixed distances apart, though not evenly, as in a shuffle or an upsampling."""

from luthier.ir.index import Index

MOST_SHUFFLED_STRIDE = 4  # up to which loading the whole run and shuffling beats loading lane by lane


def lane_distances(offset: Index) -> list[int] | None:
    """Return how far each lane lies from the first, or None if that varies."""
    if (variable := offset.lane) is None:
        return [0]
    own = Index({atom: weight for atom, weight in offset.terms.items() if variable in atom.variables})
    if own.reads_data or own.varies or own.variables != {variable}:
        return None
    places = [own.substitute({variable: Index.of(number)}).constant for number in range(variable.extent)]
    return [place - places[0] for place in places]


def shuffled_runs(distances: list[int]) -> list[range]:
    """Return a few runs of memory that hold all of the lanes, or none if it would take too many."""
    runs: list[range] = []
    for distance in sorted(distances):
        is_near = runs and distance - runs[-1][-1] <= MOST_SHUFFLED_STRIDE
        runs.append(range(runs.pop().start if is_near else distance, distance + 1))
    return runs if len(runs) <= len(distances) // 2 else []
