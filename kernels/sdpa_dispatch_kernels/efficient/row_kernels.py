"""Kernels in which a program takes one query row, with a KV head's query heads as the rows of its tile.

They serve `key_indices`, where each row has keys of its own, and the wide heads of latent attention.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.arguments import (
    BackwardInputs,
    Inputs,
    Operand,
    Outputs,
    Problem,
    Sizes,
    Value,
    decode_sizes,
    decode_unspecialized,
)
from ..common.backward import (
    compute_dq,
    load_output_rows,
    load_row_stats,
    recompute_probs,
    softmax_grad,
)
from ..common.coordinates import QueryTile, locate_head, locate_sequence
from ..common.forward import attend
from ..common.memory import RowPointers, store_rows
from ..common.operands import keys_of_tile, load_keys_and_values, load_queries
from ..common.scores import apply_dropout, to_scores
from ..common.tile_ranges import BandRange, band_tile, keys_in_band


class ScatteredGrads(NamedTuple):
    """Where dK and dV go, in float32: added atomically to their keys or, with `targets`, stored as partials."""

    k: Value
    v: Value
    targets: Value  # for each stored partial, its key's flat index over batches and KV heads
    first_program: Value


@triton.jit
def heads_of_row(problem: Problem, program: tl.tensor, config: tl.constexpr, AXIS: tl.constexpr) -> QueryTile:
    """A program's tile, with heads along `AXIS`. Neighbouring programs share a row, so its keys stay in L2."""
    sizes = problem.sizes
    tiles, kv_heads = tl.cdiv(sizes.group_size, config.tile_rows), sizes.heads // sizes.group_size
    row, flat_kv_head = program // tiles % sizes.q_len, program // tiles // sizes.q_len
    sequence, kv_head = locate_sequence(problem, flat_kv_head // kv_heads), flat_kv_head % kv_heads
    heads_in_group = tl.expand_dims(
        program % tiles * config.tile_rows + tl.arange(0, config.tile_rows), 1 - AXIS
    )
    head = locate_head(
        problem,
        sequence,
        kv_head * sizes.group_size + tl.minimum(heads_in_group, sizes.group_size - 1),
        config,
    )
    # The tile's padding is marked as out-of-bounds rows.
    return QueryTile(
        sequence, head, kv_head, tl.where(heads_in_group < sizes.group_size, row, sizes.q_len), row, row
    )


@triton.jit
def keys_of_row(problem: Problem, tile: QueryTile, config: tl.constexpr) -> BandRange:
    if problem.inputs.key_indices is None:
        block_range = keys_in_band(problem, tile, config)
    else:
        block_range = BandRange(
            0, tl.cdiv(decode_unspecialized(problem.inputs.key_indices.topk), config.tile_keys), 0, 0
        )
    return block_range


@triton.jit
def row_forward(inputs: Inputs, sizes: Sizes, outputs: Outputs, config: tl.constexpr) -> None:
    problem = Problem(inputs, decode_sizes(sizes), None)
    tile = heads_of_row(problem, tl.program_id(0), config, 0)
    attend(problem, outputs, tile, keys_of_row(problem, tile, config), band_tile, config)


@triton.jit
def row_query_grad(
    inputs: Inputs, sizes: Sizes, backward: BackwardInputs, dq: Operand, config: tl.constexpr
) -> None:
    problem = Problem(inputs, decode_sizes(sizes), backward)
    tile = heads_of_row(problem, tl.program_id(0), config, 0)
    compute_dq(problem, dq, tile, keys_of_row(problem, tile, config), band_tile, config)


@triton.jit
def row_key_grad(
    inputs: Inputs, sizes: Sizes, backward: BackwardInputs, grads: ScatteredGrads, config: tl.constexpr
) -> None:
    """On transposed scores, for the reason that `dk_dv_step` gives."""
    problem = Problem(inputs, decode_sizes(sizes), backward)
    program = decode_unspecialized(grads.first_program) + tl.program_id(0)
    tile, transposed = heads_of_row(problem, program, config, 0), heads_of_row(problem, program, config, 1)
    sequence, topk = tile.sequence, decode_unspecialized(inputs.key_indices.topk)
    q = load_queries(problem, sequence, tile.head.idx, tile.rows, config, True)
    grad_out = load_output_rows(backward.grad_out, sequence, tile.head.idx, tile.rows, config, True)
    row_stats = load_row_stats(problem, sequence, tile.head.idx, tile.rows, 0, True)
    flat_kv_head = sequence.batch * (problem.sizes.heads // problem.sizes.group_size) + tile.kv_head
    for key_tile in range(tl.cdiv(topk, config.tile_keys)):
        keys = keys_of_tile(problem, tile, key_tile, config)[:, None]
        k, v = load_keys_and_values(problem, sequence, tile.kv_head, keys, config, True)
        qk = tl.dot(k, tl.trans(q), input_precision=config.precision)
        scores, softcap_grad = to_scores(
            qk, problem, sequence, transposed.head, transposed.rows, keys, config, True
        )
        probs = recompute_probs(problem, scores, row_stats, config)

        is_valid = keys < sequence.kv_len
        rows = tl.cast(flat_kv_head, tl.int64) * problem.sizes.kv_len + tl.where(is_valid, keys, 0)
        is_written = is_valid
        if config.stores_partials:
            position = key_tile * config.tile_keys + tl.arange(0, config.tile_keys)[:, None]
            slots, is_written = tl.cast(tl.program_id(0), tl.int64) * topk + position, position < topk
            tl.store(grads.targets + slots, rows, mask=is_written)
            rows = slots
        if config.needs_dv:
            dropped_probs = apply_dropout(probs, problem, transposed.head, transposed.rows, keys).to(q.dtype)
            dv = tl.dot(dropped_probs, grad_out, input_precision=config.precision) * inputs.dropout_scale
            scatter(
                grads.v,
                config.stores_partials,
                rows,
                tl.where(is_valid, dv, 0.0),
                is_written,
                config.value_dim,
            )
        if config.needs_dk:
            dp = tl.dot(v, tl.trans(grad_out), input_precision=config.precision)
            dp = apply_dropout(dp, problem, transposed.head, transposed.rows, keys)
            ds = softmax_grad(problem, probs, dp, row_stats) * softcap_grad
            dk = tl.dot(ds.to(q.dtype), q, input_precision=config.precision) * inputs.scale
            scatter(
                grads.k, config.stores_partials, rows, tl.where(is_valid, dk, 0.0), is_written, config.dim
            )


@triton.jit
def scatter(
    target: tl.tensor,
    STORES: tl.constexpr,
    rows: tl.tensor,
    partials: tl.tensor,
    is_written: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    if not STORES:
        dims = tl.arange(0, partials.shape[1])[None, :]
        tl.atomic_add(target + rows * DIM + dims, partials, mask=is_written & (dims < DIM), sem="relaxed")
    else:
        store_rows(RowPointers(target, rows * DIM), partials, is_written, DIM)
