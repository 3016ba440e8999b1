"""An operator of your own, tuned and called on NumPy arrays: each point's L1 distance to each of some centres.

python examples/custom_operator.py [SECONDS]
"""

import sys

import numpy as np

from luthier import te

random = np.random.default_rng(0)
centre_values = random.standard_normal((200, 64), np.float32)

points = te.placeholder((500, 64), name="points")
centres = te.constant(centre_values, name="centres")
k = te.reduce_axis(64, name="k")
distances = te.compute((500, 200), lambda i, j: te.sum(abs(points[i, k] - centres[j, k]), axis=k))

seconds = float(sys.argv[1]) if len(sys.argv) > 1 else 10
tuned = te.tune([points], distances, time=seconds, records="distances.records.jsonl")
print(f"untuned {tuned.untuned_ms:.3f} ms, tuned {tuned.tuned_ms:.3f} ms")

# Any later process gets the same code from the records, without measuring.
function = te.build([points], distances, records="distances.records.jsonl")
print("schedules:", function.tasks)

point_values = random.standard_normal((500, 64), np.float32)
expected = np.abs(point_values[:, None] - centre_values).sum(axis=2)
np.testing.assert_allclose(function(point_values), expected, rtol=1e-5)
print("the result matches NumPy")
