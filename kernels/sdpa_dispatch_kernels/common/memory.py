"""Addresses, loads and stores of tiles."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Operand, Problem, Value


class RowPointers(NamedTuple):
    """Where rows start. Adding the channels to `offsets`, not to pointers, holds fewer registers."""

    first: Value  # points at row 0
    offsets: Value


@triton.jit
def offset(index: tl.tensor, stride: tl.tensor, UNIT: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    if WIDE:
        index = tl.cast(index, tl.int64)
    # Rounding to UNIT changes nothing, but shows the compiler an alignment that allows vector loads.
    return index * (stride // UNIT * UNIT)


@triton.jit
def row_pointers(
    operand: Operand, slot: tl.tensor, head: tl.tensor, rows: tl.tensor, config: tl.constexpr
) -> RowPointers:
    """`rows` is a column; `slot` and `head` are scalars or columns."""
    return RowPointers(
        operand.ptr
        + offset(slot, operand.slot_stride, config.stride_unit, True)
        + offset(head, operand.head_stride, config.stride_unit, True),
        offset(rows, operand.row_stride, config.stride_unit, config.wide),
    )


@triton.jit
def load_rows(
    starts: RowPointers, present: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr, BOUNDARY: tl.constexpr
) -> tl.tensor:
    """A tile padded with zeros. Away from a boundary every row is present."""
    dims = tl.arange(0, PADDED)[None, :]
    pointers = starts.first + (starts.offsets + dims)
    if BOUNDARY and DIM < PADDED:
        tile = tl.load(pointers, mask=present & (dims < DIM), other=0.0)
    elif BOUNDARY:
        tile = tl.load(pointers, mask=present, other=0.0)
    elif DIM < PADDED:
        tile = tl.load(pointers, mask=dims < DIM, other=0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def store_rows(starts: RowPointers, tile: tl.tensor, present: tl.tensor, DIM: tl.constexpr) -> None:
    dims = tl.arange(0, tile.shape[1])[None, :]
    pointers = starts.first + (starts.offsets + dims)
    tl.store(pointers, tile.to(pointers.dtype.element_ty), mask=present & (dims < DIM))


@triton.jit
def row_number(problem: Problem, slot: tl.tensor, head: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Where rows lie in a contiguous (B, H, L) or, when packed, (1, H, tokens) tensor."""
    if problem.inputs.cu_seq_q is None:
        first = (tl.cast(slot, tl.int64) * problem.sizes.heads + head) * problem.sizes.stored_queries
    else:
        first = tl.cast(head, tl.int64) * problem.sizes.stored_queries + slot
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
    """The mask where `rows` and `keys` cross, in either orientation; 0 beyond its edges."""
    mask = problem.inputs.mask
    pointers = (
        mask.ptr
        + offset(batch, mask.batch_stride, config.mask_unit, True)
        + offset(keys, mask.key_stride, 1, config.wide)
    )
    # A vector load also needs its predicate to be constant over the vector.
    present = keys < offset(1, problem.sizes.keys, config.mask_unit, False)
    if not (config.mask_per_key and config.packs_heads):
        pointers = pointers + offset(head, mask.head_stride, config.mask_unit, True)
    if not config.mask_per_key:
        pointers = pointers + offset(rows, mask.row_stride, config.mask_unit, config.wide)
        present = present & (rows < problem.sizes.queries)
    return tl.load(pointers, mask=present, other=0)
