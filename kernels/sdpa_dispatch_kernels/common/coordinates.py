"""Which sequence, head and rows a program works on."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Problem, Value
from .dropout import head_words

# Neighbouring programs cover this many heads: few enough for their K and V to share the L2 cache.
HEADS_IN_FLIGHT = tl.constexpr(4)


class Sequence(NamedTuple):
    batch: Value
    query_slot: Value
    key_slot: Value  # unless keys are paged
    queries: Value
    keys: Value  # those in use
    stored_keys: Value
    shift: Value  # query row i sits at position i + shift


class Head(NamedTuple):
    """A query head. The fields are columns where a tile packs several heads."""

    number: Value
    slope: Value
    row_word: Value
    key_word: Value


class KeyRows(NamedTuple):
    """Where a tile of keys is stored. `rows` and `present` are columns, and so is `slot` when paged."""

    slot: Value
    head: Value
    rows: Value
    present: Value


class QueryTile(NamedTuple):
    sequence: Sequence
    head: Head
    kv_head: Value
    rows: Value  # a column
    first_row: Value
    last_row: Value


@triton.jit
def clamped(value: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Every length, offset and page read from memory passes through here, since no host code has seen it."""
    return tl.minimum(tl.maximum(value, least), most).to(tl.int32)


@triton.jit
def packed_span(offsets: tl.tensor, tokens: tl.tensor, longest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    start = clamped(tl.load(offsets), 0, tokens)
    return start, tl.minimum(clamped(tl.load(offsets + 1), start, tokens) - start, longest)


@triton.jit
def locate_sequence(problem: Problem, batch: tl.tensor) -> Sequence:
    inputs, sizes = problem.inputs, problem.sizes
    query_slot, queries = batch, sizes.queries
    key_slot, stored_keys = batch, sizes.keys
    if inputs.cu_seq_q is not None:
        query_slot, queries = packed_span(inputs.cu_seq_q + batch, sizes.stored_queries, sizes.queries)
    if inputs.cu_seq_k is not None:
        key_slot, stored_keys = packed_span(inputs.cu_seq_k + batch, sizes.key_slots, sizes.keys)
    keys = stored_keys
    if inputs.seqused_k is not None:
        keys = clamped(tl.load(inputs.seqused_k + batch), 0, stored_keys)
    shift = sizes.bottom_right * (keys - queries)
    return Sequence(batch, query_slot, key_slot, queries, keys, stored_keys, shift)


@triton.jit
def locate_head(problem: Problem, sequence: Sequence, head: tl.tensor, config: tl.constexpr) -> Head:
    inputs = problem.inputs
    slope = 0.0
    row_word = 0
    key_word = 0
    if inputs.alibi_slopes is not None:
        slope = tl.load(inputs.alibi_slopes + sequence.batch * inputs.alibi_batch_stride + head)
        slope = slope.to(tl.float32)
    if inputs.seed is not None:
        flat_head = sequence.batch * problem.sizes.heads + head
        if config.offsets_heads:
            flat_head = tl.add(flat_head, tl.load(inputs.seed + 2), sanitize_overflow=False)
        row_word, key_word = head_words(inputs.seed, flat_head)
    return Head(head, slope, row_word, key_word)


@triton.jit
def schedule(
    batches: tl.tensor, heads: tl.tensor, tiles: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's batch, head and turn. Turn 0 of several heads starts before turn 1 of any, so work
    that is ordered longest first leaves no long tail. Only grid axis 0 goes past 65,535."""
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
    group = problem.sizes.group
    first_row = tile * config.tile_rows
    last_row = first_row + config.tile_rows - 1
    rows = first_row + tl.arange(0, config.tile_rows)[:, None]
    if config.packs_heads:
        kv_head = head
        query_head = head * group + rows % group
        rows, first_row, last_row = rows // group, first_row // group, last_row // group
    else:
        kv_head = head // group
        query_head = head
    last_row = tl.minimum(last_row, sequence.queries - 1)
    return QueryTile(
        sequence, locate_head(problem, sequence, query_head, config), kv_head, rows, first_row, last_row
    )


@triton.jit
def own_query_tile(problem: Problem, config: tl.constexpr) -> QueryTile:
    sizes = problem.sizes
    heads = sizes.heads
    rows = sizes.queries
    if config.packs_heads:
        heads = heads // sizes.group
        rows = rows * sizes.group
    tiles = tl.cdiv(rows, config.tile_rows)
    batch, head, turn = schedule(sizes.batches, heads, tiles)
    # The last rows of a causal call have the most keys.
    return query_tile_at(problem, batch, head, tiles - 1 - turn, config)
