"""The order in which a program visits tiles.

A walk is a tuple with the counts `full` and `boundary`, and a function that names its tiles. Full tiles
need no masking, which would cost them 15 to 20%, so they have a loop of their own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Problem, Value
from .coordinates import QueryTile, Sequence


class BandRange(NamedTuple):
    """A run of full tiles, with boundary tiles before and after it."""

    full: Value
    boundary: Value
    first: Value
    first_full: Value


@triton.jit
def sweep(
    step: tl.constexpr,
    state: "tl.tensor | tl.tuple",
    held: tl.tuple,
    walk: tl.tuple,
    tile_of: tl.constexpr,
    problem: Problem,
    config: tl.constexpr,
) -> "tl.tensor | tl.tuple":
    """Folds `step` over the walk. `held` is what the program keeps for all of it."""
    full_from, full_to = own_share(walk.full, problem, config)
    for turn in range(full_from, full_to):
        state = step(state, held, tile_of(walk, turn, False), problem, config, False)
    boundary_from, boundary_to = own_share(walk.boundary, problem, config)
    for turn in range(boundary_from, boundary_to):
        state = step(state, held, tile_of(walk, turn, True), problem, config, True)
    return state


@triton.jit
def own_share(turns: tl.tensor, problem: Problem, config: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    # Shares are cut on the device, so they stay even as `seqused_k` grows under a captured graph.
    begin = 0
    end = turns
    if config.splits_keys:
        begin = turns * tl.program_id(1) // problem.sizes.splits
        end = turns * (tl.program_id(1) + 1) // problem.sizes.splits
    return begin, end


@triton.jit
def band_tile(walk: BandRange, turn: tl.tensor, BOUNDARY: tl.constexpr) -> tl.tensor:
    if BOUNDARY:
        tile = walk.first + turn
        tile = tl.where(tile < walk.first_full, tile, tile + walk.full)
    else:
        tile = walk.first_full + turn
    return tile


@triton.jit
def band_range(
    problem: Problem,
    nearest: tl.tensor,
    farthest: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    length: tl.tensor,
    HAS_BEFORE: tl.constexpr,
    HAS_AFTER: tl.constexpr,
    TILE: tl.constexpr,
) -> BandRange:
    """Tiles of [0, length) met by positions `nearest` to `farthest`, each reaching `before` and `after`."""
    any_from = 0
    all_from = 0
    any_to = length
    all_to = length
    # Clamped before dividing, because division truncates towards zero.
    if HAS_BEFORE:
        any_from = tl.maximum(nearest - before, 0)
        all_from = tl.maximum(farthest - before, 0)
    if HAS_AFTER:
        any_to = tl.minimum(tl.maximum(farthest + after + 1, 0), length)
        all_to = tl.minimum(tl.maximum(nearest + after + 1, 0), length)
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
        tile.first_row + sequence.shift,
        tile.last_row + sequence.shift,
        problem.sizes.left,
        problem.sizes.right,
        tl.where(tile.first_row < sequence.queries, sequence.keys, 0),
        config.has_left,
        config.has_right,
        config.tile_keys,
    )


@triton.jit
def rows_in_band(
    problem: Problem, sequence: Sequence, first_key: tl.tensor, config: tl.constexpr
) -> BandRange:
    # Seen from a key the band is mirrored: rows that look left lie after it.
    return band_range(
        problem,
        first_key - sequence.shift,
        tl.minimum(first_key + config.tile_keys, sequence.keys) - 1 - sequence.shift,
        problem.sizes.right,
        problem.sizes.left,
        tl.where(first_key < sequence.keys, sequence.queries, 0),
        config.has_right,
        config.has_left,
        config.tile_rows,
    )
