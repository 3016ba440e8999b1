"""The numeric operators of ai.onnx.ml, which scikit-learn's and Core ML's converters put at the ends of networks."""

from collections.abc import Callable
from math import pi, sqrt

import numpy as np
import onnx

from luthier.errors import quoted
from luthier.frontend.calls import Converter, NodeCall, standard
from luthier.frontend.declarations import declares
from luthier.frontend.operators.elementwise import floating
from luthier.frontend.refusals import Refusal, Unsupported
from luthier.graph.nodes import Value
from luthier.ir.types import FLOAT32, FLOAT64, INT64

CLASSICAL = "ai.onnx.ml"
_TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT")


def _classical(operator: str) -> Callable[[Converter], Converter]:
    return declares(CLASSICAL, operator, onnx.defs.get_schema(operator, 1, CLASSICAL))


def _features(call: NodeCall) -> Value:
    if len((x := call.inputs[0]).shape) not in (1, 2):
        raise ValueError(f"its input of shape {list(x.shape)} is neither a row of features nor a matrix of them")
    return x


@_classical("Scaler")
def scaler(call: NodeCall) -> Value:
    x = call.cast(call.inputs[0], FLOAT64 if call.inputs[0].dtype == FLOAT64 else FLOAT32)
    offset, scale = (call.constant(call.attributes.get(name, ()), x.dtype) for name in ("offset", "scale"))
    message = f"{offset.size} offsets and {scale.size} scales do not fit an input of shape {list(x.shape)}"
    if offset.size != scale.size or not x.shape:
        raise ValueError(message)
    if scale.size != 1:
        call.require_equal(scale.size, _features(call).shape[-1], message)
    return call.cast(call.apply("multiply", call.apply("subtract", x, offset), scale), FLOAT32)


@_classical("Normalizer")
def normaliser(call: NodeCall) -> Value:
    x, norm = call.cast(_features(call), FLOAT32), call.attributes["norm"]
    if norm not in ("MAX", "L1", "L2"):
        raise ValueError(f"the norm {quoted(norm)} is not MAX, L1 or L2")
    if norm != "MAX":
        return standard(call, "LpNormalization", x, p=int(norm[1]), axis=-1)
    largest = call.apply("reduce_max", x, axes=(len(x.shape) - 1,), keep=True)
    is_zero = call.apply("equal", largest, call.constant(0, FLOAT32))
    return call.apply("where", is_zero, x, call.apply("divide", x, largest))


@_classical("Binarizer")
def binariser(call: NodeCall) -> Value:
    (x,) = call.inputs
    wide = floating(call, x)
    return call.cast(call.apply("less", call.constant(call.attributes["threshold"], wide.dtype), wide), x.dtype)


@_classical("ArrayFeatureExtractor")
def feature_extractor(call: NodeCall) -> Value:
    x, indices = call.inputs
    picked = standard(call, "Gather", x, call.reshape(indices, (indices.size,)), axis=-1)
    return call.reshape(picked, (1, picked.size)) if len(x.shape) == 1 else picked


def _scores(call: NodeCall, count: int) -> Value:
    """Return so many linear functions of each row."""
    x = call.cast(_features(call), FLOAT32)
    rows = x if len(x.shape) == 2 else call.reshape(x, (1, x.size))
    weights, intercepts = (call.attributes.get(name, ()) for name in ("coefficients", "intercepts"))
    message = (
        f"{len(weights)} coefficients and {len(intercepts)} intercepts do not fit "
        f"{count} results from an input of shape {list(x.shape)}"
    )
    if count < 1 or len(weights) % count or len(intercepts) not in (0, count):
        raise ValueError(message)
    call.require_equal(len(weights) // count, rows.shape[1], message)
    product = call.apply("matmul", rows, call.constant(np.reshape(weights, (count, -1)), FLOAT32), transposed=True)
    return call.apply("add", product, call.constant(intercepts, FLOAT32)) if intercepts else product


def _transform(call: NodeCall) -> str:
    if (transform := call.attributes["post_transform"]) not in _TRANSFORMS:
        raise ValueError(f"the post_transform {quoted(transform)} is none of {', '.join(_TRANSFORMS)}")
    return str(transform)


def _transformed(call: NodeCall, scores: Value) -> Value:
    match _transform(call):
        case "LOGISTIC":
            return call.apply("sigmoid", scores)
        case "SOFTMAX":
            return call.apply("softmax", scores, axis=1)
        case "SOFTMAX_ZERO":  # a score of zero stays zero
            is_zero = call.apply("less_or_equal", call.apply("abs", scores), call.constant(1e-7, FLOAT32))
            hidden = call.apply("where", is_zero, call.constant(-np.inf, FLOAT32), scores)
            return call.apply("softmax", hidden, axis=1)
        case "PROBIT":
            return _probit(call, scores)
    return scores


def _probit(call: NodeCall, share: Value) -> Value:
    """Winitzki's approximation of the inverse error function, which ONNX Runtime and ONNX's reference use too."""

    def line(x: Value, slope: float, offset: float = 0) -> Value:
        return call.plus(call.times(x, slope), offset)

    x, shape = line(share, 2, -1), 0.147
    log = call.apply("log", call.apply("multiply", line(x, -1, 1), line(x, 1, 1)))
    middle = line(log, 0.5, 2 / (pi * shape))
    root = call.apply("sqrt", call.apply("add", call.apply("multiply", middle, middle), line(log, -1 / shape)))
    sign = call.apply("sign", x)
    size = call.apply("sqrt", call.apply("abs", call.apply("subtract", root, middle)))
    return line(call.apply("multiply", sign, size), sqrt(2))


@_classical("LinearRegressor")
def linear_regressor(call: NodeCall) -> Value:
    targets = call.attributes["targets"]
    if targets == 1 and (transform := _transform(call)) not in ("NONE", "PROBIT"):
        raise Unsupported(f"{transform} of one target, which ONNX Runtime ignores and ONNX does not,")
    return _transformed(call, _scores(call, targets))


@_classical("LinearClassifier")
def linear_classifier(call: NodeCall) -> list[Value]:
    if call.attributes.get("classlabels_strings"):
        raise Refusal("its labels are strings, which are not supported", "export the model with integers as labels")
    labels, count = call.attributes.get("classlabels_ints", ()), len(call.attributes.get("intercepts", ()))
    if len(labels) != max(count, 2):
        raise ValueError(f"it has {len(labels)} labels for {count} intercepts")
    scores = _scores(call, count)
    if count > 1:
        best = call.apply("position_of_extreme", scores, axis=1, keep=False, largest=True, last=False)
        return [call.apply("gather", call.constant(labels, INT64), best, axis=0), _transformed(call, scores)]
    # One score is for the second of two classes.
    if (transform := _transform(call)) not in ("NONE", "LOGISTIC"):
        raise Unsupported(f"{transform} of one score")
    is_second = call.apply("less", call.constant(0, FLOAT32), call.reshape(scores, scores.shape[:1]))
    label = call.apply("where", is_second, call.constant(labels[1], INT64), call.constant(labels[0], INT64))
    second = _transformed(call, scores)
    return [label, call.apply("concat", call.apply("subtract", call.constant(1, FLOAT32), second), second, axis=1)]
