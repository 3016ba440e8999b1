"""ONNX to graph. Protobuf goes no further than this package."""

from luthier.frontend.importing import import_model, parse_model
from luthier.frontend.inputs import Shapes, shape_sets
from luthier.frontend.ranges.classes import import_ranges
from luthier.frontend.ranges.shaping import import_shapes
from luthier.frontend.ranges.state.pairs import with_state

__all__ = ["Shapes", "import_model", "import_ranges", "import_shapes", "parse_model", "shape_sets", "with_state"]
