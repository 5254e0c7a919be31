"""What a launcher is given and what it returns."""

from typing import NamedTuple

from torch import Tensor


class Packing(NamedTuple):
    """Sequences laid end to end. Query is then (1, H, Tq, E), and key and value (1, Hkv, Tk, E) unless paged.

    There is no mask and no dropout. A token of no sequence gets zeros, and an lse of -inf.
    """

    cu_seq_q: Tensor  # (B + 1,) integers: where each sequence starts, then where the last one ends
    cu_seq_k: Tensor | None  # None with a block table
    max_q: int  # no sequence has more query rows
    max_k: int


class Quantization(NamedTuple):
    """How to read codes: `(code - zero_point) * scale` in float32, rounded to the query's dtype.

    The 4-bit kinds hold two codes in a uint8, the even channel in its low half, int4 in two's complement.
    """

    kind: str  # "int8", "uint8", "int4", "uint4" or "fp8_e4m3"
    # 4-D. Each of the first three sizes is 1 or the codes'. The last divides `dim` into groups of channels.
    scales: Tensor
    zero_points: Tensor | None  # shaped by the same rule
    dim: int  # the head dim, once unpacked


class Request(NamedTuple):
    """One attention problem, already validated. No size is zero and every last stride is 1."""

    query: Tensor  # (B, H, L, E)
    key: Tensor  # (B, Hkv, S, E), where Hkv divides H
    value: Tensor  # (B, Hkv, S, Ev)
    scale: float
    mask: Tensor | None = None  # 4-D, bool or float, any strides; broadcasts to (B, H, L, S)
    left: int | None = None  # keys that a row sees before its position; None is all of them
    right: int | None = None  # and after it: 0 is causal
    bottom_right: bool = False
    seqused_k: Tensor | None = None  # (B,) integers
    softcap: float | None = None
    alibi_slopes: Tensor | None = None  # (H,) or (B, H)
    sinks: Tensor | None = None  # (H,)
    dropout_p: float = 0.0
    seed: Tensor | None = None  # two int32 words on the device, given with dropout
    packing: Packing | None = None
    # (B, pages for each sequence) integers. Key and value are then pools, (pages, Hkv, page size, E), and
    # `seqused_k` is given. Forward only.
    block_table: Tensor | None = None
    key_quantization: Quantization | None = None  # key holds codes. Forward only.
    value_quantization: Quantization | None = None
    num_splits: int | None = None  # the most shares to cut keys into; with 1, no result depends on the batch

    @property
    def value_dim(self) -> int:
        return self.value.shape[3] if self.value_quantization is None else self.value_quantization.dim


class Result(NamedTuple):
    out: Tensor
    lse: Tensor | None  # (B, H, L), natural log
    # (B, H, L, 2): each row's largest score and log2 of its sum. Added together they would lose the sum
    # beside a huge maximum such as finfo.min, and backward's weights would no longer add up to 1.
    stats: Tensor | None


class Wanted(NamedTuple):
    """The gradients that a backward pass has to compute."""

    query: bool
    key: bool
    value: bool
    mask: bool


class Gradients(NamedTuple):
    query: Tensor | None
    key: Tensor | None
    value: Tensor | None
    mask: Tensor | None


def dropout_terms(dropout_p: float) -> tuple[int, float]:
    """The least int32 hash that dropout keeps, and the factor on what is kept."""
    keep_from = min(round(dropout_p * 2**32) - 2**31, 2**31 - 1)
    return keep_from, 0.0 if dropout_p == 1 else 1 / (1 - dropout_p)


def empty_output(query: Tensor, value_dim: int) -> Tensor:
    """An output laid out as a 4-D query is: heads outside rows, or inside them."""
    batches, heads, rows, _ = query.shape
    if 0 < query.stride(1) < query.stride(2):
        return query.new_empty((batches, rows, heads, value_dim)).transpose(1, 2)
    return query.new_empty((batches, heads, rows, value_dim))
