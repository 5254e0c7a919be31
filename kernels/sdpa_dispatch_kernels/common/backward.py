"""The backward pass, which recomputes the probabilities P tile by tile.

One kernel computes dQ and another dK and dV. Each element has one writer, so the result is deterministic.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import BackwardInputs, Inputs, Operand, Problem, Sizes, Value, decode_sizes
from .coordinates import Head, QueryTile, Sequence, locate_head, locate_sequence, schedule
from .lone_key import cancel_lone_key
from .memory import RowPointers, flat_row, load_rows, row_pointers, store_rows
from .operands import keys_of_tile, load_keys_and_values, load_queries
from .scores import LOG2_E, NEGATIVE_INFINITY, apply_dropout, to_scores
from .tile_ranges import mainloop


class RowStats(NamedTuple):
    """Interleaved in memory, so that one 16-byte load brings all that backward needs for a row."""

    row_max: Value
    minus_log_sum: Value
    minus_delta: Value  # delta = dot(out, grad_out) - grad_lse
    dropout_scale: Value  # 0 in a row with a lone key, where `minus_delta` is all of dP - delta


class ResidentRows(NamedTuple):
    """What stays in registers while a program loops over key tiles."""

    tile: QueryTile
    q: Value
    grad_out: Value
    row_stats: RowStats


class KeyTile(NamedTuple):
    sequence: Sequence
    kv_head: Value
    first_key: Value
    keys: Value  # their positions, as a column
    k: Value
    v: Value


class ResidentKeys(NamedTuple):
    tile: KeyTile
    head: Head


class KeyGrads(NamedTuple):
    k: Value
    v: Value


@triton.jit
def backward_preprocess(
    inputs: Inputs,
    sizes: Sizes,
    backward: BackwardInputs,
    out: Operand,
    stats: tl.tensor,
    grad_lse: tl.tensor,
    config: tl.constexpr,
) -> None:
    problem = Problem(inputs, decode_sizes(sizes), backward)
    tiles = tl.cdiv(problem.sizes.q_len, config.tile_rows)
    batch, head, tile = schedule(problem.sizes.batches, problem.sizes.heads, tiles)
    rows = tile * config.tile_rows + tl.arange(0, config.tile_rows)[:, None]
    sequence = locate_sequence(problem, batch)
    in_bounds = rows < sequence.q_len
    row = flat_row(problem, sequence.query_slot, head, rows)
    row_max = tl.load(stats + 2 * row, mask=in_bounds, other=0.0)
    log_sum = tl.load(stats + 2 * row + 1, mask=in_bounds, other=0.0)

    # Delta is the diagonal of a matmul, so that it is summed in the same order as dP. Where one key has all of
    # a row's probability, dP - delta is then exactly 0.
    grad_out = load_output_rows(backward.grad_out, sequence, head, rows, config, True)
    out_rows = load_output_rows(out, sequence, head, rows, config, True)
    products = tl.dot(grad_out, tl.trans(out_rows), input_precision=config.precision)
    delta = tl.sum(tl.where(rows == tl.trans(rows), products, 0.0), 1)[:, None]
    dropout_scale = tl.zeros_like(delta) + inputs.dropout_scale
    if inputs.seed is not None or inputs.sinks is not None:
        sink = NEGATIVE_INFINITY
        if inputs.sinks is not None:
            sink = tl.load(inputs.sinks + head).to(tl.float32)
        delta, dp_scale = cancel_lone_key(delta, row_max, log_sum, sink, grad_out.dtype != tl.float32)
        dropout_scale *= dp_scale
    if grad_lse is not None:
        delta -= tl.load(grad_lse + row, mask=in_bounds, other=0.0)
    row_stats = tl.reshape(
        tl.join(tl.join(row_max, -delta), tl.join(-log_sum, dropout_scale)), (config.tile_rows, 4)
    )
    tl.store(backward.row_stats + 4 * row + tl.arange(0, 4)[None, :], row_stats, mask=in_bounds)


@triton.jit
def load_output_rows(
    operand: Operand,
    sequence: Sequence,
    head: tl.tensor,
    rows: tl.tensor,
    config: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    pointers = row_pointers(operand, sequence.query_slot, head, rows, config)
    return load_rows(pointers, rows < sequence.q_len, config.value_dim, config.padded_value_dim, MASKED)


@triton.jit
def load_row_stats(
    problem: Problem,
    sequence: Sequence,
    head: tl.tensor,
    rows: tl.tensor,
    KEY_AXIS: tl.constexpr,
    MASKED: tl.constexpr,
) -> RowStats:
    """`rows` is a column. Each statistic broadcasts along `KEY_AXIS`."""
    in_bounds = rows < sequence.q_len
    starts = RowPointers(problem.backward.row_stats, 4 * flat_row(problem, sequence.query_slot, head, rows))
    even, odd = tl.split(tl.reshape(load_rows(starts, in_bounds, 4, 4, MASKED), (rows.shape[0], 2, 2)))
    row_max, minus_delta = tl.split(even)
    minus_log_sum, dropout_scale = tl.split(odd)
    if MASKED:
        # A `minus_log_sum` of -inf gives out-of-bounds rows a probability of 0.
        minus_log_sum = tl.where(tl.reshape(in_bounds, row_max.shape), minus_log_sum, NEGATIVE_INFINITY)
    return RowStats(
        tl.expand_dims(row_max, KEY_AXIS),
        tl.expand_dims(minus_log_sum, KEY_AXIS),
        tl.expand_dims(minus_delta, KEY_AXIS),
        tl.expand_dims(dropout_scale, KEY_AXIS),
    )


@triton.jit
def recompute_probs(
    problem: Problem, scores: tl.tensor, row_stats: RowStats, config: tl.constexpr
) -> tl.tensor:
    if config.defers_scale:
        # Not fused with the subtraction: rounded as the saved row_max was, the maximum gives exactly 0.
        scores = scores * problem.inputs.logit_scale
    return tl.exp2(tl.fma(scores - row_stats.row_max, LOG2_E, row_stats.minus_log_sum))


@triton.jit
def softmax_grad(problem: Problem, probs: tl.tensor, dp: tl.tensor, row_stats: RowStats) -> tl.tensor:
    """dS = P * (dP - delta)"""
    if problem.inputs.seed is None and problem.inputs.sinks is None:
        dp_minus_delta = dp + row_stats.minus_delta
    else:
        dp_minus_delta = tl.fma(dp, row_stats.dropout_scale, row_stats.minus_delta)
    return probs * dp_minus_delta


@triton.jit
def load_resident_rows(problem: Problem, tile: QueryTile, config: tl.constexpr) -> ResidentRows:
    sequence, head = tile.sequence, tile.head.idx
    return ResidentRows(
        tile,
        load_queries(problem, sequence, head, tile.rows, config, True),
        load_output_rows(problem.backward.grad_out, sequence, head, tile.rows, config, True),
        load_row_stats(problem, sequence, head, tile.rows, 1, True),
    )


@triton.jit
def score_grads(
    resident: ResidentRows,
    key_tile: tl.tensor,
    problem: Problem,
    config: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """dS for one tile, the soft cap's derivative, and the tile of K."""
    tile = resident.tile
    keys = keys_of_tile(problem, tile, key_tile, config)
    k, v = load_keys_and_values(problem, tile.sequence, tile.kv_head, keys[:, None], config, MASKED)
    qk = tl.dot(resident.q, tl.trans(k), input_precision=config.precision)
    scores, softcap_grad = to_scores(
        qk, problem, tile.sequence, tile.head, tile.rows, keys[None, :], config, MASKED
    )
    probs = recompute_probs(problem, scores, resident.row_stats, config)
    dp = tl.dot(resident.grad_out, tl.trans(v), input_precision=config.precision)
    dp = apply_dropout(dp, problem, tile.head, tile.rows, keys[None, :])
    return softmax_grad(problem, probs, dp, resident.row_stats), softcap_grad, k


@triton.jit
def dq_step(
    dq: tl.tensor,
    resident: ResidentRows,
    key_tile: tl.tensor,
    problem: Problem,
    config: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    ds, softcap_grad, k = score_grads(resident, key_tile, problem, config, MASKED)
    return tl.dot((ds * softcap_grad).to(k.dtype), k, dq, input_precision=config.precision)


@triton.jit
def compute_dq(
    problem: Problem,
    dq: Operand,
    tile: QueryTile,
    block_range: tl.tuple,
    tile_of: tl.constexpr,
    config: tl.constexpr,
) -> None:
    acc = tl.zeros((config.tile_rows, config.padded_dim), tl.float32)
    acc = mainloop(
        dq_step, acc, load_resident_rows(problem, tile, config), block_range, tile_of, problem, config
    )
    pointers = row_pointers(dq, tile.sequence.query_slot, tile.head.idx, tile.rows, config)
    store_rows(pointers, acc * problem.inputs.scale, tile.rows < tile.sequence.q_len, config.dim)


@triton.jit
def program_key_tile(problem: Problem, config: tl.constexpr) -> KeyTile:
    sizes = problem.sizes
    # Ascending order is longest first: under causality, most rows see the first keys.
    batch, kv_head, tile_index = schedule(
        sizes.batches, sizes.heads // sizes.group_size, tl.cdiv(sizes.kv_len, config.tile_keys)
    )
    sequence = locate_sequence(problem, batch)
    first_key = tile_index * config.tile_keys
    keys = first_key + tl.arange(0, config.tile_keys)[:, None]
    k, v = load_keys_and_values(problem, sequence, kv_head, keys, config, True)
    return KeyTile(sequence, kv_head, first_key, keys, k, v)


@triton.jit
def dk_dv_step(
    grads: KeyGrads,
    resident: ResidentKeys,
    row_tile: tl.tensor,
    problem: Problem,
    config: tl.constexpr,
    MASKED: tl.constexpr,
) -> KeyGrads:
    """Works on transposed scores throughout: on Hopper, a matmul's result that is transposed into another
    matmul has been reported to come out wrong (triton-lang/triton#6124)."""
    tile, head, sequence = resident.tile, resident.head, resident.tile.sequence
    rows = row_tile * config.tile_rows + tl.arange(0, config.tile_rows)
    column, row = rows[:, None], rows[None, :]
    q = load_queries(problem, sequence, head.idx, column, config, MASKED)
    grad_out = load_output_rows(problem.backward.grad_out, sequence, head.idx, column, config, MASKED)
    row_stats = load_row_stats(problem, sequence, head.idx, column, 0, MASKED)
    qk = tl.dot(tile.k, tl.trans(q), input_precision=config.precision)
    scores, softcap_grad = to_scores(qk, problem, sequence, head, row, tile.keys, config, MASKED)
    probs = recompute_probs(problem, scores, row_stats, config)

    dk, dv = grads.k, grads.v
    if config.needs_dv:
        dropped_probs = apply_dropout(probs, problem, head, row, tile.keys).to(q.dtype)
        dv = tl.dot(dropped_probs, grad_out, dv, input_precision=config.precision)
    if config.needs_dk:
        dp = tl.dot(tile.v, tl.trans(grad_out), input_precision=config.precision)
        dp = apply_dropout(dp, problem, head, row, tile.keys)
        ds = softmax_grad(problem, probs, dp, row_stats) * softcap_grad
        dk = tl.dot(ds.to(q.dtype), q, dk, input_precision=config.precision)
    return KeyGrads(dk, dv)


@triton.jit
def zero_dk_dv(config: tl.constexpr) -> KeyGrads:
    return KeyGrads(
        tl.zeros((config.tile_keys, config.padded_dim), tl.float32),
        tl.zeros((config.tile_keys, config.padded_value_dim), tl.float32),
    )


@triton.jit
def accumulate_dk_dv(
    grads: KeyGrads,
    problem: Problem,
    tile: KeyTile,
    head: tl.tensor,
    block_range: tl.tuple,
    tile_of: tl.constexpr,
    config: tl.constexpr,
) -> KeyGrads:
    resident = ResidentKeys(tile, locate_head(problem, tile.sequence, head, config))
    return mainloop(dk_dv_step, grads, resident, block_range, tile_of, problem, config)


@triton.jit
def store_dk_dv(
    problem: Problem, dk: Operand, dv: Operand, tile: KeyTile, grads: KeyGrads, config: tl.constexpr
) -> None:
    # Full tiles do not mask keys beyond `seqused_k`. Each such key corrupts only its own row, zeroed here.
    used = tile.keys < tile.sequence.kv_len
    stored = tile.keys < tile.sequence.stored_kv_len
    if config.needs_dk:
        pointers = row_pointers(dk, tile.sequence.key_slot, tile.kv_head, tile.keys, config)
        store_rows(pointers, tl.where(used, grads.k * problem.inputs.scale, 0.0), stored, config.dim)
    if config.needs_dv:
        pointers = row_pointers(dv, tile.sequence.key_slot, tile.kv_head, tile.keys, config)
        store_rows(
            pointers, tl.where(used, grads.v * problem.inputs.dropout_scale, 0.0), stored, config.value_dim
        )
