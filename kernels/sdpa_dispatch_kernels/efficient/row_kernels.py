"""Kernels in which a program takes one query row, with a KV head's query heads as the rows of its tile.

They serve `key_indices`, where each row has keys of its own, and the wide heads of latent attention.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.arguments import (
    Inputs,
    Operand,
    Outputs,
    Problem,
    Sizes,
    Upstream,
    Value,
    reveal_sizes,
    revealed,
)
from ..common.backward import (
    gather_query_grad,
    load_output_rows,
    load_row_terms,
    recomputed_weights,
    softmax_grad,
)
from ..common.coordinates import QueryTile, locate_head, locate_sequence
from ..common.forward import attend
from ..common.memory import RowPointers, store_rows
from ..common.operands import keys_of_tile, load_keys_and_values, load_queries
from ..common.scores import drop, to_scores
from ..common.tile_ranges import BandRange, band_tile, keys_in_band


class Scattered(NamedTuple):
    """Where dK and dV go, in float32: added to their keys, or with `targets` stored by program and place."""

    k: Value
    v: Value
    targets: Value  # for each stored row, its key among those of all batches and heads
    first_program: Value


@triton.jit
def heads_of_row(problem: Problem, program: tl.tensor, config: tl.constexpr, AXIS: tl.constexpr) -> QueryTile:
    """Neighbouring programs have the same row, and so find its keys in the L2 cache. Heads lie along `AXIS`."""
    sizes = problem.sizes
    tiles, kv_heads = tl.cdiv(sizes.group, config.tile_rows), sizes.heads // sizes.group
    row, line = program // tiles % sizes.queries, program // tiles // sizes.queries
    sequence, kv_head = locate_sequence(problem, line // kv_heads), line % kv_heads
    members = tl.expand_dims(program % tiles * config.tile_rows + tl.arange(0, config.tile_rows), 1 - AXIS)
    head = locate_head(
        problem, sequence, kv_head * sizes.group + tl.minimum(members, sizes.group - 1), config
    )
    # What fills up the tile counts as a row past the end.
    return QueryTile(sequence, head, kv_head, tl.where(members < sizes.group, row, sizes.queries), row, row)


@triton.jit
def keys_of_row(problem: Problem, tile: QueryTile, config: tl.constexpr) -> BandRange:
    if problem.inputs.key_indices is None:
        walk = keys_in_band(problem, tile, config)
    else:
        walk = BandRange(0, tl.cdiv(revealed(problem.inputs.key_indices.places), config.tile_keys), 0, 0)
    return walk


@triton.jit
def row_forward(inputs: Inputs, sizes: Sizes, outputs: Outputs, config: tl.constexpr) -> None:
    problem = Problem(inputs, reveal_sizes(sizes), None)
    tile = heads_of_row(problem, tl.program_id(0), config, 0)
    attend(problem, outputs, tile, keys_of_row(problem, tile, config), band_tile, config)


@triton.jit
def row_query_grad(
    inputs: Inputs, sizes: Sizes, upstream: Upstream, grad_q: Operand, config: tl.constexpr
) -> None:
    problem = Problem(inputs, reveal_sizes(sizes), upstream)
    tile = heads_of_row(problem, tl.program_id(0), config, 0)
    gather_query_grad(problem, grad_q, tile, keys_of_row(problem, tile, config), band_tile, config)


@triton.jit
def row_key_grad(
    inputs: Inputs, sizes: Sizes, upstream: Upstream, grads: Scattered, config: tl.constexpr
) -> None:
    """On transposed scores, for the reason that `key_grad_step` gives."""
    problem = Problem(inputs, reveal_sizes(sizes), upstream)
    program = revealed(grads.first_program) + tl.program_id(0)
    tile, across = heads_of_row(problem, program, config, 0), heads_of_row(problem, program, config, 1)
    sequence, places = tile.sequence, revealed(inputs.key_indices.places)
    q = load_queries(problem, sequence, tile.head.number, tile.rows, config, True)
    grad_out = load_output_rows(upstream.grad_out, sequence, tile.head.number, tile.rows, config, True)
    terms = load_row_terms(problem, sequence, tile.head.number, tile.rows, 0, True)
    line = sequence.batch * (problem.sizes.heads // problem.sizes.group) + tile.kv_head
    for key_tile in range(tl.cdiv(places, config.tile_keys)):
        keys = keys_of_tile(problem, tile, key_tile, config)[:, None]
        k, v = load_keys_and_values(problem, sequence, tile.kv_head, keys, config, True)
        dots = tl.dot(k, tl.trans(q), input_precision=config.precision)
        scores, cap_derivative = to_scores(
            dots, problem, sequence, across.head, across.rows, keys, config, True
        )
        weights = recomputed_weights(problem, scores, terms, config)

        counts = keys < sequence.keys
        rows = tl.cast(line, tl.int64) * problem.sizes.keys + tl.where(counts, keys, 0)
        is_written = counts
        if config.stores_terms:
            place = key_tile * config.tile_keys + tl.arange(0, config.tile_keys)[:, None]
            slots, is_written = tl.cast(tl.program_id(0), tl.int64) * places + place, place < places
            tl.store(grads.targets + slots, rows, mask=is_written)
            rows = slots
        if config.wants_value_grad:
            kept = drop(weights, problem, across.head, across.rows, keys).to(q.dtype)
            grad_v = tl.dot(kept, grad_out, input_precision=config.precision) * inputs.keep_scale
            scatter(
                grads.v,
                config.stores_terms,
                rows,
                tl.where(counts, grad_v, 0.0),
                is_written,
                config.value_dim,
            )
        if config.wants_key_grad:
            weight_grads = tl.dot(v, tl.trans(grad_out), input_precision=config.precision)
            weight_grads = drop(weight_grads, problem, across.head, across.rows, keys)
            dot_grads = softmax_grad(problem, weights, weight_grads, terms) * cap_derivative
            grad_k = tl.dot(dot_grads.to(q.dtype), q, input_precision=config.precision) * inputs.scale
            scatter(grads.k, config.stores_terms, rows, tl.where(counts, grad_k, 0.0), is_written, config.dim)


@triton.jit
def scatter(
    total: tl.tensor,
    STORES: tl.constexpr,
    rows: tl.tensor,
    terms: tl.tensor,
    is_written: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    if not STORES:
        dims = tl.arange(0, terms.shape[1])[None, :]
        tl.atomic_add(total + rows * DIM + dims, terms, mask=is_written & (dims < DIM), sem="relaxed")
    else:
        store_rows(RowPointers(total, rows * DIM), terms, is_written, DIM)
