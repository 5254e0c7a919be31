"""From flash-attn's layout and argument names to ours."""

from typing import Any

from torch import Tensor

from ..api import scaled_dot_product_attention
from ..errors import InvalidArgumentError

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


def check_rank(name: str, tensor: Any, layout: str = "(batch, length, heads, head dim)") -> None:
    if not isinstance(tensor, Tensor) or tensor.dim() != layout.count(",") + 1:
        got = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        raise InvalidArgumentError(f"{name} must be a tensor {layout}, got {got}")


def dense(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_rank(name, tensor)
    results = scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **keywords
    )
    out, lse = (results, None) if isinstance(results, Tensor) else results
    out = out.transpose(1, 2).contiguous()
    return out if lse is None else (out, lse)
