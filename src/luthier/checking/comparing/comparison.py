"""Runs a library and its ONNX model on the same inputs."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf, isfinite, sqrt
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from luthier.api.arrays import Arrays
from luthier.api.inputs import model_inputs
from luthier.checking.comparing.differences import error_of
from luthier.checking.comparing.findings import Diagnosis, Layer, Node, Output, Run, remark_on
from luthier.checking.comparing.original import Original
from luthier.checking.comparing.timing import Engine, time_in_turns
from luthier.checking.comparing.tracing import Trace, Tracer
from luthier.checking.comparing.weights import stale_nodes
from luthier.devices.remote_model import RemoteModel
from luthier.errors import ModelError, UsageError, flag_name, listed
from luthier.frontend.inputs import constant_arrays, fed_inputs
from luthier.frontend.wording import node_name
from luthier.library import abi
from luthier.library.sizes import plan_for, with_fresh_state
from luthier.options.running import RunOptions
from luthier.runtime import Model
from luthier.target.hardware import half_of

TOLERANCES = {"f32": 1e-3, "f16": 3e-2, "bf16": 5e-2, "int8": 5e-2}
# Where values are rounded to bytes, near ties grow into noise, and far more in some models than in others.
_LOOSEST = 0.5
_LARGEST_HALF = 65504.0
_GROWTH = 10


class EngineComparison:
    """Making one runs both engines, and judges the library's `outputs`."""

    def __init__(
        self,
        original: Original,
        model: Model | RemoteModel,
        library: Path,
        options: RunOptions,
        consts: Mapping[str, Any],
        tolerance: float | None = None,
    ) -> None:
        self._original, self._model, self._library, self._options = original, model, library, options
        self._variant = next(entry for entry in model.description["variants"] if entry["name"] == model.variant)
        self._states = {pair["input"]: pair["output"] for pair in model.description.get("state", ())}
        self._check_names(consts)
        self._session = original.open(model.threads, exact=original.is_quantised)

        gpu = self._variant["gpu"]
        half = "f16" if gpu and gpu.get("half") else "" if gpu else half_of(self._variant["features"])
        kinds = filter(None, ("f32", half, "f16" * original.has_halves))
        self.precision = "int8" if original.is_quantised else max(kinds, key=TOLERANCES.__getitem__)

        # A cache is seeded, so that a run reads it. Other state comes of a first run, so that what that writes counts.
        grows = any(pair["growing"] for pair in model.description.get("state", ()))
        is_local = isinstance(model, Model)
        arrays = model_inputs(model, options, self._start_and_run, with_state=is_local and grows)
        folded = {name: arrays.pop(name) for name in model.description["folded_inputs"] if name in arrays}
        self._consts = self._constants({**folded, **consts})
        self._seeded = {name: arrays.pop(name) for name in self._states if name in arrays and options.input is None}
        self.inputs = arrays
        found = self._start_and_run(self.inputs | self._seeded)
        self._feeds = [self.inputs | self._consts | (self._seeded or self._fresh_state())]
        expected = original.run(self._session, self._feeds[0])
        self._random = original.random_outputs(self._session, self._feeds[0], expected)
        self.tolerance = self._usual_tolerance(expected) if tolerance is None else tolerance
        # Lower precisions are bound to change the winner of a near tie.
        self._integer_tolerance = 0.0 if tolerance is None and self.precision == "f32" else self.tolerance
        self.outputs = self._judged(found, expected)
        if self._states and is_local and not grows and self.agrees and self._random.isdisjoint(self._states.values()):
            self._feeds.append(self._feeds[0] | {old: expected[new] for old, new in self._states.items()})
            later = self._judged(model.run(self.inputs), original.run(self._session, self._feeds[1]))
            self.outputs = [max(pair, key=_badness) for pair in zip(self.outputs, later, strict=True)]

    @property
    def agrees(self) -> bool:
        return not any(output.agrees is False for output in self.outputs)

    def run(self, seconds: float) -> Run:
        """Return the verdict, with the engines' median times over so many seconds. Both are called from Python."""
        run = Run({name: x.shape for name, x in self.inputs.items()}, self.agrees, self.tolerance, self.outputs)
        if not seconds or not isinstance(self._model, Model):
            return run
        session = self._original.open(self._model.threads, False) if self._original.is_quantised else self._session
        self._start(self._seeded)
        self._model.hold()
        engines: dict[str, Engine] = {
            "own": (self._model.run, [self.inputs]),
            "other": (partial(session.run, None), self._feeds[:1]),
        }
        own, other = map(median, time_in_turns(engines, seconds).values())
        return replace(run, luthier_ms=1e3 * own, onnxruntime_ms=1e3 * other, speedup=other / own)

    def diagnose(self) -> Diagnosis:
        """Find the nodes whose weights differ, which the inputs may not show, and any first layer that does."""
        stale = stale_nodes(self._original.path, self._consts, self._library, self._options.weights)
        if self.agrees:
            return Diagnosis(None, None, stale)
        try:
            return Diagnosis(self._layer(self._trace(), stale or ()), None, stale)
        except UsageError as error:
            nodes = (node for name in stale or () for node in self._original.nodes if node_name(node) == name)
            if node := next(nodes, None):
                return Diagnosis(Layer(node_name(node), node.op_type, None, "", None, None, None, []), None, stale)
            return Diagnosis(None, error.message, stale)

    def _check_names(self, consts: Mapping[str, Any]) -> None:
        graph, description = self._original.graph, self._model.description
        folded = description["folded_inputs"]
        for role, infos, own in (
            ("inputs", fed_inputs(graph, folded), [*(x.name for x in self._model.inputs), *self._states]),
            ("outputs", graph.output, [*(x.name for x in self._model.outputs), *self._states.values()]),
        ):
            if set(names := [info.name for info in infos]) != set(own):
                raise ModelError(
                    f"{self._library} was not built from {self._original.name}: "
                    f"its {role} are {listed(own)}, and the model's are {listed(names)}",
                    "give the model that it was built from, or build a library from this one with `luthier compile`",
                )
        if others := [name for name in consts if name not in folded]:
            raise UsageError(
                f"--const names {listed(others)}, which {self._library} was not built to have as a constant",
                "give the inputs that it takes with --input",
            )

    def _constants(self, given: Mapping[str, Any]) -> Arrays:
        """Return the inputs that became constants. A library does not say what their values were."""
        names = [info.name for info in fed_inputs(self._original.graph, given)]
        if missing := [name for name in names if name in self._model.description["folded_inputs"]]:
            flags = " ".join(f"--const {shlex.quote(f'{flag_name(name)}=VALUE')}" for name in missing)
            raise UsageError(
                f"{self._library} has {listed(missing)} built in, and ONNX Runtime needs the same",
                f"give the constants that the library was built with: {flags}",
            )
        return constant_arrays(self._original.graph, given, self._original.name)

    def _fresh_state(self) -> Arrays:
        if not self._states:
            return {}
        plan = plan_for(self._variant, self.inputs)
        assert plan, "the library has run them"
        shapes = with_fresh_state(plan, {name: array.shape for name, array in self.inputs.items()})
        return {x["name"]: np.zeros(shapes[x["name"]], abi.numpy_dtype(x["dtype"])) for x in plan["state"]}

    def _start(self, state: Arrays) -> None:
        if isinstance(self._model, Model):
            self._model.reset()
            if state:
                self._model.hold(state)

    def _start_and_run(self, arrays: Arrays) -> Arrays:
        state = {name: arrays[name] for name in self._states if name in arrays and self._options.input is None}
        self._start(state)
        return self._model.run({name: array for name, array in arrays.items() if name not in state})

    def _usual_tolerance(self, expected: Arrays) -> float:
        runs = self._original.nudged_outputs(self._feeds[0], self._model.threads) if self.precision == "int8" else ()
        names = [tensor.name for tensor in self._model.outputs if tensor.name not in self._random]
        # Twice the noise, and more where few elements make it uncertain.
        margins = {name: 2 + 4 / sqrt(expected[name].size or 1) for name in names}
        limits = (margins[name] * error_of(outputs[name], expected[name], True) for outputs in runs for name in names)
        return max(TOLERANCES[self.precision], min(round(max(filter(isfinite, limits), default=0.0), 2), _LOOSEST))

    def _judged(self, found: Arrays, expected: Arrays) -> list[Output]:
        if self._random.issuperset(found):
            raise UsageError(
                f"every output of {self._original.name} is random, and ONNX Runtime draws other numbers",
                "if an input scales the noise, make it 0 with --input; `luthier bench` times the library alone",
            )
        limits = (self.tolerance, self._integer_tolerance, self._original.is_quantised)
        return [
            Output(name, array.dtype.name, array.shape, None, None, "")
            if name in self._random
            else Output.judged(name, array, expected[name], *limits)
            for name, array in found.items()
        ]

    def _trace(self) -> Trace:
        """Raises UsageError with the reason, if there is none."""
        if not isinstance(self._model, Model):
            raise UsageError("a library's kernels can be observed only on this machine")
        if not any("result" in kernel for plan in self._variant["plans"] for kernel in plan["kernels"]):
            raise UsageError("the library does not describe its kernels' results; one that is built again will")
        wrong = [output for output in self.outputs if output.agrees is False]
        # An error may have grown on its way. But in a lower precision, right layers are not far below the tolerance.
        limit = min(self.tolerance, max(map(_badness, wrong))[1] / (_GROWTH if self.precision == "f32" else 1))
        self._start(self._seeded)
        for number, feeds in enumerate(self._feeds, 1):
            ends = [output.name for output in wrong] if number == len(self._feeds) else self._states.values()
            tracer = Tracer(*self._original.layers(feeds, self._model.threads), self._original.is_quantised)
            if trace := tracer.trace(self._model.kernel_results(self.inputs), ends, limit):
                return trace
        raise UsageError("no kernel that leads to those outputs has a result that is like a node's and differs from it")

    def _layer(self, trace: Trace, stale: Sequence[str]) -> Layer:
        chief = next((node for node in trace.nodes if node_name(node) in stale), trace.chief)
        suspect, kernel = trace.suspect, trace.suspect.kernel
        remark = remark_on(suspect.found.ravel(), trace.expected.ravel())
        largest = float(np.abs(np.nan_to_num(trace.expected.astype(np.float64), posinf=0, neginf=0)).max(initial=0))
        if largest > _LARGEST_HALF and self.precision == "f16":
            remark = f"its values reach {largest:.3g}, and float16 ends at {_LARGEST_HALF:,.0f}"
        return Layer(
            node_name(chief),
            chief.op_type,
            suspect.error if isfinite(suspect.error) else None,
            remark,
            kernel["summary"],
            kernel["algorithm"],
            kernel["task"] if kernel["task"] >= 0 else None,
            [Node(node_name(node), node.op_type) for node in trace.nodes if node is not chief],
        )


def _badness(output: Output) -> tuple[bool, float]:
    return output.agrees is False, inf if output.error is None else output.error
