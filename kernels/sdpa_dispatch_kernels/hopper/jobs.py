"""Which tile of which sequence and head a program works on. Every warp partition works this out for itself.

Packed sequences are numbered in places, one for each tile. Sequence `b` starts at place `offsets[b] // tile + b`,
which leaves at most one place idle for each sequence, however unequal they are, and takes no pass over them.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.arguments import Value, revealed
from ..common.coordinates import Sequence, clamped, locate_sequence, schedule
from ..common.tile_ranges import BandRange, band_tile
from .arguments import Problem
from .copies import Rows


class RowJob(NamedTuple):
    sequence: Sequence
    head: Value
    first_row: Value  # past the sequence's end where there is nothing to do
    last_row: Value


class KeyJob(NamedTuple):
    sequence: Sequence
    kv_head: Value
    first_key: Value  # likewise


@gluon.jit
def first_place(offsets: gl.tensor, batch: gl.tensor, tokens: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """`tokens` is the length of the stored rows."""
    if offsets is None:
        place = batch * gl.cdiv(tokens, TILE)
    else:
        place = clamped(gl.load(offsets + batch), 0, tokens) // TILE + batch
    return place


@gluon.jit
def place_count(offsets: gl.tensor, batches: gl.tensor, tokens: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    if offsets is None:
        places = batches * gl.cdiv(tokens, TILE)
    else:
        places = tokens // TILE + batches
    return places


@gluon.jit
def batch_at(
    place: gl.tensor, offsets: gl.tensor, batches: gl.tensor, tokens: gl.tensor, TILE: gl.constexpr
) -> gl.tensor:
    """The last sequence that starts at or before `place`, or the first if none does."""
    if offsets is None:
        batch = place // gl.cdiv(tokens, TILE)
    else:
        batch = gl.to_tensor(0)
        beyond = batches
        while beyond - batch > 1:
            middle = (batch + beyond) >> 1
            has_started = first_place(offsets, middle, tokens, TILE) <= place
            batch = gl.where(has_started, middle, batch)
            beyond = gl.where(has_started, beyond, middle)
    return batch


@gluon.jit
def row_job(
    sequence: Sequence, head: gl.tensor, tile: gl.tensor, is_real: gl.tensor, TILE: gl.constexpr
) -> RowJob:
    first_row = gl.where(is_real, tile, gl.cdiv(sequence.queries, TILE)) * TILE
    return RowJob(sequence, head, first_row, gl.minimum(first_row + TILE, sequence.queries) - 1)


@gluon.jit
def share_count(problem: Problem, config: gl.constexpr) -> gl.tensor:
    SHARE_ROWS: gl.constexpr = config.tile_rows * (1 + config.pairs_tiles)
    sizes = problem.sizes
    return sizes.heads * place_count(problem.inputs.cu_seq_q, sizes.batches, sizes.stored_queries, SHARE_ROWS)


@gluon.jit
def forward_job_count(problem: Problem, config: gl.constexpr) -> gl.tensor:
    return gl.cdiv(share_count(problem, config), gl.num_programs(0)) * (1 + config.pairs_tiles)


@gluon.jit
def forward_job(number: gl.tensor, problem: Problem, config: gl.constexpr) -> RowJob:
    """Forward's programs stay for the whole call, and take one share each in every lap."""
    TILES_IN_SHARE: gl.constexpr = 1 + config.pairs_tiles
    SHARE_ROWS: gl.constexpr = config.tile_rows * TILES_IN_SHARE
    sizes, offsets = problem.sizes, problem.inputs.cu_seq_q
    # Moving on by one in each lap keeps idle shares, which recur evenly, from always meeting the same programs.
    lap = number // TILES_IN_SHARE
    share = lap * gl.num_programs(0) + (gl.program_id(0) + lap) % gl.num_programs(0)
    place = share // sizes.heads
    batch = gl.minimum(
        batch_at(place, offsets, sizes.batches, sizes.stored_queries, SHARE_ROWS), sizes.batches - 1
    )
    sequence = locate_sequence(problem, batch)

    within = share - sizes.heads * first_place(offsets, batch, sizes.stored_queries, SHARE_ROWS)
    shares_in_head = gl.maximum(gl.cdiv(sequence.queries, SHARE_ROWS), 1)
    head, turn = within // shares_in_head, within % shares_in_head
    tile = gl.cdiv(sequence.queries, config.tile_rows) - 1 - turn
    is_real = (within >= 0) & (head < sizes.heads) & (tile >= 0)
    if config.pairs_tiles:
        is_second = number % 2 == 1
        is_real = is_real & ~(is_second & (turn == tile))
        tile = gl.where(is_second, turn, tile)
    return row_job(sequence, head, tile, is_real, config.tile_rows)


@gluon.jit
def own_place(
    heads: gl.tensor, offsets: gl.tensor, batches: gl.tensor, tokens: gl.tensor, TILE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The batch, head and turn of a program that has one tile. The turn may lie outside its sequence."""
    if offsets is None:
        batch, head, turn = schedule(batches, heads, gl.cdiv(tokens, TILE))
    else:
        _, head, place = schedule(1, heads, place_count(offsets, batches, tokens, TILE))
        batch = batch_at(place, offsets, batches, tokens, TILE)
        turn = place - first_place(offsets, batch, tokens, TILE)
    return batch, head, turn


@gluon.jit
def own_row_job(problem: Problem, TILE: gl.constexpr) -> RowJob:
    sizes = problem.sizes
    batch, head, turn = own_place(
        sizes.heads, problem.inputs.cu_seq_q, sizes.batches, sizes.stored_queries, TILE
    )
    sequence = locate_sequence(problem, batch)
    # The last rows of a causal call have the most keys.
    tile = gl.cdiv(sequence.queries, TILE) - 1 - turn
    return row_job(sequence, head, tile, (turn >= 0) & (tile >= 0), TILE)


@gluon.jit
def own_key_job(problem: Problem, TILE: gl.constexpr) -> KeyJob:
    sizes, offsets = problem.sizes, problem.inputs.cu_seq_k
    tokens = sizes.keys
    if offsets is not None:
        tokens = sizes.key_slots
    batch, kv_head, turn = own_place(sizes.heads // sizes.group, offsets, sizes.batches, tokens, TILE)
    sequence = locate_sequence(problem, batch)
    # The first keys of a causal call have the most rows.
    is_real = (turn >= 0) & (turn < gl.cdiv(sequence.stored_keys, TILE))
    return KeyJob(sequence, kv_head, gl.where(is_real, turn * TILE, sequence.stored_keys))


@gluon.jit
def query_rows(sequence: Sequence, head: gl.tensor) -> Rows:
    return Rows(sequence.query_slot, head, sequence.queries)


@gluon.jit
def key_and_value_rows(problem: Problem, sequence: Sequence, kv_head: gl.tensor) -> tuple[Rows, Rows]:
    keys, values = problem.inputs.key_steps, problem.inputs.value_steps
    return (
        Rows(sequence.key_slot * revealed(keys.slot), kv_head * revealed(keys.head), sequence.keys),
        Rows(sequence.key_slot * revealed(values.slot), kv_head * revealed(values.head), sequence.keys),
    )


@gluon.jit
def tile_at(walk: BandRange, turn: gl.tensor) -> gl.tensor:
    """The order of the loader, which has one loop where the warpgroups have two: boundary tiles, then full ones."""
    return gl.where(
        turn < walk.boundary, band_tile(walk, turn, True), band_tile(walk, turn - walk.boundary, False)
    )
