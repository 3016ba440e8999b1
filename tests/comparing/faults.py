"""Libraries with planted faults, and what `luthier compare` says of them."""

import json
from dataclasses import replace

import onnx
from onnx import numpy_helper

from luthier.compiler.pipeline import Assembler, choose, read_model
from luthier.compiler.select.costs import Costs
from luthier.library.program import Branch, Call, Dispatch, Loop
from luthier.options.building import BuildOptions
from luthier.target import host_target
from luthier.toolchain import write_library
from tests.cli.commands import command


def compared(model, library, *flags, status):
    """`model` is a path, or a model to save beside the library."""
    if isinstance(model, onnx.ModelProto):
        onnx.save(model, library.with_suffix(".onnx"))
        model = library.with_suffix(".onnx")
    ending = command("compare", model, library, "--time", 0, "--threads", 1, "--json", *flags)
    assert ending.status == status, ending.out + ending.err
    result = json.loads(ending.out)
    assert result["agrees"] == (status == 0)
    return result


def blamed(result):
    """The names of all the nodes that may be the cause, the chief one first."""
    layer = result["first_difference"]
    assert layer, result["untraced"]
    return [layer["name"], *(node["name"] for node in layer["others"])]


def program_of(model, target=None, choice=lambda partition, target: choose(partition, Costs(target)), **keywords):
    options = BuildOptions.among(keywords, model)
    partition = read_model(model, options.shapes, dims=options.dims, state=options.state)
    return Assembler(partition).program([choice(partition, target or host_target(1))])


def written(program, folder):
    write_library(program, folder / "model.so")
    return folder / "model.so"


def with_plans(program, change):
    return replace(program, variants=tuple(replace(x, plans=tuple(map(change, x.plans))) for x in program.variants))


def skipping_work(program, is_faulty):
    """Return the program with these kernels leaving out half of their work items, as a wrong schedule might."""

    def spoilt(step, kernels):
        if isinstance(step, Loop):
            return replace(step, body=tuple(spoilt(inner, kernels) for inner in step.body))
        if isinstance(step, Branch):
            sides = (tuple(spoilt(inner, kernels) for inner in side) for side in (step.then, step.otherwise))
            return Branch(step.condition, *sides)
        if not isinstance(step, Call | Dispatch) or step.result is None or not is_faulty(kernels[step.kernel]):
            return step
        key = "items" if isinstance(step, Call) else "groups"
        count = getattr(step, key)
        return replace(step, **{key: count // 2 if isinstance(count, int) else 0})

    return with_plans(program, lambda plan: replace(plan, steps=tuple(spoilt(x, plan.kernels) for x in plan.steps)))


def retrained(model, node, operand=1, change=lambda array: array[..., ::-1] * 1.5):
    """Return the model with other weights in one node."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    name = next(each for each in copy.graph.node if each.name == node).input[operand]
    tensor = next(each for each in copy.graph.initializer if each.name == name)
    array = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(change(array).astype(array.dtype), name))
    return copy
