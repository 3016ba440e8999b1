"""Damages one attribute or one weight of a case."""

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from luthier.frontend.declarations import declaration_of

_ODD = (-9, -2, -1, 0, 1, 2, 3, 7, 2**31, 2**62)


def _odd_attribute(name, kind, old, random):
    """`old` is the attribute's value, or None if the node does not have it."""
    length = len(old) if isinstance(old, list) and random.random() < 0.6 else random.randrange(6)
    if kind == AttributeProto.INTS and old and length == len(old):
        value = list(old)
        value[random.randrange(length)] = random.choice(_ODD)
    else:
        value = {
            AttributeProto.INT: random.choice(_ODD),
            AttributeProto.FLOAT: random.choice((-1.0, 0.0, np.inf, np.nan)),
            AttributeProto.STRING: random.choice(("", "odd")),
            AttributeProto.INTS: [random.choice((1, 1, 1, *_ODD)) for _ in range(length)],
            AttributeProto.FLOATS: [random.choice((-1.0, 0.0, 2.0, np.nan)) for _ in range(length)],
            AttributeProto.STRINGS: [random.choice(("odd", "Relu"))] * length,
            AttributeProto.TENSOR: numpy_helper.from_array(np.ones(length, "f")),
        }.get(kind, 1)
    return helper.make_attribute(name, value, attr_type=kind if isinstance(value, list) else None)


def _damage_attribute(model, random):
    node = random.choice(model.graph.node)
    opset, present = model.opset_import[0].version, {attribute.name: attribute for attribute in node.attribute}
    kinds = {name: attribute.type for name, attribute in present.items()}
    if (declared := declaration_of(node)) or onnx.defs.has(node.op_type, opset):
        schema = declared.schema if declared else onnx.defs.get_schema(node.op_type, opset)
        kinds |= {name: int(formal.type) for name, formal in schema.attributes.items()}
    if not kinds:
        return None
    name = random.choice(sorted(kinds))
    old = helper.get_attribute_value(present[name]) if name in present else None
    if name in present:
        node.attribute.remove(present[name])
        if random.random() < 0.1:
            return f"{node.op_type} without {name}"
    node.attribute.append(_odd_attribute(name, kinds[name], old, random))
    return f"{node.op_type} with {name} = {helper.get_attribute_value(node.attribute[-1])!s:.60}"


def _damage_weight(model, random):
    tensor = random.choice(model.graph.initializer)
    array = numpy_helper.to_array(tensor)
    if random.random() < 0.1:
        tensor.raw_data = random.choice((tensor.raw_data[:-1], tensor.raw_data + bytes(8)))
        return f"{tensor.name} with the wrong number of bytes"
    shape = list(array.shape) or [1]
    axis = random.randrange(len(shape))
    shape[axis] = random.choice((0, 1, abs(shape[axis] - 1), shape[axis] + 1, 2 * shape[axis]))
    shape = random.choice((shape, shape, shape, array.shape[1:], (*array.shape, 2), array.shape[::-1]))
    tensor.CopyFrom(numpy_helper.from_array(np.resize(array, shape), tensor.name))
    return f"{tensor.name} of shape {list(shape)}, not {list(array.shape)}"


def damaged(case, random):
    """A copy of the case's model, and what was done to it. That is None if nothing was."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    damage = _damage_weight if model.graph.initializer and random.random() < 0.45 else _damage_attribute
    return model, damage(model, random)
