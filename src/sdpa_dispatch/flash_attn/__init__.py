"""flash-attn 2's functions, with its layout (B, L, H, E), its defaults and its alignment to the bottom right."""

from typing import Any

import torch
from torch import Tensor

from ..core.readable import is_readable
from ..errors import InvalidArgumentError
from ..varlen import varlen_attn
from .kvcache import flash_attn_with_kvcache
from .layout import Window, as_keywords, check_rank, dense

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


# fmt: off
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:
    """`q` is (B, L, H, E), and `k` and `v` are (B, S, Hk, E). `return_attn_probs` gives the log-sum-exp only."""
    keywords = as_keywords(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return_lse = _needs_lse(dropout_p, deterministic, return_attn_probs)
    return _returned(dense(q, k, v, dropout_p=dropout_p, return_lse=return_lse, **keywords), return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:
    """`kv` is (B, S, 2, Hk, E)."""
    k, v = _unpacked("kv", kv, 5)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:
    """`qkv` is (B, L, 3, H, E)."""
    q, k, v = _unpacked("qkv", qkv, 5)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False, block_table: Tensor | None = None,
) -> Any:
    """`q` is (total, H, E). `k` and `v` are (total, Hk, E), or with `block_table` (pages, page size, Hk, E)."""
    if is_readable(cu_seqlens_q) and cu_seqlens_q.flatten()[:1].any():
        raise InvalidArgumentError("cu_seqlens_q must start at 0: it is the sums of the lengths, with a 0 before them")
    results = varlen_attn(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=dropout_p, block_table=block_table,
        seqused_k=None if block_table is None else cu_seqlens_k.diff(),
        return_lse=_needs_lse(dropout_p, deterministic, return_attn_probs),
        **as_keywords(softmax_scale, causal, window_size, softcap, alibi_slopes),
    )
    return _returned(results, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is (total, 2, Hk, E)."""
    k, v = _unpacked("kv", kv, 4)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:
    """`qkv` is (total, 3, H, E)."""
    q, k, v = _unpacked("qkv", qkv, 4)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )


# fmt: on


def _needs_lse(dropout_p: float, deterministic: bool, return_attn_probs: bool) -> bool:
    if dropout_p == 1:  # as `causal=True` is, in the wrong place
        raise InvalidArgumentError(f"dropout_p must be below 1, got {dropout_p}")
    if return_attn_probs and dropout_p:
        raise InvalidArgumentError(
            "return_attn_probs with dropout asks for the weights, which no fused backend keeps"
        )
    # The backends that can return it are those whose backward pass repeats its bits.
    return bool(return_attn_probs or (deterministic and torch.is_grad_enabled()))


def _returned(results: Any, return_attn_probs: bool) -> Any:
    if isinstance(results, Tensor):
        return results
    return (*results, results[0].new_empty(0)) if return_attn_probs else results[0]


def _unpacked(name: str, packed: Tensor, rank: int) -> tuple[Tensor, ...]:
    layout = f"({'batch, length' if rank == 5 else 'tokens'}, {len(name)}, heads, head dim)"
    check_rank(name, packed, layout)
    if packed.shape[-3] != len(name):
        raise InvalidArgumentError(f"{name} must be a tensor {layout}, got {tuple(packed.shape)}")
    return packed.unbind(-3)
