"""The layouts that GPU spaces offer: channels-last, plain, images where the device has room for them, and float16."""

from collections.abc import Sequence
from math import prod

from luthier.graph.layouts import (
    CHANNELS_LAST,
    FEWEST_HALVED,
    IMAGE,
    PLAIN,
    Layout,
    canonical,
    storage_of,
    with_storage,
)
from luthier.graph.tasks import Task
from luthier.ir.loops import TEXEL
from luthier.ir.tensors import Shape
from luthier.ir.types import FLOAT32, DType
from luthier.schedules.layouts import layouts_like_result
from luthier.schedules.space import Choose
from luthier.target.gpus import Gpu


def fits_image(gpu: Gpu, shape: Shape, dtype: DType = FLOAT32) -> bool:
    """Whether the tensor fits in an image, with one row of the tensor to a row and four channels to a texel."""
    if len(shape) != 4 or dtype != FLOAT32 or canonical(IMAGE, shape) != IMAGE:
        return False
    return 0 < max(shape[3], prod(shape[:3]) // TEXEL) <= gpu.image_extent


def offered_layouts(gpu: Gpu, shape: Shape, dtype: DType = FLOAT32, plain: bool = True) -> list[Layout]:
    offered = [canonical(CHANNELS_LAST, shape), *[PLAIN] * plain, *[IMAGE] * fits_image(gpu, shape, dtype)]
    return and_halves(gpu, list(dict.fromkeys(offered)), shape, dtype)


def without_odd_images(gpu: Gpu, task: Task, layouts: tuple[Layout, ...]) -> tuple[Layout, ...]:
    """Return the layouts, with plain in place of an image for each input that no image can hold."""
    inputs = zip(layouts, task.inputs, strict=False)
    kept = (layout if layout != IMAGE or fits_image(gpu, own.shape, own.dtype) else PLAIN for layout, own in inputs)
    return (*kept, layouts[-1])


def may_halve(gpu: Gpu, elements: int) -> bool:
    return bool(gpu.half) and elements >= FEWEST_HALVED


def and_halves(gpu: Gpu, layouts: Sequence[Layout], shape: Shape, dtype: DType = FLOAT32) -> list[Layout]:
    return with_storage(layouts, "f16" * (dtype == FLOAT32 and may_halve(gpu, prod(shape))))


def choose_storage(choose: Choose, gpu: Gpu, task: Task, sources: dict[str, int]) -> tuple[Layout, ...]:
    """Choose plain layouts, in float32 or float16, for the result and for `sources` (knob name to input number)."""
    if not gpu.half:
        return (PLAIN,) * (len(task.inputs) + 1)

    def ask(name: str, number: int) -> Layout:
        return choose(name, and_halves(gpu, [PLAIN], task.tensors[number].shape, task.tensors[number].dtype))

    given = {number: ask(name, number) for name, number in sources.items() if not task.inputs[number].constant}
    return layouts_like_result(task, ask("output_layout", -1), given)


def halved_share(task: Task, layouts: Sequence[Layout]) -> float:
    """Return the fraction of the task's input and output elements that are stored in 16 bits."""
    sizes = [*(prod(operand.shape) for operand in task.inputs), task.output.size]
    return sum(size for size, layout in zip(sizes, layouts, strict=True) if storage_of(layout)) / max(sum(sizes), 1)
