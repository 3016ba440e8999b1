"""The stand-in driver notices each kind of misuse. Otherwise the tests that use it would prove little."""

import ctypes
import os
import signal
import struct
import sys
import traceback
from ctypes import byref, c_float, c_size_t, c_void_p

from luthier.codegen import nvrtc
from luthier.devices import open_device
from luthier.target import parse_target
from tests.gpu.cuda_stand_in import StandIn

BODIES = {
    "good": "data[threadIdx.x] = 1;",
    "past_page": "data[64] = 1;",
    "before": "data[-1] = 1;",
    "misaligned": "const float4 four = *(const float4 *)(data + 1); data[0] = four.x;",
    "past_shared": "__shared__ float part[8]; part[threadIdx.x] = 1; data[0] = part[0];",
    "divergent": "if (threadIdx.x < 3) __syncthreads();",
    "half_warp": "if (threadIdx.x < 16) data[0] = __shfl_xor_sync(0xffffffffu, 1.0f, 1);",
}
SOURCE = "".join(
    f'extern "C" __global__ void __launch_bounds__(32) {name}(float *data) {{ {body} }}\n'
    for name, body in BODIES.items()
)


class Session:
    def __init__(self, cubin):
        self.api, self.cubin = ctypes.CDLL(os.environ["LUTHIER_CUDA_LIBRARY"]), cubin

    def __getattr__(self, name):
        return self.api[f"cu{name}"]

    def make(self, name, *arguments):
        code = self.api[f"cu{name}"](byref(handle := c_void_p()), *arguments)
        assert code == 0, f"error {code}"
        return handle

    def start(self):
        self.Init(0)
        self.context = self.make("DevicePrimaryCtxRetain", 0)
        self.CtxPushCurrent_v2(self.context)
        self.stream, self.data = self.make("StreamCreate", 1), self.make("MemAlloc_v2", c_size_t(256))
        self.module = self.make("ModuleLoadDataEx", self.cubin, 0, None, None)
        return self

    def launch(self, name="good", blocks=1, threads=32, parameters=None):
        given = [self.data] if parameters is None else parameters
        listed = (c_void_p * (len(given) + 1))(*map(ctypes.addressof, given))
        function = self.make("ModuleGetFunction", self.module, name.encode())
        self.LaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, self.stream, listed, None)
        return self

    def time(self, order=1, waits=True):
        events = [self.make("EventCreate", 0) for _ in range(2)]
        for event in events[::order]:
            self.EventRecord(event, self.stream)
        if waits:
            self.StreamSynchronize(self.stream)
        self.EventElapsedTime(byref(c_float()), *events)
        for event in events:
            self.EventDestroy_v2(event)
        return self

    def copy_in_a_graph(self, host):
        """From the host to the device, in a CUDA_MEMCPY3D."""
        copy = struct.pack("32xi4xQ40x32xi4x8xQ32x3Q", 1, host.value, 2, self.data.value, 4, 1, 1)
        self.make("GraphAddMemcpyNode", self.make("GraphCreate", 0), None, c_size_t(0), copy, self.context)

    def read(self, stream, is_ordered=False):
        """Prints whether another stream sees what has been launched in this one."""
        if is_ordered:
            self.EventRecord(event := self.make("EventCreate", 2), self.stream)
            self.StreamWaitEvent(stream, event, 0)
        self.MemcpyDtoHAsync_v2(byref(value := c_float()), self.data, c_size_t(4), stream)
        self.StreamSynchronize(stream)
        os.write(1, f"read {value.value}".encode())

    def end(self):
        self.StreamSynchronize(self.stream)
        self.MemFree_v2(self.data), self.ModuleUnload(self.module), self.StreamDestroy_v2(self.stream)
        self.CtxPopCurrent_v2(None), self.DevicePrimaryCtxRelease_v2(0)


def on_an_older_card(session):
    os.environ["CUDA_STAND_IN_CARDS"] = "60"
    session.start()


# What each prints, or the signal that ends it.
USES = [
    ("nothing", lambda s: s.start().launch().time().end()),
    ("before cuInit", lambda s: s.make("DevicePrimaryCtxRetain", 0)),
    ("without a current context", lambda s: (s.start().CtxPopCurrent_v2(None), s.launch())),
    ("an invalid module", lambda s: (s.start().ModuleUnload(s.module), s.launch())),
    ("an invalid allocation", lambda s: (s.start().launch().MemFree_v2(s.data), s.StreamSynchronize(s.stream))),
    ("257 bytes outside", lambda s: s.start().MemcpyHtoDAsync_v2(s.data, bytes(257), c_size_t(257), s.stream)),
    ("a block of 33 threads", lambda s: s.start().launch(threads=33)),
    ("a grid of 0 blocks", lambda s: s.start().launch(blocks=0)),
    ("too few parameters", lambda s: s.start().launch(parameters=[])),
    ("too many parameters", lambda s: s.start().launch(parameters=[s.data, s.data])),
    ("outside any allocation", lambda s: s.start().launch(parameters=[c_void_p(s.data.value & 0xFFFFFFFF)])),
    ("error 209", on_an_older_card),
    ("events in the wrong order", lambda s: s.start().time(order=-1)),
    ("has not happened yet", lambda s: s.start().time(waits=False)),
    ("a leaked event", lambda s: (s.start().make("EventCreate", 0), s.end())),
    ("a leaked context", lambda s: (s.start().end(), s.make("DevicePrimaryCtxRetain", 0))),
    (f"status {-signal.SIGSEGV}", lambda s: s.start().launch("past_page").end()),
    (f"status {-signal.SIGSEGV}", lambda s: ctypes.string_at(s.start().launch().time().data, 1)),
    ("in place of the host's", lambda s: s.start().MemcpyHtoDAsync_v2(s.data, s.data, c_size_t(4), s.stream)),
    ("pageable memory in a graph", lambda s: s.start().copy_in_a_graph(ctypes.cast(b"four", c_void_p))),
    ("a leaked allocation", lambda s: (s.start().make("MemAllocHost_v2", c_size_t(4)), s.end())),
    ("while its owner captures", lambda s: (s.start().StreamBeginCapture_v2(s.stream, 0), s.launch())),
    ("read nan", lambda s: s.start().launch().read(None)),
    ("read 1.0", lambda s: s.start().launch().read(None, is_ordered=True)),
    ("wrote outside an allocation", lambda s: s.start().launch("before").end()),
    ("misaligned address", lambda s: s.start().launch("misaligned").end()),
    ("index 8 out of bounds", lambda s: s.start().launch("past_shared").end()),
    ("the same barrier", lambda s: s.start().launch("divergent").end()),
    ("lane 16 is missing", lambda s: s.start().launch("half_warp").end()),
]


def try_each_use():
    cubin = nvrtc.compile_cuda(SOURCE, 61).cubin
    for _, use in USES:
        if not (child := os.fork()):
            os.dup2(1, 2)
            try:
                use(Session(cubin))
            except AssertionError:
                traceback.print_exc(file=sys.stdout, limit=0)
                sys.stdout.flush()
                os._exit(1)
            ctypes.CDLL(None).exit(0)
        print("status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), "\f", flush=True)


def test_each_misuse_is_noticed(tmp_path):
    done = StandIn(tmp_path).attempt("-c", f"from {__name__} import try_each_use; try_each_use()")
    good, *bad, _ = done.stdout.split("\f")
    assert good.strip() == "status 0", done.stderr
    for (expected, _), printed in zip(USES[1:], bad, strict=True):
        assert expected in printed and "status 0" not in printed


def check_multiprocessors():
    with open_device() as device:
        assert device.gpu_target(parse_target("cuda")).gpu.units == 20


def test_the_agent_reports_the_multiprocessors(tmp_path):
    StandIn(tmp_path).call(check_multiprocessors)
