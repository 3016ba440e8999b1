"""Graphs, pinned transfers, streams and device tensors, on a stand-in for CUDA's driver and never on a GPU."""

import ctypes
import gc
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import luthier
from luthier.errors import DeviceError, LuthierError, UsageError
from luthier.library import abi
from tests.frontend.models import Net
from tests.gpu.cuda_stand_in import StandIn
from tests.gpu.cuda_tensors import Device

TARGET, SHAPE = "cuda -arch=sm_61", (3, 4, 5)
TABLE = np.arange(7 * 20, dtype=np.float32).reshape(7, 4, 5)
RANDOM = np.random.default_rng(0)


def build(path):
    net = Net()
    net.Sub(net.Gather(TABLE, net.feed([0, 1, 2])), net.input(*SHAPE))
    luthier.compile(net.case().model, path, targets=[TARGET, "host"])


def sample():
    return {"x0": RANDOM.integers(7, size=3), "x1": RANDOM.standard_normal(SHAPE, np.float32)}


def bad_sample():
    return sample() | {"x0": np.array([0, 7, 0])}


def assert_right(result, inputs):
    np.testing.assert_array_equal(result, TABLE[inputs["x0"]] - inputs["x1"], strict=True)


def only(outputs):
    (output,) = outputs.values()
    return output


def on(device, inputs, **options):
    return {name: device.put(array, **options) for name, array in inputs.items()}


def check_a_run_is_one_graph_and_one_wait(path, device, model):
    kernels = len(model.profile(sample()))
    for _ in range(2):
        assert_right(only(model.run(inputs := sample())), inputs)
    with device.counting() as counts:
        assert_right(only(model.run(inputs := sample())), inputs)
    assert counts == {"cuGraphLaunch": 1, "waits": 1, "kernels": kernels, "uploads": 2, "downloads": 2}
    assert model._context.table.graph_launches(model._context.handle) == 2
    with pytest.raises(UsageError, match=r"out of range[^(]*$"):
        model.run(bad_sample())
    assert_right(only(model.run(inputs := sample())), inputs)
    assert all(seconds > 0 for seconds in model.profile(inputs))


def check_device_tensors_never_pass_through_the_host(path, device, model):
    for version in ((1, 3), None):
        given = on(device, inputs := sample(), version=version, is_temporary=True)
        result = only(model.run(given))
        assert all(tensor.returned == 1 for tensor in given.values())
        assert (result.shape, result.dtype) == (SHAPE, np.float32)
        for taken in (device.take(result, max_version=version), device.take(result, copy=True), np.asarray(result)):
            assert_right(taken, inputs)
    given, stream = on(device, inputs := sample()), device.stream()
    device.call("CtxSynchronize")
    model.run(given, stream)
    model.synchronize()
    with device.counting() as counts:
        model.run(given, stream)
        result = only(model.run(given, stream))
    assert set(counts) <= {"cuMemcpyDtoDAsync_v2", "cuLaunchKernel", "cuGraphLaunch", "cuGraphInstantiateWithFlags"}
    assert_right(device.take(result, device.stream()), inputs)
    capsule = result.__dlpack__(dl_device=(1, 0))
    assert_right(np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule)), inputs)


def check_views(path, device, model):
    """Any order of axes, with steps, offsets, reversals and broadcasts."""
    for _ in range(40):
        order, steps = RANDOM.permutation(3), RANDOM.choice([1, 1, 1, 2, -1, 0], 3)
        whole = RANDOM.standard_normal([2 * SHAPE[axis] + 1 if steps.prod() != 1 else SHAPE[axis] for axis in order])
        view = whole.astype(np.float32).transpose(np.argsort(order))
        view = view[tuple(slice(None, None, step) if step else slice(1, 2) for step in steps)]
        inputs = sample() | {"x1": np.broadcast_to(view[-3:, -4:, -5:], SHAPE)}
        assert_right(only(model.run(inputs | {"x1": device.put(inputs["x1"], is_temporary=True)})).numpy(), inputs)


def check_streams_take_turns_and_outputs_last(path, device, model):
    streams, samples, results = [device.stream(), 0, device.stream(True)], [sample() for _ in range(9)], []
    with luthier.load(path) as other:
        for number, inputs in enumerate(samples):
            given = on(device, inputs, is_temporary=True) if number % 4 else {k: x.copy() for k, x in inputs.items()}
            results.append(only(other.run(given, SimpleNamespace(cuda_stream=streams[number % 3]))))
            if not number % 4:
                given["x1"][...] = 0
        assert_right(device.take(results[4], device.stream()), samples[4])
        assert_right(only(other.run(inputs := sample())), inputs)
        chained = only(model.run(samples[0] | {"x1": only(other.run(samples[1], streams[0]))}, streams[2]))
    del other
    gc.collect()
    for result, inputs in zip(results, samples, strict=True):
        assert_right(device.take(result), inputs)
    assert_right(chained.numpy(), samples[0] | {"x1": results[1].numpy()})


def check_a_run_follows_the_last_and_precedes_its_readers(path, device, model):
    samples = [sample(), sample()]
    with device.counting() as queued:
        first, second = (only(model.run(on(device, inputs), device.stream())) for inputs in samples)
    with device.counting() as done:
        assert_right(device.take(second, device.stream()), samples[1])
    assert (queued["waits"], queued["copies"], done["copies"]) == (0, 0, 2 * 3)
    assert_right(first.numpy(), samples[0])


def check_memory_is_reused_only_after_its_readers(path, device, model):
    with luthier.load(path) as other:
        stream, reader, inputs = device.stream(), device.stream(), sample()
        taken = device.start_taking(only(other.run(on(device, inputs), stream)), reader)
        given = on(device, sample())
        with device.counting() as counts:
            for _ in range(100):
                other.run(given, stream)
        assert given["x0"].lent - given["x0"].returned <= 64 and "cuMemAlloc_v2" not in counts
        device.call("StreamSynchronize", reader)
        assert_right(taken, inputs)


def check_errors_in_data(path, device, model):
    with pytest.raises(UsageError, match=r"out of range[^(]*$"):
        model.run(on(device, bad_sample()))
    for waits in (model.synchronize, lambda: model.run(sample())):
        model.run(on(device, bad_sample()), stream := device.stream())
        later = only(model.run(on(device, inputs := sample()), stream))
        with pytest.raises(UsageError, match=r"out of range.*one of the runs since the last wait"):
            waits()
        model.synchronize()
        assert_right(later.numpy(), inputs)


def check_refusals(path, device, model):
    def refused(pattern, inputs, stream=None, model=model):
        with pytest.raises(UsageError, match=pattern):
            model.run(inputs, stream)

    given = on(device, inputs := sample())
    refused("expected dtype float32, got float64", given | {"x1": device.put(np.zeros(SHAPE))})
    refused(r"expected shape \[3\], got \[2\]", given | {"x0": device.put([1, 2])})
    refused("missing input", {"x0": given["x0"]})
    refused("version 2 of DLPack", given | {"x0": device.put([1, 2, 3], version=(2, 0))})
    refused("give a CUDA stream", given, "default")
    for is_blocking in (False, True):
        model.run(given, 0 if is_blocking else (stream := device.stream()))
        stream = device.stream(True) if is_blocking else stream
        ready = {name: SimpleNamespace(__dlpack_device__=x.__dlpack_device__) for name, x in given.items()}
        for name, tensor in given.items():
            ready[name].__dlpack__ = lambda capsule=tensor.__dlpack__(), **_: capsule  # noqa: B008
        device.call("StreamBeginCapture_v2", stream, 0)
        refused("being captured", ready, 0 if is_blocking else stream)
        device.call("StreamEndCapture", stream, ctypes.byref(ctypes.c_void_p()))
    with Device(1) as second, luthier.load(path, gpu=1) as far:
        refused("on CUDA device 1, and the model on 0", on(second, inputs))
        assert_right(second.take(only(far.run(on(second, inputs)))), inputs)
    with luthier.load(path, variant=model.description["variants"][-1]["name"]) as on_processor:
        refused("is on a CUDA device.*\n.*--target cuda", given, model=on_processor)
        refused("cannot run on a CUDA stream", inputs, 0, model=on_processor)
        on_processor.synchronize()


class Caller:
    """Calls the prefixed functions, as a C program does."""

    def __init__(self, path, variant=None):
        self.library, self.context, self.error = ctypes.CDLL(path), ctypes.c_void_p(), abi.CError()
        options = abi.COptions(ctypes.sizeof(abi.COptions), variant=variant)
        assert self.library.model_open(ctypes.byref(options), ctypes.byref(self.context), None) == 0

    def run(self, addresses, stream):
        tensors = [
            abi.CTensor(None, dtype, len(shape), shape, address, size)
            for (dtype, shape, size), address in zip([(7, (3,), 24), *[(1, SHAPE, 240)] * 2], addresses, strict=True)
        ]
        arguments = (abi.CTensor * 2)(*tensors[:2]), ctypes.c_size_t(2), ctypes.byref(tensors[2]), ctypes.c_size_t(1)
        error = ctypes.byref(self.error)
        status = self.library.model_run_on_stream(self.context, *arguments, ctypes.c_void_p(stream), error)
        return f"{status} {self.error.message.decode()}" if status else None


def check_the_c_functions(path, device, model):
    caller, inputs, stream, result = Caller(path), sample(), device.stream(), np.zeros(SHAPE, np.float32)
    addresses = [device.put(array).precede(stream) for array in (*inputs.values(), result.copy())]
    assert caller.run(addresses, stream) is None
    assert_right(device.read(addresses[2], result, stream), inputs)
    pinned = device.make("MemAllocHost_v2", 240)
    for host in (result.ctypes.data, pinned):
        assert '1 output "Sub1_0": 0x' in caller.run([*addresses[:2], host], stream)
        assert "is not in a GPU's memory" in caller.run([addresses[0], host, addresses[2]], stream)
    device.call("MemFreeHost", pinned)
    with Device(1) as second:
        message = caller.run([second.put(inputs["x0"]).base, *addresses[1:]], stream)
        assert message == '1 input "x0": it is on CUDA device 1, and the model runs on device 0'
        assert "1 the stream is not of the primary context of CUDA device 0" in caller.run(addresses, second.stream())
    assert caller.run([device.put(bad_sample()["x0"]).precede(1), *addresses[1:]], None) is None
    assert [caller.library.model_synchronize(caller.context, None) for _ in range(2)] == [4, 0]
    short_lived = device.make("StreamCreate", 1)
    assert caller.run(addresses, short_lived) is None
    device.call("StreamDestroy_v2", short_lived)
    caller.library.model_close(caller.context)
    on_processor = Caller(path, model.description["variants"][-1]["name"].encode())
    assert "1 streams and device pointers need a CUDA variant" in on_processor.run(addresses, stream)
    assert on_processor.library.model_synchronize(on_processor.context, None) == 0
    on_processor.library.model_close(on_processor.context)


def check_threads(path, device, model):
    def work(runner, stream, inputs, given):
        assert_right(only(runner.run(inputs)), inputs)
        assert_right(device.take(only(runner.run(given, stream)), stream), inputs)

    with luthier.load(path) as other, ThreadPoolExecutor(4) as pool:
        jobs = [((model, other)[n % 2], device.stream(), x := sample(), on(device, x)) for n in range(24)]
        list(pool.map(lambda job: work(*job), jobs))


def check_a_forked_child(path, device, model):
    result = only(model.run(given := on(device, sample())))
    if not (child := os.fork()):
        status = 1
        try:
            for use in (lambda: model.run(sample()), lambda: model.run(given), result.numpy, model.synchronize):
                with pytest.raises(DeviceError, match="forked"):
                    use()
            model.close()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def check_the_driver_failing(path, device, model):
    """Each call fails in turn. Luthier either says so or does without it, and the next runs are right."""
    optional = "GraphCreate GraphAddKernelNode_v2 GraphAddMemcpyNode GraphInstantiateWithFlags MemAllocHost_v2"
    optional += " GraphUpload"
    needed = "GraphLaunch LaunchKernel MemcpyHtoDAsync_v2 MemcpyDtoHAsync_v2 MemcpyDtoDAsync_v2 MemAlloc_v2"
    needed += " EventCreate EventRecord StreamWaitEvent StreamGetCtx PointerGetAttributes"
    given, stream = {name: only(model.run(sample(), 0)) for name in ["x1"]}, device.stream()
    inputs = sample() | {"x1": given["x1"].numpy()}

    def use(library):
        for _ in range(2):
            assert_right(only(library.run(inputs)), inputs)
        result = only(library.run(inputs | given, stream))
        library.synchronize()
        return result

    for name in (optional + " " + needed).split():
        for number in count(1):
            library, start = None, device.driver.stand_in_count(symbol := f"cu{name}".encode())
            device.driver.stand_in_fail(symbol, ctypes.c_long(number), 1)
            try:
                use(library := luthier.load(path, variant=model.variant))
                has_failed = False
            except LuthierError as error:
                has_failed = "CUDA_ERROR_INVALID_VALUE" in error.message
            was_reached = device.driver.stand_in_count(symbol) >= start + number
            device.driver.stand_in_fail(symbol, ctypes.c_long(0), 0)
            assert has_failed == (was_reached and name in needed.split()), (name, number)
            if library:
                assert_right(use(library).numpy(), inputs)
                library.close()
            if not was_reached:
                assert number > 1, name
                break


def check_all(folder):
    build(path := str(Path(folder) / "model.so"))
    for name, check in globals().items():
        if name.startswith("check_") and check is not check_all:
            with Device() as device, luthier.load(path) as model:
                check(path, device, model)
                gc.collect()


def test_a_model_of_fixed_shapes(tmp_path):
    """In one process, which ends with an error if anything of the driver's is left."""
    StandIn(tmp_path / "stand-in").call(check_all, str(tmp_path), cards="61 61")
