"""FlashAttention-3's functions, whose arguments have another order than those of flash-attn 2.

`pack_gqa`, `sm_margin`, `scheduler_metadata` and, without a cache, `num_splits` only tune its own kernels.
"""

from typing import Any

import torch
from torch import Tensor

from ..api import Operand
from ..errors import InvalidArgumentError
from ..merge import merge_attention
from ..varlen import varlen_attn
from . import kvcache
from .layout import Window, as_keywords, check_first_offset, check_rank, dense, needs_lse, unpacked

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_ADVICE = {
    "qv": "join it to q, and v to k, along the head dim",
    "q_descale": "multiply q by it",
    "k_descale": "pass the keys as a QuantizedTensor with these scales",
    "v_descale": "pass the values as a QuantizedTensor with these scales",
    "attention_chunk": "pass each chunk as a sequence of flash_attn_varlen_func",
    "seqused_q": "pack only the rows in use",
    "cu_seqlens_k_new": "write the new tokens into the cache first",
    "rotary_seqlens": "rotate q and k first",
}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: None = None,
    q_descale: None = None,
    k_descale: None = None,
    v_descale: None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`return_attn_probs` adds the log-sum-exp."""
    _refuse(attention_chunk, qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    keywords = as_keywords(softmax_scale, causal, window_size, softcap, None)
    results = dense(q, k, v, return_lse=needs_lse(0.0, deterministic, return_attn_probs), **keywords)
    return _returned(results, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: None = None,
    k_descale: None = None,
    v_descale: None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is (B, L, 3, H, E), or with `num_heads_q` (B, L, H + 2 Hk, E)."""
    _refuse(attention_chunk, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    q, k, v = unpacked("qkv", qkv, 5) if num_heads_q is None or qkv.dim() == 5 else _split(qkv, num_heads_q)
    keywords = as_keywords(softmax_scale, causal, window_size, softcap, None)
    results = dense(q, k, v, return_lse=needs_lse(0.0, deterministic, return_attn_probs), **keywords)
    return _returned(results, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: None = None,
    q_descale: None = None,
    k_descale: None = None,
    v_descale: None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    _refuse(attention_chunk, seqused_q=seqused_q, qv=qv)
    _refuse(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    check_first_offset(cu_seqlens_q)
    keywords = as_keywords(softmax_scale, causal, window_size, softcap, None)
    keywords |= {"seqused_k": seqused_k, "return_lse": needs_lse(0.0, deterministic, return_attn_probs)}
    results = varlen_attn(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **keywords)
    return _returned(results, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Operand,
    v_cache: Operand,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: None = None,
    q_descale: None = None,
    k_descale: None = None,
    v_descale: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """With `cu_seqlens_q`, `q` is (total, H, E) and the cache is paged and already written."""
    _refuse(attention_chunk, qv=qv, cu_seqlens_k_new=cu_seqlens_k_new, rotary_seqlens=rotary_seqlens)
    _refuse(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    padded_only: dict[str, Any] = {
        "k": k,
        "v": v,
        "rotary_cos": rotary_cos,
        "rotary_sin": rotary_sin,
        "cache_batch_idx": cache_batch_idx,
        "cache_leftpad": cache_leftpad,
    }
    if cu_seqlens_q is None:
        return kvcache.flash_attn_with_kvcache(
            q,
            k_cache,
            v_cache,
            **padded_only,
            cache_seqlens=cache_seqlens,
            block_table=page_table,
            softmax_scale=softmax_scale,
            causal=causal,
            window_size=window_size,
            softcap=softcap,
            rotary_interleaved=rotary_interleaved,
            num_splits=num_splits,
            return_softmax_lse=return_softmax_lse,
        )
    if given := [name for name, argument in padded_only.items() if argument is not None]:
        raise InvalidArgumentError(f"cu_seqlens_q cannot be combined with {' or '.join(given)}")
    if page_table is None or max_seqlen_q is None or not isinstance(cache_seqlens, Tensor):
        raise InvalidArgumentError(
            "cu_seqlens_q needs page_table, max_seqlen_q and a tensor as cache_seqlens"
        )
    check_first_offset(cu_seqlens_q)
    check_rank("page_table", page_table, "(batch, pages)")
    keywords = as_keywords(softmax_scale, causal, window_size, softcap, None)
    keywords |= {"seqused_k": cache_seqlens, "block_table": page_table, "num_splits": num_splits}
    room = page_table.shape[1] * k_cache.shape[1]
    with torch.no_grad():
        return varlen_attn(
            q,
            k_cache,
            v_cache,
            cu_seqlens_q,
            None,
            max_seqlen_q,
            room,
            return_lse=return_softmax_lse,
            **keywords,
        )


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges parts (splits, B, L, H, Ev) by their log-sum-exps (splits, B, L, H)."""
    merged, lse = merge_attention(out_partial, lse_partial, packed=False)
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse


def get_scheduler_metadata(*arguments: Any, **keywords: Any) -> None:
    """None, which every `scheduler_metadata` takes: our backends schedule each call themselves."""


def _refuse(attention_chunk: int = 0, **arguments: Any) -> None:
    for name, argument in {**arguments, "attention_chunk": attention_chunk or None}.items():
        if argument is not None:
            raise InvalidArgumentError(f"sdpa_dispatch lacks FlashAttention-3's {name}; {_ADVICE[name]}")


def _split(qkv: Tensor, query_heads: int) -> tuple[Tensor, ...]:
    check_rank("qkv", qkv)
    kv_heads, odd = divmod(qkv.shape[2] - query_heads, 2)
    if odd or min(query_heads, kv_heads) < 1:
        raise InvalidArgumentError(
            f"qkv has {qkv.shape[2]} heads, which is not num_heads_q={query_heads} and as many for K as for V"
        )
    return qkv.split([query_heads, kv_heads, kv_heads], 2)


def _returned(results: Any, return_lse: bool) -> Any:
    return results if return_lse or isinstance(results, Tensor) else results[0]
