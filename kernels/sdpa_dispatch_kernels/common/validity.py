"""Finds lengths, offsets, pages and key indices that are out of range.

The host cannot read them without waiting for the device. Kernels clamp them, so that no access strays, and
give the rows concerned NaN, so that nobody takes the result for a right one.
"""

import triton
import triton.language as tl

from .arguments import Problem, revealed
from .coordinates import QueryTile, Sequence
from .memory import offset
from .operands import listed_keys_of

CHECKED_AT_ONCE = tl.constexpr(512)


@triton.jit
def nan_unless(is_valid: tl.tensor) -> tl.tensor:
    return tl.where(is_valid, 0.0, float("nan"))


@triton.jit
def is_valid_span(offsets: tl.tensor, batch: tl.tensor, batches: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Where offsets decrease, the sequences on both sides overlap, so a span is judged with its neighbours."""
    start, end = tl.load(offsets + batch), tl.load(offsets + batch + 1)
    before = tl.load(offsets + tl.maximum(batch - 1, 0))
    after = tl.load(offsets + tl.minimum(batch + 2, batches))
    return (start >= 0) & (before <= start) & (start <= end) & (end <= after) & (end <= tokens)


@triton.jit
def span_length(offsets: tl.tensor, batch: tl.tensor) -> tl.tensor:
    return tl.load(offsets + batch + 1) - tl.load(offsets + batch)


@triton.jit
def has_valid_lengths(problem: Problem, sequence: Sequence) -> tl.tensor:
    """Whether clamping, to the tensors and to `max_q` and `max_k`, has changed nothing."""
    inputs, sizes, batch = problem.inputs, problem.sizes, sequence.batch
    is_valid = batch >= 0
    if inputs.cu_seq_q is not None:
        is_valid &= is_valid_span(inputs.cu_seq_q, batch, sizes.batches, sizes.stored_queries)
        is_valid &= span_length(inputs.cu_seq_q, batch) == sequence.queries
    if inputs.cu_seq_k is not None:
        is_valid &= is_valid_span(inputs.cu_seq_k, batch, sizes.batches, sizes.key_slots)
    if inputs.seqused_k is not None:
        is_valid &= tl.load(inputs.seqused_k + batch) == sequence.keys
    elif inputs.cu_seq_k is not None:
        is_valid &= span_length(inputs.cu_seq_k, batch) == sequence.keys
    return is_valid


@triton.jit
def lie_within(
    entries: tl.tensor, stride: tl.tensor, first: tl.tensor, end: tl.tensor, least: tl.tensor, most: tl.tensor
) -> tl.tensor:
    """Of entries `first` to `end`, those that fall to this split of the keys."""
    strays = tl.zeros((CHECKED_AT_ONCE,), tl.int32)
    for start in range(first + tl.program_id(1) * CHECKED_AT_ONCE, end, tl.num_programs(1) * CHECKED_AT_ONCE):
        places = start + tl.arange(0, CHECKED_AT_ONCE)
        found = tl.load(entries + offset(places, stride, 1, True), mask=places < end, other=least)
        strays |= ((found < least) | (found > most)).to(tl.int32)
    return tl.max(strays, 0) == 0


@triton.jit
def has_valid_metadata(problem: Problem, tile: QueryTile, config: tl.constexpr) -> tl.tensor:
    inputs, sizes, sequence = problem.inputs, problem.sizes, tile.sequence
    is_valid = has_valid_lengths(problem, sequence)
    if inputs.block_table is not None:
        # An entry that no row reaches may hold anything.
        first_key = 0
        end_key = sequence.keys
        if config.has_left:
            first_key = tl.maximum(tile.first_row + sequence.shift - sizes.left, 0)
        if config.has_right:
            end_key = tl.minimum(tile.last_row + sequence.shift + sizes.right + 1, end_key)
        end = tl.where(first_key < end_key, tl.cdiv(end_key, config.page_size), 0)
        pages = inputs.block_table + offset(sequence.batch, sizes.keys // config.page_size, 1, True)
        is_valid &= lie_within(pages, 1, first_key // config.page_size, end, 0, sizes.key_slots - 1)
    if inputs.key_indices is not None:
        listing = inputs.key_indices
        indices = listed_keys_of(problem, tile)
        is_valid &= lie_within(indices, listing.place_stride, 0, revealed(listing.places), -1, sizes.keys - 1)
    return is_valid
