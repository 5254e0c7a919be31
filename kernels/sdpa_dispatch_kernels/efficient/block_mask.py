"""The pass over a mask, which lists for each program the tiles that are full, mixed or deep.

A deep tile of a float mask lies far below the best entry of each of its rows, as finfo.min does. It is skipped
only where no difference in scores could close that gap, so that its weights provably underflow.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.arguments import Inputs, Problem, Sizes, Value, reveal_sizes, revealed
from ..common.coordinates import query_tile_at
from ..common.memory import load_mask
from ..common.scores import NEGATIVE_INFINITY, in_band
from ..common.tile_ranges import keys_in_band
from .score_bound import INFINITY, nan_to_infinity, score_spread, store_maxima

# exp(-104) is below the least float32.
UNDERFLOW = tl.constexpr(128.0)
# Covers the rounding of a score added to a mask entry, relative to that entry.
ROUNDING = tl.constexpr(2.0**-20)
# A list's deep tiles are skipped all or none, so one whose gap is easily closed counts as mixed.
DEEP = tl.constexpr(512.0)
LISTED_AT_ONCE = tl.constexpr(128)
# How many tiles are full, mixed, and mixed or deep, then the bits of the deep tiles' least gap.
LIST_HEADER = tl.constexpr(4)


class MaskSummary(NamedTuple):
    """A grid of cells over each distinct slice of the mask. A line is the cells that share their rows."""

    # (lines, key cells + 1, 2). A cell's largest live entry (0 for True, -inf for none), and whether every entry
    # is live and adds nothing. After a line's cells comes its floor: under equal scores, lower entries weigh 0.
    cells: Value
    maxima: Value  # for `score_spread`; None for a bool mask
    # All disguised. The first three are 1 where all batches, heads or rows share a slice.
    batches: Value
    heads: Value
    rows: Value
    bounding_programs: Value


class ListedRange(NamedTuple):
    """After its header, a list has the full tiles from its front, and from its back the mixed, then the deep."""

    full: Value
    boundary: Value
    front: Value
    back: Value


@triton.jit
def slice_number(summary: MaskSummary, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    heads = revealed(summary.heads)
    return tl.cast(batch % revealed(summary.batches), tl.int64) * heads + head % heads


@triton.jit
def line_count(summary: MaskSummary, ROWS: tl.constexpr) -> tl.tensor:
    return revealed(summary.batches) * revealed(summary.heads) * tl.cdiv(revealed(summary.rows), ROWS)


@triton.jit
def summarize_mask(
    inputs: Inputs,
    sizes: Sizes,
    summary: MaskSummary,
    lists: tl.tensor,
    config: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program for each line of cells, whose size is the config's tile. Further ones bound the scores."""
    problem = Problem(inputs, reveal_sizes(sizes), None)
    program, lines = tl.program_id(0), line_count(summary, config.tile_rows)
    if program < lines:
        summarize_line(problem, summary, program, config, STAGES)
        if lists is not None:
            # Other threads of this program stored the cells.
            tl.debug_barrier()
            write_list(problem, summary, lists, program, config, config.tile_rows, config.tile_keys, False)
    elif summary.maxima is not None:
        store_maxima(problem, summary.maxima, program - lines, revealed(summary.bounding_programs), config)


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
    """A program for each list of backward, from the cells alone."""
    problem = Problem(inputs, reveal_sizes(sizes), None)
    program, row_lists = tl.program_id(0), line_count(summary, DQ_ROWS)
    if program < row_lists:
        write_list(problem, summary, by_rows, program, config, DQ_ROWS, DQ_KEYS, False)
    else:
        write_list(problem, summary, by_keys, program - row_lists, config, DK_ROWS, DK_KEYS, True)


@triton.jit
def summarize_line(
    problem: Problem, summary: MaskSummary, line: tl.tensor, config: tl.constexpr, STAGES: tl.constexpr
) -> None:
    row_count, heads = revealed(summary.rows), revealed(summary.heads)
    row_cells, key_cells = tl.cdiv(row_count, config.tile_rows), tl.cdiv(problem.sizes.keys, config.tile_keys)
    tile = query_tile_at(
        problem, line // row_cells // heads, line // row_cells % heads, line % row_cells, config
    )
    cells = summary.cells + tl.cast(line, tl.int64) * (2 * key_cells + 2)
    present = tile.rows < row_count

    band = keys_in_band(problem, tile, config)
    end = band.first + band.boundary
    for first in range(0, key_cells, LISTED_AT_ONCE):
        chunk = first + tl.arange(0, LISTED_AT_ONCE)
        outside = (chunk < key_cells) & ((chunk < band.first) | (chunk >= end))
        tl.store(cells + 2 * chunk, NEGATIVE_INFINITY, mask=outside)
        tl.store(cells + 2 * chunk + 1, 0.0, mask=outside)

    row_tops = tl.full((config.tile_rows,), NEGATIVE_INFINITY, tl.float32)
    for cell in tl.range(band.first, end, num_stages=STAGES):
        keys = cell * config.tile_keys + tl.arange(0, config.tile_keys)[None, :]
        mask = load_mask(problem, tile.sequence.batch, tile.head.number, tile.rows, keys, config)
        if mask.dtype.is_floating():
            bias = nan_to_infinity(mask.to(tl.float32))
        else:
            bias = tl.where(mask != 0, 0.0, NEGATIVE_INFINITY)
        live = in_band(problem, tile.sequence, tile.rows, keys, config) & present
        bias = tl.where(live, bias, NEGATIVE_INFINITY)
        tops = tl.max(bias, 1)
        row_tops = tl.maximum(row_tops, tops)
        tl.store(cells + 2 * cell, tl.max(tops, 0))
        tl.store(cells + 2 * cell + 1, tl.min(tl.min(((bias == 0.0) | ~present).to(tl.float32), 1), 0))

    # A row with no key needs no tile.
    weakest = tl.minimum(tl.min(tl.where(row_tops == NEGATIVE_INFINITY, INFINITY, row_tops), 0), 1e30)
    tl.store(cells + 2 * key_cells, weakest - (UNDERFLOW + tl.abs(weakest) * ROUNDING))


@triton.jit
def classify(
    problem: Problem,
    summary: MaskSummary,
    part: tl.tensor,
    row_tiles: tl.tensor,
    key_tiles: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CELL_ROWS: tl.constexpr,
    CELL_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For a vector of tiles: how far each lies below its rows' floor, and whether it is full. The gap of a tile
    that is empty or out of range is infinite."""
    row_count = revealed(summary.rows)
    row_cells, key_cells = tl.cdiv(row_count, CELL_ROWS), tl.cdiv(problem.sizes.keys, CELL_KEYS)
    exists = (row_tiles * ROWS < problem.sizes.queries) & (key_tiles * KEYS < problem.sizes.keys)
    first_row_cell = tl.where(row_count == 1, 0, row_tiles * (ROWS // CELL_ROWS))
    gap = tl.full(row_tiles.shape, INFINITY, tl.float32)
    full = exists & ((key_tiles + 1) * KEYS <= problem.sizes.keys)
    for down in tl.static_range(ROWS // CELL_ROWS):
        has_line = exists & (first_row_cell + down < row_cells)
        cells = summary.cells + (part * row_cells + first_row_cell + down) * (2 * key_cells + 2)
        floor = tl.load(cells + 2 * key_cells, mask=has_line, other=0.0)
        for across in tl.static_range(KEYS // CELL_KEYS):
            cell = key_tiles * (KEYS // CELL_KEYS) + across
            inside = has_line & (cell < key_cells)
            top = tl.load(cells + 2 * cell, mask=inside, other=NEGATIVE_INFINITY)
            gap = tl.minimum(gap, tl.where(top == NEGATIVE_INFINITY, INFINITY, floor - top))
            full = full & (tl.load(cells + 2 * cell + 1, mask=inside, other=1.0) != 0.0)
    return gap, full


@triton.jit
def list_shape(
    problem: Problem, summary: MaskSummary, ROWS: tl.constexpr, KEYS: tl.constexpr, BY_KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """How many lists a slice has, and how many tiles each can hold."""
    key_tiles = tl.cdiv(problem.sizes.keys, KEYS)
    if BY_KEYS:
        lists, length = key_tiles, tl.cdiv(problem.sizes.queries, ROWS)
    else:
        lists, length = tl.cdiv(revealed(summary.rows), ROWS), key_tiles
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
    """Lists the key tiles of one tile of rows or, `BY_KEYS`, the row tiles of one of keys. The config's tile is
    the cell."""
    per_slice, length = list_shape(problem, summary, ROWS, KEYS, BY_KEYS)
    part, own = (
        tl.cast(number // per_slice, tl.int64),
        number % per_slice + tl.zeros((LISTED_AT_ONCE,), tl.int32),
    )
    header = lists + tl.cast(number, tl.int64) * (LIST_HEADER + length)
    full_count = 0
    back_count = 0
    least_gap = tl.full((LISTED_AT_ONCE,), INFINITY, tl.float32)
    # The deep tiles take a second round, once it is known where the mixed ones end.
    for deep in tl.static_range(1 if summary.maxima is None else 2):
        for first in range(0, length, LISTED_AT_ONCE):
            tiles = first + tl.arange(0, LISTED_AT_ONCE)
            if BY_KEYS:
                gap, full = classify(
                    problem, summary, part, tiles, own, ROWS, KEYS, config.tile_rows, config.tile_keys
                )
                # A full tile's rows are loaded with no bounds check.
                full = full & ((tiles + 1) * ROWS <= problem.sizes.queries)
            else:
                gap, full = classify(
                    problem, summary, part, own, tiles, ROWS, KEYS, config.tile_rows, config.tile_keys
                )
            if deep == 1:
                masked = ~full & (gap > DEEP) & (gap != INFINITY)
                least_gap = tl.minimum(least_gap, tl.where(masked, gap, INFINITY))
            else:
                masked = ~full & (gap <= DEEP)
                full_count = append(header + LIST_HEADER, 1, full_count, tiles, full)
            back_count = append(header + LIST_HEADER + length - 1, -1, back_count, tiles, masked)
        tl.store(header + 1 + deep, back_count)
    tl.store(header, full_count)
    tl.store(header + 3, tl.min(least_gap, 0).to(tl.int32, bitcast=True))


@triton.jit
def append(
    start: tl.tensor, STEP: tl.constexpr, count: tl.tensor, tiles: tl.tensor, chosen: tl.tensor
) -> tl.tensor:
    ones = chosen.to(tl.int32)
    tl.store(start + (count + tl.cumsum(ones, 0) - 1) * STEP, tiles, mask=chosen)
    return count + tl.sum(ones, 0)


@triton.jit
def widest_closable_gap(problem: Problem, summary: MaskSummary, config: tl.constexpr) -> tl.tensor:
    spread = 0.0
    if config.lists_tiles:
        if summary.maxima is not None:
            spread = score_spread(problem, summary.maxima, revealed(summary.bounding_programs))
    return spread


@triton.jit
def listed_range(
    problem: Problem,
    summary: MaskSummary,
    lists: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    own: tl.tensor,
    spread: tl.tensor,
    config: tl.constexpr,
    BY_KEYS: tl.constexpr,
) -> ListedRange:
    per_slice, length = list_shape(problem, summary, config.tile_rows, config.tile_keys, BY_KEYS)
    header = lists + (slice_number(summary, batch, head) * per_slice + own % per_slice) * (
        LIST_HEADER + length
    )
    boundary = tl.load(header + 1)
    if summary.maxima is not None:
        # A bound that is NaN skips nothing.
        underflows = spread < tl.load(header + 3).to(tl.float32, bitcast=True)
        boundary = tl.where(underflows, boundary, tl.load(header + 2))
    return ListedRange(tl.load(header), boundary, header + LIST_HEADER, header + LIST_HEADER + length - 1)


@triton.jit
def listed_tile(walk: ListedRange, turn: tl.tensor, BOUNDARY: tl.constexpr) -> tl.tensor:
    if BOUNDARY:
        tile = tl.load(walk.back - turn)
    else:
        tile = tl.load(walk.front + turn)
    return tile
