"""The named tuples that launchers fill and device code reads."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

# A torch tensor or a Python number on the host; a pointer or a scalar on the device. None switches a
# feature off while compiling.
Value = Any
# `make(Operand, fields)` takes a third of the time that `Operand(*fields)` does, which counts in a warm call.
make = tuple.__new__


class Operand(NamedTuple):
    """A (slot, head, row, dim) tensor whose last stride is 1. A slot is where a run of rows starts: a batch,
    a page or, when sequences are packed, any token."""

    ptr: Value
    slot_stride: Value
    head_stride: Value
    row_stride: Value


class Mask(NamedTuple):
    """A (batch, head, row, key) tensor, with a stride of 0 wherever it broadcasts."""

    ptr: Value
    batch_stride: Value
    head_stride: Value
    row_stride: Value
    key_stride: Value


class Listing(NamedTuple):
    """`key_indices`: (batch, KV head, row, place in the row's list), with a stride of 0 wherever it broadcasts."""

    ptr: Value
    batch_stride: Value
    head_stride: Value
    row_stride: Value
    place_stride: Value
    places: Value


class Factors(NamedTuple):
    """Scales or zero points, (slot, head, row, group of channels)."""

    ptr: Value
    slot_stride: Value  # None where all slots share them
    head_stride: Value
    row_stride: Value  # None where all keys of a tile share them
    group_stride: Value


class Coding(NamedTuple):
    scales: Factors
    zero_points: Value


class Format(NamedTuple):
    """The part of a coding that is fixed when a kernel is compiled."""

    kind: str = ""  # empty for plain floats
    scale_group: int = 0  # how many channels share one
    zero_point_group: int = 0  # 0 where there are none


class Inputs(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    k_coding: Value
    v_coding: Value
    cu_seq_q: Value
    cu_seq_k: Value
    block_table: Value
    mask: Value
    key_indices: Value
    seqused_k: Value
    alibi_slopes: Value
    alibi_batch_stride: Value
    sinks: Value
    seed: Value
    keep_from: Value  # the least hash that dropout keeps, as a `disguised_word`
    keep_scale: Value
    scale: Value
    softcap: Value
    score_unit: Value  # a score times this is a logit: `scale` where the config defers it, otherwise 1


class Sizes(NamedTuple):
    batches: Value
    heads: Value
    group: Value  # query heads for each KV head
    queries: Value  # the most that a sequence has
    keys: Value
    stored_queries: Value  # for each head: `queries`, or all packed tokens
    key_slots: Value
    left: Value
    right: Value
    bottom_right: Value
    splits: Value


class Config(NamedTuple):
    """What is fixed when a kernel is compiled."""

    tile_rows: int
    tile_keys: int
    dim: int
    padded_dim: int
    value_dim: int
    padded_value_dim: int
    precision: str  # of float32 products
    stride_unit: int  # divides every operand stride
    wide: bool  # offsets within one head need 64 bits
    has_left: bool
    has_right: bool
    defers_scale: bool  # scores stay unscaled until the exponent, which saves a product for each
    offsets_heads: bool  # the seed has a third word
    mask_per_key: bool  # all rows of a tile have the same mask
    mask_unit: int  # divides the key count and the mask's outer strides
    page_size: int
    k_format: Format
    v_format: Format
    packs_heads: bool = False  # a tile's rows run over the query heads of one KV head
    splits_keys: bool = False
    lists_tiles: bool = False  # a block mask names the tiles to visit
    wants_key_grad: bool = True
    wants_value_grad: bool = True
    tail_dim: int = 0  # channels of the query and key beyond `dim`, which have a product of their own
    padded_tail_dim: int = 0
    values_are_keys: bool = False  # so a tile of keys serves as both
    stores_terms: bool = False  # of dK and dV, instead of adding them up with atomics


class Outputs(NamedTuple):
    out: Operand
    lse: Value
    stats: Value
    partial_out: Value  # (B, H, L, splits, Ev), not yet normalised
    partial_stats: Value  # (B, H, L, splits, 2): maximum and sum


class Upstream(NamedTuple):
    """What backward knows about each query row."""

    grad_out: Operand
    row_terms: Value  # (B, H, L, 4)


class Problem(NamedTuple):
    """A kernel's arguments, gathered on the device."""

    inputs: Inputs
    sizes: Sizes
    upstream: Value


def disguised(*sizes: int) -> list[int]:
    """Triton compiles again when an integer becomes 1 or a multiple of 16, and `do_not_specialize` does not
    reach inside a tuple. Sizes therefore travel as odd numbers above 1."""
    return [2 * size + 3 for size in sizes]


@triton.jit
def revealed(size: tl.tensor) -> tl.tensor:
    return (size - 3) >> 1


def disguised_word(word: int) -> int:
    """Likewise for any int32. It travels as an odd number that always needs 64 bits."""
    return 2 * (word + 2**32) + 1


@triton.jit
def revealed_word(word: tl.tensor) -> tl.tensor:
    return (word >> 1).to(tl.int32)


@triton.jit
def reveal_sizes(sizes: Sizes) -> Sizes:
    return Sizes(
        revealed(sizes.batches),
        revealed(sizes.heads),
        revealed(sizes.group),
        revealed(sizes.queries),
        revealed(sizes.keys),
        revealed(sizes.stored_queries),
        revealed(sizes.key_slots),
        revealed(sizes.left),
        revealed(sizes.right),
        revealed(sizes.bottom_right),
        revealed(sizes.splits),
    )
