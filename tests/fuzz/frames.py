"""The agent's frames: spoilt requests for the C agent under sanitizers, and spoilt answers for its client."""

import math
import subprocess
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import luthier
from luthier.devices import Device, models
from luthier.devices.agent import Agent
from luthier.devices.attached import AttachedLink
from luthier.devices.messages import BatchRequest
from luthier.devices.protocol import HEADER, Kind, Reader, encode, frame
from luthier.devices.transports.local import local_transport
from luthier.errors import DeviceError
from luthier.toolchain.sources import AGENT_SOURCES, INCLUDE_FOLDER, RUNTIME_FOLDER
from tests.compat.model import layer
from tests.deployment.programs import output_of, run
from tests.devices.batches import batch
from tests.devices.frames import integers, listed, reals, string
from tests.emulation import program
from tests.fuzz.campaign import cap_memory, lift_memory_cap
from tests.fuzz.spoiling import ODD_INTEGERS, ODD_REALS, spoil_bytes

_QUICK = {"threads": 1, "repeat": 1, "number": 1, "min_repeat_seconds": 0, "warm_up_seconds": 0}


def _spoil_payload(payload, random, places):
    """Mostly one whole field, at one of these places."""
    if random.random() < 0.2 or not places:
        return random.choice((payload[: random.randint(0, len(payload))], payload + random.randbytes(8)))
    at = random.choice(places)
    near = int.from_bytes(payload[at : at + 8], "little", signed=True) % 2**62 + random.choice((-1, 1))
    word = random.choice(
        (integers(near), *[integers(random.choice(ODD_INTEGERS))] * 2, reals(random.choice(ODD_REALS)))
    )
    return payload[:at] + word + payload[at + 8 :]


def _spoil_frame(kind, payload, random, places):
    if random.random() < 0.15:
        return spoil_bytes(frame(kind, payload)[: HEADER.size], random) + payload
    return frame(kind, _spoil_payload(payload, random, places))


def _fields(payload, opaque=()):
    """Where its numbers start. Code, and the names of functions and files, are passed over and stay as they are."""
    places, at = [], 0
    while at + 8 <= len(payload):
        places.append(at)
        at += next((len(each) for each in map(string, opaque) if payload.startswith(each, at)), 8)
    return places


def sanitized_agent(folder):
    sources = ["-I", INCLUDE_FOLDER, *(RUNTIME_FOLDER / name for name in AGENT_SOURCES)]
    flags = ["-g1", "-w", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all", "-pthread"]
    output_of([program("gcc"), *flags, *sources, "-lm", "-o", folder / "agent"], folder)
    # Sanitizers before gcc 14 cannot always start under the address randomisation of recent kernels.
    fixed_addresses = [program("setarch"), "-R"]
    return [*fixed_addresses * (run([*fixed_addresses, "true"], folder).returncode == 0), folder / "agent"]


def _sound_requests(folder):
    library, work = luthier.compile(layer().model, folder / "libone.so").library, batch("good", **_QUICK)
    with Device(AttachedLink(local_transport("local"))) as device:
        subject = models.ModelRequests(library, [None], layer().inputs, device.hardware, 1, True)
    variant, path = luthier.runtime.describe(library)["selected"], str(folder / "libone.h")
    opaque = (
        work.library,
        "good",
        "product",
        str(library),
        path,
        variant,
        "x0",
        layer().inputs["x0"].tobytes(),
        "none",
    )
    requests = {
        Kind.HELLO: integers(0, 1),
        Kind.READ: listed([path, path], string),
        Kind.KEEP: string("none"),
        Kind.BATCH: encode(BatchRequest.of(work, device.hardware.target)),
        Kind.MODEL: encode(subject.timing_request(True, models.Conditions(), 0, 1, 1)),
        Kind.RUN: encode(subject.run_request()),
        Kind.PEAK: integers(1, 24, 0),  # a width that is refused, since a sound request takes seconds
        Kind.GPU: string("none") + integers(0),  # so that no driver is loaded
    }
    return {kind: (payload, _fields(payload, opaque)) for kind, payload in requests.items()}


class Request(bytes):
    def __repr__(self):
        return self.summary


def _requests_fuzzer(folder, command):
    sound, log = _sound_requests(folder), folder / "log"
    # A child that a wrong request crashes is routine, and must die of its signal.
    settings = {"ASAN_OPTIONS": "allocator_may_return_null=1:handle_segv=0:handle_sigbus=0:detect_leaks=0"}

    def make(random):
        kind = random.choice((*sound, *[Kind.BATCH] * 8, *[Kind.MODEL, Kind.RUN] * 2))
        payload, places = sound[kind]
        case, whole = Request(_spoil_frame(kind, payload, random, places)), frame(kind, payload)
        changed = [
            (n, case[at + 16 : at + 24].hex())
            for n, at in enumerate(places)
            if case[at + 16 : at + 24] != whole[at + 16 : at + 24]
        ]
        case.summary = f"{kind.name} {case[:16].hex()}, fields {changed[:2]}"
        return case

    def use(request):
        with log.open("w+b") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            # It gets a cap of its own once the sanitizer has mapped its shadow.
            with subprocess.Popen(command, **pipes, env=settings, cwd=folder, preexec_fn=lift_memory_cap) as agent:
                try:
                    kind, payload = _converse(agent, request)
                finally:
                    agent.kill()
        assert not log.read_bytes(), log.read_text(errors="replace").strip("=\n")
        if kind == Kind.REFUSAL:
            raise DeviceError(Reader(payload).read(str))

    return make, use


def _receive(agent):
    header = agent.stdout.read(HEADER.size)
    if len(header) < HEADER.size:
        return None, b""
    _, _, kind, size = HEADER.unpack(header)
    return kind, agent.stdout.read(size)


def _converse(agent, request):
    agent.stdin.write(frame(Kind.HELLO, integers(0, 1)))
    agent.stdin.flush()
    assert _receive(agent)[0] == Kind.ANSWER
    cap_memory(agent.pid, 256 << 20)
    try:
        with agent.stdin:
            agent.stdin.write(request)
    except BrokenPipeError:
        pass  # it has refused the header already
    kind, payload = _receive(agent)
    # A sound request may ask for hours of timing. The agent then says that it is busy.
    if kind != Kind.BUSY:
        agent.stdout.read()
        assert agent.wait() in (0, 2), f"the agent ended with status {agent.returncode}"
        assert kind is not None or len(request) < HEADER.size, "there was no answer"
    return kind, payload


def agent_requests(folder):
    return _requests_fuzzer(folder, local_transport("local").command)


def sanitized_agent_requests(folder):
    return _requests_fuzzer(folder, sanitized_agent(folder))


def _session(transport, library):
    """Every kind of request, with a look at what its callers rely on."""
    with Device(AttachedLink(transport)) as device:
        assert device.hardware.target.threads > 0
        (outcome,) = device.measure(batch("good", **_QUICK))
        (timing,) = device.time_model(library, threads=1, seconds=0, profile=True, number=1, repeat=2)
        assert timing.samples and len(timing.kernel_seconds) == len(timing.quiet_kernel_seconds)
        assert all(0 < each < math.inf for each in (*outcome.samples, *timing.samples, *device.peak(1)))
        device.run_model(library, layer().inputs, threads=1)
        device.gpu("opencl")


def agent_answers(folder):
    """The mock agent is `cat`, which plays back what a real one answered."""
    library, transport = luthier.compile(layer().model, folder / "libone.so").library, local_transport("local")
    made_up = {
        Kind.PEAK: reals(1e11, 1e10),
        Kind.GPU: integers(0)
        + b"".join(map(string, ("", "Mali-G76", "ARM Ltd.", "OpenCL 2")))
        + integers(0, 0, 256, 1 << 15, 0, 1 << 30, 1, 10),
    }
    answers, ask, places = [], Agent.ask, defaultdict(list)

    def record(agent, kind, payload):
        answers.append(made_up.get(kind) or ask(agent, kind, payload))
        return answers[-1]

    def note_place(reader, size, take=Reader._take):
        places[len(answers) - 1].append(len(answers[-1]) - len(reader._rest))
        return take(reader, size)

    with mock.patch.object(Agent, "ask", record), mock.patch.object(Reader, "_take", note_place):
        _session(transport, library)
    path = folder / "answers"
    playing = replace(transport, command=("sh", "-c", 'exec 3<&0; cat <&3 >/dev/null & exec cat "$0"', str(path)))

    def make(random):
        number = random.randrange(len(answers))
        fields = [at for at in places[number] if 0 <= at <= len(answers[number]) - 8]
        if random.random() < 0.2:
            return number, frame(Kind.ANSWER, spoil_bytes(answers[number], random))
        return number, _spoil_frame(Kind.ANSWER, answers[number], random, fields)

    def use(case):
        frames = [case[1] if number == case[0] else frame(Kind.ANSWER, each) for number, each in enumerate(answers)]
        path.write_bytes(b"".join(frames))
        _session(playing, library)

    return make, use
