"""The range of tiles that a program visits, and the main loop over them.

A block range is a tuple with the counts `full` and `masked`, and comes with a function that maps a loop index
to a tile. Full tiles need no masking, which would cost them 15 to 20%, so they have a loop of their own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Problem, Value
from .coordinates import QueryTile, Sequence


class BandRange(NamedTuple):
    """A run of full tiles, with masked tiles before and after it."""

    full: Value
    masked: Value
    first: Value
    first_full: Value


@triton.jit
def mainloop(
    step: tl.constexpr,
    state: "tl.tensor | tl.tuple",
    resident: tl.tuple,
    block_range: tl.tuple,
    tile_of: tl.constexpr,
    problem: Problem,
    config: tl.constexpr,
) -> "tl.tensor | tl.tuple":
    """Runs `state = step(state, resident, tile, ...)` over the full tiles, and then over the masked tiles."""
    full_from, full_to = split_range(block_range.full, problem, config)
    for index in range(full_from, full_to):
        state = step(state, resident, tile_of(block_range, index, False), problem, config, False)
    masked_from, masked_to = split_range(block_range.masked, problem, config)
    for index in range(masked_from, masked_to):
        state = step(state, resident, tile_of(block_range, index, True), problem, config, True)
    return state


@triton.jit
def split_range(num_tiles: tl.tensor, problem: Problem, config: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The part of `num_tiles` tiles that belongs to this program's KV split."""
    # Computed on the device, so that splits stay even as `seqused_k` grows under a captured graph.
    begin = 0
    end = num_tiles
    if config.split_kv:
        begin = num_tiles * tl.program_id(1) // problem.sizes.splits
        end = num_tiles * (tl.program_id(1) + 1) // problem.sizes.splits
    return begin, end


@triton.jit
def band_tile(block_range: BandRange, index: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    if MASKED:
        tile = block_range.first + index
        tile = tl.where(tile < block_range.first_full, tile, tile + block_range.full)
    else:
        tile = block_range.first_full + index
    return tile


@triton.jit
def band_range(
    problem: Problem,
    first_position: tl.tensor,
    last_position: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    length: tl.tensor,
    HAS_BEFORE: tl.constexpr,
    HAS_AFTER: tl.constexpr,
    TILE: tl.constexpr,
) -> BandRange:
    """The tiles of [0, length) seen from a run of positions, each through a window of `before` and `after`.

    `any_*` bounds what some position sees, and `all_*` what all of them see.
    """
    any_from = 0
    all_from = 0
    any_to = length
    all_to = length
    # Clamped before dividing, because division truncates towards zero.
    if HAS_BEFORE:
        any_from = tl.maximum(first_position - before, 0)
        all_from = tl.maximum(last_position - before, 0)
    if HAS_AFTER:
        any_to = tl.minimum(tl.maximum(last_position + after + 1, 0), length)
        all_to = tl.minimum(tl.maximum(first_position + after + 1, 0), length)
    first = any_from // TILE
    tiles = tl.where(any_from < any_to, tl.cdiv(any_to, TILE) - first, 0)
    first_full = tl.cdiv(all_from, TILE)
    full = 0
    if problem.inputs.mask is None:
        full = tl.maximum(all_to // TILE - first_full, 0)
    return BandRange(full, tiles - full, first, first_full)


@triton.jit
def keys_in_band(problem: Problem, tile: QueryTile, config: tl.constexpr) -> BandRange:
    sequence = tile.sequence
    return band_range(
        problem,
        tile.first_row + sequence.q_offset,
        tile.last_row + sequence.q_offset,
        problem.sizes.left,
        problem.sizes.right,
        tl.where(tile.first_row < sequence.q_len, sequence.kv_len, 0),
        config.has_left,
        config.has_right,
        config.tile_keys,
    )


@triton.jit
def rows_in_band(
    problem: Problem, sequence: Sequence, first_key: tl.tensor, config: tl.constexpr
) -> BandRange:
    # For a key the window is mirrored: a row that looks left comes after it.
    return band_range(
        problem,
        first_key - sequence.q_offset,
        tl.minimum(first_key + config.tile_keys, sequence.kv_len) - 1 - sequence.q_offset,
        problem.sizes.right,
        problem.sizes.left,
        tl.where(first_key < sequence.kv_len, sequence.q_len, 0),
        config.has_right,
        config.has_left,
        config.tile_rows,
    )
