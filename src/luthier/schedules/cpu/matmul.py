"""Matrix products, batched or not. The right side is packed: at open if it is a constant, and otherwise first."""

from dataclasses import replace
from math import prod

from luthier.graph.operands import Operand
from luthier.graph.operators.broadcasting import broadcast_indices
from luthier.graph.tasks import Task
from luthier.ir.expressions import Expr
from luthier.ir.extents import varies
from luthier.ir.index import Index, IndexLike, Indices, flatten, unflatten
from luthier.ir.loops import Load
from luthier.ir.types import FLOAT32
from luthier.schedules.cpu.panel_tiles import Item, PanelTiles, Part
from luthier.schedules.cpu.panels import Panels
from luthier.schedules.cpu.products import Extents, choose_product
from luthier.schedules.dots import FLOATS, choose_matrix, dot_of, element_size
from luthier.schedules.epilogue import Epilogue, tail_of
from luthier.schedules.estimate import Work, cpu_schedule
from luthier.schedules.kernel import Kernel
from luthier.schedules.layouts import choose_plain_layouts
from luthier.schedules.matmul import Matmul, accepted_matmul, matmul_of
from luthier.schedules.space import Choose, Schedule, Space
from luthier.schedules.weights import as_packed
from luthier.target.hardware import Target


def uses_right_once(task: Task) -> bool:
    """Whether one row of floats meets a right side that is no constant. Packing would take longer than the product."""
    matmul = matmul_of(task)
    if matmul is None or task.inputs[matmul.right].constant or task.inputs[matmul.right].dtype != FLOAT32:
        return False
    return matmul.rows == 1 and prod(matmul.batch_shape) == prod(matmul.right_batch_shape)


def _make(task: Task, target: Target, choose: Choose) -> Schedule:
    matmul = accepted_matmul(task)
    layouts, source = choose_plain_layouts(choose, task, target), task.inputs[matmul.left]
    dot, constant = dot_of(task, matmul.right, target, layouts[matmul.left]), task.inputs[matmul.right].constant
    dot = choose_matrix(choose, target, dot, matmul.rows)
    result_size = element_size(task.output.dtype, layouts[-1])

    def in_words(matmul: Matmul) -> Extents:
        steps = dot.steps(matmul.depth)
        shape = prod(matmul.batch_shape), 1, matmul.rows, matmul.columns, steps
        return Extents(*shape, row_stride=steps, dot=dot, result_size=result_size, in_strips=constant)

    usual = choose_product(choose, target, in_words(matmul), in_parts=True)
    phases = [usual.work(target, tail_of(task), dot.size * prod(source.shape), constant)]
    if not constant:
        elements = prod(task.inputs[matmul.right].shape)
        packing = elements * (1 if matmul.transposed else 0.3)
        phases.append(Work(prod(matmul.right_batch_shape) * usual.panels, packing))
        if uses_right_once(task):  # it is read, written and read again, with little arithmetic to hide that
            phases[-1].read(target, 3 * FLOAT32.bytes * elements, 2 * FLOAT32.bytes * elements / target.threads)

    def lower(task: Task, operands: tuple[Operand, ...]) -> Kernel:
        matmul = accepted_matmul(task)
        is_short = usual.is_one_tile and varies(matmul.rows)
        product = usual.for_more_rows(target) if is_short else usual
        product = product.resized(in_words(matmul))
        extents, terms = product.extents, matmul.depth
        panels = Panels.of(prod(matmul.right_batch_shape), extents.depth, extents.columns, product.tile, constant)
        right, zero = as_packed(operands[matmul.right], bool(dot.narrow))

        def element(batch: Index, depth: Indices, columns: Index) -> Expr:
            def weight(term: Index) -> Expr:
                return right.load((*unflatten(batch, matmul.right_batch_shape), *matmul.in_right(term, columns)))

            return dot.right(weight, depth[0], terms)

        pack = panels.pack((extents.depth,), element, zero)
        builder = product.builder("matmul")
        tiles, left = product.tiles(panels, Epilogue.of(task, operands)), operands[matmul.left]

        def compute(
            tiles: PanelTiles, batch: Indices, item: Item, part: Part, turn: Index, start: Index, rows: int
        ) -> None:
            def place(row: IndexLike) -> Indices:
                return (*batch, *unflatten(start + row, matmul.row_shape))

            def word(row: Indices, step: Index) -> Expr:
                return dot.left(left, lambda term: (*row, term), step, terms)

            sources = [broadcast_indices(left.view.shape[:-1], place(row)) for row in range(rows)]
            with tiles.tile(builder, item, part, turn, rows, lambda row, columns: (*place(row), columns)) as tile:
                tiles.add(builder, tile, item, part, turn, lambda step: [word(row, step) for row in sources], (0, 1))

        for item in product.item(builder):
            batch, shape = unflatten(item.batch, matmul.batch_shape), matmul.right_batch_shape
            item = replace(item, batch=flatten(broadcast_indices(shape, batch), shape) if batch else Index.of(0))
            for part in product.depth_parts(builder):
                ready = tiles.for_part(builder, item, part)
                for number, start, rows in product.row_tiles(builder, item):
                    compute(ready, batch, item, part, number - item.begin, start, rows)
        kernel = Kernel.packing(operands, pack, builder.finish(), constant)

        def unpack(at: Indices) -> Expr:
            term, column = at[::-1] if matmul.transposed else at
            return Load(panels.buffer, panels.place(0, term, column))

        if constant and not matmul.right_batch_shape and not zero and (dot == FLOATS or dot.narrow):
            kernel = replace(kernel, unpackers={matmul.right: unpack})
        return replace(kernel, streams_weights=constant and usual.streams_weights)

    return cpu_schedule(f"matmul{dot.suffix}", target, layouts, phases, lower)


SPACE = Space("matmul", 1, lambda task: matmul_of(task, any_dot=True) is not None, _make)
