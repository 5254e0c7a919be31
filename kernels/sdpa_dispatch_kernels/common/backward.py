"""The backward pass, recomputing weights tile by tile.

One pass gathers dQ and another dK and dV. Each element has one writer, so the result is deterministic.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Inputs, Operand, Problem, Sizes, Upstream, Value, reveal_sizes
from .coordinates import Head, QueryTile, Sequence, locate_head, locate_sequence, schedule
from .lone_key import cancel_lone_key
from .memory import RowPointers, load_rows, row_number, row_pointers, store_rows
from .operands import keys_of_tile, load_keys_and_values, load_queries
from .scores import LOG2_E, NEGATIVE_INFINITY, drop, to_scores
from .tile_ranges import sweep


class RowTerms(NamedTuple):
    """Stored side by side, so that one 16-byte load brings all that backward needs of a row."""

    top: Value
    minus_log_total: Value
    minus_delta: Value  # delta is dot(out, grad_out) less grad_lse
    keep_scale: Value  # 0 in a row with a lone key, whose `minus_delta` is the whole difference


class HeldRows(NamedTuple):
    tile: QueryTile
    q: Value
    grad_out: Value
    terms: RowTerms


class KeyTile(NamedTuple):
    sequence: Sequence
    kv_head: Value
    first_key: Value
    keys: Value  # a column
    k: Value
    v: Value


class HeldKeys(NamedTuple):
    tile: KeyTile
    head: Head


class KeyGrads(NamedTuple):
    k: Value
    v: Value


@triton.jit
def gather_row_terms(
    inputs: Inputs,
    sizes: Sizes,
    upstream: Upstream,
    out: Operand,
    stats: tl.tensor,
    grad_lse: tl.tensor,
    config: tl.constexpr,
) -> None:
    problem = Problem(inputs, reveal_sizes(sizes), upstream)
    tiles = tl.cdiv(problem.sizes.queries, config.tile_rows)
    batch, head, tile = schedule(problem.sizes.batches, problem.sizes.heads, tiles)
    rows = tile * config.tile_rows + tl.arange(0, config.tile_rows)[:, None]
    sequence = locate_sequence(problem, batch)
    present = rows < sequence.queries
    row = row_number(problem, sequence.query_slot, head, rows)
    top = tl.load(stats + 2 * row, mask=present, other=0.0)
    log_total = tl.load(stats + 2 * row + 1, mask=present, other=0.0)

    # A diagonal of a product, so that it is summed as the weights' gradients are. Where one key has all of a
    # row's weight, the two then cancel exactly.
    grad_out = load_output_rows(upstream.grad_out, sequence, head, rows, config, True)
    out_rows = load_output_rows(out, sequence, head, rows, config, True)
    products = tl.dot(grad_out, tl.trans(out_rows), input_precision=config.precision)
    delta = tl.sum(tl.where(rows == tl.trans(rows), products, 0.0), 1)[:, None]
    keep_scale = tl.zeros_like(delta) + inputs.keep_scale
    if inputs.seed is not None or inputs.sinks is not None:
        sink = NEGATIVE_INFINITY
        if inputs.sinks is not None:
            sink = tl.load(inputs.sinks + head).to(tl.float32)
        delta, factor = cancel_lone_key(delta, top, log_total, sink, grad_out.dtype != tl.float32)
        keep_scale *= factor
    if grad_lse is not None:
        delta -= tl.load(grad_lse + row, mask=present, other=0.0)
    terms = tl.reshape(tl.join(tl.join(top, -delta), tl.join(-log_total, keep_scale)), (config.tile_rows, 4))
    tl.store(upstream.row_terms + 4 * row + tl.arange(0, 4)[None, :], terms, mask=present)


@triton.jit
def load_output_rows(
    operand: Operand,
    sequence: Sequence,
    head: tl.tensor,
    rows: tl.tensor,
    config: tl.constexpr,
    BOUNDARY: tl.constexpr,
) -> tl.tensor:
    pointers = row_pointers(operand, sequence.query_slot, head, rows, config)
    return load_rows(pointers, rows < sequence.queries, config.value_dim, config.padded_value_dim, BOUNDARY)


@triton.jit
def load_row_terms(
    problem: Problem,
    sequence: Sequence,
    head: tl.tensor,
    rows: tl.tensor,
    KEY_AXIS: tl.constexpr,
    BOUNDARY: tl.constexpr,
) -> RowTerms:
    """`rows` is a column. Each term broadcasts along `KEY_AXIS`."""
    present = rows < sequence.queries
    starts = RowPointers(problem.upstream.row_terms, 4 * row_number(problem, sequence.query_slot, head, rows))
    even, odd = tl.split(tl.reshape(load_rows(starts, present, 4, 4, BOUNDARY), (rows.shape[0], 2, 2)))
    top, minus_delta = tl.split(even)
    minus_log_total, keep_scale = tl.split(odd)
    if BOUNDARY:
        # An infinite total gives rows past the end a weight of 0.
        minus_log_total = tl.where(tl.reshape(present, top.shape), minus_log_total, NEGATIVE_INFINITY)
    return RowTerms(
        tl.expand_dims(top, KEY_AXIS),
        tl.expand_dims(minus_log_total, KEY_AXIS),
        tl.expand_dims(minus_delta, KEY_AXIS),
        tl.expand_dims(keep_scale, KEY_AXIS),
    )


@triton.jit
def recomputed_weights(
    problem: Problem, scores: tl.tensor, terms: RowTerms, config: tl.constexpr
) -> tl.tensor:
    if config.defers_scale:
        # Rounded as the saved top was, and so not fused with the subtraction: the top then leaves exactly 0.
        scores = scores * problem.inputs.score_unit
    return tl.exp2(tl.fma(scores - terms.top, LOG2_E, terms.minus_log_total))


@triton.jit
def softmax_grad(problem: Problem, weights: tl.tensor, kept_grads: tl.tensor, terms: RowTerms) -> tl.tensor:
    if problem.inputs.seed is None and problem.inputs.sinks is None:
        centred = kept_grads + terms.minus_delta
    else:
        centred = tl.fma(kept_grads, terms.keep_scale, terms.minus_delta)
    return weights * centred


@triton.jit
def hold_rows(problem: Problem, tile: QueryTile, config: tl.constexpr) -> HeldRows:
    sequence, head = tile.sequence, tile.head.number
    return HeldRows(
        tile,
        load_queries(problem, sequence, head, tile.rows, config, True),
        load_output_rows(problem.upstream.grad_out, sequence, head, tile.rows, config, True),
        load_row_terms(problem, sequence, head, tile.rows, 1, True),
    )


@triton.jit
def score_grads(
    held: HeldRows, key_tile: tl.tensor, problem: Problem, config: tl.constexpr, BOUNDARY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The gradient of a tile's scores, the soft cap's derivative, and the tile's keys."""
    tile = held.tile
    keys = keys_of_tile(problem, tile, key_tile, config)
    k, v = load_keys_and_values(problem, tile.sequence, tile.kv_head, keys[:, None], config, BOUNDARY)
    dots = tl.dot(held.q, tl.trans(k), input_precision=config.precision)
    scores, cap_derivative = to_scores(
        dots, problem, tile.sequence, tile.head, tile.rows, keys[None, :], config, BOUNDARY
    )
    weights = recomputed_weights(problem, scores, held.terms, config)
    weight_grads = tl.dot(held.grad_out, tl.trans(v), input_precision=config.precision)
    weight_grads = drop(weight_grads, problem, tile.head, tile.rows, keys[None, :])
    return softmax_grad(problem, weights, weight_grads, held.terms), cap_derivative, k


@triton.jit
def query_grad_step(
    grad_q: tl.tensor,
    held: HeldRows,
    key_tile: tl.tensor,
    problem: Problem,
    config: tl.constexpr,
    BOUNDARY: tl.constexpr,
) -> tl.tensor:
    grads, cap_derivative, k = score_grads(held, key_tile, problem, config, BOUNDARY)
    return tl.dot((grads * cap_derivative).to(k.dtype), k, grad_q, input_precision=config.precision)


@triton.jit
def gather_query_grad(
    problem: Problem,
    grad_q: Operand,
    tile: QueryTile,
    walk: tl.tuple,
    tile_of: tl.constexpr,
    config: tl.constexpr,
) -> None:
    total = tl.zeros((config.tile_rows, config.padded_dim), tl.float32)
    total = sweep(query_grad_step, total, hold_rows(problem, tile, config), walk, tile_of, problem, config)
    pointers = row_pointers(grad_q, tile.sequence.query_slot, tile.head.number, tile.rows, config)
    store_rows(pointers, total * problem.inputs.scale, tile.rows < tile.sequence.queries, config.dim)


@triton.jit
def own_key_tile(problem: Problem, config: tl.constexpr) -> KeyTile:
    sizes = problem.sizes
    # The first keys of a causal call have the most rows.
    batch, kv_head, turn = schedule(
        sizes.batches, sizes.heads // sizes.group, tl.cdiv(sizes.keys, config.tile_keys)
    )
    sequence = locate_sequence(problem, batch)
    first_key = turn * config.tile_keys
    keys = first_key + tl.arange(0, config.tile_keys)[:, None]
    k, v = load_keys_and_values(problem, sequence, kv_head, keys, config, True)
    return KeyTile(sequence, kv_head, first_key, keys, k, v)


@triton.jit
def key_grad_step(
    grads: KeyGrads,
    held: HeldKeys,
    row_tile: tl.tensor,
    problem: Problem,
    config: tl.constexpr,
    BOUNDARY: tl.constexpr,
) -> KeyGrads:
    """Works on transposed scores throughout: on Hopper, a product's result that is transposed into another
    product has been reported to come out wrong (triton-lang/triton#6124)."""
    tile, head, sequence = held.tile, held.head, held.tile.sequence
    rows = row_tile * config.tile_rows + tl.arange(0, config.tile_rows)
    column, row = rows[:, None], rows[None, :]
    q = load_queries(problem, sequence, head.number, column, config, BOUNDARY)
    grad_out = load_output_rows(problem.upstream.grad_out, sequence, head.number, column, config, BOUNDARY)
    terms = load_row_terms(problem, sequence, head.number, column, 0, BOUNDARY)
    dots = tl.dot(tile.k, tl.trans(q), input_precision=config.precision)
    scores, cap_derivative = to_scores(dots, problem, sequence, head, row, tile.keys, config, BOUNDARY)
    weights = recomputed_weights(problem, scores, terms, config)

    grad_k, grad_v = grads.k, grads.v
    if config.wants_value_grad:
        kept = drop(weights, problem, head, row, tile.keys).to(q.dtype)
        grad_v = tl.dot(kept, grad_out, grad_v, input_precision=config.precision)
    if config.wants_key_grad:
        weight_grads = tl.dot(tile.v, tl.trans(grad_out), input_precision=config.precision)
        weight_grads = drop(weight_grads, problem, head, row, tile.keys)
        dot_grads = softmax_grad(problem, weights, weight_grads, terms) * cap_derivative
        grad_k = tl.dot(dot_grads.to(q.dtype), q, grad_k, input_precision=config.precision)
    return KeyGrads(grad_k, grad_v)


@triton.jit
def zero_key_grads(config: tl.constexpr) -> KeyGrads:
    return KeyGrads(
        tl.zeros((config.tile_keys, config.padded_dim), tl.float32),
        tl.zeros((config.tile_keys, config.padded_value_dim), tl.float32),
    )


@triton.jit
def add_key_grads(
    grads: KeyGrads,
    problem: Problem,
    tile: KeyTile,
    head: tl.tensor,
    walk: tl.tuple,
    tile_of: tl.constexpr,
    config: tl.constexpr,
) -> KeyGrads:
    held = HeldKeys(tile, locate_head(problem, tile.sequence, head, config))
    return sweep(key_grad_step, grads, held, walk, tile_of, problem, config)


@triton.jit
def store_key_grads(
    problem: Problem, grad_k: Operand, grad_v: Operand, tile: KeyTile, grads: KeyGrads, config: tl.constexpr
) -> None:
    # Full tiles do not mask keys that are out of use. Each has polluted its own row only, cleared here.
    used = tile.keys < tile.sequence.keys
    stored = tile.keys < tile.sequence.stored_keys
    if config.wants_key_grad:
        pointers = row_pointers(grad_k, tile.sequence.key_slot, tile.kv_head, tile.keys, config)
        store_rows(pointers, tl.where(used, grads.k * problem.inputs.scale, 0.0), stored, config.dim)
    if config.wants_value_grad:
        pointers = row_pointers(grad_v, tile.sequence.key_slot, tile.kv_head, tile.keys, config)
        store_rows(
            pointers, tl.where(used, grads.v * problem.inputs.keep_scale, 0.0), stored, config.value_dim
        )
