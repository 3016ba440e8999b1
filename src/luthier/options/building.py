"""What `compile`, `tune` and `tasks` are all asked: a model, its shapes, the targets and the records."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from luthier.errors import UsageError, flag_name
from luthier.ir.extents import Dim
from luthier.options.declaring import PATH, SWITCH, Options, ValueType, literal, one_of, option, text, texts, whole
from luthier.options.dims import Dims, Range, as_dim, as_dims, dim_words
from luthier.options.paths import PathLike, as_path, records_paths
from luthier.options.values import as_tuple, parse_extents, parse_numbers
from luthier.target import stated_threads
from luthier.target.extensions import PRECISIONS, check_precision

if TYPE_CHECKING:
    from onnx import ModelProto

    from luthier.graph.nodes import Graph

Shape = Sequence[int | Range] | str
Shapes = Mapping[str, Shape | Sequence[Shape]] | Shape | Sequence[Shape]


def _check_names(names: Iterable[object]) -> None:
    for name in names:
        if not isinstance(name, str):
            raise UsageError(f"the input's name {name!r:.80} is not a string", 'quote it, as in {"0": ...}')


def _shapes(shapes: Shapes, flag: str) -> dict[str, Sequence[Sequence[int | Dim]]]:
    named = shapes if isinstance(shapes, Mapping) else {"": shapes}
    _check_names(named)
    found: dict[str, Sequence[Sequence[int | Dim]]] = {}
    for name, given in named.items():
        parts = as_tuple(given)
        are_several = parts and all(isinstance(part, Iterable) for part in parts)
        found[name] = [_shape(shape) for shape in (parts if are_several else [parts])]
    return found


def _shape(shape: Any) -> Sequence[int | Dim]:
    extents = parse_extents(shape) if isinstance(shape, str) else as_tuple(shape)
    if extents is None:
        raise UsageError(f"cannot read the shape {shape!r}", "give whole numbers, such as (1, 3, 224, 224)")
    return tuple(
        as_dim(extent, f"axis {axis} of --shape") if isinstance(extent, tuple | list | range | Dim) else extent
        for axis, extent in enumerate(extents)
    )


def _consts(consts: Any, flag: str) -> dict[str, Any]:
    if not isinstance(consts, Mapping):
        raise UsageError(f"consts is a {type(consts).__name__}", 'give a dict by name, such as {"rate": 16000}')
    _check_names(consts)
    return {
        name: as_path(value, "a constant") if isinstance(value, str | os.PathLike) else value
        for name, value in consts.items()
    }


def _state(state: Any, flag: str) -> tuple[str, ...]:
    """Return the flags' texts. Only the model's names can tell at which "=" one is to be split."""
    if isinstance(state, Mapping):
        _check_names((*state, *state.values()))
        return tuple("=".join(json.dumps(x) if "=" in x else flag_name(x) for x in pair) for pair in state.items())
    if not all(isinstance(word, str) for word in as_tuple(state)):
        raise UsageError(f"state is {state!r:.80}", 'give "auto", or outputs by input, such as {"h_in": "h_out"}')
    return as_tuple(state)


def _shape_words(shapes: Mapping[str, Sequence[Sequence[int | Dim]]]) -> Iterator[str]:
    for name, given in shapes.items():
        for shape in given:
            extents = ",".join(str(extent).replace(",", "/") for extent in shape) or "[]"
            yield f"{flag_name(name)}={extents}" if name else extents


def _const_words(consts: Mapping[str, Any]) -> list[str]:
    return [f"{flag_name(name)}={_constant_text(value)}" for name, value in consts.items()]


@dataclass(frozen=True)
class CompileOptions(Options):
    """The options that only `compile` has."""

    strict: bool = option(SWITCH, None, "Fail unless every task has a record of its own.", False)
    dump: Path | None = option(PATH, "DIR", "Write the result of each step, and each kernel's code, in numbered files.")


@dataclass(frozen=True)
class BuildOptions(Options):
    model: Path | ModelProto | Graph
    output: Path | None = None
    targets: tuple[str, ...] = option(
        texts("targets"),
        "TARGET",
        "host, x86-64-v2, x86-64-v3, x86-64-v4, x86-64 (all three), x86-64-windows, x86-64-android, "
        "aarch64-linux, aarch64-android, armv7-linux, armv7-android, opencl, cuda or a TVM string. "
        "Repeat it to add variants. Default: what the device reports.",
        default=(),
        flag="--target",
    )
    target_host: str | None = option(
        text("give a target's name, such as aarch64-android"),
        "TARGET",
        "The platform of a GPU target. Default: that of the CPU targets, or the device's.",
    )
    # Those of the only input may be under "".
    shapes: Mapping[str, Sequence[Sequence[int | Dim]]] = option(
        ValueType(_shapes, Shapes, list[str], _shape_words),
        "NAME=1,3,224,224",
        "An input's shape, in which an axis may be a range such as 32..960. Again adds a shape.",
        default={},
        flag="--shape",
    )
    dims: Mapping[str, Dim] = option(
        ValueType(as_dims, Dims, list[str], dim_words),
        "NAME=1..512",
        "Lets a named dimension vary. NAME=8 fixes it, and NAME=1..512@24,128 names its usual sizes. Repeatable.",
        default={},
        flag="--dim",
    )
    # A Path stands for the array in that file.
    consts: Mapping[str, Any] = option(
        ValueType(_consts, Mapping[str, Any], list[str], _const_words),
        "NAME=VALUE",
        "Makes an input a constant: numbers or an .npy file. Repeatable.",
        default={},
        flag="--const",
    )
    state: tuple[str, ...] = option(
        ValueType(_state, Mapping[str, str] | str, list[str]),
        "IN=OUT",
        "Keeps output OUT in the context as the next run's input IN. Repeatable. auto pairs the usual names of caches.",
        default=(),
    )
    threads: int | None = option(whole(), "N", "Threads to plan for, or to run on. Default: one for each usable core.")
    cores: str | None = option(
        ValueType(lambda value, flag: value, literal(("fast", "all", "slow"))),  # checked where cores are chosen
        "CLASS",
        "Where cores differ, those to use: fast (the default), all or slow.",
    )
    records: tuple[Path, ...] | None = option(
        ValueType(lambda value, flag: records_paths(value), PathLike | Iterable[PathLike], list[str]),
        "FILE",
        "Tuning records. Repeatable; tune appends to the first. Default: OUT.records.jsonl.",
    )
    precision: str = option(
        ValueType(lambda value, flag: check_precision(value), literal(PRECISIONS)),
        "TYPE",
        "The lowest that a task may use: f32, bf16 (AVX-512, ARMv8.6) or f16 (ARMv8.2, GPUs).",
        "f32",
    )
    no_winograd: bool = option(SWITCH, None, "Plain sums only, which take less memory than Winograd.", False)
    prefix: str | None = option(
        text("give a C name", "the prefix"), "NAME", 'Of the C functions. Default: the library\'s name without "lib".'
    )
    weights: str = option(
        one_of(("embed", "separate"), "use embed or separate"),
        "WHERE",
        "embed, or separate: in OUT.params, which `luthier weights` can replace.",
        "embed",
    )

    def __post_init__(self) -> None:
        if isinstance(self.model, str | os.PathLike):
            object.__setattr__(self, "model", as_path(self.model, "the model"))
        if self.output is not None:
            object.__setattr__(self, "output", as_path(self.output, "the output"))
        super().__post_init__()

    @property
    def library(self) -> Path:
        if self.output is None:
            raise UsageError("the library has no path", "give one that ends in .so")
        return self.output

    @property
    def default_records(self) -> Path:
        return self.library.with_suffix(".records.jsonl")

    @property
    def records_to_read(self) -> tuple[Path, ...]:
        """The records that were given, or else the file beside the output if it exists."""
        if self.records is None and self.output and os.path.exists(self.default_records):
            return (self.default_records,)
        return self.records or ()

    @property
    def sources(self) -> list[Path]:
        """The files that are only read."""
        return [source for source in (self.model, *self.consts.values()) if isinstance(source, Path)]

    @property
    def stated_threads(self) -> int | None:
        return stated_threads(self.targets) if self.threads is None else self.threads

    def tune_command(self, flags: Mapping[str, object] | None = None) -> str:
        """Return the shell command that tunes this model, with those of `flags` that are not None."""
        words = ["luthier", "tune", shell_word(self.model) if isinstance(self.model, Path) else "MODEL.onnx"]
        for flag, values in {"-o": self.output or "OUT.so", **self.flags(), **(flags or {})}.items():
            for value in as_tuple(values):
                if value is not None:
                    words += [flag] if value is True else [flag, shell_word(value)]
        return " ".join(words)


def _constant_text(value: Any) -> str:
    import numpy as np

    if isinstance(value, Path):
        return str(value) if parse_numbers(str(value)) is None else f"./{value}"
    if isinstance(value, np.ndarray) and value.size > 1:
        return "VALUES.npy"
    try:
        return json.dumps(np.asarray(value).tolist(), separators=(",", ":"))
    except (TypeError, ValueError):  # not numbers, which reading the model reports
        return "VALUE"


def shell_word(value: object) -> str:
    """Return one word of a shell command, on one line and with control characters escaped."""
    text = f"{value:.10g}" if isinstance(value, float) else str(value)
    if isinstance(value, Path) and text.startswith("-"):
        text = f"./{text}"
    if text.isprintable():
        return shlex.quote(text)
    plain = range(0x20, 0x7F)
    escaped = (chr(byte) if byte in plain and byte not in b"'\\" else f"\\{byte:03o}" for byte in os.fsencode(text))
    return f"$'{''.join(escaped)}'"


class BuildKeywords(TypedDict, total=False):
    """`BuildOptions` for type checkers, which cannot follow `with_keywords`."""

    targets: Iterable[str] | None
    shapes: Shapes | None
    dims: Dims | None
    consts: Mapping[str, Any] | None
    state: Mapping[str, str] | str | None
    threads: int | None
    records: PathLike | Iterable[PathLike] | None
    no_winograd: bool
    prefix: str | None
    cores: Literal["fast", "all", "slow"] | None
    weights: Literal["embed", "separate"]
    target_host: str | None
    precision: Literal["f32", "bf16", "f16"]


class CompileKeywords(BuildKeywords, total=False):
    strict: bool
    dump: PathLike | None
