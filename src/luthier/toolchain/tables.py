"""A program as C data (see program.h), with the weights and the description included from files beside it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from luthier.errors import LuthierError, ModelError
from luthier.runtime import abi
from luthier.runtime.program import Address, Extent, Program, TensorInfo, Variant
from luthier.toolchain.description import describe_program, dtype_name, largest_tensors
from luthier.toolchain.embedding import embedding_assembly
from luthier.toolchain.header import prefixed_functions
from luthier.toolchain.routines import Instruction, flatten, preparation, used

_ALIGNMENT = 64

_HIDDEN = '__attribute__((visibility("hidden")))'


def write_tables(program: Program, prefix: str, folder: Path) -> Path:
    """Writes the C source, and the files that it includes, into `folder`."""
    if not program.variants or not all(variant.plans for variant in program.variants):
        raise LuthierError("a library needs a variant, and each variant a plan")
    tables = _Tables(program)
    source = folder / "model.c"
    source.write_text(tables.source() + prefixed_functions(prefix))
    (folder / "description.json").write_text(describe_program(program, prefix))
    with (folder / "weights.bin").open("wb") as file:
        for weight in program.weights:
            file.write(np.ascontiguousarray(weight).reshape(-1).view(np.uint8).data)
            file.write(bytes(-weight.nbytes % _ALIGNMENT))
    return source


def c_string(text: str) -> str:
    """A literal for any text. `?` is escaped too, since it may start a trigraph."""
    encoded = text.encode(errors="replace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in encoded) + '"'


def _lay_out(sizes: Iterable[tuple[int, int]]) -> tuple[dict[int, int], int]:
    """Aligned offsets for numbered blocks, one after another, and their total size."""
    offsets, end = {}, 0
    for index, size in sizes:
        offsets[index] = end
        end += size + -size % _ALIGNMENT
    return offsets, end


def _fields(**values: object) -> str:
    return "{" + ", ".join(f".{name} = {value}" for name, value in values.items()) + "}"


class _Tables:
    """Methods return C initialisers, and collect the declarations that those refer to."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._inputs, self._outputs = largest_tensors(program)
        self._weights, self._weights_size = _lay_out(enumerate(weight.nbytes for weight in program.weights))
        self._declarations: list[str] = []
        self._functions: dict[str, str] = {}

    def source(self) -> str:
        program = self._program
        root = _fields(
            inputs=self._tensors(self._inputs),
            outputs=self._tensors(self._outputs),
            input_count=len(self._inputs),
            output_count=len(self._outputs),
            folded_inputs=self._strings(program.folded_inputs),
            folded_count=len(program.folded_inputs),
            variants=self._array("luthier_variant", [self._variant(variant) for variant in program.variants]),
            variant_count=len(program.variants),
            weights="luthier_weights_file",
            weights_size=self._weights_size,
            description="luthier_description_file",
        )
        lines = [
            '#include "program.h"',
            f"__asm__({c_string(embedding_assembly(program.platform))});",
            f"extern {_HIDDEN} const char luthier_weights_file[], luthier_description_file[];",
            *self._declarations,
            f"const luthier_program luthier_this_program = {root};",
        ]
        return "\n".join(lines) + "\n"

    def _variant(self, variant: Variant) -> str:
        routines = [flatten(plan.steps) for plan in variant.plans]
        packings = used("packed", (instruction for routine in routines for instruction in routine))
        packed, packed_size = _lay_out((index, self._program.packings[index].size) for index in packings)
        prepare = preparation(self._program, packings)
        plans = [
            _fields(
                inputs=self._tensors(plan.inputs),
                outputs=self._tensors(plan.outputs),
                routine=self._routine(routine, packed),
                extents=self._array("luthier_extent", [self._extent(each) for each in plan.extents]),
                extent_count=len(plan.extents),
            )
            for plan, routine in zip(variant.plans, routines, strict=True)
        ]
        return _fields(
            name=c_string(variant.name),
            features=self._strings(sorted(variant.features)),
            feature_count=len(variant.features),
            plans=self._array("luthier_plan", plans),
            plan_count=len(plans),
            prepare=self._routine(prepare, packed),
            packed="&(luthier_packed){0}",
            packed_size=packed_size,
            arena_size=max(plan.arena_size for plan in variant.plans),
            scratch_size=max(plan.scratch_size for plan in variant.plans),
            address_count=max(sum(len(step.addresses) for step in routine) for routine in (prepare, *routines)),
            kernel_count=max(len(plan.kernels) for plan in variant.plans),
        )

    def _extent(self, extent: Extent) -> str:
        return _fields(output=extent.output, axis=extent.axis, address=self._address(extent.address, {}))

    def _routine(self, routine: Sequence[Instruction], packed: Mapping[int, int]) -> str:
        steps: list[str] = []
        addresses: list[str] = []
        for instruction in routine:
            fields: dict[str, object] = {"first_address": len(addresses), "amount": instruction.amount}
            if call := instruction.call:
                fields |= {"function": self._function(call.symbol), "kernel": call.kernel}
                fields |= {"errors": self._strings(call.errors), "error_count": len(call.errors)}
            steps.append(_fields(operation=f"LUTHIER_{instruction.operation}", **fields))
            addresses += [self._address(address, packed) for address in instruction.addresses]
        return _fields(
            steps=self._array("luthier_step", steps),
            step_count=len(steps),
            addresses=self._array("luthier_address", addresses),
            address_count=len(addresses),
        )

    def _address(self, address: Address, packed: Mapping[int, int]) -> str:
        index, offset = address.index, address.offset
        match address.space:
            case "arena":
                return f"{{LUTHIER_ARENA, {offset}}}"
            case "packed" if index in packed:
                return f"{{LUTHIER_PACKED, {packed[index] + offset}}}"
            case "weight" if index in self._weights:
                return f"{{LUTHIER_WEIGHTS, {self._weights[index] + offset}}}"
            case "input" if 0 <= index < len(self._inputs):
                return f"{{LUTHIER_FIRST_TENSOR + {index}, {offset}}}"
            case "output" if 0 <= index < len(self._outputs):
                return f"{{LUTHIER_FIRST_TENSOR + {len(self._inputs) + index}, {offset}}}"
        raise LuthierError(f"a step refers to {address}, which the program does not have")

    def _function(self, symbol: str) -> str:
        if symbol not in self._functions:
            name = self._functions[symbol] = f"luthier_function_{len(self._functions)}"
            parameters = "void *const *, int64_t, int64_t, void *, int64_t"
            self._declarations.append(f"{_HIDDEN} int32_t {name}({parameters}) __asm__({c_string(symbol)});")
        return self._functions[symbol]

    def _tensors(self, tensors: Iterable[TensorInfo]) -> str:
        return self._array("luthier_tensor", [_tensor(tensor) for tensor in tensors])

    def _strings(self, texts: Iterable[str]) -> str:
        return self._array("char *const", [c_string(text) for text in texts])

    def _array(self, element_type: str, elements: Sequence[str]) -> str:
        if not elements:
            return "NULL"
        name = f"luthier_array_{len(self._declarations)}"
        self._declarations.append(f"static const {element_type} {name}[] = {{\n" + ",\n".join(elements) + "\n};")
        return name


def _tensor(tensor: TensorInfo) -> str:
    if len(tensor.shape) > abi.MOST_AXES:
        raise ModelError(
            f'"{tensor.name}" has {len(tensor.shape)} axes, and an input or output may have at most {abi.MOST_AXES}',
            "reshape it in the model",
        )
    return _fields(
        name=c_string(tensor.name),
        dtype=int(tensor.dtype),
        rank=len(tensor.shape),
        shape="{" + ", ".join(map(str, tensor.shape or (0,))) + "}",
        bytes=math.prod(tensor.shape) * np.dtype(dtype_name(tensor)).itemsize,
    )
