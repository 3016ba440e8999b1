"""The layouts of convolutions on a GPU, and their loads from a padded source."""

from luthier.graph.layouts import IMAGE, PLAIN, Layout
from luthier.graph.operands import Operand
from luthier.graph.tasks import Task
from luthier.ir.builder import Builder
from luthier.ir.expressions import Cast, Expr, cast, guarded
from luthier.ir.extents import larger
from luthier.ir.index import Index, greatest, least, within
from luthier.ir.loops import TEXEL
from luthier.ir.types import DType
from luthier.schedules.convolution import Convolution, sole_convolution
from luthier.schedules.gpu.layouts import offered_layouts, without_odd_images
from luthier.schedules.layouts import layouts_like_result
from luthier.schedules.space import Choose
from luthier.target.gpus import Gpu


def flat_convolution(task: Task) -> Convolution | None:
    """Return the task's convolution, if it is over two axes and of floats or bytes."""
    conv = sole_convolution(task, general=True)
    return conv if conv and not conv.planes else None


def choose_layouts(choose: Choose, gpu: Gpu, task: Task, conv: Convolution) -> tuple[Layout, ...]:
    def offered(shape: tuple[int, ...], plain: bool, dtype: DType) -> list[Layout]:
        whole = conv.is_depthwise or shape[1] // conv.groups % TEXEL == 0
        return [layout for layout in offered_layouts(gpu, shape, dtype, plain) if whole or layout != IMAGE]

    source = choose("input_layout", offered(conv.source_shape, conv.may_read_plain, task.tensors[conv.source].dtype))
    result = choose("output_layout", offered(conv.result_shape, False, task.output.dtype))
    return without_odd_images(gpu, task, layouts_like_result(task, result, {conv.weight: PLAIN, conv.source: source}))


def padded_load(
    builder: Builder, source: Operand, image: Index, channel: Index, *place: Index, is_prefetch: bool = False
) -> Expr:
    """Load an element, or zero outside the tensor. The address is clamped, so that no branch is needed.

    A prefetch is skipped there all the same, since replacing its value with zero would wait for it.
    """
    (row, column), (height, width) = place, source.view.shape[2:]
    nearest = (least(greatest(row, 0), larger(height - 1, 0)), least(greatest(column, 0), larger(width - 1, 0)))
    value = source.load((image, channel, *nearest))
    # A float16 is widened last, so that a product in float16 can take it as it is.
    stored = value.operands[0] if isinstance(value, Cast) else value
    inside = (*within(row, 0, height), *within(column, 0, width))
    return cast(guarded(inside, stored if is_prefetch else builder.let(stored), 0), value.dtype)
