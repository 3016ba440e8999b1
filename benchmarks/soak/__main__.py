"""A long `luthier tune` while its processes are killed and a busy neighbour comes and goes. Status 1 if it suffers."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from random import Random
from statistics import median

import luthier
from benchmarks.compare import relative_error
from benchmarks.engines import Setup, open_onnxruntime
from benchmarks.models import MODELS, Arrays, Unavailable, input_shapes, make_inputs, model_path
from benchmarks.options import duration, positive
from benchmarks.soak import checks
from benchmarks.soak.abuse import CONFIRMATION, FINAL_BUILD, SEARCH, START_UP, Killer, Neighbour
from benchmarks.soak.processes import Process, adopt_orphans, idle_shared_memory, survivors, tree
from luthier.checking.comparing.timing import time_calls
from luthier.devices.models import seeded_inputs
from luthier.runtime import Model

# As the tune's log announces them.
_PHASES = {b"searching for": SEARCH, b"comparing whole models": CONFIRMATION, b"building the library": FINAL_BUILD}
_POLL_SECONDS, _SAMPLE_SECONDS = 0.02, 0.25
_OVERTIME_SECONDS = 300.0  # after which the tune is taken to hang
_ROUNDS, _TURN_SECONDS = 40, 0.15
_OUTPUTS = ("tuned.so", "tuned.h", "tuned.records.jsonl")


class Tail:
    """All that is appended to a file, as it was when first seen."""

    def __init__(self, path: Path) -> None:
        self._path, self.seen = path, bytearray()

    def read(self) -> None:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(len(self.seen))
            self.seen += file.read()


class Soak:
    def __init__(self, flags: argparse.Namespace, folder: Path) -> None:
        self._flags, self._folder = flags, folder
        self._is_named = flags.model in MODELS
        self._model = model_path(flags.model) if self._is_named else Path(flags.model).absolute()
        self._shapes = input_shapes(flags.model) if self._is_named else {}
        self._output, self._temporary = folder / "output", folder / "temporary"
        self._library, _, self._records_path = (self._output / name for name in _OUTPUTS)
        self._log, self._records = Tail(folder / "log.txt"), Tail(self._records_path)
        self._killer = Killer(Random(f"kills {flags.seed}"), flags.time)
        self._neighbour = Neighbour(Random(f"visits {flags.seed}"), flags.time)
        self._memory: list[checks.Sample] = []
        self._descriptors: list[checks.Sample] = []

    def run(self) -> Iterator[checks.Check]:
        shared_before, start = idle_shared_memory(), time.monotonic()
        try:
            status = self._tune()
        finally:
            left = survivors()
            for process in left:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
        last_words = "; it said:\n" + self._log.seen[-1000:].decode(errors="replace") if status else ""
        yield checks.Check("tune", status == 0, f"status {status} after {time.monotonic() - start:.0f} s{last_words}")
        yield checks.check_abuse(self._killer.kills, self._neighbour.visits)
        strays = [path for path in self._output.iterdir() if path.name not in _OUTPUTS]
        yield checks.check_leftovers(left, [*strays, *self._temporary.iterdir(), *idle_shared_memory() - shared_before])
        if status:
            return
        reported = json.loads((self._folder / "result.json").read_text())["trials"]
        yield checks.check_records(self._records_path, bytes(self._records.seen), reported)
        yield from self._check_library()
        if not self._flags.quick:
            yield checks.check_memory(self._memory)
            yield checks.check_descriptors(self._descriptors)

    def _tune(self) -> int:
        self._output.mkdir()
        self._temporary.mkdir()
        command = [sys.executable, "-m", "luthier", "tune", str(self._model), "-o", str(self._library), "--json"]
        command += ["--time", f"{self._flags.time:g}", "--seed", str(self._flags.seed), "--early-stopping", "0"]
        command += [f"--shape={name}={','.join(map(str, shape))}" for name, shape in self._shapes.items() if shape]
        command += ["--trials", str(self._flags.trials)] if self._flags.trials else []
        environment = os.environ | {"TMPDIR": str(self._temporary)}
        with (
            (self._folder / "result.json").open("w") as result,
            (self._folder / "log.txt").open("w") as log,
            closing(self._neighbour),
        ):
            tune = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=result, stderr=log, env=environment)
            try:
                self._watch(tune)
            finally:
                tune.kill()
                tune.wait()
        self._log.read()
        self._records.read()
        return tune.returncode

    def _watch(self, tune: subprocess.Popen[bytes]) -> None:
        start, next_sample = time.monotonic(), 0.0
        while tune.poll() is None and (now := time.monotonic() - start) < self._flags.time + _OVERTIME_SECONDS:
            self._log.read()
            self._records.read()
            place, phase = max((self._log.seen.rfind(words), phase) for words, phase in _PHASES.items())
            phase, processes = phase if place >= 0 else START_UP, tree(tune.pid)
            if phase == SEARCH and now >= next_sample:
                next_sample = now + _SAMPLE_SECONDS
                self._sample(processes)
            self._killer.step(now, phase, len(self._records.seen), processes)
            self._neighbour.step(now)
            time.sleep(_POLL_SECONDS)

    def _sample(self, processes: Sequence[Process]) -> None:
        memory, descriptors = Counter[str](), Counter[str]()
        for process in processes:
            memory[process.role] += process.resident_bytes
            descriptors[process.role] += process.descriptors
        self._memory.append(memory)
        self._descriptors.append(descriptors)

    def _check_library(self) -> Iterator[checks.Check]:
        tuned = luthier.load(self._library)
        tensors = tuned.description["inputs"]
        inputs = make_inputs(self._flags.model, self._flags.seed) if self._is_named else seeded_inputs(tensors)
        expected = open_onnxruntime(Setup(self._model, self._shapes, 1, "host")).run(inputs)
        yield checks.check_answers(relative_error(list(tuned.run(inputs).values()), expected))
        if not self._flags.quick:
            untuned = luthier.load(
                luthier.compile(self._model, self._folder / "untuned.so", shapes=self._shapes).library
            )
            rounds = [(_turn(untuned, inputs), _turn(tuned, inputs)) for _ in range(_ROUNDS)]
            yield checks.check_speed(*zip(*rounds, strict=True))


def _turn(model: Model, inputs: Arrays) -> float:
    """Return the median seconds of a run, once the other library's threads have gone to sleep."""
    return median(time_calls(model.run, [inputs], _TURN_SECONDS))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--time", type=duration, default="20m", help="of the tune (default 20m)")
    parser.add_argument("--trials", type=positive, help="end the search after so many, if time is left")
    parser.add_argument("--seed", type=int, default=0, help="of the tune, the kills and the neighbour (default 0)")
    parser.add_argument("--model", default="resnet18", help="one of the benchmark's, or a file (default resnet18)")
    parser.add_argument(
        "--quick", action="store_true", help="skip speed, memory and descriptors, which need a long run"
    )
    flags = parser.parse_args(arguments)
    if flags.time <= 0:
        parser.error("--time must be above 0")
    if flags.model not in MODELS and not Path(flags.model).is_file():
        parser.error(f"--model {flags.model} is neither a file nor one of {', '.join(MODELS)}")
    adopt_orphans()
    folder, passed = Path(tempfile.mkdtemp(prefix="luthier-soak-")), True
    print(f"working in {folder}, which is kept if a check fails", flush=True)
    try:
        for check in Soak(flags, folder).run():
            print(check, flush=True)
            passed &= check.passed
    except Unavailable as error:
        parser.error(str(error))
    finally:
        if passed:
            shutil.rmtree(folder)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
