"""The parts of `luthier check`, in order. Whichever fails is noted, and the rest go on."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from math import inf
from pathlib import Path
from typing import Any

from luthier.api.tuning import access_of
from luthier.checking.answers import MODELS, Answers, forms_of
from luthier.checking.findings import Finding
from luthier.checking.privacy import anonymous
from luthier.checking.speed import Subject
from luthier.cli.devices import facts_of
from luthier.cli.output import counted, cut, note, tell, time_text, trials_text
from luthier.cli.progress import display
from luthier.devices import Device, open_device
from luthier.errors import DeviceError, DeviceLost, LuthierError, UsageError
from luthier.options.building import BuildOptions
from luthier.options.tuning import DeviceOptions, TuneOptions
from luthier.resolver.devices import fitted_targets
from luthier.target import Target, parse_target
from luthier.target.gpus import APIS
from luthier.target.host import CORE_CLASSES
from luthier.target.levels import LEVELS
from luthier.target.parsing import stated_platform
from luthier.toolchain import library_folder

_LONGEST_ERROR = 300


class Checkup:
    def __init__(self, where: DeviceOptions, target: str | None) -> None:
        self._where, self._target, self._platform = where, target, stated_platform([target] if target else [])
        if target and not self._platform:
            raise UsageError(f"--target is {target!r}, a GPU", "leave it out: a GPU is checked wherever there is one")
        self._spec = (*where.devices, "local")[0].strip()
        self._names, self._paths = [self._spec], [Path.home(), *filter(None, [where.input])]
        self.findings: list[Finding] = []

    def run(self, options: BuildOptions, search: TuneOptions | None) -> dict[str, Any]:
        """Fill `findings`, and return the facts about the device. Without `search`, nothing is timed."""
        with library_folder() as folder, self._open() as device:
            self._names.append(device.link.name)
            self._paths += [folder, *options.sources]
            given = self._where.input if isinstance(self._where.input, Path) else None
            subject = search and Subject.of(options, given, folder)  # first, since a user's model may be refused
            facts = {"device": self._spec.partition(":")[0], **facts_of(device)}
            apis = [api for api in APIS if facts[api]]
            try:
                device.gpu("opencl")
            except DeviceError as error:  # why a phone's GPU is not offered is worth reporting too
                facts["opencl"] = facts["opencl"] or [{"index": device.gpu_index, "error": error.message}]
            for gpu in (gpu for api in APIS for gpu in facts[api] if "error" in gpu):
                gpu["error"] = self._anonymous(gpu["error"])
            with suppress(DeviceLost):
                gpus = self._check_answers(device, apis, folder)
                if search and subject:
                    for api in (None, *gpus):
                        with self._part("tuning", api or device.hardware.target.name):
                            self._tune(device, subject, api, search)
                    if device.hardware.all_cores:
                        with self._part("cores", device.hardware.target.name):
                            self._compare_cores(subject)
        return facts

    def _open(self, cores: str | None = None) -> Device:
        return open_device(self._spec, access_of(vars(self._where) | {"cores": cores}), self._platform, note=note)

    def _anonymous(self, text: str) -> str:
        return cut(anonymous(" ".join(text.split()), self._names, self._paths), _LONGEST_ERROR)

    @contextmanager
    def _part(self, part: str, variant: str) -> Iterator[None]:
        tell(f"checking {part}: {variant}")
        try:
            yield
        except DeviceLost as error:
            note(str(error))  # ssh's own words may name hosts that are not known here
            self.findings.append(Finding(part, variant, "FAILED", "the device was lost, and the rest is left out"))
            raise
        except Exception as error:
            is_expected = isinstance(error, LuthierError)
            note(str(error) if is_expected else traceback.format_exc())
            cause = error.message if isinstance(error, LuthierError) else f"{type(error).__name__}: {error}"
            self.findings.append(Finding(part, variant, "FAILED", self._anonymous(cause)))

    def _check_answers(self, device: Device, apis: Sequence[str], folder: Path) -> list[str]:
        """Check each level and GPU, and return the APIs whose GPU is right in float32."""
        levels, gpus = fitted_targets(LEVELS[device.hardware.target.platform], device, None), dict[str, Target]()
        for api in apis:
            with self._part("GPU", api):
                gpus[api] = device.gpu_target(parse_target(api, 1))
        answers = Answers(device, folder)
        for level in (*reversed(levels), *gpus.values()):
            for precision in MODELS:
                for form in forms_of(level, precision, device):
                    with self._part(precision, form.name):
                        self.findings.append(answers.check(precision, form))
        right = {finding.variant for finding in self.findings if (finding.part, finding.verdict) == ("f32", "ok")}
        return [api for api, target in gpus.items() if target.name in right]

    def _tune(self, device: Device, subject: Subject, api: str | None, search: TuneOptions) -> None:
        result = subject.tune(api or self._target, api and self._target, search, self._where, display)
        times = (time_text(value and value / 1e3) for value in (result.untuned_ms, result.tuned_ms))
        details = "{} untuned, {} after ".format(*times) + trials_text(result.trials, result.failures)
        gap = subject.gap(device, result.library, result.variants[0])
        if result.emulated or (api and device.gpu(api).is_processor):
            details += ", EMULATED" if result.emulated else ", on a processor and not a GPU"
        is_wrong = "wrong_result" in result.failures
        self.findings.append(_judged("tuning", result.variants[0], details, gap, subject.tolerance, is_wrong))

    def _compare_cores(self, subject: Subject) -> None:
        with ExitStack() as stack:
            devices = [stack.enter_context(self._open(cores)) for cores in CORE_CLASSES]
            if len({device.identity for device in devices}) == 1:
                return  # a farm's device keeps the cores that it is served with
            results = subject.race(devices)
        for cores, device, (variant, seconds, gap) in zip(CORE_CLASSES, devices, results, strict=True):
            details = (
                f"{time_text(seconds)} untuned on {counted(device.cores, 'thread')}, {results[0][1] / seconds:.2f}x"
            )
            self.findings.append(_judged(f"--cores {cores}", variant, details, gap, subject.tolerance))


def _judged(part: str, variant: str, details: str, gap: float, tolerance: float, is_wrong: bool = False) -> Finding:
    details += f"; off by {gap:.1e}" + ", which is not judged" * (gap < tolerance == inf)
    return Finding(part, variant, "ok" if gap < tolerance and not is_wrong else "WRONG", details)
