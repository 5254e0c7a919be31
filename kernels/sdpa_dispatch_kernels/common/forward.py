"""The forward pass of one tile of queries: an online softmax over the tiles of a walk."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..tiles import MAX_SPLITS
from .arguments import Inputs, Outputs, Problem, Sizes, Value, reveal_sizes
from .coordinates import QueryTile, locate_sequence
from .memory import RowPointers, row_number, row_pointers, store_rows
from .operands import keys_of_tile, load_keys_and_values, load_queries, load_tail, locate_keys
from .scores import LN_2, LOG2_E, NEGATIVE_INFINITY, drop, to_scores
from .tile_ranges import sweep
from .validity import has_valid_metadata, nan_unless

MERGED_SPLITS = tl.constexpr(MAX_SPLITS)
MERGED_DIMS = tl.constexpr(64)


class Softmax(NamedTuple):
    """For each row: its largest score so far, and the weights and weighted values relative to that."""

    top: Value
    total: Value
    weighted: Value


class HeldQueries(NamedTuple):
    tile: QueryTile
    q: Value
    tail: Value


@triton.jit
def attend(
    problem: Problem,
    outputs: Outputs,
    tile: QueryTile,
    walk: tl.tuple,
    tile_of: tl.constexpr,
    config: tl.constexpr,
) -> None:
    q = load_queries(problem, tile.sequence, tile.head.number, tile.rows, config, True)
    tail = 0
    if config.tail_dim > 0:
        starts = row_pointers(problem.inputs.q, tile.sequence.query_slot, tile.head.number, tile.rows, config)
        tail = load_tail(starts, tile.rows < tile.sequence.queries, config, True)
    state = start_softmax(problem, tile, config)
    state = sweep(attend_step, state, HeldQueries(tile, q, tail), walk, tile_of, problem, config)

    top = state.top[:, None]
    total = state.total[:, None] + nan_unless(has_valid_metadata(problem, tile, config))
    present = tile.rows < tile.sequence.queries
    row = row_number(problem, tile.sequence.query_slot, tile.head.number, tile.rows)
    if config.splits_keys:
        share = row * problem.sizes.splits + tl.program_id(1)
        store_rows(
            RowPointers(outputs.partial_out, share * config.value_dim),
            state.weighted,
            present,
            config.value_dim,
        )
        tl.store(outputs.partial_stats + 2 * share, top, mask=present)
        tl.store(outputs.partial_stats + 2 * share + 1, total, mask=present)
    else:
        pointers = row_pointers(outputs.out, tile.sequence.query_slot, tile.head.number, tile.rows, config)
        store_rows(pointers, state.weighted * normaliser(problem, total), present, config.value_dim)
        store_statistics(problem, outputs, row, top, total, present)


@triton.jit
def start_softmax(problem: Problem, tile: QueryTile, config: tl.constexpr) -> Softmax:
    top = tl.full((config.tile_rows,), NEGATIVE_INFINITY, tl.float32)
    total = tl.zeros((config.tile_rows,), tl.float32)
    if problem.inputs.sinks is not None:
        # A sink is a key with no value, met before all others, and by the first split alone.
        sinks = tl.load(problem.inputs.sinks + tile.head.number + tl.zeros_like(tile.rows)).to(tl.float32)
        top = tl.where(tl.program_id(1) == 0, tl.reshape(sinks, (config.tile_rows,)), top)
        total = tl.where(top == NEGATIVE_INFINITY, 0.0, 1.0)
    return Softmax(top, total, tl.zeros((config.tile_rows, config.padded_value_dim), tl.float32))


@triton.jit
def attend_step(
    state: Softmax,
    held: HeldQueries,
    key_tile: tl.tensor,
    problem: Problem,
    config: tl.constexpr,
    BOUNDARY: tl.constexpr,
) -> Softmax:
    tile = held.tile
    keys = keys_of_tile(problem, tile, key_tile, config)
    k, v = load_keys_and_values(problem, tile.sequence, tile.kv_head, keys[:, None], config, BOUNDARY)
    dots = tl.dot(held.q, tl.trans(k), input_precision=config.precision)
    if config.tail_dim > 0:
        place = locate_keys(problem, tile.sequence, tile.kv_head, keys[:, None], config, BOUNDARY)
        starts = row_pointers(problem.inputs.k, place.slot, place.head, place.rows, config)
        dots = tl.dot(held.tail, tl.trans(load_tail(starts, place.present, config, BOUNDARY)), dots)
    scores, _ = to_scores(dots, problem, tile.sequence, tile.head, tile.rows, keys[None, :], config, BOUNDARY)

    top = tl.maximum(state.top, tl.max(scores, 1))
    weights = relative_weight(problem, scores, top[:, None])
    decay = decay_between(problem, state.top, top)
    total = tl.fma(state.total, decay, tl.sum(weights, 1))
    weights = drop(weights, problem, tile.head, tile.rows, keys[None, :]).to(v.dtype)
    weighted = tl.dot(weights, v, state.weighted * decay[:, None], input_precision=config.precision)
    return Softmax(top, total, weighted)


@triton.jit
def finite_top(top: tl.tensor) -> tl.tensor:
    """A row that has met no key measures from 0, since -inf minus -inf is NaN."""
    return tl.where(top == NEGATIVE_INFINITY, 0.0, top)


@triton.jit
def relative_weight(problem: Problem, scores: tl.tensor, top: tl.tensor) -> tl.tensor:
    # Subtracting first gives the top exactly 1 however large it is, and finfo.min * log2(e) would overflow.
    return tl.exp2((scores - finite_top(top)) * (problem.inputs.score_unit * LOG2_E))


@triton.jit
def decay_between(problem: Problem, old_top: tl.tensor, top: tl.tensor) -> tl.tensor:
    decay = relative_weight(problem, old_top, top)
    if problem.inputs.sinks is not None:
        decay = tl.where(old_top == top, 1.0, decay)  # A sink may be +inf.
    return decay


@triton.jit
def normaliser(problem: Problem, total: tl.tensor) -> tl.tensor:
    return problem.inputs.keep_scale / tl.where(total == 0.0, 1.0, total)


@triton.jit
def store_statistics(
    problem: Problem, outputs: Outputs, row: tl.tensor, top: tl.tensor, total: tl.tensor, present: tl.tensor
) -> None:
    if outputs.stats is not None:
        log_total = tl.log2(tl.where(total == 0.0, 1.0, total))
        tl.store(outputs.stats + 2 * row, finite_top(top) * problem.inputs.score_unit, mask=present)
        tl.store(outputs.stats + 2 * row + 1, log_total, mask=present)
        tl.store(outputs.lse + row, top * problem.inputs.score_unit + log_total * LN_2, mask=present)


@triton.jit
def merge_splits(inputs: Inputs, sizes: Sizes, outputs: Outputs, config: tl.constexpr) -> None:
    """One program joins the splits of one row, for `MERGED_DIMS` of its value dims."""
    problem = Problem(inputs, reveal_sizes(sizes), None)
    flat_head, query = tl.program_id(0) // problem.sizes.queries, tl.program_id(0) % problem.sizes.queries
    sequence, head = (
        locate_sequence(problem, flat_head // problem.sizes.heads),
        flat_head % problem.sizes.heads,
    )
    present = query < sequence.queries
    row = row_number(problem, sequence.query_slot, head, query)
    splits = tl.arange(0, MERGED_SPLITS)
    used = present & (splits < problem.sizes.splits)
    shares = row * problem.sizes.splits + splits
    dims = tl.program_id(1) * MERGED_DIMS + tl.arange(0, MERGED_DIMS)

    tops = tl.load(outputs.partial_stats + 2 * shares, mask=used, other=NEGATIVE_INFINITY)
    totals = tl.load(outputs.partial_stats + 2 * shares + 1, mask=used, other=0.0)
    parts = tl.load(
        outputs.partial_out + shares[:, None] * config.value_dim + dims[None, :],
        mask=used[:, None] & (dims[None, :] < config.value_dim),
        other=0.0,
    )
    top = tl.max(tops, 0)
    decay = decay_between(problem, tops, top)
    total = tl.sum(totals * decay, 0)
    merged = tl.sum(parts * decay[:, None], 0) * normaliser(problem, total)

    out = row_pointers(outputs.out, sequence.query_slot, head, query, config)
    pointers = out.first + out.offsets + dims
    tl.store(pointers, merged.to(pointers.dtype.element_ty), mask=present & (dims < config.value_dim))
    store_statistics(problem, outputs, row, top, total, present & (tl.program_id(1) == 0))
