"""Operators that read an image at given places, or put one together from patches."""

from luthier.errors import quoted
from luthier.frontend.calls import NodeCall, converts
from luthier.frontend.operators.indexing import require_elements
from luthier.graph.nodes import Value
from luthier.ir.extents import most


def _one_of(value: str, *known: str) -> str:
    if value not in known:
        raise ValueError(f"the mode {quoted(value)} is none of {', '.join(known)}")
    return value


@converts("GridSample")
def grid_sample(call: NodeCall) -> Value:
    mode = _one_of(call.attributes["mode"].removeprefix("bi"), "nearest", "linear", "cubic")
    padding = _one_of(call.attributes["padding_mode"], "zeros", "border", "reflection")
    x, grid = call.inputs
    corners = bool(call.attributes["align_corners"])
    source = x if x.dtype.is_float or mode == "nearest" else call.cast(x, grid.dtype)
    result = call.apply("grid_sample", source, grid, mode=mode, padding=padding, corners=corners, in_pixels=False)
    return call.cast(result, x.dtype)


@converts("RoiAlign")
def roi_align(call: NodeCall) -> Value:
    (x, regions, images), given = call.inputs, call.attributes
    mapping = given.get("coordinate_transformation_mode", "output_half_pixel")
    for extent in x.shape[2:]:
        require_elements(call, images, extent, "its image is empty")
    return call.apply(
        "roi_align",
        x,
        regions,
        images,
        cells=(given["output_height"], given["output_width"]),
        scale=given["spatial_scale"],
        samples=given["sampling_ratio"],
        centred=_one_of(mapping, "half_pixel", "output_half_pixel") == "half_pixel",
        mean=_one_of(given["mode"], "avg", "max") == "avg",
    )


@converts("MaxRoiPool")
def roi_max_pool(call: NodeCall) -> Value:
    cells, scale = call.attributes["pooled_shape"], call.attributes["spatial_scale"]
    return call.apply("roi_max_pool", *call.inputs, cells=cells, scale=scale)


@converts("Col2Im")
def columns_to_image(call: NodeCall) -> Value:
    image, window = call.integers("image_shape", 1) or (), call.integers("block_shape", 2) or ()
    strides, dilations = (call.attributes.get(name) or (1,) * len(image) for name in ("strides", "dilations"))
    pads = call.attributes.get("pads") or (0,) * 2 * len(image)
    if {len(window), len(strides), len(dilations), len(pads) / 2} != {len(image)} or not image:
        raise ValueError(f"the block, strides, dilations and pads do not fit an image of shape {list(image)}")
    if min(*map(most, image), *window, *strides, *dilations) < 1:
        raise ValueError("the image, block, strides and dilations must be positive")
    geometry = {"window": window, "strides": strides, "pads": pads, "dilations": dilations}
    return call.apply("overlap_patches", call.inputs[0], image=image, **geometry)
