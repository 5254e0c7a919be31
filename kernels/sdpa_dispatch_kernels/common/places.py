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
    queries: Value
    keys: Value  # those in use, which may be fewer than are stored
    shift: Value  # query row i sits at position i + shift


class Head(NamedTuple):
    """A query head. The fields are columns where a tile packs several heads."""

    number: Value
    slope: Value
    row_word: Value
    key_word: Value


class QueryTile(NamedTuple):
    sequence: Sequence
    head: Head
    kv_head: Value
    rows: Value  # a column
    first_row: Value
    last_row: Value


@triton.jit
def locate_sequence(problem: Problem, batch: tl.tensor) -> Sequence:
    keys = problem.sizes.keys
    if problem.inputs.seqused_k is not None:
        # Clamped, since no host code has seen the value.
        keys = tl.minimum(tl.maximum(tl.load(problem.inputs.seqused_k + batch), 0), keys).to(tl.int32)
    queries = problem.sizes.queries
    return Sequence(batch, queries, keys, problem.sizes.bottom_right * (keys - queries))


@triton.jit
def locate_head(problem: Problem, sequence: Sequence, head: tl.tensor) -> Head:
    inputs = problem.inputs
    slope = 0.0
    row_word = 0
    key_word = 0
    if inputs.alibi_slopes is not None:
        slope = tl.load(inputs.alibi_slopes + sequence.batch * inputs.alibi_batch_stride + head)
        slope = slope.to(tl.float32)
    if inputs.seed is not None:
        row_word, key_word = head_words(inputs.seed, sequence.batch * problem.sizes.heads + head)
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
    return QueryTile(sequence, locate_head(problem, sequence, query_head), kv_head, rows, first_row, last_row)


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
