"""The efficient kernels. Each program walks the tiles that the block mask lists for it. With no lists it
walks the whole band, and reads the mask, if there is one, in every tile."""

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
    add_key_grads,
    gather_query_grad,
    hold_rows,
    own_key_tile,
    score_grads,
    store_key_grads,
    zero_key_grads,
)
from ..common.coordinates import QueryTile, own_query_tile, query_tile_at
from ..common.forward import attend
from ..common.tile_ranges import band_tile, keys_in_band, rows_in_band
from .block_mask import (
    ListedRange,
    MaskSummary,
    classify,
    listed_range,
    listed_tile,
    slice_number,
    widest_closable_gap,
)
from .score_bound import INFINITY


class MaskGrad(NamedTuple):
    """A contiguous gradient. Its batches and heads are disguised; a size of 1 is summed over."""

    ptr: Value
    batches: Value
    heads: Value


@triton.jit
def listed_keys(
    problem: Problem, summary: MaskSummary, lists: tl.tensor, tile: QueryTile, config: tl.constexpr
) -> ListedRange:
    own, spread = tile.first_row // config.tile_rows, widest_closable_gap(problem, summary, config)
    return listed_range(
        problem, summary, lists, tile.sequence.batch, tile.head.number, own, spread, config, False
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
    problem = Problem(inputs, reveal_sizes(sizes), None)
    tile = own_query_tile(problem, config)
    if lists is None:
        attend(problem, outputs, tile, keys_in_band(problem, tile, config), band_tile, config)
    else:
        attend(
            problem, outputs, tile, listed_keys(problem, summary, lists, tile, config), listed_tile, config
        )


@triton.jit
def efficient_query_grad(
    inputs: Inputs,
    sizes: Sizes,
    upstream: Upstream,
    grad_q: Operand,
    summary: MaskSummary,
    lists: tl.tensor,
    config: tl.constexpr,
) -> None:
    problem = Problem(inputs, reveal_sizes(sizes), upstream)
    tile = own_query_tile(problem, config)
    if lists is None:
        gather_query_grad(problem, grad_q, tile, keys_in_band(problem, tile, config), band_tile, config)
    else:
        walk = listed_keys(problem, summary, lists, tile, config)
        gather_query_grad(problem, grad_q, tile, walk, listed_tile, config)


@triton.jit
def efficient_key_grad(
    inputs: Inputs,
    sizes: Sizes,
    upstream: Upstream,
    grad_k: Operand,
    grad_v: Operand,
    summary: MaskSummary,
    lists: tl.tensor,
    config: tl.constexpr,
) -> None:
    problem = Problem(inputs, reveal_sizes(sizes), upstream)
    tile = own_key_tile(problem, config)
    spread = widest_closable_gap(problem, summary, config)
    grads = zero_key_grads(config)
    # What the compiler would hoist out of this loop stays in registers throughout, and spills.
    for member in tl.range(problem.sizes.group, disable_licm=True):
        head = tile.kv_head * problem.sizes.group + member
        if lists is None:
            band = rows_in_band(problem, tile.sequence, tile.first_key, config)
            grads = add_key_grads(grads, problem, tile, head, band, band_tile, config)
        else:
            own = tile.first_key // config.tile_keys
            walk = listed_range(problem, summary, lists, tile.sequence.batch, head, own, spread, config, True)
            grads = add_key_grads(grads, problem, tile, head, walk, listed_tile, config)
    store_key_grads(problem, grad_k, grad_v, tile, grads, config)


@triton.jit
def efficient_mask_grad(
    inputs: Inputs,
    sizes: Sizes,
    upstream: Upstream,
    grad: MaskGrad,
    summary: MaskSummary,
    config: tl.constexpr,
    CELL_ROWS: tl.constexpr,
    CELL_KEYS: tl.constexpr,
    SUMS_ROWS: tl.constexpr,
) -> None:
    """One program owns a tile of the gradient and adds, in a fixed order, the tiles that share it."""
    problem = Problem(inputs, reveal_sizes(sizes), upstream)
    queries, key_count = problem.sizes.queries, problem.sizes.keys
    own_batches, own_heads = revealed(grad.batches), revealed(grad.heads)
    own_rows = tl.where(SUMS_ROWS, 1, queries)
    row_tiles, key_tiles = tl.cdiv(own_rows, config.tile_rows), tl.cdiv(key_count, config.tile_keys)
    key_tile = tl.program_id(0) % key_tiles
    own_row_tile = tl.program_id(0) // key_tiles % row_tiles
    part = tl.program_id(0) // key_tiles // row_tiles

    # Along each axis the gradient has either every index or just 0, so adding the two indices names the tile.
    head_turns = problem.sizes.heads // own_heads
    row_turns = tl.cdiv(queries, config.tile_rows) // row_tiles
    spread = widest_closable_gap(problem, summary, config)
    total = tl.zeros((config.tile_rows, config.tile_keys), tl.float32)
    for turn in range(problem.sizes.batches // own_batches * head_turns * row_turns):
        row_tile = own_row_tile + turn % row_turns
        head = part % own_heads + turn // row_turns % head_turns
        batch = part // own_heads + turn // row_turns // head_turns
        if is_live(problem, summary, batch, head, row_tile, key_tile, spread, config, CELL_ROWS, CELL_KEYS):
            held = hold_rows(problem, query_tile_at(problem, batch, head, row_tile, config), config)
            total += score_grads(held, key_tile, problem, config, True)[0]

    rows = own_row_tile * config.tile_rows + tl.arange(0, config.tile_rows)[:, None]
    keys = key_tile * config.tile_keys + tl.arange(0, config.tile_keys)[None, :]
    if SUMS_ROWS:
        total = tl.broadcast_to(tl.sum(total, 0)[None, :], total.shape)
    pointers = grad.ptr + (tl.cast(part, tl.int64) * own_rows + rows) * key_count + keys
    tl.store(pointers, total.to(grad.ptr.dtype.element_ty), mask=(rows < own_rows) & (keys < key_count))


@triton.jit
def is_live(
    problem: Problem,
    summary: MaskSummary,
    batch: tl.tensor,
    head: tl.tensor,
    row_tile: tl.tensor,
    key_tile: tl.tensor,
    spread: tl.tensor,
    config: tl.constexpr,
    CELL_ROWS: tl.constexpr,
    CELL_KEYS: tl.constexpr,
) -> tl.tensor:
    live = True
    if config.lists_tiles:
        one = tl.zeros((1,), tl.int32)
        part = slice_number(summary, batch, head)
        gaps, _ = classify(
            problem,
            summary,
            part,
            row_tile + one,
            key_tile + one,
            config.tile_rows,
            config.tile_keys,
            CELL_ROWS,
            CELL_KEYS,
        )
        gap = tl.min(gaps, 0)
        # Negated, so that a bound that is NaN skips only what is empty.
        live = (gap != INFINITY) & ~(spread < gap)
    return live
