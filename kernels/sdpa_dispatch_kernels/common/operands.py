"""Tiles of Q, K and V."""

import triton
import triton.language as tl

from .arguments import Operand, Problem, QuantParams, decode_unspecialized
from .coordinates import KeyRows, QueryTile, Sequence, clamped
from .dequantize import load_dequantized
from .memory import RowPointers, load_rows, offset, row_pointers
from .scores import in_band


@triton.jit
def load_queries(
    problem: Problem,
    sequence: Sequence,
    head: tl.tensor,
    rows: tl.tensor,
    config: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    pointers = row_pointers(problem.inputs.q, sequence.query_slot, head, rows, config)
    return load_rows(pointers, rows < sequence.q_len, config.dim, config.padded_dim, MASKED)


@triton.jit
def row_key_indices(problem: Problem, tile: QueryTile) -> tl.tensor:
    """Points at the start of a row's `key_indices`."""
    key_indices = problem.inputs.key_indices
    return (
        key_indices.ptr
        + offset(tile.sequence.batch, key_indices.batch_stride, 1, True)
        + offset(tile.kv_head, key_indices.head_stride, 1, True)
        + offset(tile.first_row, key_indices.row_stride, 1, True)
    )


@triton.jit
def keys_of_tile(problem: Problem, tile: QueryTile, key_tile: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """The key positions of a tile. With `key_indices`, padding and hidden keys become an out-of-bounds one."""
    keys = key_tile * config.tile_keys + tl.arange(0, config.tile_keys)
    key_indices = problem.inputs.key_indices
    if key_indices is not None:
        entries = row_key_indices(problem, tile) + offset(keys, key_indices.topk_stride, 1, True)
        keys = clamped(
            tl.load(entries, keys < decode_unspecialized(key_indices.topk), -1), -1, tile.sequence.kv_len
        )
        is_valid = (keys >= 0) & in_band(problem, tile.sequence, tile.first_row, keys, config)
        keys = tl.where(is_valid, keys, tile.sequence.kv_len)
    return keys


@triton.jit
def load_tail(
    starts: RowPointers, in_bounds: tl.tensor, config: tl.constexpr, MASKED: tl.constexpr
) -> tl.tensor:
    starts = RowPointers(starts.first + config.dim, starts.offsets)
    return load_rows(starts, in_bounds, config.tail_dim, config.padded_tail_dim, MASKED)


@triton.jit
def locate_keys(
    problem: Problem,
    sequence: Sequence,
    kv_head: tl.tensor,
    keys: tl.tensor,
    config: tl.constexpr,
    MASKED: tl.constexpr,
) -> KeyRows:
    """Where these keys are stored. Keys beyond `seqused_k` are masked out: an unwritten cache may hold NaN."""
    in_bounds = keys < sequence.kv_len
    inputs = problem.inputs
    if inputs.block_table is None:
        kv_rows = KeyRows(sequence.key_slot, kv_head, keys, in_bounds)
    else:
        # So are keys outside every row's window, whose pages may have been freed. A full tile has none.
        if MASKED and config.has_left:
            in_bounds = in_bounds & (keys >= sequence.q_offset - problem.sizes.left)
        if MASKED and config.has_right:
            in_bounds = in_bounds & (keys < sequence.q_len + sequence.q_offset + problem.sizes.right)
        entries = inputs.block_table + offset(
            sequence.batch, problem.sizes.kv_len // config.page_size, 1, True
        )
        pages = tl.load(entries + keys // config.page_size, mask=in_bounds, other=0)
        kv_rows = KeyRows(
            clamped(pages, 0, problem.sizes.key_slots - 1), kv_head, keys % config.page_size, in_bounds
        )
    return kv_rows


@triton.jit
def load_keys_and_values(
    problem: Problem,
    sequence: Sequence,
    kv_head: tl.tensor,
    keys: tl.tensor,
    config: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    inputs, kv_rows = problem.inputs, locate_keys(problem, sequence, kv_head, keys, config, MASKED)
    k = load_cached(
        inputs.k, inputs.k_quant, config.k_format, kv_rows, config, config.dim, config.padded_dim, MASKED
    )
    if config.values_are_keys:
        v = k
    else:
        v = load_cached(
            inputs.v,
            inputs.v_quant,
            config.v_format,
            kv_rows,
            config,
            config.value_dim,
            config.padded_value_dim,
            MASKED,
        )
    return k.to(inputs.q.ptr.dtype.element_ty), v.to(inputs.q.ptr.dtype.element_ty)


@triton.jit
def load_cached(
    operand: Operand,
    quant: QuantParams,
    FORMAT: tl.constexpr,
    kv_rows: KeyRows,
    config: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    pointers = row_pointers(operand, kv_rows.slot, kv_rows.head, kv_rows.rows, config)
    # Not `quant is None`, which Triton 3.6 cannot compile for a tuple that contains None.
    if FORMAT.kind == "":
        tile = load_rows(pointers, kv_rows.in_bounds, DIM, PADDED, MASKED)
    else:
        tile = load_dequantized(pointers, quant, FORMAT, kv_rows, DIM, PADDED, MASKED)
    return tile
