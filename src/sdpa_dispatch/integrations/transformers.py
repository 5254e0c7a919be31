"""transformers' attention interface: `attn_implementation="dispatch"`."""

import math
from typing import Any

import torch
from torch import Tensor

from ..api import scaled_dot_product_attention
from ..errors import InvalidArgumentError
from ..varlen import varlen_attn
from .keyword_mask import KeywordMask, same_document

_Packing = tuple[Tensor, Tensor, int, int]  # as `varlen_attn` takes it

# Models hand their own keyword arguments down to attention. These tensors have had their effect before it.
_SPENT_TENSORS = frozenset(
    {
        "position_ids", "cache_position", "seq_idx", "token_type_ids", "mm_token_type_ids", "input_ids",
        "labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "image_sizes", "image_grid_thw",
        "video_grid_thw", "rope_deltas", "encoder_hidden_states", "encoder_attention_mask",
    }
)  # fmt: skip


def register_transformers() -> None:
    """Makes `attn_implementation="dispatch"` available to transformers' models."""
    from transformers import AttentionInterface, AttentionMaskInterface

    from .transformers_masks import build_mask

    AttentionInterface.register("dispatch", attention_forward)
    AttentionMaskInterface.register("dispatch", build_mask)


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    _refuse_what_would_be_dropped(others)
    packing = _given_packing(query, key, cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k)
    mask, used, align, window = attention_mask, None, "bottom_right", None
    if isinstance(mask, KeywordMask) and mask.shape[2:] == (query.shape[2], key.shape[2]):
        is_causal, align, window, used = mask.is_causal, mask.align, mask.window_size, mask.seqused_k
        if mask.offsets is not None:
            packing = _divided(packing, mask.offsets, mask.longest)
        mask = mask.attn_mask
    elif mask is not None:
        # As in eager attention, a mask says everything.
        is_causal, mask = False, mask[..., : key.shape[2]]
    else:
        is_causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
        window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
    keywords: dict[str, Any] = {
        "is_causal": is_causal, "scale": scaling, "enable_gqa": True, "align": align, "window_size": window,
        "softcap": softcap, "sinks": s_aux,
    }  # fmt: skip
    if is_causal and query.shape[2] == 1 and align == "bottom_right" and window is None:
        keywords["is_causal"] = False  # the one row sees every key
    if position_bias is not None:
        mask = _both(position_bias, mask)

    if packing is not None:
        batches, heads, rows, _ = query.shape
        if mask is None and used is None and not dropout:
            packed: Any = [
                *(operand.transpose(1, 2).flatten(0, 1) for operand in (query, key, value)),
                *packing,
            ]
            return varlen_attn(*packed, **keywords).view(batches, rows, heads, -1), None
        mask = _both(same_document(*packing[:2], batches, rows, key.shape[2]), mask)
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        mask = mask.float()
    out = scaled_dot_product_attention(query, key, value, mask, dropout, seqused_k=used, **keywords)
    return out.transpose(1, 2).contiguous(), None


def _refuse_what_would_be_dropped(arguments: dict[str, Any]) -> None:
    for name, argument in arguments.items():
        is_unknown_tensor = isinstance(argument, Tensor) and name not in _SPENT_TENSORS
        is_paged_cache = type(argument).__name__ == "PagedAttentionCache"
        if is_unknown_tensor or is_paged_cache or (name == "output_attentions" and argument):
            raise InvalidArgumentError(
                f'attn_implementation="dispatch" cannot honour the argument {name}; use "eager" for this call'
            )


def _given_packing(
    query: Tensor, key: Tensor, cu_seq_q: Tensor | None, cu_seq_k: Tensor | None, max_q: Any, max_k: Any
) -> _Packing | None:
    if cu_seq_q is None:
        return None
    if query.shape[0] != 1:
        raise InvalidArgumentError(
            f"cu_seq_lens_q takes a packed batch of 1, got a batch of {query.shape[0]}"
        )
    return (
        cu_seq_q,
        cu_seq_q if cu_seq_k is None else cu_seq_k,
        max_q or query.shape[2],
        max_k or key.shape[2],
    )


def _divided(given: _Packing | None, offsets: Tensor, longest: int) -> _Packing:
    """A boundary from either source counts. One that both have leaves an empty sequence."""
    if given is None:
        return offsets, offsets, longest, longest
    of_queries, of_keys = (torch.cat([own, offsets]).sort().values for own in given[:2])
    return of_queries, of_keys, longest, longest


def _both(first: Tensor, second: Tensor | None) -> Tensor:
    if second is None:
        return first
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else torch.where(first, second, -math.inf)
    return torch.where(second, first, -math.inf) if second.dtype == torch.bool else first + second
