"""transformers' attention interface: `attn_implementation="dispatch"`."""

import math
from typing import Any

import torch
from torch import Tensor

from .._compat import assert_when_run
from ..api import scaled_dot_product_attention
from ..core.arguments import as_count
from ..errors import InvalidArgumentError
from ..quantization import kind_name
from .keyword_mask import KeywordMask, is_capturing, is_in_a_graph, same_document
from .lazy_dequantized import as_operand
from .transformers_documents import Packing, attend_documents, attend_packed
from .transformers_refusals import (
    refuse_lost_documents,
    refuse_what_would_be_dropped,
    require_whole_sequences,
)
from .transformers_sparse import as_key_indices, is_worth_gathering, lists_its_keys


def register_transformers() -> None:
    """Makes `attn_implementation="dispatch"` available to transformers' models."""
    from transformers import AttentionInterface, AttentionMaskInterface

    from .transformers_hooks import install
    from .transformers_masks import build_mask

    AttentionInterface.register("dispatch", attention_forward)
    AttentionMaskInterface.register("dispatch", build_mask)
    install(register_transformers)


def kv_cache(
    config: Any, *, key: str | None = None, value: str | None = None, group_size: int | None = None
) -> Any:
    """A transformers `Cache` that appends in place, and whose codes `"dispatch"` reads as they are.

    Args:
        config: The model's.
        key, value: A kind of `quantize`, or None for the model's dtype.
        group_size: The channels that share a scale, by default a whole head.
    """
    from .transformers_cache import make_cache

    key, value = (None if kind is None else kind_name(kind) for kind in (key, value))
    if group_size is not None:
        group_size = as_count("group_size", group_size, 1)
        if key is None and value is None:
            raise InvalidArgumentError("group_size is for a quantised cache, so name a kind as key or value")
    return make_cache(config, key, value, group_size)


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
    require_whole_sequences()
    indices = others.pop("indices", None) if lists_its_keys(type(module).__module__) else None
    if s_aux is None and getattr(others.get("sinks"), "shape", None) == (*query.shape[:3], 1):
        s_aux = others.pop("sinks").squeeze(3)  # it came as one more column of the scores
    refuse_what_would_be_dropped(module, others)
    if indices is not None and (attention_mask is None or is_worth_gathering(query, key, indices)):
        out = scaled_dot_product_attention(
            query,
            key,
            value,
            position_bias,
            dropout,
            scale=scaling,
            enable_gqa=True,
            softcap=softcap,
            sinks=s_aux,
            key_indices=as_key_indices(indices, key.shape[2]),
        )
        return out.transpose(1, 2).contiguous(), None

    if indices is not None:
        cu_seq_lens_q = None  # the mask that was made from them keeps documents apart
    packing = _given_packing(query, key, cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k)
    mask, used, align, window, documents = attention_mask, None, "bottom_right", None, None
    if isinstance(mask, KeywordMask) and mask.shape[2:] == (query.shape[2], key.shape[2]):
        is_causal, align, window, used = mask.is_causal, mask.align, mask.window_size, mask.seqused_k
        if mask.documents is not None:
            packing, documents = _packing_of(mask, mask.documents, packing), mask.documents
        elif packing is None and query.shape[2] > 1:
            refuse_lost_documents(mask, others.get("position_ids"))
        mask = mask.attn_mask
    elif mask is not None:
        # As in eager attention, a mask tensor overrides `is_causal`.
        is_causal, mask = False, mask.materialize() if isinstance(mask, KeywordMask) else mask
    else:
        is_causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
        window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
    keywords: dict[str, Any] = {
        "is_causal": is_causal,
        "scale": scaling,
        "enable_gqa": True,
        "align": align,
        "window_size": window,
        "softcap": softcap,
        "sinks": s_aux,
    }
    if is_causal and query.shape[2] == 1 and align == "bottom_right" and window is None:
        keywords["is_causal"], keywords["align"] = False, "top_left"  # the one row sees every key
    if position_bias is not None:
        mask = _both(position_bias, mask)

    needs_dense_call = mask is not None or used is not None or (s_aux is not None and s_aux.dim() > 1)
    if packing is not None:
        if not needs_dense_call:
            return attend_packed(query, key, value, packing, dropout_p=dropout, **keywords), None
        mask = _both(same_document(*packing[:2], query.shape[0], query.shape[2], key.shape[2]), mask)
    elif documents is not None:
        # The operator's backward would draw another dropout pattern, and it reads the documents on the host.
        if not (needs_dense_call or dropout or is_capturing()):
            return attend_documents(query, key, value, documents, **keywords), None
        mask = _both(documents[:, None, :, None] == documents[:, None, None, :], mask)
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        mask = mask.float()
    out = scaled_dot_product_attention(
        query, as_operand(key), as_operand(value), mask, dropout, seqused_k=used, **keywords
    )
    return out.transpose(1, 2).contiguous(), None


def _given_packing(
    query: Tensor, key: Tensor, cu_seq_q: Tensor | None, cu_seq_k: Tensor | None, max_q: Any, max_k: Any
) -> Packing | None:
    if cu_seq_q is None:
        return None
    if query.shape[0] != 1:
        raise InvalidArgumentError(
            f"cu_seq_lens_q takes a packed batch of 1, got a batch of {query.shape[0]}"
        )
    return (
        cu_seq_q,
        cu_seq_q if cu_seq_k is None else cu_seq_k,
        query.shape[2] if max_q is None else max_q,
        key.shape[2] if max_k is None else max_k,
    )


def _packing_of(mask: KeywordMask, documents: Tensor, given: Packing | None) -> Packing | None:
    """A boundary from either source counts. None if they are known only as `documents`."""
    if given is None:
        return None if mask.offsets is None else (mask.offsets, mask.offsets, mask.longest, mask.longest)
    if mask.offsets is None or is_in_a_graph():
        tokens = torch.arange(documents.shape[1], device=documents.device)
        is_covered = (documents[0].diff() == 0) | (torch.bucketize(tokens, given[0], right=True).diff() != 0)
        assert_when_run(
            is_covered.all(), "position_ids restart inside a document of cu_seq_lens_q; make them agree"
        )
        return given
    if mask.joined is None or mask.joined[0] is not given[0]:  # this waits for the device, so layers share it
        cu_seq_q, cu_seq_k = (torch.cat([each, mask.offsets]).unique() for each in given[:2])
        mask.joined = given[0], (cu_seq_q, cu_seq_k, mask.longest, mask.longest)
    return mask.joined[1]


def _both(first: Tensor, second: Tensor | None) -> Tensor:
    if second is None:
        return first
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else torch.where(first, second, -math.inf)
    return torch.where(second, first, -math.inf) if second.dtype == torch.bool else first + second
