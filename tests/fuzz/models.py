"""ONNX models, spoilt as bytes and as structures."""

import re
from dataclasses import dataclass, field
from math import prod

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

import luthier
from luthier.compiler.pipeline import read_model
from luthier.errors import ModelError
from luthier.frontend.files import read_onnx
from luthier.frontend.lifting import FEWEST_LIFTED
from luthier.frontend.operators import CONVERTERS
from tests.frontend.catalogue import CASES
from tests.fuzz.spoiling import ODD_INTEGERS, ODD_REALS, ODD_TEXTS, spoil_bytes
from tests.graph.quantised_models import quantise, residual, sequence

TEXTS = [text for text in ODD_TEXTS if text != "\udcff"]  # protobuf takes only UTF-8


@dataclass
class Spoilt:
    name: str
    changes: list
    contents: bytes = field(repr=False)


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _changed(items, odd, random):
    items, at = list(items), random.randrange(len(items) or 1)
    one = [*items[:at], odd, *items[at + 1 :]]
    return random.choice((one, one, one, [odd] * len(items), items[1:], [*items, odd], [], items[:1] * 70))


def attribute(model, graph, node, random):
    """One that it has, or any other that its operator takes."""
    if onnx.defs.has(node.op_type) and (formals := onnx.defs.get_schema(node.op_type).attributes):
        formal = formals[random.choice(sorted(formals))]
        if random.random() < 0.4 and all(each.name != formal.name for each in node.attribute):
            node.attribute.add(name=formal.name, type=int(formal.type), ints=[1] * random.randrange(5))
    if not node.attribute:
        return None
    chosen, number, real = random.choice(node.attribute), random.choice(ODD_INTEGERS), random.choice(ODD_REALS)
    chosen.i, chosen.f, chosen.s = number, real, random.choice((spoil_bytes(chosen.s, random), b"", b"\xff"))
    chosen.ints[:], chosen.floats[:] = _changed(chosen.ints, number, random), _changed(chosen.floats, real, random)
    chosen.strings[:] = _changed(chosen.strings, b"Relu", random)
    if random.random() < 0.1:
        chosen.type = random.randrange(15)
    return node.op_type, chosen.name, number, real, chosen.ints[:8]


def values(model, graph, node, random):
    if not model.graph.initializer:
        return None
    tensor = random.choice(model.graph.initializer)
    try:
        array = numpy_helper.to_array(tensor).copy()
    except (ValueError, TypeError, KeyError, onnx.checker.ValidationError):
        return None  # an earlier change broke it
    odd = random.choice(ODD_REALS if array.dtype.kind == "f" else ODD_INTEGERS)
    with np.errstate(all="ignore"):
        changed = np.array(_changed(array.ravel().tolist(), odd, random)).astype(array.dtype)
    shape = array.shape if changed.size == array.size else -1
    tensor.CopyFrom(numpy_helper.from_array(changed.reshape(shape), tensor.name))
    return tensor.name, changed.ravel()[:8].tolist()


def storage(model, graph, node, random):
    if not model.graph.initializer:
        return None
    tensor, way = random.choice(model.graph.initializer), random.randrange(4)
    if way == 0:
        tensor.dims[:] = _changed(tensor.dims, random.choice(ODD_INTEGERS), random)
    elif way == 1:
        tensor.data_type = random.randrange(30)
    elif way == 2:
        tensor.dims[:] = random.choice(([*tensor.dims, 1], [1, *tensor.dims], tensor.dims[::-1]))
    else:
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value=random.choice(("spoilt.onnx", random.choice(TEXTS))))
        tensor.external_data.add(
            key=random.choice(("offset", "length")), value=str(random.choice((*ODD_INTEGERS, "x")))
        )
    return tensor.name, way


def shape(model, graph, node, random):
    if not (described := [*graph.input] or [*graph.output]):
        return None
    dims = random.choice(described).type.tensor_type.shape.dim
    extents = _changed([each.dim_value for each in dims], random.choice(ODD_INTEGERS), random)
    del dims[:]
    for extent in extents:
        dims.add(dim_value=extent)
    return extents[:9]


def enlarged(model, graph, node, random):
    """One extent grows in every input that has it, so that they still fit each other."""
    shapes = [each.type.tensor_type.shape.dim for each in model.graph.input]
    if not (extents := [dim.dim_value for dims in shapes for dim in dims]):
        return None
    old, largest = random.choice(extents), max(prod(dim.dim_value for dim in dims) for dims in shapes)
    new = random.choice((0, min(abs(old) * ((2**31 - 1) // max(largest, 1)), 2**62)))
    for dims in shapes:
        for dim in [dim for dim in dims if dim.dim_value == old][:1]:
            dim.dim_value = new
    return old, new


def element_type(model, graph, node, random):
    number = random.choice((1, 2, 3, 6, 7, 9, 10, 11, 13, random.randrange(-1, 30)))
    for each in graph.input:
        if random.random() < 0.8:
            each.type.tensor_type.elem_type = number
    return number


def opset(model, graph, node, random):
    model.opset_import[0].version = random.choice((*range(6, 27), random.choice(ODD_INTEGERS)))
    return model.opset_import[0].version


def wiring(model, graph, node, random):
    """Missing inputs, cycles, and names given twice."""
    names = [name for each in model.graph.node for name in (*each.input, *each.output)]
    ends = random.choice((node.input, node.input, node.output))
    ends[:] = _changed(ends, random.choice((random.choice(names or [""]), "", random.choice(TEXTS))), random)
    return node.op_type, ends[:5]


def operator(model, graph, node, random):
    node.op_type = random.choice(sorted(CONVERTERS))
    del node.attribute[:]
    return node.op_type


def subgraph(model, graph, node, random):
    part = random.choice(("input", "output", "node", "initializer"))
    if items := getattr(graph, part):
        at = random.randrange(len(items))
        items.append(items[at]) if random.random() < 0.5 else items.pop(at)
    return part


def folded(model, graph, node, random):
    """Inputs become constants that a few bytes describe, of their own size or of gigabytes."""
    growth = random.choice((1, 1, 1, 30000, 10**6, 10**8))
    for each in list(model.graph.input):
        kind = each.type.tensor_type
        if kind.elem_type in (1, 2, 3, 6, 7, 9, 10, 11) and random.random() < 0.8:
            extents = [dim.dim_value for dim in kind.shape.dim]
            extents[:1] = [min(max(extent, 0) * growth, 2**62) for extent in extents[:1]]
            model.graph.initializer.append(numpy_helper.from_array(np.array(extents, np.int64), f"{each.name}.shape"))
            one = helper.make_tensor("", kind.elem_type, [1], [1])
            model.graph.node.insert(
                0, helper.make_node("ConstantOfShape", [f"{each.name}.shape"], [each.name], value=one)
            )
            model.graph.input.remove(each)
    return growth


CHANGES = (
    *[attribute, values, shape] * 3,
    *[enlarged] * 2,
    storage,
    element_type,
    opset,
    wiring,
    operator,
    subgraph,
    folded,
)


def _fuzzer(folder, sound, spoil, act=read_model):
    names, path = sorted(sound), folder / "spoilt.onnx"

    def make(random):
        name = random.choice(names)
        return Spoilt(name, *spoil(sound[name], random))

    def use(case):
        path.write_bytes(case.contents)
        act(path)

    return make, use


def _restructured(sound, random):
    model, changes, wanted = onnx.ModelProto.FromString(sound), [], random.choice((1, 1, 2))
    while len(changes) < wanted:
        graph, change = random.choice(list(_graphs(model.graph))), random.choice(CHANGES)
        if (what := change(model, graph, random.choice(graph.node or [onnx.NodeProto()]), random)) is not None:
            changes.append((change.__name__, what))
    return changes, model.SerializeToString()


def _catalogue():
    return {name: case.model.SerializeToString() for name, case in CASES.items()}


def models(folder):
    return _fuzzer(folder, _catalogue(), _restructured)


def compiled_models(folder):
    """What the importer accepts must go all the way to a library."""
    return _fuzzer(folder, _catalogue(), _restructured, lambda path: luthier.compile(path, folder / "spoilt.so"))


def model_bytes(folder):
    return _fuzzer(
        folder, _catalogue(), lambda sound, random: ([], spoil_bytes(sound, random, end=min(len(sound), 600)))
    )


def large_tensors(folder):
    """Luthier scans a file for these itself. It must take the files that protobuf takes, and read the same in them."""
    path, marker = folder / "spoilt.onnx", b"\xa5" * FEWEST_LIFTED

    def graph(depth):
        tensor = numpy_helper.from_array(np.frombuffer(marker, np.float32), f"weights{depth}")
        nodes = [helper.make_node("Constant", [], ["c"], value=tensor)]
        nodes += [helper.make_node("If", [], [], then_branch=graph(depth - 1))] if depth else []
        return helper.make_graph(nodes, "g", [], [], [tensor])

    sound = helper.make_model(graph(2)).SerializeToString()
    seams = [found.span() for found in re.finditer(rb"[^\xa5]+", sound)]  # all but the tensors' own bytes

    def make(random):
        return Spoilt("nested", [], spoil_bytes(sound, random, *random.choice(seams)))

    def use(case):
        path.write_bytes(case.contents)
        try:
            expected = onnx.ModelProto.FromString(case.contents)
        except DecodeError:
            expected = onnx.ModelProto()
        try:
            model, lifted = read_onnx(path)
        except ModelError:
            assert not expected.HasField("graph")
            raise
        for inner in _graphs(model.graph):
            for tensor in (*inner.initializer, *(x.t for node in inner.node for x in node.attribute)):
                if tensor.raw_data in lifted:
                    tensor.raw_data = lifted[tensor.raw_data].tobytes()
        assert model.SerializeToString() == expected.SerializeToString()

    return make, use


def conformance_models(folder):
    """ONNX's own tests, with their small inputs stored, since those decide shapes."""
    from tests.conformance.suite import has_supported_types, node_tests

    sound = {}
    for name, test in node_tests().items():
        if has_supported_types(test) and "expanded" not in name:
            model = onnx.ModelProto.FromString(test.model.SerializeToString())
            for each, array in list(zip(model.graph.input, test.data_sets[0][0], strict=True))[1:]:
                if not isinstance(array, onnx.TensorProto) and np.size(array) < 9:
                    model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), each.name))
                    model.graph.input.remove(each)
            sound[name] = model.SerializeToString()
    return _fuzzer(folder, sound, _restructured)


def quantised_models(folder):
    """Whole networks, so that the passes that recognise quantised layers meet the damage too."""
    sound = {
        f"{network.__name__} {form}": quantise(network(), folder / "sound.onnx", form).read_bytes()
        for network in (residual, sequence)
        for form in ("QDQ", "QOperator", "dynamic")
    }
    return _fuzzer(folder, sound, _restructured)
