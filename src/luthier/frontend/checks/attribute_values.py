"""The values that attributes may take, which ONNX's schemas give only in prose."""

from collections.abc import Callable, Mapping
from math import isnan
from typing import Any

from onnx import TensorProto

from luthier.errors import quoted

# A test of a value, and what passes it in words.
Rule = tuple[Callable[[Any], bool], str]


def _one_of(*words: str) -> Rule:
    return lambda value: value in words, f"{', '.join(words[:-1])} or {words[-1]}"


_POSITIVE: Rule = (lambda value: value > 0, "positive")
_NOT_NEGATIVE: Rule = (lambda value: value >= 0, "0 or more")
_EXTENTS: Rule = (lambda values: bool(values) and 0 < min(values) <= max(values) < 2**31, "a list from 1 to 2^31 - 1")
_AMOUNTS: Rule = (lambda values: bool(values) and min(values) >= 0, "a list with no negative number")
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
# Engines disagree on other numbers: some take any but 0 for true, and some only 1.
_FLAGS = (
    "across_channels", "align_corners", "allowzero", "antialias", "ceil_mode", "center_point_box", "count_include_pad",
    "detect_negative", "detect_positive", "exclude_outside", "exclusive", "fmod", "input_forget", "inverse",
    "interleaved", "is_causal", "keepdims", "largest", "layout", "new_axis", "noop_with_empty_axes",
    "normalize_variance", "onesided", "periodic", "reverse", "rotary_interleaved", "select_last_index", "sorted",
    "spatial", "storage_order", "training_mode", "upper",
)  # fmt: skip
# By attribute, or by operator and attribute, which goes first.
_RULES: Mapping[str, Rule] = {
    **dict.fromkeys(_FLAGS, (lambda value: value in (0, 1), "0 or 1")),
    **dict.fromkeys(("strides", "dilations"), _EXTENTS),
    "kernel_shape": (lambda values: min(values, default=0) > 0, "a list of positive numbers"),
    **dict.fromkeys(("pads", "output_padding", "output_shape"), _AMOUNTS),
    **dict.fromkeys(("clip", "num_outputs", "spatial_scale"), _POSITIVE),
    **dict.fromkeys(("sampling_ratio", "softcap"), _NOT_NEGATIVE),
    **dict.fromkeys(
        ("directions", "scan_input_directions", "scan_output_directions"),
        (lambda values: set(values) <= {0, 1}, "a list of 0 and 1"),
    ),
    "stash_type": (lambda value: value in _FLOATS, "the number of a float type"),
    "keep_aspect_ratio_policy": _one_of("stretch", "not_larger", "not_smaller"),
    "Celu alpha": (lambda value: value != 0, "other than 0"),
    "Pad mode": _one_of("constant", "reflect", "edge", "wrap"),
    "Pad pads": (lambda _: True, ""),
}
_MAY_BE_NAN = ("value", "value_float", "value_floats", "extrapolation_value")


def check_values(operator: str, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        entries = value if isinstance(value, tuple) else (value,)
        if name not in _MAY_BE_NAN and any(isinstance(entry, float) and isnan(entry) for entry in entries):
            raise ValueError(f"its attribute {name} holds NaN")
        if (rule := _RULES.get(f"{operator} {name}") or _RULES.get(name)) and not rule[0](value):
            shown = quoted(value) if isinstance(value, str) else list(value) if isinstance(value, tuple) else value
            raise ValueError(f"its attribute {name} is {shown}, and must be {rule[1]}")
    steps = map(max, *(attributes.get(name) or (1,) * 32 for name in ("strides", "dilations")))
    if any(extra >= step for extra, step in zip(attributes.get("output_padding", ()), steps, strict=False)):
        raise ValueError("its output_padding must be less than its strides or its dilations")
