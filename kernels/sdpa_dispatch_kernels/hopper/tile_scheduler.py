"""The tile scheduler: which tile of which sequence and head a program works on. Producer and consumers each
compute this for themselves.

Tiles have flat ids. Packed sequence `b` starts at id `offsets[b] // tile + b`, which wastes at most one id per
sequence, however unequal they are, and needs no prefix sum.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.arguments import Value, decode_unspecialized
from ..common.coordinates import Sequence, clamped, locate_sequence, schedule
from ..common.tile_ranges import BandRange, band_tile
from .arguments import Problem
from .pipeline import Rows


class QueryWorkTile(NamedTuple):
    sequence: Sequence
    head: Value
    first_row: Value  # past the sequence's end where there is nothing to do
    last_row: Value


class KeyWorkTile(NamedTuple):
    sequence: Sequence
    kv_head: Value
    first_key: Value  # past the sequence's end where there is nothing to do


@gluon.jit
def first_tile_id(offsets: gl.tensor, batch: gl.tensor, tokens: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """`tokens` is the length of the stored rows."""
    if offsets is None:
        tile_id = batch * gl.cdiv(tokens, TILE)
    else:
        tile_id = clamped(gl.load(offsets + batch), 0, tokens) // TILE + batch
    return tile_id


@gluon.jit
def count_tile_ids(
    offsets: gl.tensor, batches: gl.tensor, tokens: gl.tensor, TILE: gl.constexpr
) -> gl.tensor:
    if offsets is None:
        tile_ids = batches * gl.cdiv(tokens, TILE)
    else:
        tile_ids = tokens // TILE + batches
    return tile_ids


@gluon.jit
def batch_at(
    tile_id: gl.tensor, offsets: gl.tensor, batches: gl.tensor, tokens: gl.tensor, TILE: gl.constexpr
) -> gl.tensor:
    """The last sequence that starts at or before `tile_id`, or the first if none does. A binary search."""
    if offsets is None:
        batch = tile_id // gl.cdiv(tokens, TILE)
    else:
        batch = gl.to_tensor(0)
        end = batches
        while end - batch > 1:
            middle = (batch + end) >> 1
            has_started = first_tile_id(offsets, middle, tokens, TILE) <= tile_id
            batch = gl.where(has_started, middle, batch)
            end = gl.where(has_started, end, middle)
    return batch


@gluon.jit
def query_work_tile(
    sequence: Sequence, head: gl.tensor, tile: gl.tensor, is_valid: gl.tensor, TILE: gl.constexpr
) -> QueryWorkTile:
    first_row = gl.where(is_valid, tile, gl.cdiv(sequence.q_len, TILE)) * TILE
    return QueryWorkTile(sequence, head, first_row, gl.minimum(first_row + TILE, sequence.q_len) - 1)


@gluon.jit
def count_work_items(problem: Problem, config: gl.constexpr) -> gl.tensor:
    ITEM_ROWS: gl.constexpr = config.tile_rows * (1 + config.pairs_tiles)
    sizes = problem.sizes
    return sizes.heads * count_tile_ids(problem.inputs.cu_seq_q, sizes.batches, sizes.stored_q_len, ITEM_ROWS)


@gluon.jit
def count_forward_work(problem: Problem, config: gl.constexpr) -> gl.tensor:
    return gl.cdiv(count_work_items(problem, config), gl.num_programs(0)) * (1 + config.pairs_tiles)


@gluon.jit
def forward_work_tile(work_index: gl.tensor, problem: Problem, config: gl.constexpr) -> QueryWorkTile:
    """Forward is a persistent kernel: in each wave, a program takes one work item of one or two tiles."""
    TILES_PER_ITEM: gl.constexpr = 1 + config.pairs_tiles
    ITEM_ROWS: gl.constexpr = config.tile_rows * TILES_PER_ITEM
    sizes, offsets = problem.sizes, problem.inputs.cu_seq_q
    # Rotating by one per wave keeps idle items, which recur evenly, from always landing on the same programs.
    wave = work_index // TILES_PER_ITEM
    item = wave * gl.num_programs(0) + (gl.program_id(0) + wave) % gl.num_programs(0)
    tile_id = item // sizes.heads
    batch = gl.minimum(
        batch_at(tile_id, offsets, sizes.batches, sizes.stored_q_len, ITEM_ROWS), sizes.batches - 1
    )
    sequence = locate_sequence(problem, batch)

    within = item - sizes.heads * first_tile_id(offsets, batch, sizes.stored_q_len, ITEM_ROWS)
    items_per_head = gl.maximum(gl.cdiv(sequence.q_len, ITEM_ROWS), 1)
    head, index = within // items_per_head, within % items_per_head
    tile = gl.cdiv(sequence.q_len, config.tile_rows) - 1 - index
    is_valid = (within >= 0) & (head < sizes.heads) & (tile >= 0)
    if config.pairs_tiles:
        is_second = work_index % 2 == 1
        is_valid = is_valid & ~(is_second & (index == tile))
        tile = gl.where(is_second, index, tile)
    return query_work_tile(sequence, head, tile, is_valid, config.tile_rows)


@gluon.jit
def program_tile(
    heads: gl.tensor, offsets: gl.tensor, batches: gl.tensor, tokens: gl.tensor, TILE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The batch, head and tile index of a program that has one tile. The index may lie outside its sequence."""
    if offsets is None:
        batch, head, index = schedule(batches, heads, gl.cdiv(tokens, TILE))
    else:
        _, head, tile_id = schedule(1, heads, count_tile_ids(offsets, batches, tokens, TILE))
        batch = batch_at(tile_id, offsets, batches, tokens, TILE)
        index = tile_id - first_tile_id(offsets, batch, tokens, TILE)
    return batch, head, index


@gluon.jit
def program_query_work(problem: Problem, TILE: gl.constexpr) -> QueryWorkTile:
    sizes = problem.sizes
    batch, head, index = program_tile(
        sizes.heads, problem.inputs.cu_seq_q, sizes.batches, sizes.stored_q_len, TILE
    )
    sequence = locate_sequence(problem, batch)
    # Descending order is longest first: under causality, the last rows see the most keys.
    tile = gl.cdiv(sequence.q_len, TILE) - 1 - index
    return query_work_tile(sequence, head, tile, (index >= 0) & (tile >= 0), TILE)


@gluon.jit
def program_key_work(problem: Problem, TILE: gl.constexpr) -> KeyWorkTile:
    sizes, offsets = problem.sizes, problem.inputs.cu_seq_k
    tokens = sizes.kv_len
    if offsets is not None:
        tokens = sizes.key_slots
    batch, kv_head, index = program_tile(
        sizes.heads // sizes.group_size, offsets, sizes.batches, tokens, TILE
    )
    sequence = locate_sequence(problem, batch)
    # Ascending order is longest first: under causality, most rows see the first keys.
    is_valid = (index >= 0) & (index < gl.cdiv(sequence.stored_kv_len, TILE))
    return KeyWorkTile(sequence, kv_head, gl.where(is_valid, index * TILE, sequence.stored_kv_len))


@gluon.jit
def query_rows(sequence: Sequence, head: gl.tensor) -> Rows:
    return Rows(sequence.query_slot, head, sequence.q_len)


@gluon.jit
def key_and_value_rows(problem: Problem, sequence: Sequence, kv_head: gl.tensor) -> tuple[Rows, Rows]:
    keys, values = problem.inputs.key_steps, problem.inputs.value_steps
    return (
        Rows(
            sequence.key_slot * decode_unspecialized(keys.slot),
            kv_head * decode_unspecialized(keys.head),
            sequence.kv_len,
        ),
        Rows(
            sequence.key_slot * decode_unspecialized(values.slot),
            kv_head * decode_unspecialized(values.head),
            sequence.kv_len,
        ),
    )


@gluon.jit
def tile_at(block_range: BandRange, index: gl.tensor) -> gl.tensor:
    """The tile order for the producer, whose one loop matches the consumers' two: masked tiles, then full ones."""
    return gl.where(
        index < block_range.masked,
        band_tile(block_range, index, True),
        band_tile(block_range, index - block_range.masked, False),
    )
