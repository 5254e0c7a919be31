"""A call, as it travels from the entry to a kernel, and what the kernels return."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

HIDDEN, PARTIAL, FULL = range(3)  # the states of a `BlockMask`'s blocks


class Options(NamedTuple):
    """Everything about a call that is neither a tensor nor a length."""

    dropout_p: float = 0.0
    scale: float | None = None  # None is `head dim ** -0.5`
    enable_gqa: bool = False
    return_lse: bool = False
    right: int | None = None  # keys visible after a row's position: 0 is causal, None is unlimited
    left: int | None = None  # keys visible before it
    bottom_right: bool = False
    softcap: float | None = None
    num_splits: int | None = None  # an upper limit on split-KV; with 1, no result depends on the batch

    @property
    def is_causal(self) -> bool:
        return self.right == 0


class Packing(NamedTuple):
    """Variable-length sequences, concatenated. Query is (1, H, Tq, E), and key and value (1, Hkv, Tk, E) unless
    paged.

    There is no mask. A token outside every sequence gets zeros, and an lse of -inf.
    """

    cu_seq_q: Tensor  # (B + 1,) integers: where each sequence starts, then where the last one ends
    cu_seq_k: Tensor | None  # None with a block table
    max_q: int  # no sequence has more query rows
    max_k: int


class Quantized(Protocol):
    """Keys or values as codes: `(code - zero_point) * scale` in float32, rounded to the query's dtype.

    The 4-bit kinds hold two codes in a uint8, the even channel in its low half, int4 in two's complement.
    """

    kind: str  # "int8", "uint8", "int4", "uint4" or "fp8_e4m3"
    shape: torch.Size  # once unpacked
    data: Tensor
    # Each size but the last is 1 or the codes'. The last divides the head dim into groups of channels.
    scales: Tensor
    zero_points: Tensor | None


class Call(NamedTuple):
    """It starts as what the user passed. The shapes below hold by the time a kernel gets it: validated and
    repaired, with no size of 0 and last strides of 1."""

    query: Tensor  # (B, H, L, E)
    key: Any  # (B, Hkv, S, E), where Hkv divides H. A Tensor or, in forward only, `Quantized`
    value: Any  # (B, Hkv, S, Ev), likewise
    attn_mask: Tensor | None = None  # 4-D, bool or float, any strides; broadcasts to (B, H, L, S)
    options: Options = Options()
    seqused_k: Tensor | None = None  # (B,) integers
    alibi_slopes: Tensor | None = None  # (H,) or (B, H)
    sinks: Tensor | None = None  # (H,)
    packing: Packing | None = None
    # (B, pages for each sequence) integers. Key and value are then pools, (pages, Hkv, page size, E), and
    # `seqused_k` is given. Forward only.
    block_table: Tensor | None = None
    # Dropout's two int32 words, on the device. A third, in a slice of a larger call, is added to `batch * H + head`.
    seed: Tensor | None = None
    # (B or 1, 1 or Hkv, L, K) integers, any strides: the keys that each row sees. -1 is padding.
    key_indices: Tensor | None = None
    # FlexAttention's, as `sdpa_dispatch.core.functions` holds them. No Triton kernel takes these.
    score_mod: Any = None
    mask_mod: Any = None
    block_mask: Any = None

    @property
    def qkv(self) -> tuple[Tensor, Any, Any]:
        return self.query, self.key, self.value

    @property
    def extras(self) -> list[str]:
        """The names of the fields in use that torch's own call does not have."""
        return [name for name in KEYWORD_FIELDS if getattr(self, name) is not None]

    @property
    def scale(self) -> float:
        scale = self.options.scale
        return max(self.query.shape[-1], 1) ** -0.5 if scale is None else scale


KEYWORD_FIELDS = Call._fields[Call._fields.index("options") + 1 :]


class Result(NamedTuple):
    """With `keep_stats`, both `lse` and `stats` are there, contiguous, in float32 or in float64 for float64."""

    out: Tensor
    lse: Tensor | None  # (B, H, L), natural log
    # (B, H, L, 2): each row's largest score, its sink included, and log2 of its sum of `exp(score - largest)`.
    # An empty row has two zeros. Added together they would lose the sum beside a huge maximum such as
    # finfo.min, and backward's P would no longer sum to 1. See also `stats_from_lse`.
    stats: Tensor | None


class Wanted(NamedTuple):
    """The gradients that a backward pass has to compute."""

    query: bool
    key: bool
    value: bool
    attn_mask: bool
    captured: tuple[bool, ...] = ()  # for each tensor that the `score_mod` holds


class Gradients(NamedTuple):
    query: Tensor | None
    key: Tensor | None
    value: Tensor | None
    attn_mask: Tensor | None
    captured: tuple[Tensor | None, ...] | None = None


class Passes(Protocol):
    """A kernel, loaded for one device. It takes any call that its backend accepts, whatever its options."""

    def forward(self, call: Call, keep_stats: bool) -> Result:
        """The output, laid out as `empty_output` does. With `keep_stats`, also what backward needs."""

    def backward(
        self, call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None, wanted: Wanted
    ) -> Gradients:
        """Each wanted gradient, in the shape and dtype of its input."""


def dropout_terms(dropout_p: float) -> tuple[int, float]:
    """The threshold that an int32 hash must reach to be kept, and the scale of the kept elements."""
    threshold = min(round(dropout_p * 2**32) - 2**31, 2**31 - 1)
    return threshold, 0.0 if dropout_p == 1 else 1 / (1 - dropout_p)


def stats_from_lse(lse: Tensor) -> Tensor:
    """`Result.stats` for a kernel that saves no row maximum: the lse serves as one, which makes the sum 1."""
    stats = lse.new_zeros((*lse.shape, 2))
    torch.nan_to_num(lse.detach(), nan=torch.nan, posinf=torch.inf, neginf=0.0, out=stats[..., 0])
    return stats


def is_prefix_of(value: Any, key: Any) -> bool:
    """Whether the values are the first channels of the keys, as in latent attention."""
    return (
        type(value) is type(key) is Tensor
        and value.shape[3] <= key.shape[3]
        and value.stride() == key.stride()
        and value.data_ptr() == key.data_ptr()
    )


def with_unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def outer_axes(query: Tensor) -> tuple[int, int, int]:
    """The batch, head and row axes of a 4-D tensor in the order of its memory, outermost first."""
    batch_stride, head_stride, row_stride, _ = query.stride()
    if 0 < head_stride < row_stride:
        if not _has_batches_inside(query, batch_stride, row_stride):
            return 0, 2, 1
        return (2, 1, 0) if batch_stride < head_stride else (2, 0, 1)
    if not _has_batches_inside(query, batch_stride, head_stride):
        return 0, 1, 2
    return (1, 2, 0) if batch_stride < row_stride else (1, 0, 2)


def _has_batches_inside(query: Tensor, batch_stride: int, stride: int) -> bool:
    """Whether the batch stride is below `stride`. False in decode, and for a symbolic size that cannot be decided."""
    is_inside = (batch_stride > 0) & (batch_stride < stride)
    if is_inside is False:
        return False
    if isinstance(is_inside, torch.SymBool):
        from torch.fx.experimental.symbolic_shapes import guard_or_false

        is_inside = guard_or_false(is_inside)
    return is_inside and query.shape[0] != 1 and query.shape[2] != 1


def empty_output(query: Tensor, value_dim: int) -> Tensor:
    """An output laid out as a 4-D query is."""
    batches, heads, rows, _ = sizes = query.shape
    axes = outer_axes(query)
    if axes == (0, 1, 2):
        return query.new_empty(batches, heads, rows, value_dim)
    if axes == (0, 2, 1):
        return query.new_empty(batches, rows, heads, value_dim).transpose(1, 2)
    return query.new_empty(*(sizes[axis] for axis in axes), value_dim).movedim((0, 1, 2), axes)
