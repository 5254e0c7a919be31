"""Tiles of Q, K and V."""

import triton
import triton.language as tl

from .arguments import Coding, Operand, Problem, revealed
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
    BOUNDARY: tl.constexpr,
) -> tl.tensor:
    pointers = row_pointers(problem.inputs.q, sequence.query_slot, head, rows, config)
    return load_rows(pointers, rows < sequence.queries, config.dim, config.padded_dim, BOUNDARY)


@triton.jit
def listed_keys_of(problem: Problem, tile: QueryTile) -> tl.tensor:
    """Points at the start of a row's `key_indices`."""
    listing = problem.inputs.key_indices
    return (
        listing.ptr
        + offset(tile.sequence.batch, listing.batch_stride, 1, True)
        + offset(tile.kv_head, listing.head_stride, 1, True)
        + offset(tile.first_row, listing.row_stride, 1, True)
    )


@triton.jit
def keys_of_tile(problem: Problem, tile: QueryTile, key_tile: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """With `key_indices`, the next of the row's list. One that does not count becomes a key past the end."""
    keys = key_tile * config.tile_keys + tl.arange(0, config.tile_keys)
    listing = problem.inputs.key_indices
    if listing is not None:
        entries = listed_keys_of(problem, tile) + offset(keys, listing.place_stride, 1, True)
        keys = clamped(tl.load(entries, keys < revealed(listing.places), -1), -1, tile.sequence.keys)
        counts = (keys >= 0) & in_band(problem, tile.sequence, tile.first_row, keys, config)
        keys = tl.where(counts, keys, tile.sequence.keys)
    return keys


@triton.jit
def load_tail(
    starts: RowPointers, present: tl.tensor, config: tl.constexpr, BOUNDARY: tl.constexpr
) -> tl.tensor:
    starts = RowPointers(starts.first + config.dim, starts.offsets)
    return load_rows(starts, present, config.tail_dim, config.padded_tail_dim, BOUNDARY)


@triton.jit
def locate_keys(
    problem: Problem,
    sequence: Sequence,
    kv_head: tl.tensor,
    keys: tl.tensor,
    config: tl.constexpr,
    BOUNDARY: tl.constexpr,
) -> KeyRows:
    """Keys that are not in use are not read: an unwritten cache may hold NaN."""
    present = keys < sequence.keys
    inputs = problem.inputs
    if inputs.block_table is None:
        place = KeyRows(sequence.key_slot, kv_head, keys, present)
    else:
        # Nor are those that no row sees, whose pages may have been freed. A full tile has none.
        if BOUNDARY and config.has_left:
            present = present & (keys >= sequence.shift - problem.sizes.left)
        if BOUNDARY and config.has_right:
            present = present & (keys < sequence.queries + sequence.shift + problem.sizes.right)
        entries = inputs.block_table + offset(sequence.batch, problem.sizes.keys // config.page_size, 1, True)
        pages = tl.load(entries + keys // config.page_size, mask=present, other=0)
        place = KeyRows(
            clamped(pages, 0, problem.sizes.key_slots - 1), kv_head, keys % config.page_size, present
        )
    return place


@triton.jit
def load_keys_and_values(
    problem: Problem,
    sequence: Sequence,
    kv_head: tl.tensor,
    keys: tl.tensor,
    config: tl.constexpr,
    BOUNDARY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    inputs, place = problem.inputs, locate_keys(problem, sequence, kv_head, keys, config, BOUNDARY)
    k = load_cached(
        inputs.k, inputs.k_coding, config.k_format, place, config, config.dim, config.padded_dim, BOUNDARY
    )
    if config.values_are_keys:
        v = k
    else:
        v = load_cached(
            inputs.v,
            inputs.v_coding,
            config.v_format,
            place,
            config,
            config.value_dim,
            config.padded_value_dim,
            BOUNDARY,
        )
    return k.to(inputs.q.ptr.dtype.element_ty), v.to(inputs.q.ptr.dtype.element_ty)


@triton.jit
def load_cached(
    operand: Operand,
    coding: Coding,
    FORMAT: tl.constexpr,
    place: KeyRows,
    config: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    BOUNDARY: tl.constexpr,
) -> tl.tensor:
    pointers = row_pointers(operand, place.slot, place.head, place.rows, config)
    # Triton 3.6 cannot ask whether a tuple is None when a field of it is.
    if FORMAT.kind == "":
        tile = load_rows(pointers, place.present, DIM, PADDED, BOUNDARY)
    else:
        tile = load_dequantized(pointers, coding, FORMAT, place, DIM, PADDED, BOUNDARY)
    return tile
