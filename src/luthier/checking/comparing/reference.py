"""Opens ONNX Runtime, with its telemetry off. It only ever gives answers and times to compare with."""

import os
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from luthier.errors import UsageError, install_command

# Its idle threads would otherwise spin through another engine's turn.
TAKING_TURNS = {"session.force_spinning_stop": "1"}
# On x86 without VNNI, its usual products of bytes saturate.
EXACT_BYTES = {"session.x64quantprecision": "1"}
SIDE_FILES = "session.model_external_initializers_file_folder_path"


def import_onnxruntime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it reports usage otherwise
    try:
        import onnxruntime
    except ImportError as error:
        cause = "is not installed" if error.name == "onnxruntime" else f"cannot be imported: {error}"
        raise UsageError(f"ONNX Runtime {cause}", f"install it with: {install_command('onnxruntime')}") from None
    module: ModuleType = onnxruntime
    return module


def open_session(
    model: Path | bytes, threads: int = 0, settings: Mapping[str, str] | None = None, optimised: bool = True
) -> Any:
    """Return an `onnxruntime.InferenceSession` on the processor. With 0 threads, it chooses how many."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4  # it raises what it would log
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in (settings or {}).items():
        options.add_session_config_entry(key, value)
    source = model if isinstance(model, bytes) else str(model)
    # With a fallback, it would print its error to standard output and try the same again.
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"], enable_fallback=0)
