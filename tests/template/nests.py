"""Templates as users would write them. Between them they use all that a nest offers."""

from luthier import te, template
from luthier.schedules.catalogue import SPACES


def space_of(function, operator="MatMul", **keywords):
    template.register("mine", operator, **keywords)(function)
    return SPACES["template:mine"]


def panels(nest, a, b):
    (rows, depth), columns = a.shape, b.shape[1]
    height, vectors = nest.knob("tile", [(2, 1), (3, 2), (1, 3), (4, 1)])
    unroll, width = nest.knob("unroll", range(1, 3)), vectors * nest.lanes
    count = -(-columns // width)
    packed = nest.pack(
        (count, depth, width), lambda p, k, j: te.if_then_else(p * width + j < columns, b[k, p * width + j], 0)
    )
    for panel, block in nest.parallel(count, -(-rows // height)):
        for left, across in nest.tiles(columns, width, at=panel):
            for top, down in nest.tiles(rows, height, at=block):
                tile = [(top + i, j) for i in range(down) for j in nest.vectors(0, across)]
                totals = [nest.variable(0, like=j) for _, j in tile]
                for first, terms in nest.tiles(depth, unroll):
                    for k in range(terms):
                        for (i, j), total in zip(tile, totals, strict=True):
                            total += a[i, first + k] * packed[panel, first + k, j]
                for (i, j), total in zip(tile, totals, strict=True):
                    nest.output[i, left + j] = total


def in_two_passes(nest, a, b):
    """Sums each half of the depth into memory, with the lanes along it, and then adds the halves."""
    (rows, depth), columns = a.shape, b.shape[1]
    half, halves = -(-depth // 2), nest.buffer((2, rows, columns), scope="global")
    for part, i in nest.parallel(2, rows):
        row = nest.buffer(half)
        for k in nest.loop(half):
            row[k] = 0
        for k in nest.loop(part * half, te.min(part * half + half, depth)):
            row[k - part * half] += a[i, k]
        for j in nest.loop(columns):
            total = nest.variable()
            for k in nest.vectors(0, half):
                products = nest.multiply_add(row[k], b[te.min(part * half + k, depth - 1), j], 0)
                total.set(total + nest.across(products))
            halves[part, i, j] = total
    for (i,) in nest.parallel(rows):
        for j in nest.vectors(0, columns):
            nest.output[i, j] = halves[0, i, j] + halves[1, i, j]


def convolution(nest, x, w):
    (images, _, height, width), (filters, depth, *window) = x.shape, w.shape
    strides, pads, dilations = (nest.attributes[name] for name in ("strides", "pads", "dilations"))
    if nest.attributes["groups"] > 1:
        nest.decline("it has groups")
    size = nest.knob("filters", [nest.lanes, 3])
    packed = nest.pack((*window, depth, filters), lambda r, s, c, f: w[f, c, r, s])
    for n, y, z in nest.parallel(images, *nest.output.shape[2:]):
        for first, count in nest.tiles(filters, size):
            f = nest.vector(first, count)
            total = nest.variable(like=f)
            for r in nest.loop(window[0]):
                for s in nest.loop(window[1]):
                    row = y * strides[0] + r * dilations[0] - pads[0]
                    column = z * strides[1] + s * dilations[1] - pads[1]
                    with nest.when(te.all(row >= 0, row < height, column >= 0, column < width)):
                        for c in nest.loop(depth):
                            total += x[n, c, row, column] * packed[r, s, c, f]
            nest.output[n, f, y, z] = total


def bytes_by_fours(nest, a, b):
    (rows, depth), columns = a.shape, b.shape[1]
    packed = nest.pack((depth // 4, columns * 4), lambda k, j: b[k * 4 + j % 4, j // 4])
    for (i,) in nest.parallel(rows):
        for first, count in nest.tiles(columns, nest.lanes):
            total = nest.variable(like=(j := nest.vector(first, count)))
            for k in nest.loop(depth // 4):
                total.set(
                    nest.dot_add(a[i, nest.vector(4 * k, 4)], packed[k, nest.vector(4 * first, 4 * count)], total)
                )
            nest.output[i, j] = total


def through_local_memory(nest, a, b):
    (rows, depth), columns = a.shape, b.shape[1]
    threads = nest.knob("threads", [8, 4, 16])
    packed = nest.pack((columns, depth), lambda j, k: b[k, j])
    for i, block in nest.parallel(rows, -(-columns // threads), threads=threads):
        row, j, total = nest.buffer(threads, scope="group"), block * threads + nest.thread, nest.variable()
        for first, count in nest.tiles(depth, threads):
            with nest.when(nest.thread < count):
                row[nest.thread] = a[i, first + nest.thread]
            nest.barrier()
            with nest.when(j < columns):
                for k in nest.vectors(0, count):
                    total += nest.across(row[k] * packed[j, first + k])
            nest.barrier()
        with nest.when(j < columns):
            nest.output[i, j] = total
