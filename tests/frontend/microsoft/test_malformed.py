"""A node of ONNX Runtime's with a spoilt input or attribute is imported, or refused with its name."""

import numpy as np
import pytest
from onnx import AttributeProto, helper

from luthier.errors import ModelError
from luthier.frontend import import_model
from tests.frontend.microsoft.nets import MicrosoftNet
from tests.frontend.microsoft.test_attention import FORMS, sizes
from tests.frontend.microsoft.test_fused import FAMILIES, lstm

BUILDERS = [*FORMS.values(), *FAMILIES, lambda net: lstm(net, "bidirectional", True, np.int8)]
ROUNDS = 3


def spoil(net, node):
    """Changes one whole-number attribute, or leaves out an input, or gives it another shape."""
    random, numbers = net.random, [attribute for attribute in node.attribute if attribute.type == AttributeProto.INT]
    if numbers and random.random() < 0.25:
        numbers[random.integers(len(numbers))].i = random.choice([-1, 0, 1, 3, 1000])
        return
    position = random.choice([number for number, name in enumerate(node.input) if name])
    forms = {
        tensor.name: (tensor.dims, helper.tensor_dtype_to_np_dtype(tensor.data_type)) for tensor in net.initializers
    }
    forms |= {name: (array.shape, array.dtype) for name, array in net.inputs.items()}
    shape, dtype = forms.get(node.input[position], ((), np.int32))
    shapes = [
        None,
        (),
        shape[1:],
        shape[:-1],
        (*shape, 2),
        (1, *shape),
        *([*shape[:axis], extent, *shape[axis + 1 :]] for axis in range(len(shape)) for extent in (0, 1, 7)),
    ]
    chosen = shapes[random.integers(len(shapes))]
    node.input[position] = "" if chosen is None else net.constant(np.ones(chosen, dtype))


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_a_spoilt_node_is_imported_or_named(seed):
    refused = 0
    for number, build in enumerate(BUILDERS):
        net = MicrosoftNet(seed=seed * len(BUILDERS) + number)
        outputs = build(net)
        net.inputs = net.inputs_at(**sizes(2, 3, 4))
        nodes = [node for node in net.nodes if node.domain] or net.nodes
        spoil(net, node := nodes[net.random.integers(len(nodes))])
        try:
            import_model(net.case(*outputs).model)
        except ModelError as error:
            assert node.name in str(error)
            refused += 1
    assert refused > len(BUILDERS) / 3
