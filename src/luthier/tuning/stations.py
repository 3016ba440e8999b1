"""A device with the targets that are tuned on it, and how they share the budget."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from luthier.devices import Device
from luthier.errors import DeviceError
from luthier.records import Machine
from luthier.target import Target
from luthier.target.extensions import uses_of
from luthier.tuning.options import DEFAULT_SECONDS, DEFAULT_SECONDS_ELSEWHERE, TuneOptions

_SHARE_OF_CHOSEN = 0.75  # for a variant with extensions that the device picks, beside its fallbacks


@dataclass(frozen=True)
class Station:
    """A device, and the targets that are tuned on it, GPUs first and then the widest."""

    device: Device
    targets: Sequence[Target]

    @property
    def machine(self) -> Machine | None:
        """Its processor as a member of a fleet, if that is tuned."""
        return next((Machine.of(each, self.device.identity) for each in self.targets if not each.gpu), None)


def claims_of(station: Station) -> list[float]:
    """Each target's default time. A processor's targets share its time."""
    whole = DEFAULT_SECONDS if station.device.link.is_local else DEFAULT_SECONDS_ELSEWHERE
    sharing = sum(not target.gpu for target in station.targets)
    gpus = [target for target in station.targets if target.gpu]
    each_gpu = DEFAULT_SECONDS_ELSEWHERE * sum(not target.half for target in gpus) / max(1, len(gpus))
    pairs = zip(station.targets, weights_of(station), strict=True)
    return [weight * (each_gpu if target.gpu else whole / sharing) for target, weight in pairs]


def weights_of(station: Station) -> list[float]:
    """1 on average. Where the device picks a variant with extensions, the others are only fallbacks, and get less."""
    weights = []
    for target in station.targets:
        first, *others = (each for each in station.targets if bool(each.gpu) == bool(target.gpu))
        if others and (first.half or uses_of(first.features)):
            share = _SHARE_OF_CHOSEN if target is first else (1 - _SHARE_OF_CHOSEN) / len(others)
            weights.append(share * (1 + len(others)))
        else:
            weights.append(1.0)
    return weights


def for_stations(options: TuneOptions, *stations: Station) -> TuneOptions:
    return options if options.time else replace(options, time=sum(sum(claims_of(each)) for each in stations))


def runnable_targets(targets: Sequence[Target], device: Device) -> list[Target]:
    runnable = [target for target in targets if device.can_run(target)]
    if not runnable:
        missing = ", ".join(sorted(targets[-1].features - device.features))
        own = device.hardware.target.platform
        cause = f"it lacks {missing}" if own == targets[-1].platform else f"it runs {own}"
        raise DeviceError(
            f"the device cannot run {targets[-1].name}: {cause}",
            "tune on a device that can, leave --target out, or use `luthier compile`, which measures nothing",
        )
    return runnable
