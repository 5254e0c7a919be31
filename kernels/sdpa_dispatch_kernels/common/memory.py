"""Addresses, loads and stores of tiles."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Operand, Problem, Value


class RowPointers(NamedTuple):
    """The start of each row. Adding channels to `offsets`, not to pointers, uses fewer registers."""

    first: Value  # points at row 0
    offsets: Value


@triton.jit
def offset(index: tl.tensor, stride: tl.tensor, ALIGN: tl.constexpr, INT64: tl.constexpr) -> tl.tensor:
    if INT64:
        index = tl.cast(index, tl.int64)
    # Rounding to ALIGN changes nothing, but shows the compiler an alignment that allows vector loads.
    return index * (stride // ALIGN * ALIGN)


@triton.jit
def row_pointers(
    operand: Operand, slot: tl.tensor, head: tl.tensor, rows: tl.tensor, config: tl.constexpr
) -> RowPointers:
    """`rows` is a column; `slot` and `head` are scalars or columns."""
    return RowPointers(
        operand.ptr
        + offset(slot, operand.slot_stride, config.stride_align, True)
        + offset(head, operand.head_stride, config.stride_align, True),
        offset(rows, operand.row_stride, config.stride_align, config.needs_int64),
    )


@triton.jit
def load_rows(
    starts: RowPointers, in_bounds: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr, MASKED: tl.constexpr
) -> tl.tensor:
    """A tile padded with zeros. Only a masked tile checks `in_bounds`."""
    dims = tl.arange(0, PADDED)[None, :]
    pointers = starts.first + (starts.offsets + dims)
    if MASKED and DIM < PADDED:
        tile = tl.load(pointers, mask=in_bounds & (dims < DIM), other=0.0)
    elif MASKED:
        tile = tl.load(pointers, mask=in_bounds, other=0.0)
    elif DIM < PADDED:
        tile = tl.load(pointers, mask=dims < DIM, other=0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def store_rows(starts: RowPointers, tile: tl.tensor, in_bounds: tl.tensor, DIM: tl.constexpr) -> None:
    dims = tl.arange(0, tile.shape[1])[None, :]
    pointers = starts.first + (starts.offsets + dims)
    tl.store(pointers, tile.to(pointers.dtype.element_ty), mask=in_bounds & (dims < DIM))


@triton.jit
def flat_row(problem: Problem, slot: tl.tensor, head: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The flat index of rows in a contiguous (B, H, L) or, when packed, (1, H, tokens) tensor."""
    if problem.inputs.cu_seq_q is None:
        first = (tl.cast(slot, tl.int64) * problem.sizes.heads + head) * problem.sizes.stored_q_len
    else:
        first = tl.cast(head, tl.int64) * problem.sizes.stored_q_len + slot
    return first + rows


@triton.jit
def load_mask(
    problem: Problem,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """The mask tile at `rows` and `keys`, in either orientation, and 0 out of bounds."""
    mask = problem.inputs.mask
    pointers = (
        mask.ptr
        + offset(batch, mask.batch_stride, config.mask_align, True)
        + offset(keys, mask.key_stride, 1, config.needs_int64)
    )
    # A vector load also needs its predicate to be constant over the vector.
    in_bounds = keys < offset(1, problem.sizes.kv_len, config.mask_align, False)
    if not (config.mask_per_key and config.pack_gqa):
        pointers = pointers + offset(head, mask.head_stride, config.mask_align, True)
    if not config.mask_per_key:
        pointers = pointers + offset(rows, mask.row_stride, config.mask_align, config.needs_int64)
        in_bounds = in_bounds & (rows < problem.sizes.q_len)
    return tl.load(pointers, mask=in_bounds, other=0)
