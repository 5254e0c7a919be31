"""Attention from its definition. It shares no code with the backends, and calls none of torch's attention."""

from typing import Any

import torch
from torch import Tensor


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    sinks: Tensor | None = None,
    kept: Any = None,
    dtype: torch.dtype = torch.float64,
    **of_logits: Any,
) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp. `kept` is the dropout pattern.

    With a `dtype` below float64 this is the plain computation in that precision, whose error is the yardstick
    for a backend's.
    """
    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = (tensor.to(dtype)[(None,) * (3 - tensor.dim())] for tensor in (query, key, value))
    if enable_gqa and q.shape[-3]:
        k, v = (tensor.repeat_interleave(q.shape[-3] // tensor.shape[-3], -3) for tensor in (k, v))
    if seqused_k is not None:
        is_used = torch.arange(k.shape[-2], device=q.device)[:, None] < seqused_k[..., None, None, None]
        k, v = (torch.where(is_used, tensor, 0) for tensor in (k, v))
    scores = logits(q, k, attn_mask, is_causal, seqused_k=seqused_k, **of_logits)

    sink = torch.tensor(-torch.inf, device=q.device) if sinks is None else sinks[..., None]
    sink = sink[..., None] if sinks is not None and sinks.dim() == 1 else sink
    sink = sink.to(scores.dtype).expand(*scores.shape[:-1], 1)
    # +inf weighs as a huge sink does.
    scores = torch.cat([scores, sink.clamp_max(torch.finfo(scores.dtype).max)], -1)
    top = scores.detach().amax(-1, keepdim=True)
    empty = top == -torch.inf
    shifted = scores - torch.where(empty, 0, top)
    total = torch.where(empty, 1, shifted.exp().sum(-1, keepdim=True))
    weights = torch.where(empty, 0, torch.where(empty, 0, shifted).to(dtype).softmax(-1)[..., :-1])
    if dropout_p:
        weights = weights * kept * (0.0 if dropout_p == 1 else 1 / (1 - dropout_p))
    out = _product(weights, v)
    lse = torch.where(sink == torch.inf, sink, top + total.log()).squeeze(-1).expand(out.shape[:-1])
    return (out, lse) if rank > 2 else (out[0], lse[0])


def logits(
    query: Tensor,
    key: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    align: str = "top_left",
    positions: Tensor | None = None,
    window_size: Any = None,
    seqused_k: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    key_indices: Tensor | None = None,
    modify: Any = None,
) -> Tensor:
    """What softmax is taken of, in float32 or wider, with -inf for a hidden key.

    `positions`, a column, places the rows among the keys where `align` cannot. `modify` changes all scores.
    """
    wide = torch.promote_types(query.dtype, torch.float32)
    rows, keys = query.shape[-2], key.shape[-2]
    j = torch.arange(keys, device=query.device)
    used = keys if seqused_k is None else seqused_k.clamp(0, keys)[..., None, None, None]
    p = positions
    if p is None:
        p = torch.arange(rows, device=query.device)[:, None] + (used - rows if align == "bottom_right" else 0)

    if scale is None:
        scale = max(query.shape[-1], 1) ** -0.5
    scores = _product(query, key.mT).to(wide) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.to(wide)[..., None, None] * (p - j).abs()

    if modify is not None:
        scores = modify(scores)

    live = (j < used) & torch.ones_like(p, dtype=torch.bool)
    if key_indices is not None:
        columns = torch.where((key_indices >= 0) & (key_indices < keys), key_indices, keys).long()
        times = columns.new_zeros(*columns.shape[:-1], keys + 1).scatter_add(
            -1, columns, torch.ones_like(columns)
        )
        times = times[..., :keys].repeat_interleave(scores.shape[1] // key_indices.shape[1], 1)
        scores, live = scores + times.to(wide).log(), live & (times > 0)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        live = live & attn_mask
    elif attn_mask is not None:
        scores = scores + attn_mask.to(wide)
        live = live & (attn_mask != -torch.inf)
    left, right = window_size or (None, None)
    if is_causal:
        live = live & (j <= p)
    if left is not None and left >= 0:
        live = live & (j >= p - left)
    if right is not None and right >= 0:
        live = live & (j <= p + right)
    return torch.where(live, scores, -torch.inf)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Half precision sums in float32 and rounds once, as in torch's own product, which is slow on most CPUs."""
    wide = torch.promote_types(left.dtype, torch.float32)
    return (left.to(wide) @ right.to(wide)).to(left.dtype)
