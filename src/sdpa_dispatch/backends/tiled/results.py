"""Allocates outputs and gradients, filled with what a row that sees no key gets."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Gradients, Result, Wanted, empty_output

from .conversions import wide_dtype

_INPUTS = ("query", "key", "value", "attn_mask")


def _blank(like: Tensor, dim: int, is_filled: bool) -> Tensor:
    return empty_output(like, dim) if is_filled else empty_output(like, dim).zero_()


def empty_result(call: Call, keep_stats: bool, is_filled: bool = False) -> Result:
    """With `is_filled`, the caller will write every row of the output."""
    query = call.query
    out = _blank(query, call.value.shape[3], is_filled)
    if not keep_stats:
        return Result(out=out, lse=None, stats=None)
    lse = query.new_full(query.shape[:3], -math.inf, dtype=wide_dtype(query.dtype))
    stats = lse.new_zeros((*lse.shape, 2))
    if call.sinks is not None:
        lse.copy_(call.sinks[:, None])
        stats[..., 0] = lse.masked_fill(lse == -math.inf, 0)
    return Result(out=out, lse=lse, stats=stats)


def zero_gradients(call: Call, wanted: Wanted) -> Gradients:
    """Contiguous, and wide enough to add up in."""
    return _for_each_input(call, wanted, lambda _, like: _zero_sum(like, call))


def empty_gradients(call: Call, wanted: Wanted, is_filled: bool) -> Gradients:
    """For parts that share no token: in the inputs' own dtypes and layouts. The mask's is still a sum."""

    def blank(name: str, like: Tensor) -> Tensor:
        return _zero_sum(like, call) if name == "attn_mask" else _blank(like, like.shape[3], is_filled)

    return _for_each_input(call, wanted, blank)


def rounded(gradients: Gradients, call: Call) -> Gradients:
    """Each gradient in the dtype of its input."""
    found = {name: each for name in _INPUTS if (each := getattr(gradients, name)) is not None}
    return gradients._replace(**{name: each.to(getattr(call, name).dtype) for name, each in found.items()})


def _zero_sum(like: Tensor, call: Call) -> Tensor:
    return like.new_zeros(like.shape, dtype=wide_dtype(call.query.dtype))


def _for_each_input(call: Call, wanted: Wanted, make: Callable[[str, Tensor], Tensor]) -> Gradients:
    gradients: dict[str, Any] = {
        name: make(name, getattr(call, name)) if getattr(wanted, name) else None for name in _INPUTS
    }
    if not any(wanted.captured):
        return Gradients(**gradients)
    captured = tuple(
        each.new_zeros(each.shape, dtype=torch.promote_types(each.dtype, torch.float32))
        if is_wanted
        else None
        for each, is_wanted in zip(call.score_mod.captured, wanted.captured, strict=True)
    )
    return Gradients(**gradients, captured=captured)
