"""Attention within the documents that `position_ids` mark.

A compiled graph cannot know how many there are, or even whether there are several. So there the call is one
operator, which reads them when it runs.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..api import scaled_dot_product_attention
from ..varlen import varlen_attn
from .keyword_mask import is_capturing

Packing = tuple[Tensor, Tensor, int, int]  # as `varlen_attn` takes it

_OPTIONS = "Tensor documents, bool is_causal, float? scale, SymInt[]? window_size, float? softcap"
_OPERANDS = f"Tensor query, Tensor key, Tensor value, Tensor? sinks, {_OPTIONS}"


def document_offsets(documents: Tensor) -> tuple[Tensor, int]:
    """Where each document starts, with the batch's rows laid end to end, and the longest one's length."""
    starts = torch.diff(documents, prepend=documents[:, :1] - 1).flatten().nonzero().flatten()
    offsets = torch.cat([starts, starts.new_full((1,), documents.numel())]).int()
    return offsets, int(offsets.diff().max())


def attend_packed(query: Tensor, key: Tensor, value: Tensor, packing: Packing, **keywords: Any) -> Tensor:
    """From (B, H, L, E) to (B, L, H, Ev)."""
    q, k, v = (operand.transpose(1, 2).flatten(0, 1) for operand in (query, key, value))
    return varlen_attn(q, k, v, *packing, **keywords).unflatten(0, (query.shape[0], query.shape[2]))


def attend_documents(query: Tensor, key: Tensor, value: Tensor, documents: Tensor, **keywords: Any) -> Tensor:
    """As `attend_packed`, for (B, L) document numbers that cannot be read yet."""
    if torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64:
        query, key, value = (
            each.to(torch.get_autocast_dtype(query.device.type)) for each in (query, key, value)
        )
    options = [keywords[name] for name in ("is_causal", "scale", "window_size", "softcap")]
    return torch.ops.sdpa_dispatch.attend_documents(query, key, value, keywords["sinks"], documents, *options)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, documents: Tensor, *options: Any
) -> Tensor:
    keywords = dict(zip(("is_causal", "scale", "window_size", "softcap"), options, strict=True))
    keywords |= {"enable_gqa": True, "sinks": sinks}
    with _compat.without_autocast():
        # A compiled model may be captured by hand.
        mask = documents[:, None, :, None] == documents[:, None, None, :] if is_capturing() else None
        if mask is not None or not documents.diff().any():
            return (
                scaled_dot_product_attention(query, key, value, mask, **keywords).transpose(1, 2).contiguous()
            )
        offsets, longest = document_offsets(documents)
        return attend_packed(query, key, value, (offsets, offsets, longest, longest), **keywords)


def _gradients(grad_out: Tensor, *arguments: Any) -> list[Tensor]:
    """Runs forward again: what a backend saves depends on the documents, so the graph could not have kept it."""
    with _compat.autograd_inside_operator():
        leaves: Any = [None if each is None else each.detach().requires_grad_() for each in arguments[:4]]
        wanted = [each for each in leaves if each is not None]
        gradients = torch.autograd.grad(_attend(*leaves, *arguments[4:]), wanted, grad_out)
    # The compiler relies on the strides that tracing promised.
    return [
        each if each.stride() == blank.stride() and not each.storage_offset() else blank.copy_(each)
        for each, blank in zip(gradients, _empty_gradients(grad_out, *arguments), strict=True)
    ]


def _empty_output(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


def _empty_gradients(grad_out: Tensor, *arguments: Any) -> list[Tensor]:
    return [torch.empty_like(each) for each in arguments[:4] if each is not None]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _differentiate(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _backward(grad_out, *ctx.saved_tensors, *ctx.options)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


def _operator(name: str, function: Any, fake: Any, schema: str) -> Any:
    # It waits for the device, which a CUDA graph cannot do.
    tags = (torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides)
    operator = torch.library.custom_op(
        f"sdpa_dispatch::{name}", function, mutates_args=(), schema=schema, tags=tags
    )
    operator.register_fake(fake)
    return operator


_forward = _operator("attend_documents", _attend, _empty_output, f"({_OPERANDS}) -> Tensor")
_backward = _operator(
    "attend_documents_backward", _gradients, _empty_gradients, f"(Tensor grad_out, {_OPERANDS}) -> Tensor[]"
)
_forward.register_autograd(_differentiate, setup_context=_setup_context)
