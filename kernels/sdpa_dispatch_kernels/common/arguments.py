"""The named tuples that launchers fill and device code reads."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

# A torch tensor or a Python number on the host; a pointer or a scalar on the device. None switches a
# feature off while compiling.
Value = Any


class Operand(NamedTuple):
    """A (batch, head, row, dim) tensor whose last stride is 1."""

    ptr: Value
    batch_stride: Value
    head_stride: Value
    row_stride: Value


class Mask(NamedTuple):
    """A (batch, head, row, key) tensor, with a stride of 0 wherever it broadcasts."""

    ptr: Value
    batch_stride: Value
    head_stride: Value
    row_stride: Value
    key_stride: Value


class Inputs(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    mask: Value
    seqused_k: Value
    alibi_slopes: Value
    alibi_batch_stride: Value
    sinks: Value
    seed: Value
    keep_from: Value  # the least hash that dropout keeps
    keep_scale: Value
    scale: Value
    softcap: Value
    score_unit: Value  # a score times this is a logit: `scale` where the config defers it, otherwise 1


class Sizes(NamedTuple):
    batches: Value
    heads: Value
    group: Value  # query heads for each KV head
    queries: Value
    keys: Value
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
    mask_per_key: bool  # all rows of a tile have the same mask
    mask_unit: int  # divides the key count and the mask's outer strides
    packs_heads: bool = False  # a tile's rows run over the query heads of one KV head
    splits_keys: bool = False
    wants_key_grad: bool = True
    wants_value_grad: bool = True


class Outputs(NamedTuple):
    out: Operand
    lse: Value
    stats: Value
    partial_out: Value  # (B, H, L, splits, Ev), not yet normalised
    partial_stats: Value  # (B, H, L, splits, 2): maximum and sum


class Upstream(NamedTuple):
    """What backward knows about each query row."""

    grad_out: Operand
    stats: Value
    delta: Value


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


@triton.jit
def reveal_sizes(sizes: Sizes) -> Sizes:
    return Sizes(
        revealed(sizes.batches),
        revealed(sizes.heads),
        revealed(sizes.group),
        revealed(sizes.queries),
        revealed(sizes.keys),
        revealed(sizes.left),
        revealed(sizes.right),
        revealed(sizes.bottom_right),
        revealed(sizes.splits),
    )
