"""The pre-pass over a mask: which tiles are empty, full or mixed, and the list that each program walks.

A tile of a float mask is also empty when its weights provably underflow: its largest entry lies so far below
the best entry of each of its rows that no difference in scores could close the gap.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.arguments import Inputs, Problem, Sizes, Value, reveal_sizes, revealed
from ..common.memory import load_mask
from ..common.places import locate_sequence
from ..common.scores import NEGATIVE_INFINITY, in_band

INFINITY = tl.constexpr(float("inf"))
# exp(-104) is below the least float32.
UNDERFLOW = tl.constexpr(128.0)
# Covers the rounding of a score added to a mask entry, relative to that entry.
ROUNDING = tl.constexpr(2.0**-20)


class Survey(NamedTuple):
    """A grid of cells over each distinct slice of the mask. A cell is no larger than any tile of the pass."""

    tops: Value  # (batches, heads, row cells, key cells): the largest live entry; 0 for True, -inf for none
    plain: Value  # the same shape: whether every entry is live and adds nothing
    row_tops: Value  # (batches, heads, rows): each row's largest live entry; None for a bool mask
    spread: Value  # one float32: no two scores differ by more before the mask is added
    # Each is disguised, and is 1 where all batches, heads or rows share a slice.
    batches: Value
    heads: Value
    rows: Value


class ListWalk(NamedTuple):
    """A list is two counts, then the full tiles from its front and the mixed ones from its back."""

    full: Value
    boundary: Value
    front: Value
    back: Value


@triton.jit
def slice_number(survey: Survey, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    heads = revealed(survey.heads)
    return tl.cast(batch % revealed(survey.batches), tl.int64) * heads + head % heads


@triton.jit
def survey_cells(inputs: Inputs, sizes: Sizes, survey: Survey, config: tl.constexpr) -> None:
    """One program summarises one cell, whose size is the config's tile."""
    problem = Problem(inputs, reveal_sizes(sizes), None)
    row_count, heads = revealed(survey.rows), revealed(survey.heads)
    row_cells, key_cells = tl.cdiv(row_count, config.tile_rows), tl.cdiv(problem.sizes.keys, config.tile_keys)
    cell = tl.program_id(0)
    part = cell // key_cells // row_cells
    sequence = locate_sequence(problem, part // heads)
    rows = cell // key_cells % row_cells * config.tile_rows + tl.arange(0, config.tile_rows)
    keys = cell % key_cells * config.tile_keys + tl.arange(0, config.tile_keys)[None, :]

    present = rows < row_count
    live = in_band(problem, sequence, rows[:, None], keys, config) & present[:, None]
    mask = load_mask(problem, sequence.batch, part % heads, rows[:, None], keys, config)
    if mask.dtype.is_floating():
        bias = mask.to(tl.float32)
        # A maximum would lose NaN, which has to reach its row.
        bias = tl.where(bias == bias, bias, INFINITY)
    else:
        bias = tl.where(mask != 0, 0.0, NEGATIVE_INFINITY)
    bias = tl.where(live, bias, NEGATIVE_INFINITY)

    row_tops = tl.max(bias, 1)
    tl.store(survey.tops + cell, tl.max(row_tops, 0))
    tl.store(survey.plain + cell, tl.min(((bias == 0.0) | ~present[:, None]).to(tl.int32)).to(tl.int8))
    if survey.row_tops is not None:
        # A maximum does not depend on the order of its terms, so this atomic is deterministic.
        pointers = survey.row_tops + tl.cast(part, tl.int64) * row_count + rows
        tl.atomic_max(pointers, row_tops, mask=present, sem="relaxed")


@triton.jit
def classify(
    problem: Problem,
    survey: Survey,
    part: tl.tensor,
    row_tiles: tl.tensor,
    key_tiles: tl.tensor,
    config: tl.constexpr,
    CELL_ROWS: tl.constexpr,
    CELL_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Whether each of a vector of tiles is live, and whether it is full. Tiles out of range are neither."""
    row_count = revealed(survey.rows)
    row_cells, key_cells = tl.cdiv(row_count, CELL_ROWS), tl.cdiv(problem.sizes.keys, CELL_KEYS)
    exists = (row_tiles * config.tile_rows < problem.sizes.queries) & (
        key_tiles * config.tile_keys < problem.sizes.keys
    )
    first_rows = tl.where(row_count == 1, 0, row_tiles * config.tile_rows)
    top = tl.full(row_tiles.shape, NEGATIVE_INFINITY, tl.float32)
    full = (key_tiles + 1) * config.tile_keys <= problem.sizes.keys
    for down in tl.static_range(config.tile_rows // CELL_ROWS):
        for across in tl.static_range(config.tile_keys // CELL_KEYS):
            row_cell = first_rows // CELL_ROWS + down
            key_cell = key_tiles * (config.tile_keys // CELL_KEYS) + across
            cells = (part * row_cells + row_cell) * key_cells + key_cell
            inside = exists & (row_cell < row_cells) & (key_cell < key_cells)
            top = tl.maximum(top, tl.load(survey.tops + cells, mask=inside, other=NEGATIVE_INFINITY))
            full = full & (tl.load(survey.plain + cells, mask=inside, other=1) != 0)

    live = top != NEGATIVE_INFINITY
    if survey.row_tops is not None:
        rows = first_rows[:, None] + tl.arange(0, config.tile_rows)[None, :]
        surveyed = exists[:, None] & (rows < row_count)
        row_tops = tl.load(survey.row_tops + part * row_count + rows, mask=surveyed, other=NEGATIVE_INFINITY)
        # A row with no key needs no tile.
        weakest = tl.min(tl.where(row_tops == NEGATIVE_INFINITY, INFINITY, row_tops), 1)
        weakest = tl.minimum(weakest, 1e30)
        margin = tl.load(survey.spread) + UNDERFLOW + tl.abs(weakest) * ROUNDING
        # Negated, so that a NaN bound skips nothing.
        live = live & ~(top < weakest - margin)
    return live, live & full


@triton.jit
def list_tiles(
    inputs: Inputs,
    sizes: Sizes,
    survey: Survey,
    lists: tl.tensor,
    config: tl.constexpr,
    CELL_ROWS: tl.constexpr,
    CELL_KEYS: tl.constexpr,
    BY_KEYS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One program lists the key tiles of one tile of rows or, `BY_KEYS`, the row tiles of one of keys."""
    problem = Problem(inputs, reveal_sizes(sizes), None)
    lines, length = list_shape(problem, survey, config, BY_KEYS)
    part, line = tl.cast(tl.program_id(0) // lines, tl.int64), tl.program_id(0) % lines
    counts = lists + tl.cast(tl.program_id(0), tl.int64) * (length + 2)
    full_count = 0
    mixed_count = 0
    for first in range(0, length, CHUNK):
        tiles = first + tl.arange(0, CHUNK)
        same_line = line + tl.zeros_like(tiles)
        if BY_KEYS:
            live, full = classify(problem, survey, part, tiles, same_line, config, CELL_ROWS, CELL_KEYS)
            # A full tile's rows are loaded with no bounds check.
            full = full & ((tiles + 1) * config.tile_rows <= problem.sizes.queries)
        else:
            live, full = classify(problem, survey, part, same_line, tiles, config, CELL_ROWS, CELL_KEYS)
        mixed = live & ~full
        tl.store(counts + 1 + full_count + tl.cumsum(full.to(tl.int32), 0), tiles, mask=full)
        tl.store(counts + 2 + length - mixed_count - tl.cumsum(mixed.to(tl.int32), 0), tiles, mask=mixed)
        full_count += tl.sum(full.to(tl.int32), 0)
        mixed_count += tl.sum(mixed.to(tl.int32), 0)
    tl.store(counts, full_count)
    tl.store(counts + 1, mixed_count)


@triton.jit
def list_shape(
    problem: Problem, survey: Survey, config: tl.constexpr, BY_KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """How many lists a slice has, and how many tiles each can hold."""
    key_tiles = tl.cdiv(problem.sizes.keys, config.tile_keys)
    if BY_KEYS:
        lines, length = key_tiles, tl.cdiv(problem.sizes.queries, config.tile_rows)
    else:
        lines, length = tl.cdiv(revealed(survey.rows), config.tile_rows), key_tiles
    return lines, length


@triton.jit
def listed_walk(
    problem: Problem,
    survey: Survey,
    lists: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    line: tl.tensor,
    config: tl.constexpr,
    BY_KEYS: tl.constexpr,
) -> ListWalk:
    lines, length = list_shape(problem, survey, config, BY_KEYS)
    counts = lists + (slice_number(survey, batch, head) * lines + line % lines) * (length + 2)
    return ListWalk(tl.load(counts), tl.load(counts + 1), counts + 2, counts + 1 + length)


@triton.jit
def listed_tile(walk: ListWalk, turn: tl.tensor, BOUNDARY: tl.constexpr) -> tl.tensor:
    if BOUNDARY:
        tile = tl.load(walk.back - turn)
    else:
        tile = tl.load(walk.front + turn)
    return tile
