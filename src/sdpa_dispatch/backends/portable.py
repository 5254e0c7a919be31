"""Attention in torch's own operators, for files that must run without this library.

`attention` and what it calls keep to what TorchScript can compile.
"""

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Options

from .._compat import torch_attention
from ..core.backend import Output
from ..core.band import is_visible
from ..core.shapes import heads_of
from . import math

# What `attention` computes. A call with anything else runs as the definition.
_OPTIONS_AS_MASK = ("dropout_p", "scale", "enable_gqa", "left", "right", "bottom_right", "num_splits")
_FIELDS_AS_MASK = ("seqused_k", "alibi_slopes")


def keywords_as_mask(
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    left: int | None,
    right: int | None,
    bottom_right: bool,
    seqused_k: Tensor | None,
    alibi_slopes: Tensor | None,
) -> Tensor:
    """The one mask that stands for all of them."""
    rows, keys = query.size(-2), torch.arange(key.size(-2), device=query.device)
    positions = torch.arange(rows, device=query.device)[:, None]
    used: Tensor | None = None
    if seqused_k is not None:
        used = _by_batch(seqused_k.clamp(0, key.size(-2)))
        positions = positions + used - rows if bottom_right else positions
    elif bottom_right:
        positions = positions + key.size(-2) - rows
    visible = is_visible(positions, keys[None], used, left, right)
    if mask is not None and not mask.is_floating_point():
        visible, mask = visible & mask, None
    if alibi_slopes is not None:
        slopes = alibi_slopes.to(torch.float64 if query.dtype == torch.float64 else torch.float32)
        slopes = slopes[..., None, None] if max(query.dim(), key.dim()) > 2 else slopes
        bias = -slopes * (positions - keys).abs()
        mask = bias if mask is None else bias + mask
    return visible if mask is None else torch.where(visible, mask, float("-inf"))


def zero_unused_keys(operand: Tensor, seqused_k: Tensor | None) -> Tensor:
    """A weight of 0 would not hide the NaN of an unwritten cache."""
    if seqused_k is None:
        return operand
    keys = torch.arange(operand.size(-2), device=operand.device)
    return torch.where(keys[:, None] < _by_batch(seqused_k), operand, 0.0)


def bias_in_query_dtype(bias: Tensor, query: Tensor) -> Tensor:
    """Off the CPU a bias has the query's dtype. Each row's best entry becomes 0, so that it rounds least."""
    if query.dtype == torch.float64 and bias.is_floating_point():
        return bias.to(query.dtype)
    if query.is_cpu or bias.dtype == query.dtype or not bias.is_floating_point():
        return bias
    return (bias - bias.detach().amax(-1, keepdim=True).clamp_min(-1e9)).to(query.dtype)


def rows_seeing(mask: Tensor, flags: Tensor) -> Tensor:
    """Whether each row of a mask, (..., L, S), shows any of the flagged keys, (..., S)."""
    shown = mask != float("-inf") if mask.is_floating_point() else mask
    for _ in range(flags.dim() + 1 - shown.dim()):
        shown = shown[None]
    for _ in range(shown.dim() - 1 - flags.dim()):
        flags = flags[None]
    # A product, so that a mask which heads share is not expanded. Sums of ones cannot round to 0.
    dtype = torch.float32 if flags.is_cpu else torch.float16
    return torch.einsum("...ls,...s->...l", shown.to(dtype), flags.to(dtype)) > 0


def _by_batch(lengths: Tensor) -> Tensor:
    return lengths[..., None, None, None] if lengths.dim() > 0 else lengths


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    align: str = "top_left",
    window_size: tuple[int, int] | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
) -> Tensor:
    if align not in ["top_left", "bottom_right"]:
        raise ValueError(f"unknown align {align}; the valid ones are top_left, bottom_right")
    left: int | None = None
    right: int | None = None
    if window_size is not None and window_size[0] >= 0:
        left = window_size[0]
    if is_causal:
        right = 0
    elif window_size is not None and window_size[1] >= 0:
        right = window_size[1]
    has_flag = is_causal and attn_mask is None and align == "top_left" and (scale is None or scale > 0)
    if left is None and (right is None or has_flag) and seqused_k is None and alibi_slopes is None:
        mask = attn_mask
    else:
        has_flag = False
        mask = keywords_as_mask(
            query, key, attn_mask, left, right, align != "top_left", seqused_k, alibi_slopes
        )
    if mask is not None:
        mask = bias_in_query_dtype(mask, query)
    key, value = zero_unused_keys(key, seqused_k), zero_unused_keys(value, seqused_k)
    if mask is not None and not has_flag and (left is not None or right is not None):
        # As `hidden_keys.py` does in a graph.
        is_finite = torch.isfinite(key).all(-1)
        key = torch.where(is_finite[..., None], key, 0.0)
        out = torch_attention(query, key, value, mask, dropout_p, False, scale=scale, enable_gqa=enable_gqa)
        if enable_gqa and key.dim() > 2:
            is_finite = is_finite.repeat_interleave(query.size(-3) // key.size(-3), -2)
        return out * torch.where(rows_seeing(mask, ~is_finite), float("nan"), 1.0).to(out.dtype)[..., None]
    return torch_attention(query, key, value, mask, dropout_p, has_flag, scale=scale, enable_gqa=enable_gqa)


def attend(call: Call) -> Output:
    """torch's attention if the keywords can be written as a mask, and otherwise the definition."""
    (query, key, value), mask, options = call.qkv, call.attn_mask, call.options
    plain = Options(**{name: getattr(options, name) for name in _OPTIONS_AS_MASK})
    fits_a_mask = options == plain and all(name in _FIELDS_AS_MASK for name in call.extras)
    if not (fits_a_mask and isinstance(key, Tensor) and isinstance(value, Tensor)):
        return math.attend(call)
    if options.enable_gqa:  # which not every exporter knows
        heads = int(heads_of(query.shape))
        key, value = (
            x if x.dim() < 3 else x.repeat_interleave(heads // int(x.shape[-3]), -3) for x in (key, value)
        )
    left, right = (-1 if side is None else side for side in (options.left, options.right))
    out = attention(
        query,
        key,
        value,
        mask,
        options.dropout_p,
        options.is_causal,
        options.scale,
        False,
        "bottom_right" if options.bottom_right else "top_left",
        (left, right),
        call.seqused_k,
        call.alibi_slopes,
    )
    return out, None
