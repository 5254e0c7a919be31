"""The forward pass for one tile of queries: an online softmax over a range of key tiles."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..tiles import MAX_SPLITS
from .arguments import Inputs, Outputs, Problem, Sizes, Value, decode_sizes
from .coordinates import QueryTile, locate_sequence
from .memory import RowPointers, flat_row, row_pointers, store_rows
from .operands import keys_of_tile, load_keys_and_values, load_queries, load_tail, locate_keys
from .scores import LN_2, LOG2_E, NEGATIVE_INFINITY, apply_dropout, to_scores
from .tile_ranges import mainloop
from .validity import has_valid_metadata, nan_unless

MERGED_SPLITS = tl.constexpr(MAX_SPLITS)
MERGED_DIMS = tl.constexpr(64)


class SoftmaxState(NamedTuple):
    """The online softmax's state. `row_sum` and the output accumulator `acc` are relative to `row_max`."""

    row_max: Value
    row_sum: Value
    acc: Value


class ResidentQueries(NamedTuple):
    """What stays in registers while a program loops over key tiles."""

    tile: QueryTile
    q: Value
    tail: Value


@triton.jit
def attend(
    problem: Problem,
    outputs: Outputs,
    tile: QueryTile,
    block_range: tl.tuple,
    tile_of: tl.constexpr,
    config: tl.constexpr,
) -> None:
    q = load_queries(problem, tile.sequence, tile.head.idx, tile.rows, config, True)
    tail = 0
    if config.tail_dim > 0:
        starts = row_pointers(problem.inputs.q, tile.sequence.query_slot, tile.head.idx, tile.rows, config)
        tail = load_tail(starts, tile.rows < tile.sequence.q_len, config, True)
    state = init_softmax(problem, tile, config)
    state = mainloop(
        attend_step, state, ResidentQueries(tile, q, tail), block_range, tile_of, problem, config
    )

    row_max = state.row_max[:, None]
    row_sum = state.row_sum[:, None] + nan_unless(has_valid_metadata(problem, tile, config))
    in_bounds = tile.rows < tile.sequence.q_len
    row = flat_row(problem, tile.sequence.query_slot, tile.head.idx, tile.rows)
    if config.split_kv:
        partial_row = row * problem.sizes.splits + tl.program_id(1)
        store_rows(
            RowPointers(outputs.partial_out, partial_row * config.value_dim),
            state.acc,
            in_bounds,
            config.value_dim,
        )
        tl.store(outputs.partial_stats + 2 * partial_row, row_max, mask=in_bounds)
        tl.store(outputs.partial_stats + 2 * partial_row + 1, row_sum, mask=in_bounds)
    else:
        pointers = row_pointers(outputs.out, tile.sequence.query_slot, tile.head.idx, tile.rows, config)
        store_rows(pointers, state.acc * normaliser(problem, row_sum), in_bounds, config.value_dim)
        store_statistics(problem, outputs, row, row_max, row_sum, in_bounds)


@triton.jit
def init_softmax(problem: Problem, tile: QueryTile, config: tl.constexpr) -> SoftmaxState:
    row_max = tl.full((config.tile_rows,), NEGATIVE_INFINITY, tl.float32)
    row_sum = tl.zeros((config.tile_rows,), tl.float32)
    if problem.inputs.sinks is not None:
        # A sink acts as one more key, with a value of zero. Only the first split counts it.
        sinks = tl.load(problem.inputs.sinks + tile.head.idx + tl.zeros_like(tile.rows)).to(tl.float32)
        row_max = tl.where(tl.program_id(1) == 0, tl.reshape(sinks, (config.tile_rows,)), row_max)
        row_sum = tl.where(row_max == NEGATIVE_INFINITY, 0.0, 1.0)
    return SoftmaxState(row_max, row_sum, tl.zeros((config.tile_rows, config.padded_value_dim), tl.float32))


@triton.jit
def attend_step(
    state: SoftmaxState,
    resident: ResidentQueries,
    key_tile: tl.tensor,
    problem: Problem,
    config: tl.constexpr,
    MASKED: tl.constexpr,
) -> SoftmaxState:
    tile = resident.tile
    keys = keys_of_tile(problem, tile, key_tile, config)
    k, v = load_keys_and_values(problem, tile.sequence, tile.kv_head, keys[:, None], config, MASKED)
    qk = tl.dot(resident.q, tl.trans(k), input_precision=config.precision)
    if config.tail_dim > 0:
        kv_rows = locate_keys(problem, tile.sequence, tile.kv_head, keys[:, None], config, MASKED)
        starts = row_pointers(problem.inputs.k, kv_rows.slot, kv_rows.head, kv_rows.rows, config)
        qk = tl.dot(resident.tail, tl.trans(load_tail(starts, kv_rows.in_bounds, config, MASKED)), qk)
    scores, _ = to_scores(qk, problem, tile.sequence, tile.head, tile.rows, keys[None, :], config, MASKED)

    row_max = tl.maximum(state.row_max, tl.max(scores, 1))
    probs = exp_minus_max(problem, scores, row_max[:, None])
    rescale = rescale_factor(problem, state.row_max, row_max)
    row_sum = tl.fma(state.row_sum, rescale, tl.sum(probs, 1))
    probs = apply_dropout(probs, problem, tile.head, tile.rows, keys[None, :]).to(v.dtype)
    acc = tl.dot(probs, v, state.acc * rescale[:, None], input_precision=config.precision)
    return SoftmaxState(row_max, row_sum, acc)


@triton.jit
def safe_row_max(row_max: tl.tensor) -> tl.tensor:
    """A row with no visible key so far uses 0, since -inf minus -inf is NaN."""
    return tl.where(row_max == NEGATIVE_INFINITY, 0.0, row_max)


@triton.jit
def exp_minus_max(problem: Problem, scores: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    # Subtract before scaling: the maximum then gives exactly 1, and finfo.min * log2(e) would overflow.
    return tl.exp2((scores - safe_row_max(row_max)) * (problem.inputs.logit_scale * LOG2_E))


@triton.jit
def rescale_factor(problem: Problem, old_max: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    rescale = exp_minus_max(problem, old_max, row_max)
    if problem.inputs.sinks is not None:
        rescale = tl.where(old_max == row_max, 1.0, rescale)  # A sink may be +inf.
    return rescale


@triton.jit
def normaliser(problem: Problem, row_sum: tl.tensor) -> tl.tensor:
    return problem.inputs.dropout_scale / tl.where(row_sum == 0.0, 1.0, row_sum)


@triton.jit
def store_statistics(
    problem: Problem,
    outputs: Outputs,
    row: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    in_bounds: tl.tensor,
) -> None:
    if outputs.stats is not None:
        log_sum = tl.log2(tl.where(row_sum == 0.0, 1.0, row_sum))
        tl.store(outputs.stats + 2 * row, safe_row_max(row_max) * problem.inputs.logit_scale, mask=in_bounds)
        tl.store(outputs.stats + 2 * row + 1, log_sum, mask=in_bounds)
        tl.store(outputs.lse + row, row_max * problem.inputs.logit_scale + log_sum * LN_2, mask=in_bounds)


@triton.jit
def merge_splits(inputs: Inputs, sizes: Sizes, outputs: Outputs, config: tl.constexpr) -> None:
    """Split-KV's second kernel. A program combines the splits of one row, for `MERGED_DIMS` channels."""
    problem = Problem(inputs, decode_sizes(sizes), None)
    flat_head, query = tl.program_id(0) // problem.sizes.q_len, tl.program_id(0) % problem.sizes.q_len
    sequence, head = (
        locate_sequence(problem, flat_head // problem.sizes.heads),
        flat_head % problem.sizes.heads,
    )
    in_bounds = query < sequence.q_len
    row = flat_row(problem, sequence.query_slot, head, query)
    splits = tl.arange(0, MERGED_SPLITS)
    used = in_bounds & (splits < problem.sizes.splits)
    partial_rows = row * problem.sizes.splits + splits
    dims = tl.program_id(1) * MERGED_DIMS + tl.arange(0, MERGED_DIMS)

    split_max = tl.load(outputs.partial_stats + 2 * partial_rows, mask=used, other=NEGATIVE_INFINITY)
    split_sum = tl.load(outputs.partial_stats + 2 * partial_rows + 1, mask=used, other=0.0)
    split_acc = tl.load(
        outputs.partial_out + partial_rows[:, None] * config.value_dim + dims[None, :],
        mask=used[:, None] & (dims[None, :] < config.value_dim),
        other=0.0,
    )
    row_max = tl.max(split_max, 0)
    rescale = rescale_factor(problem, split_max, row_max)
    row_sum = tl.sum(split_sum * rescale, 0)
    merged = tl.sum(split_acc * rescale[:, None], 0) * normaliser(problem, row_sum)

    out = row_pointers(outputs.out, sequence.query_slot, head, query, config)
    pointers = out.first + out.offsets + dims
    tl.store(pointers, merged.to(pointers.dtype.element_ty), mask=in_bounds & (dims < config.value_dim))
    store_statistics(problem, outputs, row, row_max, row_sum, in_bounds & (tl.program_id(1) == 0))
