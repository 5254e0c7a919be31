"""The efficient kernels. Each program visits the tiles that the block mask lists for it. Without a block mask
it visits the whole band, and reads the mask, if there is one, in every tile."""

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
    accumulate_dk_dv,
    compute_dq,
    load_resident_rows,
    program_key_tile,
    score_grads,
    store_dk_dv,
    zero_dk_dv,
)
from ..common.coordinates import QueryTile, program_query_tile, query_tile_at
from ..common.forward import attend
from ..common.tile_ranges import band_tile, keys_in_band, rows_in_band
from .block_mask import (
    BlockMaskRange,
    MaskSummary,
    block_mask_range,
    block_mask_tile,
    classify,
    max_score_gap,
    slice_index,
)
from .score_bound import INFINITY


class MaskGrad(NamedTuple):
    """A contiguous gradient. `batches` and `heads` are `encode_unspecialized`, and a size of 1 is summed over."""

    ptr: Value
    batches: Value
    heads: Value


@triton.jit
def keys_in_block_mask(
    problem: Problem, summary: MaskSummary, lists: tl.tensor, tile: QueryTile, config: tl.constexpr
) -> BlockMaskRange:
    list_index, score_gap = tile.first_row // config.tile_rows, max_score_gap(problem, summary, config)
    return block_mask_range(
        problem, summary, lists, tile.sequence.batch, tile.head.idx, list_index, score_gap, config, False
    )


@triton.jit
def efficient_forward(
    inputs: Inputs,
    sizes: Sizes,
    outputs: Outputs,
    summary: MaskSummary,
    lists: tl.tensor,
    config: tl.constexpr,
) -> None:
    problem = Problem(inputs, decode_sizes(sizes), None)
    tile = program_query_tile(problem, config)
    if lists is None:
        attend(problem, outputs, tile, keys_in_band(problem, tile, config), band_tile, config)
    else:
        attend(
            problem,
            outputs,
            tile,
            keys_in_block_mask(problem, summary, lists, tile, config),
            block_mask_tile,
            config,
        )


@triton.jit
def efficient_query_grad(
    inputs: Inputs,
    sizes: Sizes,
    backward: BackwardInputs,
    dq: Operand,
    summary: MaskSummary,
    lists: tl.tensor,
    config: tl.constexpr,
) -> None:
    problem = Problem(inputs, decode_sizes(sizes), backward)
    tile = program_query_tile(problem, config)
    if lists is None:
        compute_dq(problem, dq, tile, keys_in_band(problem, tile, config), band_tile, config)
    else:
        block_range = keys_in_block_mask(problem, summary, lists, tile, config)
        compute_dq(problem, dq, tile, block_range, block_mask_tile, config)


@triton.jit
def efficient_key_grad(
    inputs: Inputs,
    sizes: Sizes,
    backward: BackwardInputs,
    dk: Operand,
    dv: Operand,
    summary: MaskSummary,
    lists: tl.tensor,
    config: tl.constexpr,
) -> None:
    problem = Problem(inputs, decode_sizes(sizes), backward)
    tile = program_key_tile(problem, config)
    score_gap = max_score_gap(problem, summary, config)
    grads = zero_dk_dv(config)
    # Without `disable_licm`, hoisted values stay in registers for the whole loop, and spill.
    for head_in_group in tl.range(problem.sizes.group_size, disable_licm=True):
        head = tile.kv_head * problem.sizes.group_size + head_in_group
        if lists is None:
            band = rows_in_band(problem, tile.sequence, tile.first_key, config)
            grads = accumulate_dk_dv(grads, problem, tile, head, band, band_tile, config)
        else:
            list_index = tile.first_key // config.tile_keys
            block_range = block_mask_range(
                problem, summary, lists, tile.sequence.batch, head, list_index, score_gap, config, True
            )
            grads = accumulate_dk_dv(grads, problem, tile, head, block_range, block_mask_tile, config)
    store_dk_dv(problem, dk, dv, tile, grads, config)


@triton.jit
def efficient_mask_grad(
    inputs: Inputs,
    sizes: Sizes,
    backward: BackwardInputs,
    grad: MaskGrad,
    summary: MaskSummary,
    config: tl.constexpr,
    CELL_ROWS: tl.constexpr,
    CELL_KEYS: tl.constexpr,
    SUMS_ROWS: tl.constexpr,
) -> None:
    """A program owns one tile of the mask's gradient, and sums in a fixed order the dS tiles that broadcast to it."""
    problem = Problem(inputs, decode_sizes(sizes), backward)
    queries, key_count = problem.sizes.q_len, problem.sizes.kv_len
    grad_batches, grad_heads = decode_unspecialized(grad.batches), decode_unspecialized(grad.heads)
    grad_rows = tl.where(SUMS_ROWS, 1, queries)
    row_tiles, key_tiles = tl.cdiv(grad_rows, config.tile_rows), tl.cdiv(key_count, config.tile_keys)
    key_tile = tl.program_id(0) % key_tiles
    grad_row_tile = tl.program_id(0) // key_tiles % row_tiles
    mask_slice = tl.program_id(0) // key_tiles // row_tiles

    # Along each axis either the gradient's index or the summed index is 0, so their sum locates the dS tile.
    summed_heads = problem.sizes.heads // grad_heads
    summed_row_tiles = tl.cdiv(queries, config.tile_rows) // row_tiles
    score_gap = max_score_gap(problem, summary, config)
    acc = tl.zeros((config.tile_rows, config.tile_keys), tl.float32)
    for index in range(problem.sizes.batches // grad_batches * summed_heads * summed_row_tiles):
        row_tile = grad_row_tile + index % summed_row_tiles
        head = mask_slice % grad_heads + index // summed_row_tiles % summed_heads
        batch = mask_slice // grad_heads + index // summed_row_tiles // summed_heads
        if is_tile_needed(
            problem, summary, batch, head, row_tile, key_tile, score_gap, config, CELL_ROWS, CELL_KEYS
        ):
            resident = load_resident_rows(
                problem, query_tile_at(problem, batch, head, row_tile, config), config
            )
            acc += score_grads(resident, key_tile, problem, config, True)[0]

    rows = grad_row_tile * config.tile_rows + tl.arange(0, config.tile_rows)[:, None]
    keys = key_tile * config.tile_keys + tl.arange(0, config.tile_keys)[None, :]
    if SUMS_ROWS:
        acc = tl.broadcast_to(tl.sum(acc, 0)[None, :], acc.shape)
    pointers = grad.ptr + (tl.cast(mask_slice, tl.int64) * grad_rows + rows) * key_count + keys
    tl.store(pointers, acc.to(grad.ptr.dtype.element_ty), mask=(rows < grad_rows) & (keys < key_count))


@triton.jit
def is_tile_needed(
    problem: Problem,
    summary: MaskSummary,
    batch: tl.tensor,
    head: tl.tensor,
    row_tile: tl.tensor,
    key_tile: tl.tensor,
    score_gap: tl.tensor,
    config: tl.constexpr,
    CELL_ROWS: tl.constexpr,
    CELL_KEYS: tl.constexpr,
) -> tl.tensor:
    needed = True
    if config.has_tile_lists:
        zero = tl.zeros((1,), tl.int32)
        mask_slice = slice_index(summary, batch, head)
        gaps, _ = classify(
            problem,
            summary,
            mask_slice,
            row_tile + zero,
            key_tile + zero,
            config.tile_rows,
            config.tile_keys,
            CELL_ROWS,
            CELL_KEYS,
        )
        gap = tl.min(gaps, 0)
        # Negated, so that a bound that is NaN skips only what is empty.
        needed = (gap != INFINITY) & ~(score_gap < gap)
    return needed
