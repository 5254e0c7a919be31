"""transformers' mask interface: expresses a mask as keywords where it can."""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from .._compat import is_exporting
from .keyword_mask import KeywordMask, is_in_a_graph
from .transformers_documents import document_offsets
from .transformers_patterns import recognize
from .transformers_refusals import require_attention_interface


def build_mask(**arguments: Any) -> Tensor:
    """Never None, which would leave causality to a flag of the attention module that some models do not set."""
    require_attention_interface(arguments.get("config"))
    arguments = arguments | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    if is_exporting() or torch.jit.is_tracing():
        return masking_utils.eager_mask(**arguments)  # a saved program cannot hold our subclass
    shape = (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"])
    anchor = torch.empty(
        0, dtype=arguments.get("dtype", torch.float32), device=arguments.get("device", "cpu")
    )
    keywords = _keywords(arguments, anchor.device)
    if keywords is None:
        keywords = {"attn_mask": masking_utils.sdpa_mask(**arguments)}
    return KeywordMask(shape, anchor, **keywords)


def _keywords(arguments: dict[str, Any], device: torch.device) -> dict[str, Any] | None:
    if arguments.get("use_vmap"):  # the model has laid a function of its own over the pattern
        return None
    function = arguments.get("mask_function", masking_utils.causal_mask_function)
    keywords = recognize(function, arguments.get("local_size"), device)
    if keywords is None:
        return None
    batches, rows, keys = arguments["batch_size"], arguments["q_length"], arguments["kv_length"]
    if "documents" in keywords:
        is_whole = rows == keys and arguments.get("attention_mask") is None
        return keywords | _packing(keywords["documents"].expand(batches, -1)) if is_whole else None

    key_offset = arguments.get("kv_offset", 0)
    shift = arguments.get("q_offset", 0) - key_offset  # a tensor, from a static cache
    if keywords and not (isinstance(shift, int) and shift == 0):
        if isinstance(shift, int) and shift + rows == keys:
            keywords["align"] = "bottom_right"
        elif keywords.get("is_causal") and (isinstance(shift, Tensor) or 0 < shift + rows < keys):
            used = torch.zeros(batches, dtype=torch.int64, device=device) + shift + rows
            keywords |= {"align": "bottom_right", "seqused_k": used}
        else:
            return None

    padding = masking_utils.prepare_padding_mask(arguments.get("attention_mask"), keys, key_offset)
    if padding is None:
        return keywords
    padding = padding[:, key_offset : key_offset + keys].bool().expand(batches, -1)
    return keywords | _padding(padding, keywords, shift + rows)


def _packing(documents: Tensor) -> dict[str, Any]:
    if is_in_a_graph():
        return {"documents": documents}
    offsets, longest = document_offsets(documents)
    return {"documents": documents, "offsets": offsets, "longest": longest}


def _padding(is_token: Tensor, band: dict[str, Any], reach: Any) -> dict[str, Any]:
    """`reach` is how many keys the last row of a causal band sees."""
    if not is_in_a_graph():
        if is_token.all():
            return {}
        index = torch.arange(is_token.shape[1], device=is_token.device)
        if band.get("is_causal") and (is_token | (index >= reach)).all():
            return {}
        lengths = is_token.sum(1)
        if "align" not in band and (is_token == (index < lengths[:, None])).all():
            return {"seqused_k": lengths}
    return {"attn_mask": is_token[:, None, None, :]}
