"""What `attn_implementation="dispatch"` cannot serve, each with advice that works for the model at hand."""

import inspect
import re
import sys
from typing import Any

import torch
from torch import Tensor

from .._compat import assert_when_run, constant_result, context_parallel_layout
from ..errors import InvalidArgumentError
from .keyword_mask import KeywordMask, is_in_a_graph

_OURS = 'attn_implementation="dispatch"'
_PATCH = 'use "sdpa" under sdpa_dispatch.patch()'
# Models hand their own keyword arguments down to attention. These tensors have had their effect before it.
_SPENT_TENSORS = frozenset(
    {
        "position_ids",
        "cache_position",
        "seq_idx",
        "token_type_ids",
        "mm_token_type_ids",
        "input_ids",
        "labels",
        "shift_labels",
        "num_items_in_batch",
        "logits_to_keep",
        "image_sizes",
        "image_grid_thw",
        "video_grid_thw",
        "rope_deltas",
        "encoder_hidden_states",
        "encoder_attention_mask",
        "length",
        "special_tokens_mask",
        "offset_mapping",
        "overflow_to_sample_mapping",
    }
)


def require_attention_interface(config: Any) -> None:
    if reason := _why_unreachable(type(config).__module__, type(config).__name__):
        raise InvalidArgumentError(reason)


def require_whole_sequences() -> None:
    if context_parallel_layout() is not None:
        raise InvalidArgumentError(
            f"under context_parallel, {_OURS} would see only this rank's tokens; {_PATCH}, and pass an "
            "attention_mask of ones so that the jumps in position_ids are not taken for packed documents"
        )


def refuse_what_would_be_dropped(module: torch.nn.Module, arguments: dict[str, Any]) -> None:
    for name, argument in arguments.items():
        if type(argument).__name__ == "PagedAttentionCache":
            advice = f"for continuous batching, {_PATCH}"
        elif name == "output_attentions" and argument:
            advice = 'use "eager" for this call'
        elif name == "block_indices" and argument is not None:
            advice = f"the model does not say which keys of those blocks are padding, so {_PATCH}"
        elif isinstance(argument, Tensor) and name not in _SPENT_TENSORS:
            advice = _advice_on_tensor(type(module).__module__, name)
        else:
            continue
        raise InvalidArgumentError(f"{_OURS} cannot honour the argument {name}; {advice}")


def refuse_lost_documents(mask: KeywordMask, positions: Tensor | None) -> None:
    """With a cache or an attention_mask, transformers makes a mask that ignores where `position_ids` restart."""
    if mask.is_seen or not mask.is_causal or positions is None:
        return
    if positions.shape[1:] != mask.shape[2:3] or (
        positions.shape[0] != 1 and positions.shape[0] != mask.shape[0]
    ):
        return
    # Padding may have any position, so it counts as -1. A document of one token restarts without a fall.
    own = torch.where(_is_token(mask), positions, -1)
    before, after = own[:, :-1].cummax(1).values, own[:, 1:]
    falls = (after < before) | ((after == 0) & (before == 0) & (own > 0).any(1, keepdim=True))
    is_lost = (falls & (after >= 0)).any()
    message = (
        "position_ids restart as if documents were packed, but transformers ignores that when there is a cache "
        "or an attention_mask, so the documents would see each other. Pass use_cache=False and no "
        "attention_mask, or collate with return_flash_attn_kwargs=True, which some models need in any case"
    )
    if is_in_a_graph():
        assert_when_run(~is_lost, message)
    elif is_lost:
        raise InvalidArgumentError(message)
    if not torch.compiler.is_compiling():
        mask.is_seen = True  # looking waits for the device, so only the first layer does


def _is_token(mask: KeywordMask) -> Tensor:
    """(B, L): whether each row of a causal mask may see its own key."""
    batches, _, rows, keys = mask.shape
    used = keys if mask.seqused_k is None else mask.seqused_k[:, None]
    own = torch.arange(rows, device=mask.device).expand(batches, -1)
    own = own + (used - rows) if mask.align == "bottom_right" else own
    if mask.attn_mask is None:
        return own < used
    return (own < used) & mask.attn_mask[:, 0, 0].gather(1, own.clamp(0, keys - 1))


@constant_result
def _why_unreachable(config_module: str, config_name: str) -> str | None:
    module = sys.modules.get(config_module.replace(".configuration_", ".modeling_"))
    if module is None or ".configuration_" not in config_module or hasattr(module, "ALL_ATTENTION_FUNCTIONS"):
        return None
    classes = [each for each in vars(module).values() if getattr(each, "__module__", None) == module.__name__]
    if not any(getattr(each, "__name__", "").endswith("Attention") for each in classes):
        return None  # it only wraps other models
    takes_sdpa = any(getattr(each, "_supports_sdpa", False) for each in classes)
    advice = _PATCH if takes_sdpa else 'it has no other implementation, so use "eager"'
    return (
        f"the model of {config_name} does not use transformers' attention interface, so {_OURS} cannot reach it; "
        + advice
    )


@constant_result
def _advice_on_tensor(model_module: str, name: str) -> str:
    try:
        source = inspect.getsource(sys.modules[model_module])
    except (KeyError, OSError, TypeError):  # a model that was typed into a notebook
        return 'remove it from the batch or, if the model\'s attention needs it, use "eager"'
    if re.search(rf"\b{re.escape(name)}=", source):
        return 'the model passes it to attention, so use "eager"'
    return "the model has no use for it, so remove it from the batch"
