"""flash-attn 2's functions, with its layout (B, L, H, E), its defaults and its alignment to the bottom right."""

from typing import Any

from torch import Tensor

from ..varlen import varlen_attn
from .kvcache import flash_attn_with_kvcache
from .layout import Window, as_keywords, check_first_offset, dense, needs_lse, unpacked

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
    return_lse = needs_lse(dropout_p, deterministic, return_attn_probs)
    return _returned(dense(q, k, v, dropout_p=dropout_p, return_lse=return_lse, **keywords), return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:
    """`kv` is (B, S, 2, Hk, E)."""
    k, v = unpacked("kv", kv, 5)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:
    """`qkv` is (B, L, 3, H, E)."""
    q, k, v = unpacked("qkv", qkv, 5)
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
    check_first_offset(cu_seqlens_q)
    results = varlen_attn(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=dropout_p, block_table=block_table,
        seqused_k=None if block_table is None else cu_seqlens_k.diff(),
        return_lse=needs_lse(dropout_p, deterministic, return_attn_probs),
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
    k, v = unpacked("kv", kv, 4)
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
    q, k, v = unpacked("qkv", qkv, 4)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )


# fmt: on


def _returned(results: Any, return_attn_probs: bool) -> Any:
    if isinstance(results, Tensor):
        return results
    return (*results, results[0].new_empty(0)) if return_attn_probs else results[0]
