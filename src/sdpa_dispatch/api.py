"""The drop-in call, and its explanation."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Union, overload

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function
from typing_extensions import Unpack

from .adapters import entry
from .backends import portable
from .core.arguments import as_call
from .core.devices import find_device
from .quantization import QuantizedTensor
from .selection.decision import Decision

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

Mask = Union[Tensor, "BlockMask"]
Window = tuple[int | None, int | None]
Operand = Tensor | QuantizedTensor


class Keywords(TypedDict, total=False):
    """Those that the dense and the packed call share."""

    scale: float | None
    enable_gqa: bool
    align: Literal["top_left", "bottom_right"]
    window_size: Window | None
    seqused_k: Tensor | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    score_mod: Callable[..., Tensor] | None
    mask_mod: Callable[..., Tensor] | None


class DenseKeywords(Keywords, total=False):
    key_indices: Tensor | None


@overload
def scaled_dot_product_attention(
    query: Tensor,
    key: Operand,
    value: Operand,
    attn_mask: Mask | None = ...,
    dropout_p: float = ...,
    is_causal: bool = ...,
    *,
    return_lse: Literal[False] = ...,
    **keywords: Unpack[DenseKeywords],
) -> Tensor: ...
@overload
def scaled_dot_product_attention(
    query: Tensor,
    key: Operand,
    value: Operand,
    attn_mask: Mask | None = ...,
    dropout_p: float = ...,
    is_causal: bool = ...,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[DenseKeywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def scaled_dot_product_attention(
    query: Tensor,
    key: Operand,
    value: Operand,
    attn_mask: Mask | None = ...,
    dropout_p: float = ...,
    is_causal: bool = ...,
    *,
    return_lse: bool,
    **keywords: Unpack[DenseKeywords],
) -> Tensor | tuple[Tensor, Tensor]: ...
def scaled_dot_product_attention(
    query: Tensor,
    key: Operand,
    value: Operand,
    attn_mask: Mask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    align: Literal["top_left", "bottom_right"] = "top_left",
    window_size: Window | None = None,
    seqused_k: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    score_mod: Callable[..., Tensor] | None = None,
    mask_mod: Callable[..., Tensor] | None = None,
    key_indices: Tensor | None = None,
) -> Any:
    """torch's `scaled_dot_product_attention`, on the best backend that can serve the call.

    Query is (..., H, L, E), key (..., Hk, S, E) and value (..., Hv, S, Ev). The result is (..., H, L, Ev), or
    with `return_lse` a pair of it and the log-sum-exp, (..., H, L). Unlike torch, `is_causal` combines with
    `attn_mask`.

    Args:
        align: row i sits at position i ("top_left"), or the last row at the last key in use ("bottom_right").
        window_size: (left, right) keys that a row sees around its position; -1 or None leaves a side open.
        seqused_k: (B,) integers. Only so many keys of each batch are read.
        softcap: scores become `softcap * tanh(score / softcap)`.
        alibi_slopes: (H,) or (B, H). Each score loses the slope times its distance from the row's position.
        sinks: (H,), or more dimensions that broadcast to (..., H, L). One more logit in softmax's denominator.
        score_mod: FlexAttention's `(score, b, h, i, j) -> score`. It comes after the soft cap and ALiBi.
        mask_mod: FlexAttention's `(b, h, i, j) -> bool`. Its `BlockMask` goes in `attn_mask`.
        key_indices: (B, 1 or Hk, L, K) integers. A row sees only the keys listed; -1 is a filler.
    """
    if type(query) is not Tensor and isinstance(query, Proxy):
        return handle_torch_function(scaled_dot_product_attention, (query,), **locals())
    call = as_call(
        query,
        key,
        value,
        attn_mask,
        dropout_p,
        is_causal,
        scale,
        enable_gqa,
        align,
        window_size,
        seqused_k,
        softcap,
        alibi_slopes,
        sinks,
        return_lse,
        score_mod,
        mask_mod,
        key_indices,
    )
    output = entry.run(call)
    return output if return_lse else output[0]


# torch.jit.script compiles this in its place.
scaled_dot_product_attention.__prepare_scriptable__ = lambda: portable.attention  # type: ignore[attr-defined]


def explain(
    query: Tensor,
    key: Operand,
    value: Operand,
    attn_mask: Mask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    align: Literal["top_left", "bottom_right"] = "top_left",
    window_size: Window | None = None,
    seqused_k: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    score_mod: Callable[..., Tensor] | None = None,
    mask_mod: Callable[..., Tensor] | None = None,
    key_indices: Tensor | None = None,
    device: str | torch.device | None = None,
) -> Decision:
    """The `Decision` for a call, with nothing run. `device` may name a profile such as "h100", in which case
    the tensors may be anywhere, on meta too."""
    call = as_call(
        query,
        key,
        value,
        attn_mask,
        dropout_p,
        is_causal,
        scale,
        enable_gqa,
        align,
        window_size,
        seqused_k,
        softcap,
        alibi_slopes,
        sinks,
        return_lse,
        score_mod,
        mask_mod,
        key_indices,
    )
    return entry.explain(call, None if device is None else find_device(device))
