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
    """A (slot, head, row, dim) tensor whose last stride is 1.

    A slot is a batch index, a page number or, for packed sequences, the first token of a sequence.
    """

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


class KeyIndices(NamedTuple):
    """`key_indices`: (batch, KV head, row, top-k), with a stride of 0 wherever it broadcasts."""

    ptr: Value
    batch_stride: Value
    head_stride: Value
    row_stride: Value
    topk_stride: Value
    topk: Value


class Factors(NamedTuple):
    """Scales or zero points, (slot, head, row, group of channels)."""

    ptr: Value
    slot_stride: Value  # None where all slots share them
    head_stride: Value
    row_stride: Value  # None where all keys of a tile share them
    group_stride: Value


class QuantParams(NamedTuple):
    scales: Factors
    zero_points: Value


class QuantFormat(NamedTuple):
    """The part of a quantisation scheme that is fixed at compile time."""

    kind: str = ""  # empty for plain floats
    scale_group: int = 0  # channels per scale
    zero_point_group: int = 0  # channels per zero point, or 0 without zero points


class Inputs(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    k_quant: Value
    v_quant: Value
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
    dropout_threshold: Value  # dropout keeps a hash of at least this; see `encode_unspecialized_int32`
    dropout_scale: Value
    scale: Value
    softcap: Value
    logit_scale: Value  # converts a score to a logit: `scale` where the config defers it, otherwise 1


class Sizes(NamedTuple):
    """Runtime sizes. The host encodes each with `encode_unspecialized`."""

    batches: Value
    heads: Value
    group_size: Value  # query heads for each KV head
    q_len: Value  # of the longest sequence
    kv_len: Value
    stored_q_len: Value  # the query tensor's rows: `q_len`, or all packed tokens
    key_slots: Value  # the key tensor's batches, pages or packed tokens
    left: Value
    right: Value
    bottom_right: Value
    splits: Value


class Config(NamedTuple):
    """Compile-time constants."""

    tile_rows: int
    tile_keys: int
    dim: int
    padded_dim: int
    value_dim: int
    padded_value_dim: int
    precision: str  # of float32 matmuls
    stride_align: int  # divides every operand stride
    needs_int64: bool  # offsets within one head need 64 bits
    has_left: bool
    has_right: bool
    defers_scale: bool  # the scale is folded into the exponent, which saves a multiply per score
    has_head_offset: bool  # the seed has a third word, which is added to the head index
    mask_per_key: bool  # all rows of a tile have the same mask
    mask_align: int  # divides the key count and the mask's outer strides
    page_size: int
    k_format: QuantFormat
    v_format: QuantFormat
    pack_gqa: bool = False  # a tile's rows run over the query heads of one KV head
    split_kv: bool = False
    has_tile_lists: bool = False  # a block mask names the tiles to visit
    needs_dk: bool = True
    needs_dv: bool = True
    tail_dim: int = 0  # channels of Q and K beyond `dim`, which take a second matmul
    padded_tail_dim: int = 0
    values_are_keys: bool = False  # V is a view of K, so one loaded tile serves as both
    stores_partials: bool = False  # store partial dK and dV for torch to sum, instead of atomic adds


class Outputs(NamedTuple):
    out: Operand
    lse: Value
    stats: Value
    partial_out: Value  # (B, H, L, splits, Ev), not yet normalised
    partial_stats: Value  # (B, H, L, splits, 2): row_max and row_sum


class BackwardInputs(NamedTuple):
    """The per-row inputs of the backward kernels."""

    grad_out: Operand
    row_stats: Value  # (B, H, L, 4): see `RowStats`


class Problem(NamedTuple):
    """A kernel's arguments, gathered on the device."""

    inputs: Inputs
    sizes: Sizes
    backward: Value


def encode_unspecialized(*sizes: int) -> list[int]:
    """Encodes sizes as odd numbers above 1, so that Triton does not specialise on them.

    Triton recompiles when an integer becomes 1 or a multiple of 16, and `do_not_specialize` does not reach
    inside a tuple.
    """
    return [2 * size + 3 for size in sizes]


@triton.jit
def decode_unspecialized(size: tl.tensor) -> tl.tensor:
    return (size - 3) >> 1


def encode_unspecialized_int32(word: int) -> int:
    """The same for any int32, negative ones too: an odd number that always needs 64 bits."""
    return 2 * (word + 2**32) + 1


@triton.jit
def decode_unspecialized_int32(word: tl.tensor) -> tl.tensor:
    return (word >> 1).to(tl.int32)


@triton.jit
def decode_sizes(sizes: Sizes) -> Sizes:
    return Sizes(
        decode_unspecialized(sizes.batches),
        decode_unspecialized(sizes.heads),
        decode_unspecialized(sizes.group_size),
        decode_unspecialized(sizes.q_len),
        decode_unspecialized(sizes.kv_len),
        decode_unspecialized(sizes.stored_q_len),
        decode_unspecialized(sizes.key_slots),
        decode_unspecialized(sizes.left),
        decode_unspecialized(sizes.right),
        decode_unspecialized(sizes.bottom_right),
        decode_unspecialized(sizes.splits),
    )
