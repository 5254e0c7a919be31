"""Which sequence, head and rows a program works on."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Problem, Value
from .dropout import head_seeds

# Neighbouring programs cover this many heads: few enough for their K and V to share the L2 cache.
HEADS_IN_FLIGHT = tl.constexpr(4)


class Sequence(NamedTuple):
    batch: Value
    query_slot: Value
    key_slot: Value  # unless keys are paged
    q_len: Value
    kv_len: Value  # keys in use: `seqused_k`, if given
    stored_kv_len: Value
    q_offset: Value  # query row i sits at position i + q_offset


class Head(NamedTuple):
    """A query head. The fields are columns where a tile packs several heads."""

    idx: Value
    slope: Value
    row_seed: Value
    key_seed: Value


class KeyRows(NamedTuple):
    """Where a tile of keys is stored. `rows` and `in_bounds` are columns, and so is `slot` when paged."""

    slot: Value
    head: Value
    rows: Value
    in_bounds: Value


class QueryTile(NamedTuple):
    sequence: Sequence
    head: Head
    kv_head: Value
    rows: Value  # a column
    first_row: Value
    last_row: Value


@triton.jit
def clamped(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Applied to every length, offset and page number read from memory, since the host has not checked them."""
    return tl.minimum(tl.maximum(value, low), high).to(tl.int32)


@triton.jit
def packed_span(offsets: tl.tensor, tokens: tl.tensor, max_len: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    start = clamped(tl.load(offsets), 0, tokens)
    return start, tl.minimum(clamped(tl.load(offsets + 1), start, tokens) - start, max_len)


@triton.jit
def locate_sequence(problem: Problem, batch: tl.tensor) -> Sequence:
    inputs, sizes = problem.inputs, problem.sizes
    query_slot, q_len = batch, sizes.q_len
    key_slot, stored_kv_len = batch, sizes.kv_len
    if inputs.cu_seq_q is not None:
        query_slot, q_len = packed_span(inputs.cu_seq_q + batch, sizes.stored_q_len, sizes.q_len)
    if inputs.cu_seq_k is not None:
        key_slot, stored_kv_len = packed_span(inputs.cu_seq_k + batch, sizes.key_slots, sizes.kv_len)
    kv_len = stored_kv_len
    if inputs.seqused_k is not None:
        kv_len = clamped(tl.load(inputs.seqused_k + batch), 0, stored_kv_len)
    q_offset = sizes.bottom_right * (kv_len - q_len)
    return Sequence(batch, query_slot, key_slot, q_len, kv_len, stored_kv_len, q_offset)


@triton.jit
def locate_head(problem: Problem, sequence: Sequence, head: tl.tensor, config: tl.constexpr) -> Head:
    inputs = problem.inputs
    slope = 0.0
    row_seed = 0
    key_seed = 0
    if inputs.alibi_slopes is not None:
        slope = tl.load(inputs.alibi_slopes + sequence.batch * inputs.alibi_batch_stride + head)
        slope = slope.to(tl.float32)
    if inputs.seed is not None:
        flat_head = sequence.batch * problem.sizes.heads + head
        if config.has_head_offset:
            flat_head = tl.add(flat_head, tl.load(inputs.seed + 2), sanitize_overflow=False)
        row_seed, key_seed = head_seeds(inputs.seed, flat_head)
    return Head(head, slope, row_seed, key_seed)


@triton.jit
def schedule(
    batches: tl.tensor, heads: tl.tensor, tiles: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's batch, head and tile index.

    Tile 0 of several heads starts before tile 1 of any, so work that is ordered longest first leaves no long
    tail. The grid is flat because only its axis 0 may exceed 65,535.
    """
    program = tl.program_id(0)
    first_head = program // (HEADS_IN_FLIGHT * tiles) * HEADS_IN_FLIGHT
    heads_here = tl.minimum(HEADS_IN_FLIGHT, batches * heads - first_head)
    within = program - first_head * tiles
    flat_head = first_head + within % heads_here
    return flat_head // heads, flat_head % heads, within // heads_here


@triton.jit
def query_tile_at(
    problem: Problem, batch: tl.tensor, head: tl.tensor, tile: tl.tensor, config: tl.constexpr
) -> QueryTile:
    """With packed heads, `head` is a KV head and the tile's rows run over (query row, query head)."""
    sequence = locate_sequence(problem, batch)
    group = problem.sizes.group_size
    first_row = tile * config.tile_rows
    last_row = first_row + config.tile_rows - 1
    rows = first_row + tl.arange(0, config.tile_rows)[:, None]
    if config.pack_gqa:
        kv_head = head
        query_head = head * group + rows % group
        rows, first_row, last_row = rows // group, first_row // group, last_row // group
    else:
        kv_head = head // group
        query_head = head
    last_row = tl.minimum(last_row, sequence.q_len - 1)
    return QueryTile(
        sequence, locate_head(problem, sequence, query_head, config), kv_head, rows, first_row, last_row
    )


@triton.jit
def program_query_tile(problem: Problem, config: tl.constexpr) -> QueryTile:
    sizes = problem.sizes
    heads = sizes.heads
    rows = sizes.q_len
    if config.pack_gqa:
        heads = heads // sizes.group_size
        rows = rows * sizes.group_size
    tiles = tl.cdiv(rows, config.tile_rows)
    batch, head, tile_index = schedule(sizes.batches, heads, tiles)
    # Descending order is longest first: under causality, the last rows see the most keys.
    return query_tile_at(problem, batch, head, tiles - 1 - tile_index, config)
