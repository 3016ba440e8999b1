"""Products with n-bit weights, which stay packed.

With few rows a tile unpacks them in registers. With many, a part of a panel is unpacked into scratch, and serves a
whole block of rows.
"""

from dataclasses import dataclass, replace
from math import prod

from luthier.graph.operands import Operand
from luthier.graph.operators.nbit_encoding import Encoding
from luthier.graph.tasks import Task
from luthier.ir.expressions import Expr
from luthier.ir.extents import varies
from luthier.ir.index import Index, Indices, least, unflatten
from luthier.ir.loops import Buffer
from luthier.ir.types import FLOAT32, INT8, INT32, UINT32
from luthier.schedules.cpu.nbit.activations import ITEM_TERMS, Rounded
from luthier.schedules.cpu.nbit.sums import Region, Sums, code_offset, dot_of
from luthier.schedules.cpu.nbit.weights import Strips
from luthier.schedules.cpu.panels import Panels
from luthier.schedules.cpu.products import Extents, Product
from luthier.schedules.cpu.streams import AHEAD_BYTES
from luthier.schedules.cpu.tiles import TileShape, choose_tile, with_spare_rows
from luthier.schedules.dots import FLOATS, choose_matrix
from luthier.schedules.epilogue import Epilogue, tail_of
from luthier.schedules.estimate import Work, cpu_schedule
from luthier.schedules.kernel import Kernel
from luthier.schedules.layouts import choose_plain_layouts
from luthier.schedules.space import Choose, Schedule, Space
from luthier.schedules.splitting import ceil_divide, counts_up_to
from luthier.target.hardware import Target

_MOST_ROWS_IN_REGISTERS = 16
_MOST_VECTORS = 4  # each needs registers for its words and zero points too
_SHORTEST_PART, _LONGEST_PART = 128, 1024  # steps of the sum that are unpacked at once


@dataclass(frozen=True)
class Blocking:
    product: Product  # whose tiles hold floats
    tile: TileShape  # with the instruction that multiplies
    in_panel: bool
    ahead: int  # blocks
    tallest: TileShape  # for runs with more rows than usual


def _encoding(task: Task) -> Encoding:
    return Encoding(**{name: value for name, value in task.steps[0].attributes.items() if name != "rounded"})


def _extents(task: Task) -> Extents:
    *rows, columns = task.output.shape
    depth = _encoding(task).depth
    return Extents(1, 1, prod(rows), columns, depth, row_stride=depth, in_strips=True)


def _applies(task: Task) -> bool:
    if task.steps[0].operator != "nbit_matmul":
        return False
    form = _encoding(task)
    return form.block * form.bits % 32 == 0 and 0 not in (form.depth, *task.output.shape)


def _of_floats(tile: TileShape) -> TileShape:
    """Return the tile that takes the scaled sums of this one's blocks, in the same arrangement."""
    return replace(tile, dot=replace(FLOATS, matrix=tile.dot.matrix))


def _choose_blocking(task: Task, target: Target, choose: Choose) -> Blocking:
    form, extents = _encoding(task), _extents(task)
    rows, dot = extents.length, dot_of(target, form.bits, task.steps[0].attributes["rounded"])
    if form.block % (2 * dot.group) == 0:
        dot = choose_matrix(choose, target, dot, rows)
    places = ["registers"] * (rows <= _MOST_ROWS_IN_REGISTERS) + ["panel"] * (rows > 1)
    in_panel = choose("unpack_in", places) == "panel"
    # A tile that sums each block apart has two accumulators for each result.
    halved = replace(target, registers=max(11, target.registers // 2 + 2 * target.has_lane_products))
    widest = min(extents.columns, _MOST_VECTORS * dot.lanes(target))
    tile = choose_tile(choose, target if in_panel and dot == FLOATS else halved, rows, widest, dot=dot)
    parts, distance = 1, "middle"
    if in_panel:
        sizes = (_SHORTEST_PART, 2 * _SHORTEST_PART, 4 * _SHORTEST_PART, _LONGEST_PART)
        counts = {ceil_divide(form.blocks, ceil_divide(size * dot.group, form.block)) for size in sizes}
        parts = choose("depth_parts", sorted(counts))
    else:
        distance = choose("prefetch_distance", ("middle", "near", "far", "none"))
    usual = ceil_divide(AHEAD_BYTES, form.bytes_for(form.block) * tile.lanes)
    ahead = min(form.blocks, {"middle": usual, "near": usual // 2, "far": 4 * usual, "none": 0}[distance])
    blocks = choose("blocks", counts_up_to(ceil_divide(rows, tile.rows)))
    results = choose("prefetch_results", (False, True))
    product = Product(extents, _of_floats(tile), 4, parts, blocks, 1, False, results, target.threads)
    return Blocking(product, tile, in_panel, ahead, tile if in_panel else with_spare_rows(tile, halved))


def _spilled(task: Task, target: Target, tile: TileShape) -> int:
    """Return about how many registers a tile that multiplies by lane lacks, if it unpacks the weights itself."""
    sums = tile.rows * tile.vectors
    if tile.dot != FLOATS:  # a turn takes a whole block, so its totals stay too
        return max(0, 2 * sums + tile.rows + 2 * tile.vectors + 2 - target.registers)
    # Each place of a code in its half of a word has a mask, and a number to take off for each zero point.
    places, zeros = 16 // _encoding(task).bits, tile.vectors if task.steps[0].inputs[3:] else 1
    return max(0, sums + tile.rows + 2 * tile.vectors + places * (1 + zeros) + 3 - target.registers)


def _estimate(task: Task, target: Target, blocking: Blocking) -> list[Work]:
    form, tile, product = _encoding(task), blocking.tile, blocking.product
    rows, steps = product.extents.length, tile.dot.steps(form.depth)
    in_words = replace(product.extents, depth=steps, row_stride=steps, dot=tile.dot)
    work = replace(product, extents=in_words, tile=tile).work(
        target, tail_of(task), tile.dot.size * rows * form.depth, cold_weights=False
    )
    strips = ceil_divide(product.extents.columns, tile.lanes)
    storing = 1 + 3 * min(1.0, max(0.0, 2 * work.notes["panel_in_l1"] - 0.5))  # dear once it reaches L2
    unpacking = (1.5 if tile.dot == FLOATS else 0.75) + storing * blocking.in_panel
    unpacking = tile.dot.words * (unpacking + 0.5 * bool(tile.dot.matrix))
    work.cycles += strips * steps * unpacking * (product.blocks if blocking.in_panel else product.tiles_per_line)
    work.cycles += 8 * rows * product.panels * product.parts  # a row's loads start cold in each part
    if tile.dot != FLOATS or not blocking.in_panel:
        work.cycles += strips * form.blocks * rows * (0.5 if tile.dot == FLOATS else 1.5)
        # In a narrow tile, the products wait for the loads of their left values.
        work.cycles *= {1: 1.25, 2: 1.08 if target.has_byte_products and not tile.by_lane else 1}.get(tile.vectors, 1)
    if tile.by_lane and not blocking.in_panel:
        work.cycles *= 1 + 0.1 * _spilled(task, target, tile)
    parts = (task.inputs[number] for number in task.steps[0].inputs[1:])
    work.weight_bytes, work.prefetched = sum(prod(part.shape) * part.dtype.bytes for part in parts), True
    if not task.steps[0].attributes["rounded"]:
        return [work]
    rounding = rows * (form.blocks * 12 + form.depth / tile.lanes * 3)
    return [Work(ceil_divide(rows * form.depth, ITEM_TERMS), rounding), work]


def _lower(task: Task, operands: tuple[Operand, ...], usual: Blocking) -> Kernel:
    form, step, shape = _encoding(task), task.steps[0], usual.tile
    source, *parts = (operands[number] for number in step.inputs)
    if varies(_extents(task).length) and usual.product.units == 1:
        shape = usual.tallest
    product = replace(usual.product, tile=_of_floats(shape)).resized(_extents(task))
    row_shape = task.output.shape[:-1]
    weights, rows = Strips.of(form, parts, shape.lanes), product.extents.length
    rounded, phases, offset = None, [], code_offset(shape.dot, weights, usual.in_panel)
    if step.attributes["rounded"]:
        # With one zero point for all, a block's integer sum can start from its correction.
        types = FLOAT32 if shape.dot == FLOATS else INT8, FLOAT32 if weights.zeros else INT32
        rounded = Rounded.of(form, rows, *types, shape.dot.group)
        factor = -1 if weights.zeros else offset - form.zero
        phases.append(rounded.fill(source, shape.lanes, factor))

    def left(row: Index, term: Index) -> Expr:
        return rounded.left(row, term) if rounded else source.load((*unflatten(row, row_shape), term))

    builder, part_blocks = product.builder("nbit_matmul"), ceil_divide(form.blocks, product.parts)
    steps = shape.dot.steps(part_blocks * form.block)
    panel = Buffer(
        "panel", FLOAT32 if shape.dot == FLOATS else UINT32, steps * shape.width * shape.dot.words, "scratch"
    )
    as_bytes = None if shape.dot == FLOATS else rounded
    unpacked = panel if usual.in_panel else None
    sums = Sums(builder, weights, shape, left, as_bytes, unpacked, usual.ahead, product.tiles_per_block)
    tiles = product.tiles(Panels(panel, 1, steps, shape.width, product.tile), Epilogue.of(task, operands))
    turns = product.tiles_per_block
    for item in product.item(builder):
        first = item.panel * shape.vectors
        strips = [first + number for number in range(ceil_divide(item.columns, shape.lanes))]
        for part in product.depth_parts(builder):
            region = Region(strips, part.number * part_blocks, least((part.number + 1) * part_blocks, form.blocks))
            sums.unpack(region)
            for number, start, count in product.row_tiles(builder, item):

                def place(row: Index, columns: Index, start: Index = start) -> Indices:
                    return (*unflatten(start + row, row_shape), columns)

                turn = number - item.begin
                with builder.when(turns - 1 - turn if usual.in_panel else -1):
                    share = part.number * turns + turn
                    weights.prefetch_share(builder, first + shape.vectors, shape.vectors, share, part.count * turns)
                with tiles.tile(builder, item, part, turn, count, place) as tile:
                    sums.add(tile, region, [start + row for row in range(count)], turn)
    phases.append(builder.finish())
    if all(task.inputs[number].constant for number in step.inputs[1:]):
        unpackers = dict(zip(step.inputs[1:], weights.unpackers(), strict=True))
        return Kernel(operands, tuple(phases), weights.pack(parts), unpackers=unpackers)
    return Kernel(operands, (*weights.pack(parts), *phases))


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    layouts = choose_plain_layouts(choose, task, target)
    blocking = _choose_blocking(task, target, choose)
    name, phases = f"nbit{blocking.tile.dot.suffix}", _estimate(task, target, blocking)
    return cpu_schedule(name, target, layouts, phases, lambda ranged, operands: _lower(ranged, operands, blocking))


SPACE = Space("nbit", 1, _applies, _make)
