"""A program as C data (see program.h), with the weights and the description included from files beside it."""

import hashlib
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from luthier.errors import LuthierError, ModelError
from luthier.library import abi
from luthier.library.description import describe_program, dtype_name, largest_tensors
from luthier.library.embedding import embedding_assembly
from luthier.library.gpu_layout import GpuLayout
from luthier.library.header import prefixed_functions
from luthier.library.program import (
    GPU_SPACES,
    Address,
    Core,
    Dispatch,
    Formula,
    Module,
    Plan,
    Program,
    TensorInfo,
    Variant,
)
from luthier.library.routines import Instruction, flatten, preparation, reading_copies, uploading, used
from luthier.library.state import StateBuffers, state_buffers
from luthier.library.weights_file import aligned, fingerprint, stored_pieces

_HIDDEN = '__attribute__((visibility("hidden")))'


def write_tables(
    program: Program, prefix: str, folder: Path, params_name: str | None = None, reserves: bool = False
) -> Path:
    """Write the C source, and the files that it includes, into `folder`.

    With `params_name`, the library holds no weights, and looks for that file beside itself.
    If it `reserves`, it has only room for them, which `fill_weights` fills after the link.
    """
    if not program.variants or not all(variant.plans for variant in program.variants):
        raise LuthierError("a library needs a variant, and each variant a plan")
    tables = _Tables(program, params_name)
    source = folder / "model.c"
    description = describe_program(program, prefix, params_name)
    source.write_text(tables.source(description, reserves) + prefixed_functions(prefix))
    (folder / "description.json").write_text(description)
    with (folder / "weights.bin").open("wb") as file:
        for piece in stored_pieces(() if params_name or reserves else program.weights):
            file.write(piece.data)
    return source


def _literal(text: str | bytes) -> str:
    """Return a C string for any text. `?` is escaped too, since it may start a trigraph."""
    encoded = text.encode(errors="replace") if isinstance(text, str) else text
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in encoded) + '"'


def _lay_out(sizes: Iterable[tuple[int, int]]) -> tuple[dict[int, int], int]:
    """Return aligned offsets for numbered blocks, one after another, and their total size."""
    offsets, end = {}, 0
    for index, size in sizes:
        offsets[index] = end
        end += aligned(size)
    return offsets, end


def _fields(**values: object) -> str:
    return "{" + ", ".join(f".{name} = {value}" for name, value in values.items()) + "}"


class _Tables:
    """Methods return C initialisers, and collect the declarations that those refer to."""

    def __init__(self, program: Program, params_name: str | None) -> None:
        self._program, self._params_name = program, params_name
        self._inputs, self._outputs = largest_tensors(program)
        self._weights, self._weights_size = _lay_out(enumerate(weight.nbytes for weight in program.weights))
        self._declarations: list[str] = []
        self._functions: dict[str, str] = {}
        self._formulas: dict[Formula, str] = {}
        self._modules: dict[Module, str] = {}

    def source(self, description: str, reserves: bool) -> str:
        program = self._program
        variants = self._counted("variant", "luthier_variant", [self._variant(variant) for variant in program.variants])
        # The declarations hold every step, and each kernel's symbol is a digest of its code.
        identity = hashlib.sha256("\n".join([description, *self._declarations]).encode()).hexdigest()[:16]
        buffers = list(state_buffers(program))
        root = _fields(
            **self._counted("input", "luthier_tensor", map(_tensor, self._inputs)),
            **self._counted("output", "luthier_tensor", map(_tensor, self._outputs)),
            **self._counted("state", "luthier_state", map(_state, buffers)),
            state_size=max((buffer.end for buffer in buffers), default=0),
            **self._strings("folded_input", program.folded_inputs),
            **variants,
            weights="luthier_weights_file",
            weights_size=self._weights_size,
            weights_name="NULL" if self._params_name is None else _literal(os.fsencode(self._params_name)),
            fingerprint="{" + ", ".join(map(str, fingerprint(program.weights, program.structure))) + "}",
            description="luthier_description_file",
            identity=f"0x{identity}ULL",
        )
        lines = [
            '#include "program.h"',
            f"__asm__({_literal(embedding_assembly(program.platform, self._weights_size * reserves))});",
            f"extern {_HIDDEN} const char luthier_weights_file[], luthier_description_file[];",
            *self._declarations,
            f"const luthier_program luthier_this_program = {root};",
        ]
        return "\n".join(lines) + "\n"

    def _variant(self, variant: Variant) -> str:
        routines = [flatten(plan.steps) for plan in variant.plans]
        instructions = [instruction for routine in routines for instruction in routine]
        packings = used("packed", instructions)
        # Separate weights are only borrowed for the open, so those that plans read are copied among the packed ones.
        in_place = [] if self._params_name is None else used("weight", instructions)
        copies = {weight: len(self._program.packings) + weight for weight in in_place}
        sizes = {index: self._program.packings[index].size for index in packings}
        sizes |= {index: self._program.weights[weight].nbytes for weight, index in copies.items()}
        packed, packed_size = _lay_out(sizes.items())
        prepare = preparation(self._program, packings, copies)
        routines = [reading_copies(routine, copies) for routine in routines]
        layout, gpu, uploads = None, "NULL", []
        if variant.gpu:
            layout, uploads = GpuLayout(self._program, variant, routines), uploading(self._program, instructions)
            routines, gpu = layout.routines, self._gpu(variant, layout, uploads)
        plans = [
            _fields(
                inputs=self._array("luthier_tensor", [_tensor(tensor) for tensor in plan.inputs]),
                outputs=self._array("luthier_tensor", [_tensor(tensor) for tensor in plan.outputs]),
                routine=self._routine(routine, packed, layout),
                swaps=self._array("bool", [str(int(swaps)) for swaps in plan.swaps]),
                **self._sizes(plan),
                side=self._side(plan),
            )
            for plan, routine in zip(variant.plans, routines, strict=True)
        ]
        return _fields(
            name=_literal(variant.name),
            **self._strings("feature", sorted(variant.features)),
            **self._counted("kind", "luthier_kind", map(_kind, variant.cores)),
            threads=variant.threads,
            **self._counted("plan", "luthier_plan", plans),
            prepare=self._routine(prepare, packed),
            packed_size=packed_size,
            arena_size=max(plan.arena_size for plan in variant.plans),
            touched_size=max((plan.arena_size for plan in variant.plans if not plan.sizes), default=0),
            scratch_size=max(plan.scratch_size for plan in variant.plans),
            address_count=max(
                sum(len(step.addresses) for step in routine) for routine in (prepare, uploads, *routines)
            ),
            kernel_count=max(len(plan.kernels) for plan in variant.plans),
            gpu=gpu,
        )

    def _sizes(self, plan: Plan) -> dict[str, object]:
        sizes = (
            _fields(name=_literal(size.name), low=size.low, high=size.high, usual=size.usual) for size in plan.sizes
        )
        axes = (
            _fields(tensor=number, axis=axis, formula=self._formula(formula), is_by_data=int(axis in tensor.varying))
            for number, tensor in enumerate((*plan.inputs, *plan.outputs))
            for axis, formula in tensor.formulas.items()
        )
        checks = (
            _fields(condition=self._formula(check.condition), message=_literal(check.message)) for check in plan.checks
        )
        return {
            **self._counted("size", "luthier_size", sizes),
            **self._counted("open_extent", "luthier_open_extent", axes),
            **self._counted("check", "luthier_check", checks),
            "class_limit": self._formula(plan.class_limit) if plan.class_limit else "NULL",
        }

    def _side(self, plan: Plan) -> str:
        if not plan.side:
            return "NULL"
        names = [tensor.name for tensor in plan.inputs]
        ignores = self._array("bool", [str(int(name in plan.side.ignored)) for name in names])
        side = _fields(input=names.index(plan.side.switch), value=int(plan.side.value), ignores=ignores)
        return self._array("luthier_side", [side])

    def _formula(self, formula: Formula) -> str:
        if formula not in self._formulas:
            self._formulas[formula] = self._array("int64_t", [", ".join(f"{int(word)}LL" for word in formula.code)])
        return self._formulas[formula]

    def _gpu(self, variant: Variant, layout: GpuLayout, uploads: Sequence[Instruction]) -> str:
        assert variant.gpu
        staged = used("packed", uploads)
        functions = [
            _fields(symbol=_literal(kernel.symbol), threads=kernel.threads, is_cooperative=int(kernel.is_cooperative))
            for kernel in layout.functions
        ]
        blocks = [_fields(size=block.size, width=block.width) for block in layout.allocations]
        most_shared = max((function.shared_bytes for function in layout.functions), default=0)
        needs = _fields(
            engine="&luthier_gpu_engine",
            driver=f"&luthier_{variant.gpu.api}",
            **self._counted("module", "luthier_gpu_module", map(self._module, variant.modules)),
            **self._counted("function", "luthier_gpu_function", functions),
            **self._counted("block", "luthier_gpu_block", blocks),
            **self._strings("error", layout.errors),
            upload=self._routine(uploads, dict.fromkeys(staged, 0), layout),
            staging_size=max((self._program.packings[index].size for index in staged), default=0),
            shared_bytes=min(most_shared, variant.gpu.shared_bytes),
            architecture=variant.gpu.architecture,
        )
        return self._array("luthier_gpu_needs", [needs])

    def _module(self, module: Module) -> str:
        if module not in self._modules:
            name = f"luthier_module_{len(self._modules)}"
            self._declarations.append(f"static const char {name}[] = {_literal(module.text)};")
            binary = f"{name}_binary" if module.binary else "NULL"
            if module.binary:
                self._declarations.append(f"static const _Alignas(16) char {binary}[] = {_literal(module.binary)};")
            self._modules[module] = _fields(text=name, binary=binary, binary_size=len(module.binary))
        return self._modules[module]

    def _dispatch(self, dispatch: Dispatch, layout: GpuLayout) -> str:
        fields = _fields(
            function=layout.functions[dispatch.function],
            address_count=len(dispatch.arguments),
            first_error=layout.first_errors[dispatch.errors] if dispatch.errors else -1,
        )
        return self._array("luthier_dispatch", [fields])

    def _routine(
        self, routine: Sequence[Instruction], packed: Mapping[int, int], layout: GpuLayout | None = None
    ) -> str:
        steps: list[str] = []
        addresses: list[str] = []
        for instruction in routine:
            fields: dict[str, object] = {"first_address": len(addresses)}
            amount = instruction.amount
            fields |= {"formula": self._formula(amount)} if isinstance(amount, Formula) else {"amount": amount}
            if instruction.message:
                fields |= self._strings("error", [instruction.message])
            if call := instruction.call:
                fields |= {"function": self._function(call.symbol), "kernel": call.kernel}
                fields |= self._strings("error", call.errors) | ({"alternates": 1} if call.alternates else {})
            if layout and (dispatch := instruction.dispatch):
                fields |= {"dispatch": self._dispatch(dispatch, layout), "kernel": dispatch.kernel}
            if (work := instruction.call or instruction.dispatch) and work.is_undo:
                fields["is_undo"] = 1
            if work and work.result is not None:
                fields["result"] = work.result + 1
            steps.append(_fields(operation=f"LUTHIER_{instruction.operation}", **fields))
            addresses += [self._address(address, packed, layout) for address in instruction.addresses]
        return _fields(
            **self._counted("step", "luthier_step", steps), **self._counted("address", "luthier_address", addresses)
        )

    def _address(self, address: Address, packed: Mapping[int, int], layout: GpuLayout | None = None) -> str:
        index, offset = address.index, address.offset
        if layout and address.space in GPU_SPACES:
            block, offset = layout.find(address)
            return f"{{LUTHIER_FIRST_TENSOR + {len(self._inputs) + len(self._outputs) + block}, {offset}}}"
        match address.space:
            case "arena":
                return f"{{LUTHIER_ARENA, {offset}}}"
            case "stream":
                return f"{{LUTHIER_STREAM, {offset}}}"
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
            self._declarations.append(f"{_HIDDEN} int32_t {name}({parameters}) __asm__({_literal(symbol)});")
        return self._functions[symbol]

    def _strings(self, noun: str, texts: Iterable[str]) -> dict[str, object]:
        return self._counted(noun, "char *const", map(_literal, texts))

    def _counted(self, noun: str, element_type: str, elements: Iterable[str]) -> dict[str, object]:
        """Return the two fields of an array, such as `steps` and `step_count` for "step"."""
        listed, plural = list(elements), noun + ("es" if noun.endswith("s") else "s")
        return {plural: self._array(element_type, listed), f"{noun}_count": len(listed)}

    def _array(self, element_type: str, elements: Sequence[str]) -> str:
        if not elements:
            return "NULL"
        name = f"luthier_array_{len(self._declarations)}"
        self._declarations.append(f"static const {element_type} {name}[] = {{\n" + ",\n".join(elements) + "\n};")
        return name


def _kind(core: Core) -> str:
    return _fields(brand=_literal(core.brand), design=core.design, megahertz=core.megahertz)


def _state(buffers: StateBuffers) -> str:
    state = buffers.state
    return _fields(
        largest=_tensor(TensorInfo(state.input, state.dtype, state.shape)),
        element_size=buffers.element_size,
        growing_axes=sum(1 << axis for axis in state.growing),
        offset=buffers.offset,
        spare_offset=buffers.spare_offset,
    )


def _tensor(tensor: TensorInfo) -> str:
    if len(tensor.shape) > abi.MOST_AXES:
        raise ModelError(
            f'"{tensor.name}" has {len(tensor.shape)} axes, and an input or output may have at most {abi.MOST_AXES}',
            "reshape it in the model",
        )
    return _fields(
        name=_literal(tensor.name),
        dtype=int(tensor.dtype),
        rank=len(tensor.shape),
        shape="{" + ", ".join(map(str, tensor.shape or (0,))) + "}",
        bytes=math.prod(tensor.shape) * abi.numpy_dtype(dtype_name(tensor)).itemsize,
    )
