"""`luthier.InferenceSession`, which stands in for ONNX Runtime's class of that name.

A session whose library is in the cache imports neither onnx nor LLVM: only `importing` and `compiling` do.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from luthier.errors import LuthierError, UsageError, listed, quoted
from luthier.session.interface import ModelMetadata, NodeArg
from luthier.session.libraries import Libraries
from luthier.session.models import Source, StoredModel
from luthier.session.options import CPU, check_options, check_providers, check_run_options, threads_of

if TYPE_CHECKING:
    from luthier.api.tuning import TuneResult
    from luthier.options.values import Duration


class InferenceSession:
    """Runs an ONNX model, from a path or from bytes, on this machine's processor. Threads may share one.

    A run compiles a library if none in the cache takes its sizes. Other keywords of ONNX Runtime's change no answer,
    and are ignored.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **ignored: Any,
    ) -> None:
        threads = threads_of(sess_options)
        check_providers(providers, sess_options)
        model = StoredModel(path_or_bytes)
        self._interface = model.interface
        check_options(sess_options, self._interface)
        self._options = SimpleNamespace(intra_op_num_threads=0) if sess_options is None else sess_options
        self._libraries = Libraries(model, threads)
        self._outputs = [output.name for output in self._interface.outputs]

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[NDArray[Any]]:
        """Return the outputs of these names, or else all. An input is an array, a list or an OrtValue."""
        if run_options is not None:
            check_run_options(run_options, self._interface)
        if output_names and (unknown := [name for name in output_names if name not in self._outputs]):
            subject = "a string, not a list" if isinstance(output_names, str) else f"{quoted(unknown[0])}, no output"
            raise UsageError(f"output_names has {subject}", f"give None, or a list from {listed(self._outputs)}")
        try:
            results = self._libraries.run(self._interface.arrays(input_feed))
        except LuthierError as error:
            if error.hint and " --" in error.hint:  # a session has no flags
                error.hint = "check that the model takes inputs of these sizes and values"
                error.args = (error.message, error.hint)
            raise
        return [results[name] for name in output_names or self._outputs]

    def tune(self, time: Duration | None = None, trials: int | None = None) -> TuneResult:
        """Tune for the sizes that this session has met, within a budget as in `luthier.tune`.

        This session and later ones then run the result. Calling it again resumes.
        """
        return self._libraries.tune(time, trials)

    @property
    def libraries(self) -> list[Path]:
        """The files of the libraries that are open, for `luthier inspect` and `luthier bench`."""
        return self._libraries.paths

    def get_inputs(self) -> list[NodeArg]:
        return [tensor.copy() for tensor in self._interface.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [tensor.copy() for tensor in self._interface.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Return the inputs that have a default. Each value that is fed for one gets a library of its own."""
        return [tensor.copy() for tensor in self._interface.overridable]

    def get_modelmeta(self) -> ModelMetadata:
        return self._interface.metadata

    def get_providers(self) -> list[str]:
        """Return ONNX Runtime's name for the processor, by which programs tell where tensors belong."""
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Mapping[Any, Any]] | None = None
    ) -> None:
        check_providers(providers, self._options)

    def get_session_options(self) -> Any:
        return self._options
