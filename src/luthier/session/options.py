"""Reads ONNX Runtime's options, or objects like them. One that would change the answers is refused."""

import logging
import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import numpy as np

from luthier.errors import UsageError, listed
from luthier.session.interface import MARK, Interface
from luthier.target import default_threads, usable_cores

CPU = "CPUExecutionProvider"

_CHANGE_ANSWERS = (
    "mlas.enable_gemm_fastmath_arm64_bfloat16",
    "optimization.enable_gelu_approximation",
    "session.model_external_initializers_file_folder_path",
)
_WRITE_FILES = {"optimized_model_filepath": "", "enable_profiling": False}  # with the values that write none


def threads_of(options: Any) -> int:
    """Return `intra_op_num_threads`, but no more than there are cores."""
    given = getattr(options, "intra_op_num_threads", 0) or 0
    if not hasattr(given, "__index__") or given < 0:
        raise UsageError(f"intra_op_num_threads is {given!r:.80}", "give a whole number, or 0 for one on each core")
    return min(operator.index(given), usable_cores("all")) or default_threads()


def check_providers(providers: Sequence[Any] | None, options: Any) -> None:
    """Any provider gives the same answers, so Luthier stands in for all, unless the program forbids the processor."""
    given = [providers] if isinstance(providers, str) else providers or ()
    names = [provider if isinstance(provider, str) else provider[0] for provider in given]
    if _entry(options, "session.disable_cpu_ep_fallback") and CPU not in names:
        raise UsageError(
            "session.disable_cpu_ep_fallback forbids the processor, and a session runs only there",
            "leave that entry out, or build a library for the GPU with luthier.tune and run it with luthier.load",
        )
    if others := [name for name in names if name != CPU and name != "AzureExecutionProvider"]:
        logging.getLogger("luthier").warning("this session runs on the processor, and not on %s", listed(others))


def check_options(options: Any, interface: Interface) -> None:
    if entry := next((key for key in _CHANGE_ANSWERS if _entry(options, key)), None):
        raise UsageError(f"{entry} would change the answers, and a session cannot honour it", "leave that entry out")
    for name in _WRITE_FILES:
        if getattr(options, name, None):
            logging.getLogger("luthier").warning("%s is ignored, so no such file is written", name)
    is_onnx_runtimes = any(kind.__module__.startswith("onnxruntime.") for kind in type(options).__mro__)
    if is_onnx_runtimes and interface.marks and (replaced := _replaced(options, interface.marks)):
        raise UsageError(
            f"the options replace {replaced}, and a session cannot read the new values",
            "leave out add_initializer and add_external_initializers, and save the model with the new weights",
        )


def check_run_options(options: Any, interface: Interface) -> None:
    if getattr(options, "terminate", False):
        raise UsageError("the run options have terminate set", "set it to False to run again")
    if interface.overridable and hasattr(options, "add_active_adapter"):
        raise UsageError(
            "run options may hold adapters for this model, which a session cannot read",
            "leave the run options out, and give an adapter's weights among the inputs",
        )


def _entry(options: Any, key: str) -> bool:
    """Whether a configuration entry is set, to anything but 0."""
    try:
        return options.get_session_config_entry(key) not in (None, "", "0")
    except (AttributeError, KeyError, RuntimeError):  # the last is how ONNX Runtime says that it is not
        return False


def _replaced(options: Any, marks: bytes) -> str | None:
    """Return which initializers the options replace, if any.

    Nothing reads that back from ONNX Runtime's options but a session of its own. So one is given the marks.
    """
    runtime = import_module("onnxruntime.capi.onnxruntime_inference_collection")
    errors = import_module("onnxruntime.capi.onnxruntime_pybind11_state")
    try:
        with _without_files(options):
            session = runtime.InferenceSession(marks, options, [CPU])
    except errors.Fail as error:
        return "external initializers" if "nitializer" in str(error) else None
    outputs = zip(session.get_outputs(), session.run(None, {}), strict=True)
    found = [output.name for output, value in outputs if not np.array_equal(value, MARK)]
    return listed(found) if found else None


@contextmanager
def _without_files(options: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for name, off in _WRITE_FILES.items():
            if value := getattr(options, name):
                stack.callback(setattr, options, name, value)
                setattr(options, name, off)
        yield
