"""Builds the block mask: for each program, lists of the tiles that are full, partial or negligible.

A full tile needs no mask, and a partial one reads it. A negligible tile of a float mask lies far below the
largest entry of each of its rows, as finfo.min does. It is skipped only if no difference between scores could
close that gap, so that its probabilities provably underflow to 0.

A bool mask has no negligible tiles, so for it the floors, gaps and maxima below play no part.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.arguments import Inputs, Problem, Sizes, Value, decode_sizes, decode_unspecialized
from ..common.coordinates import query_tile_at
from ..common.memory import load_mask
from ..common.scores import NEGATIVE_INFINITY, in_band
from ..common.tile_ranges import keys_in_band
from .score_bound import INFINITY, nan_to_infinity, score_spread, store_maxima

# exp(-104) is below the smallest float32.
UNDERFLOW = tl.constexpr(128.0)
# Covers the rounding of a score added to a mask entry, relative to that entry.
ROUNDING = tl.constexpr(2.0**-20)
# A list's negligible tiles are skipped all or none, so a tile with a smaller gap counts as partial.
NEGLIGIBLE_GAP = tl.constexpr(512.0)
LIST_BLOCK = tl.constexpr(128)
# The counts of full, partial, and partial plus negligible tiles, then the bits of the smallest negligible gap.
LIST_HEADER = tl.constexpr(4)


class MaskSummary(NamedTuple):
    """A grid of cells over each distinct (batch, head) slice of the mask. A cell divides every kernel's tile."""

    # (cell rows, key cells + 1, 2): a cell's largest visible entry (0 for True, -inf for none), and whether it is
    # full. Each cell row ends with its floor: given equal scores, an entry below that has a probability of 0.
    cells: Value
    maxima: Value  # for `score_spread`; None for a bool mask
    # All `encode_unspecialized`. The first three are 1 where the mask broadcasts over batches, heads or rows.
    batches: Value
    heads: Value
    rows: Value
    bounding_programs: Value


class BlockMaskRange(NamedTuple):
    """After its header, a list holds full tiles from the front, and partial then negligible ones from the back."""

    full: Value
    masked: Value
    front: Value
    back: Value


@triton.jit
def slice_index(summary: MaskSummary, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    heads = decode_unspecialized(summary.heads)
    return tl.cast(batch % decode_unspecialized(summary.batches), tl.int64) * heads + head % heads


@triton.jit
def count_cell_rows(summary: MaskSummary, ROWS: tl.constexpr) -> tl.tensor:
    return (
        decode_unspecialized(summary.batches)
        * decode_unspecialized(summary.heads)
        * tl.cdiv(decode_unspecialized(summary.rows), ROWS)
    )


@triton.jit
def summarize_mask(
    inputs: Inputs,
    sizes: Sizes,
    summary: MaskSummary,
    lists: tl.tensor,
    config: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """One program per cell row, with the config's tile as the cell. Extra programs bound the scores."""
    problem = Problem(inputs, decode_sizes(sizes), None)
    program, cell_rows = tl.program_id(0), count_cell_rows(summary, config.tile_rows)
    if program < cell_rows:
        summarize_cell_row(problem, summary, program, config, STAGES)
        if lists is not None:
            # Other threads of this program stored the cells.
            tl.debug_barrier()
            write_list(problem, summary, lists, program, config, config.tile_rows, config.tile_keys, False)
    elif summary.maxima is not None:
        store_maxima(
            problem,
            summary.maxima,
            program - cell_rows,
            decode_unspecialized(summary.bounding_programs),
            config,
        )


@triton.jit
def list_tiles(
    inputs: Inputs,
    sizes: Sizes,
    summary: MaskSummary,
    by_rows: tl.tensor,
    by_keys: tl.tensor,
    config: tl.constexpr,
    DQ_ROWS: tl.constexpr,
    DQ_KEYS: tl.constexpr,
    DK_ROWS: tl.constexpr,
    DK_KEYS: tl.constexpr,
) -> None:
    """Builds backward's lists from the cells, one list per program."""
    problem = Problem(inputs, decode_sizes(sizes), None)
    program, row_lists = tl.program_id(0), count_cell_rows(summary, DQ_ROWS)
    if program < row_lists:
        write_list(problem, summary, by_rows, program, config, DQ_ROWS, DQ_KEYS, False)
    else:
        write_list(problem, summary, by_keys, program - row_lists, config, DK_ROWS, DK_KEYS, True)


@triton.jit
def summarize_cell_row(
    problem: Problem, summary: MaskSummary, cell_row: tl.tensor, config: tl.constexpr, STAGES: tl.constexpr
) -> None:
    row_count, heads = decode_unspecialized(summary.rows), decode_unspecialized(summary.heads)
    row_cells, key_cells = (
        tl.cdiv(row_count, config.tile_rows),
        tl.cdiv(problem.sizes.kv_len, config.tile_keys),
    )
    tile = query_tile_at(
        problem, cell_row // row_cells // heads, cell_row // row_cells % heads, cell_row % row_cells, config
    )
    cells = summary.cells + tl.cast(cell_row, tl.int64) * (2 * key_cells + 2)
    in_bounds = tile.rows < row_count

    band = keys_in_band(problem, tile, config)
    end = band.first + band.masked
    for first in range(0, key_cells, LIST_BLOCK):
        chunk = first + tl.arange(0, LIST_BLOCK)
        outside = (chunk < key_cells) & ((chunk < band.first) | (chunk >= end))
        tl.store(cells + 2 * chunk, NEGATIVE_INFINITY, mask=outside)
        tl.store(cells + 2 * chunk + 1, 0.0, mask=outside)

    row_max = tl.full((config.tile_rows,), NEGATIVE_INFINITY, tl.float32)
    for cell in tl.range(band.first, end, num_stages=STAGES):
        keys = cell * config.tile_keys + tl.arange(0, config.tile_keys)[None, :]
        mask = load_mask(problem, tile.sequence.batch, tile.head.idx, tile.rows, keys, config)
        if mask.dtype.is_floating():
            bias = nan_to_infinity(mask.to(tl.float32))
        else:
            bias = tl.where(mask != 0, 0.0, NEGATIVE_INFINITY)
        visible = in_band(problem, tile.sequence, tile.rows, keys, config) & in_bounds
        bias = tl.where(visible, bias, NEGATIVE_INFINITY)
        cell_max = tl.max(bias, 1)
        row_max = tl.maximum(row_max, cell_max)
        tl.store(cells + 2 * cell, tl.max(cell_max, 0))
        tl.store(cells + 2 * cell + 1, tl.min(tl.min(((bias == 0.0) | ~in_bounds).to(tl.float32), 1), 0))

    # A row with no key needs no tile.
    min_row_max = tl.minimum(tl.min(tl.where(row_max == NEGATIVE_INFINITY, INFINITY, row_max), 0), 1e30)
    tl.store(cells + 2 * key_cells, min_row_max - (UNDERFLOW + tl.abs(min_row_max) * ROUNDING))


@triton.jit
def classify(
    problem: Problem,
    summary: MaskSummary,
    mask_slice: tl.tensor,
    row_tiles: tl.tensor,
    key_tiles: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CELL_ROWS: tl.constexpr,
    CELL_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For a vector of tiles: each one's gap below its rows' floor, and whether it is full. The gap of an empty
    or out-of-range tile is infinite."""
    row_count = decode_unspecialized(summary.rows)
    row_cells, key_cells = tl.cdiv(row_count, CELL_ROWS), tl.cdiv(problem.sizes.kv_len, CELL_KEYS)
    exists = (row_tiles * ROWS < problem.sizes.q_len) & (key_tiles * KEYS < problem.sizes.kv_len)
    first_row_cell = tl.where(row_count == 1, 0, row_tiles * (ROWS // CELL_ROWS))
    gap = tl.full(row_tiles.shape, INFINITY, tl.float32)
    full = exists & ((key_tiles + 1) * KEYS <= problem.sizes.kv_len)
    for i in tl.static_range(ROWS // CELL_ROWS):
        has_cell_row = exists & (first_row_cell + i < row_cells)
        cells = summary.cells + (mask_slice * row_cells + first_row_cell + i) * (2 * key_cells + 2)
        floor = tl.load(cells + 2 * key_cells, mask=has_cell_row, other=0.0)
        for j in tl.static_range(KEYS // CELL_KEYS):
            cell = key_tiles * (KEYS // CELL_KEYS) + j
            inside = has_cell_row & (cell < key_cells)
            cell_max = tl.load(cells + 2 * cell, mask=inside, other=NEGATIVE_INFINITY)
            gap = tl.minimum(gap, tl.where(cell_max == NEGATIVE_INFINITY, INFINITY, floor - cell_max))
            full = full & (tl.load(cells + 2 * cell + 1, mask=inside, other=1.0) != 0.0)
    return gap, full


@triton.jit
def list_shape(
    problem: Problem, summary: MaskSummary, ROWS: tl.constexpr, KEYS: tl.constexpr, BY_KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """How many lists a slice has, and how many tiles each can hold."""
    key_tiles = tl.cdiv(problem.sizes.kv_len, KEYS)
    if BY_KEYS:
        lists, length = key_tiles, tl.cdiv(problem.sizes.q_len, ROWS)
    else:
        lists, length = tl.cdiv(decode_unspecialized(summary.rows), ROWS), key_tiles
    return lists, length


@triton.jit
def write_list(
    problem: Problem,
    summary: MaskSummary,
    lists: tl.tensor,
    number: tl.tensor,
    config: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BY_KEYS: tl.constexpr,
) -> None:
    """Lists the key tiles for one query tile or, with `BY_KEYS`, the query tiles for one key tile. The config's
    tile is the cell."""
    per_slice, length = list_shape(problem, summary, ROWS, KEYS, BY_KEYS)
    mask_slice, list_index = (
        tl.cast(number // per_slice, tl.int64),
        number % per_slice + tl.zeros((LIST_BLOCK,), tl.int32),
    )
    header = lists + tl.cast(number, tl.int64) * (LIST_HEADER + length)
    full_count = 0
    back_count = 0
    min_gap = tl.full((LIST_BLOCK,), INFINITY, tl.float32)
    # Negligible tiles are listed in a second pass, once the end of the partial ones is known.
    for second_pass in tl.static_range(1 if summary.maxima is None else 2):
        for first in range(0, length, LIST_BLOCK):
            tiles = first + tl.arange(0, LIST_BLOCK)
            if BY_KEYS:
                gap, full = classify(
                    problem,
                    summary,
                    mask_slice,
                    tiles,
                    list_index,
                    ROWS,
                    KEYS,
                    config.tile_rows,
                    config.tile_keys,
                )
                # A full tile's rows are loaded with no bounds check.
                full = full & ((tiles + 1) * ROWS <= problem.sizes.q_len)
            else:
                gap, full = classify(
                    problem,
                    summary,
                    mask_slice,
                    list_index,
                    tiles,
                    ROWS,
                    KEYS,
                    config.tile_rows,
                    config.tile_keys,
                )
            if second_pass == 1:
                masked = ~full & (gap > NEGLIGIBLE_GAP) & (gap != INFINITY)
                min_gap = tl.minimum(min_gap, tl.where(masked, gap, INFINITY))
            else:
                masked = ~full & (gap <= NEGLIGIBLE_GAP)
                full_count = append(header + LIST_HEADER, 1, full_count, tiles, full)
            back_count = append(header + LIST_HEADER + length - 1, -1, back_count, tiles, masked)
        tl.store(header + 1 + second_pass, back_count)
    tl.store(header, full_count)
    tl.store(header + 3, tl.min(min_gap, 0).to(tl.int32, bitcast=True))


@triton.jit
def append(
    start: tl.tensor, STEP: tl.constexpr, count: tl.tensor, tiles: tl.tensor, chosen: tl.tensor
) -> tl.tensor:
    ones = chosen.to(tl.int32)
    tl.store(start + (count + tl.cumsum(ones, 0) - 1) * STEP, tiles, mask=chosen)
    return count + tl.sum(ones, 0)


@triton.jit
def max_score_gap(problem: Problem, summary: MaskSummary, config: tl.constexpr) -> tl.tensor:
    score_gap = 0.0
    if config.has_tile_lists:
        if summary.maxima is not None:
            score_gap = score_spread(problem, summary.maxima, decode_unspecialized(summary.bounding_programs))
    return score_gap


@triton.jit
def block_mask_range(
    problem: Problem,
    summary: MaskSummary,
    lists: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    list_index: tl.tensor,
    score_gap: tl.tensor,
    config: tl.constexpr,
    BY_KEYS: tl.constexpr,
) -> BlockMaskRange:
    per_slice, length = list_shape(problem, summary, config.tile_rows, config.tile_keys, BY_KEYS)
    header = lists + (slice_index(summary, batch, head) * per_slice + list_index % per_slice) * (
        LIST_HEADER + length
    )
    masked = tl.load(header + 1)
    if summary.maxima is not None:
        # A bound that is NaN skips nothing.
        underflows = score_gap < tl.load(header + 3).to(tl.float32, bitcast=True)
        masked = tl.where(underflows, masked, tl.load(header + 2))
    return BlockMaskRange(tl.load(header), masked, header + LIST_HEADER, header + LIST_HEADER + length - 1)


@triton.jit
def block_mask_tile(block_range: BlockMaskRange, index: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    if MASKED:
        tile = tl.load(block_range.back - index)
    else:
        tile = tl.load(block_range.front + index)
    return tile
