"""Detects lengths, offsets, pages and key indices that are out of range.

The host cannot read them without synchronising. So the kernels clamp them, which keeps every access in bounds,
and write NaN to the affected rows, so that the error cannot go unnoticed.
"""

import triton
import triton.language as tl

from .arguments import Problem, decode_unspecialized
from .coordinates import QueryTile, Sequence
from .memory import offset
from .operands import row_key_indices

CHECK_BLOCK = tl.constexpr(512)


@triton.jit
def nan_unless(is_valid: tl.tensor) -> tl.tensor:
    return tl.where(is_valid, 0.0, float("nan"))


@triton.jit
def is_valid_span(offsets: tl.tensor, batch: tl.tensor, batches: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Decreasing offsets make the neighbouring sequences overlap too, so their offsets are checked as well."""
    start, end = tl.load(offsets + batch), tl.load(offsets + batch + 1)
    before = tl.load(offsets + tl.maximum(batch - 1, 0))
    after = tl.load(offsets + tl.minimum(batch + 2, batches))
    return (start >= 0) & (before <= start) & (start <= end) & (end <= after) & (end <= tokens)


@triton.jit
def span_length(offsets: tl.tensor, batch: tl.tensor) -> tl.tensor:
    return tl.load(offsets + batch + 1) - tl.load(offsets + batch)


@triton.jit
def has_valid_lengths(problem: Problem, sequence: Sequence) -> tl.tensor:
    """Whether clamping to the tensors, `max_q` and `max_k` left this sequence's lengths unchanged."""
    inputs, sizes, batch = problem.inputs, problem.sizes, sequence.batch
    is_valid = batch >= 0
    if inputs.cu_seq_q is not None:
        is_valid &= is_valid_span(inputs.cu_seq_q, batch, sizes.batches, sizes.stored_q_len)
        is_valid &= span_length(inputs.cu_seq_q, batch) == sequence.q_len
    if inputs.cu_seq_k is not None:
        is_valid &= is_valid_span(inputs.cu_seq_k, batch, sizes.batches, sizes.key_slots)
    if inputs.seqused_k is not None:
        is_valid &= tl.load(inputs.seqused_k + batch) == sequence.kv_len
    elif inputs.cu_seq_k is not None:
        is_valid &= span_length(inputs.cu_seq_k, batch) == sequence.kv_len
    return is_valid


@triton.jit
def all_in_range(
    entries: tl.tensor, stride: tl.tensor, first: tl.tensor, end: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tl.tensor:
    """Whether entries `first` to `end` lie in [`low`, `high`]. Each KV split checks its own part of them."""
    invalid = tl.zeros((CHECK_BLOCK,), tl.int32)
    for start in range(first + tl.program_id(1) * CHECK_BLOCK, end, tl.num_programs(1) * CHECK_BLOCK):
        positions = start + tl.arange(0, CHECK_BLOCK)
        found = tl.load(entries + offset(positions, stride, 1, True), mask=positions < end, other=low)
        invalid |= ((found < low) | (found > high)).to(tl.int32)
    return tl.max(invalid, 0) == 0


@triton.jit
def has_valid_metadata(problem: Problem, tile: QueryTile, config: tl.constexpr) -> tl.tensor:
    inputs, sizes, sequence = problem.inputs, problem.sizes, tile.sequence
    is_valid = has_valid_lengths(problem, sequence)
    if inputs.block_table is not None:
        # An entry that no row reaches may hold anything.
        first_key = 0
        end_key = sequence.kv_len
        if config.has_left:
            first_key = tl.maximum(tile.first_row + sequence.q_offset - sizes.left, 0)
        if config.has_right:
            end_key = tl.minimum(tile.last_row + sequence.q_offset + sizes.right + 1, end_key)
        end = tl.where(first_key < end_key, tl.cdiv(end_key, config.page_size), 0)
        pages = inputs.block_table + offset(sequence.batch, sizes.kv_len // config.page_size, 1, True)
        is_valid &= all_in_range(pages, 1, first_key // config.page_size, end, 0, sizes.key_slots - 1)
    if inputs.key_indices is not None:
        key_indices = inputs.key_indices
        indices = row_key_indices(problem, tile)
        is_valid &= all_in_range(
            indices, key_indices.topk_stride, 0, decode_unspecialized(key_indices.topk), -1, sizes.kv_len - 1
        )
    return is_valid
