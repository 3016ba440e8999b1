"""A loop nest of your own with knobs, for MatMul. It competes with Luthier's templates, and the fastest is built.

python examples/custom_template.py [TRIALS]
"""

import json
import sys

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import luthier
from luthier import te, template


@template.register("panels", "MatMul")
def panels(nest: template.Nest, left: template.Array, right: template.Array) -> None:
    if left.ndim != 2 or right.ndim != 2 or left.dtype != "float32" or nest.attributes["transposed"]:
        nest.decline("only plain matrices of float32")
    (rows, depth), columns = left.shape, right.shape[1]
    height, vectors = nest.knob("height", [4, 2, 6, 8]), nest.knob("vectors", [2, 1, 3, 4])
    unroll = nest.knob("unroll", [1, 2, 4])
    if (height + 1) * vectors >= nest.registers:
        nest.decline("the tile does not fit the registers")

    # Weights are rearranged once, when the library opens, so that a tile reads them in one run.
    width = vectors * nest.lanes
    count = -(-columns // width)
    packed = nest.pack((count, depth, width), lambda p, k, j: right[k, te.min(p * width + j, columns - 1)])

    for (panel,) in nest.parallel(count):
        for first_column, column_count in nest.tiles(columns, width, at=panel):
            for first_row, row_count in nest.tiles(rows, height):
                tile = [(first_row + i, j) for i in range(row_count) for j in nest.vectors(0, column_count)]
                totals = [nest.variable(0, like=j) for _, j in tile]
                for first_term, term_count in nest.tiles(depth, unroll):
                    for k in range(term_count):  # Python's own loops unroll
                        for (i, j), total in zip(tile, totals, strict=True):
                            total += left[i, first_term + k] * packed[panel, first_term + k, j]
                for (i, j), total in zip(tile, totals, strict=True):
                    nest.output[i, first_column + j] = total  # Luthier adds the Relu


random = np.random.default_rng(0)
x, weights = random.standard_normal((50, 96), np.float32), random.standard_normal((96, 100), np.float32)
graph = helper.make_graph(
    [helper.make_node("MatMul", ["x", "weights"], ["product"]), helper.make_node("Relu", ["product"], ["y"])],
    "layer",
    [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
    [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
    [numpy_helper.from_array(weights, "weights")],
)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])

result = luthier.tune(model, "layer.so", trials=int(sys.argv[1]) if len(sys.argv) > 1 else 60)

fastest: dict[str, float] = {}
with open(result.records) as lines:
    for record in map(json.loads, lines):
        if record["kind"] == "trial" and record.get("samples"):
            fastest[record["space"]] = min(fastest.get(record["space"], np.inf), *record["samples"])
for space, seconds in sorted(fastest.items(), key=lambda each: each[1]):
    print(f"{space}: {seconds * 1e6:.1f} microseconds")

outputs = luthier.load("layer.so").run({"x": x})
np.testing.assert_allclose(outputs["y"], np.maximum(x @ weights, 0), atol=1e-4)
print("the result matches NumPy")
