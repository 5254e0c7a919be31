"""From flash-attn's layout and argument names to ours."""

from typing import Any

import torch
from torch import Tensor

from ..api import Operand, scaled_dot_product_attention
from ..core.readable import is_readable
from ..errors import InvalidArgumentError
from ..quantization import QuantizedTensor

Window = tuple[int, int]


def as_keywords(scale: Any, causal: Any, window_size: Any, softcap: Any, slopes: Any) -> dict[str, Any]:
    if isinstance(causal, str):  # "False" would be true
        raise TypeError("causal must be a bool, got str")
    if isinstance(scale, bool):
        raise InvalidArgumentError(
            f"softmax_scale takes a number, got {scale}. These functions have flash-attn 2's order, in which "
            "dropout_p comes first; FlashAttention-3 has none. Pass softmax_scale and causal by name"
        )
    if isinstance(softcap, (int, float)) and softcap < 0:  # as flash-attn takes it
        softcap = None
    return {
        "scale": scale,
        "is_causal": bool(causal),
        "window_size": window_size,
        "softcap": softcap,
        "alibi_slopes": slopes,
        "align": "bottom_right",
        "enable_gqa": True,
    }


def needs_lse(dropout_p: float, deterministic: bool, return_attn_probs: bool) -> bool:
    if dropout_p == 1:  # as `causal=True` is, in the wrong place
        raise InvalidArgumentError(f"dropout_p must be below 1, got {dropout_p}")
    if return_attn_probs and dropout_p:
        raise InvalidArgumentError(
            "return_attn_probs with dropout asks for the weights, which no fused backend keeps"
        )
    # The backends that can return it are those whose backward pass repeats its bits.
    return bool(return_attn_probs or (deterministic and torch.is_grad_enabled()))


def check_rank(
    name: str, tensor: Any, layout: str = "(batch, length, heads, head dim)", *, takes_codes: bool = False
) -> None:
    is_tensor = isinstance(tensor, (Tensor, QuantizedTensor) if takes_codes else Tensor)
    if not is_tensor or tensor.dim() != layout.count(",") + 1:
        got = tuple(tensor.shape) if is_tensor else type(tensor).__name__
        raise InvalidArgumentError(f"{name} must be a tensor {layout}, got {got}")


def check_first_offset(cu_seqlens_q: Tensor) -> None:
    if is_readable(cu_seqlens_q) and cu_seqlens_q.flatten()[:1].any():
        raise InvalidArgumentError(
            "cu_seqlens_q must start at 0: it is the sums of the lengths, with a 0 before them"
        )


def unpacked(name: str, packed: Tensor, rank: int) -> tuple[Tensor, ...]:
    layout = f"({'batch, length' if rank == 5 else 'tokens'}, {len(name)}, heads, head dim)"
    check_rank(name, packed, layout)
    if packed.shape[-3] != len(name):
        raise InvalidArgumentError(f"{name} must be a tensor {layout}, got {tuple(packed.shape)}")
    return packed.unbind(-3)


def dense(q: Tensor, k: Operand, v: Operand, **keywords: Any) -> Any:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_rank(name, tensor, takes_codes=name != "q")
    results = scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **keywords
    )
    out, lse = (results, None) if isinstance(results, Tensor) else results
    out = out.transpose(1, 2).contiguous()
    return out if lse is None else (out, lse)
