"""How far a result lies from the definition computed in float64."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..api import scaled_dot_product_attention
from ..selection.switches import sdpa_kernel

# Of the largest error, as a share of the largest value: about four roundings in half precision.
TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 3e-5, torch.float64: 1e-12}
_MOST_SCORES_AT_ONCE = 2**24


def evaluate(attend: Callable[..., Any], arguments: dict[str, Any]) -> list[Tensor]:
    """The output, then the gradient of each argument that requires one."""
    leaves = [each for each in arguments.values() if isinstance(each, Tensor) and each.requires_grad]
    out = attend(**arguments)
    out = out[0] if isinstance(out, tuple) else out
    return [out.detach(), *(torch.autograd.grad(out, leaves, _upstream(out)) if leaves else ())]


def _upstream(out: Tensor) -> Tensor:
    # Multiples of 1/4, so that every dtype gets the same values.
    rows, dims = (torch.arange(size, device=out.device) for size in out.shape[-2:])
    return ((rows[:, None] * 3 + dims * 5) % 7 / 4 - 0.75).to(out.dtype).expand_as(out).contiguous()


def exact(arguments: dict[str, Any]) -> list[Tensor]:
    """`evaluate` of math in float64, a few heads at a time where all of them would not fit."""
    query = arguments["query"]
    device = "cpu" if query.is_mps else query.device

    def widened(each: Any) -> Any:
        if not isinstance(each, Tensor):
            return each
        dtype = torch.float64 if each.is_floating_point() else each.dtype
        return each.detach().to(device).to(dtype).requires_grad_(each.requires_grad)

    is_large = math.prod(query.shape[:-1]) * arguments["key"].shape[-2] > _MOST_SCORES_AT_ONCE
    is_regular = all(
        arguments[name].dim() == 4 and len(arguments[name]) == len(query)
        for name in ("query", "key", "value")
    )
    with sdpa_kernel("math"):
        attend = _head_by_head if is_large and is_regular else scaled_dot_product_attention
        return evaluate(attend, {name: widened(each) for name, each in arguments.items()})


def _head_by_head(query: Tensor, key: Tensor, value: Tensor, **keywords: Any) -> Tensor:
    from torch.utils.checkpoint import checkpoint

    heads = query.shape[1]

    def one_head(head: int) -> Tensor:
        def own(tensor: Tensor, axis: int) -> Tensor:
            return (
                tensor if tensor.dim() < -axis else tensor.narrow(axis, head * tensor.shape[axis] // heads, 1)
            )

        axes = {"attn_mask": -3, "alibi_slopes": -1, "sinks": -1}
        narrowed = {
            name: own(keywords[name], axis) for name, axis in axes.items() if keywords.get(name) is not None
        }
        options: dict[str, Any] = keywords | narrowed | {"return_lse": False}
        return scaled_dot_product_attention(own(query, -3), own(key, -3), own(value, -3), **options)

    return torch.cat([checkpoint(one_head, head, use_reentrant=False) for head in range(heads)], 1)


def relative_error(got: list[Tensor], expected: list[Tensor]) -> float:
    """The worst over all the tensors; infinite for NaN."""
    errors = [
        (one.to(other.device).double() - other).abs().max() / other.abs().max().clamp_min(1e-3)
        for one, other in zip(got, expected, strict=True)
        if other.numel()
    ]
    return max((float(error.nan_to_num(math.inf, math.inf)) for error in errors), default=0.0)
