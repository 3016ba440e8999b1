"""The estimated cost of a Winograd convolution."""

from luthier.schedules.cpu.streams import mean_slowdown
from luthier.schedules.cpu.winograd.tiling import STAGED_CHANNELS, WinogradTiling
from luthier.schedules.epilogue import Tail
from luthier.schedules.estimate import MEMORY_BYTES, Work, product_cycles
from luthier.schedules.splitting import ceil_divide, even_sizes
from luthier.target.hardware import Target

# What the guard spends on each vector of the input, and on each pixel.
_GUARD_CYCLES, _PIXEL_CYCLES = 1.5, 8
_UNHIDDEN = 8
_RELOAD_CYCLES = 2  # for a vector of sums


def _pass_cycles(loads: int, instructions: int, stores: int) -> float:
    return max(stores, (loads + instructions + stores + 3) / 3)


def _transform_cycles(tiling: WinogradTiling, tail: Tail) -> tuple[float, float]:
    """Return the cycles to transform all of the input, and all of the output."""
    conv, down, across, lanes = tiling.conv, tiling.down, tiling.across, tiling.tile.lanes
    vectors = ceil_divide(conv.channels, lanes) * conv.rows.stride * conv.columns.stride
    entering = across.results * _pass_cycles(down.products, down.algorithm.input_instructions, down.products)
    entering += down.products * _pass_cycles(across.products, across.algorithm.input_instructions, 2 * across.products)
    entering += down.results * across.results * (_GUARD_CYCLES + _PIXEL_CYCLES / ceil_divide(conv.channels, lanes))
    leaving = across.products * _pass_cycles(down.products, down.algorithm.output_instructions, down.results)
    leaving += down.results * _pass_cycles(across.products, across.algorithm.output_instructions, across.results)
    leaving += down.results * across.results * (tail.cycles - 1)
    return tiling.tiles * vectors * entering, tiling.tiles * ceil_divide(conv.filters, lanes) * leaving


def _weight_costs(tiling: WinogradTiling, target: Target) -> tuple[int, float, float]:
    """Return the weights' stored bytes, a band's cycles to transform them, and the share not known to be zero."""
    down, across, lanes = tiling.down, tiling.across, tiling.tile.lanes
    weights = tiling.depth * tiling.chunks * tiling.chunk_width
    if not tiling.late_rows:
        return 4 * weights // tiling.runs * down.slots * across.slots, 0.0, down.needed * across.needed
    taps = down.taps * across.taps
    row = (taps / tiling.late_rows + across.taps * (down.taps - 1) + 3 * across.products + 2) / 3
    scratch_bytes = 4 * (tiling.late_rows * across.products + taps) * tiling.block * tiling.tile.width
    cycles = weights / lanes * down.products * down.needed * row * (1 + min(1, scratch_bytes / target.l1_bytes / 4))
    return 4 * weights * taps, cycles, down.needed * across.needed


def _tile_counts(tiling: WinogradTiling, lines: int) -> list[tuple[int, int]]:
    """Return (tiles, positions that so many tiles need) for a band of so many lines."""
    if not any(tiling.ragged):
        return [(lines * tiling.across.tiles, tiling.positions)]
    down, across = (((False, side.products - 1), (True, 1)) for side in (tiling.down, tiling.across))
    return [(len(tiling.span(y, x)), rows * columns) for y, rows in down for x, columns in across]


def tiling_work(tiling: WinogradTiling, target: Target, tail: Tail) -> list[Work]:
    conv, tile, result_bytes = tiling.conv, tiling.tile, tiling.conv.result_bytes * (1 + tail.streams)
    input_cycles, output_cycles = _transform_cycles(tiling, tail)
    weight_bytes, weight_cycles, needed = _weight_costs(tiling, target)
    panels = tiling.chunks * tiling.chunk
    transformed_bytes = 4 * tiling.positions * tiling.tiles * tiling.depth
    band_bytes = transformed_bytes * tiling.band_tiles / tiling.tiles

    main = Work(tiling.bands * tiling.column_groups, prefetched=tiling.prefetch, notes=tile.notes)
    entering = Work(tiling.lines * ceil_divide(tiling.depth, STAGED_CHANNELS)) if tiling.staged else main
    repeats = 1 if tiling.staged else min(tiling.column_groups, target.threads)
    entering.cycles += repeats * input_cycles
    entering.read(target, repeats * conv.source_bytes, conv.source_bytes + target.l2_bytes)
    # The transform has too little arithmetic to hide the misses of its writes behind.
    entering.read(target, _UNHIDDEN * repeats * transformed_bytes, transformed_bytes if tiling.staged else band_bytes)

    # Each block but the first also loads the sums, which have left L1 since the last.
    depth, finish = tiling.runs * tiling.run, 1 + _RELOAD_CYCLES * (1 - 1 / tiling.blocks) * (not tiling.late_rows)
    for lines, count in even_sizes(tiling.lines, tiling.bands):
        for tiles, positions in _tile_counts(tiling, lines):
            panel_cycles = product_cycles(target, tiles, tile.rows, tile.vectors, depth * needed, tiling.unroll, finish)
            main.cycles += count * positions * panels * tiling.blocks * panel_cycles
    main.cycles += output_cycles + weight_cycles * tiling.bands

    sums_bytes = 4 * tiling.positions * tiling.band_tiles * tiling.chunk_width
    passing = band_bytes + sums_bytes + weight_bytes / tiling.chunks
    panel_bytes, slice_bytes = 4 * depth * tile.width, 4 * tiling.band_tiles * depth
    main.read(target, transformed_bytes * tiling.chunks, passing)
    main.read(target, transformed_bytes * (panels - tiling.chunks), slice_bytes + 2 * panel_bytes)
    rereadings = tiling.positions * panels * tiling.blocks * max(0.0, tiling.tiles / tile.rows - tiling.bands)
    main.read(target, rereadings * panel_bytes * needed, panel_bytes + 4 * tile.rows * depth)
    if not tiling.late_rows:
        # A slot that positions share is read again after a row of them, and not prefetched.
        shared = tiling.positions * panels * tiling.blocks * panel_bytes * needed - weight_bytes
        row_bytes = tiling.across.products * (panel_bytes * tiling.chunk + slice_bytes)
        main.read(target, 2 * max(0.0, shared) * tiling.bands, row_bytes)
        main.cycles += (1 - needed) * weight_bytes / MEMORY_BYTES  # a skipped run skips its prefetching too
    revisited = sums_bytes * tiling.chunks * tiling.tiles / tiling.band_tiles
    main.read(target, 2 * revisited * tiling.blocks, passing / tiling.blocks + sums_bytes * (1 - 1 / tiling.blocks))
    again = weight_bytes * (tiling.bands - 1) * (1 if tiling.prefetch else 2)
    main.read(target, again, band_bytes + sums_bytes + weight_bytes / tiling.column_groups)
    # Results are written in bursts, with no arithmetic to hide their misses behind unless they were asked for.
    main.read(target, result_bytes * (1 if tiling.prefetch_results else 4), result_bytes + passing)
    main.cycles += tiling.prefetch_results * tiling.tiles * tiling.positions * panels * 2
    if tiling.column_groups > 1:
        # What a first phase writes is exchanged twice: the next inference must take it back from its readers.
        main.split_by_columns(target, 2 * transformed_bytes if tiling.staged else conv.source_bytes, result_bytes)
    # Only the first band of each thread overlaps the weights' way from memory.
    sharing = min(tiling.bands, ceil_divide(target.threads, tiling.column_groups))
    main.weight_bytes = weight_bytes * (1.5 if sharing > 1 else 1)
    main.weight_bytes *= mean_slowdown(tiling.streams, tiling.streams) / mean_slowdown(1, 1)
    if tiling.bands > sharing:
        main.cycles += sharing * max(0.0, weight_bytes / MEMORY_BYTES - main.cycles / tiling.bands)
    if tiling.bands > 1 and tiling.column_groups % target.threads:
        largest_share = tiling.band_tiles * tiling.bands / tiling.tiles
        main.evenness = largest_share ** (1 if tiling.bands <= target.threads else 0.5)
    main.notes |= {
        "block_in_l2": passing / target.l2_bytes,
        "tiles_per_block": tiling.band_tiles,
        "depth": tiling.block,
        "positions": tiling.positions,
        "sums_in_l1": sums_bytes / target.l1_bytes,
        "panel_in_l1": panel_bytes / target.l1_bytes,
        "late_rows": tiling.late_rows,
    }
    return [entering, main] if tiling.staged else [main]
