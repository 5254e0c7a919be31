"""Sinks in a softmax of plain tensor operations. One of +inf takes all the weight, as a huge one does."""

import math
from typing import Any

import torch
from torch import Tensor


def exp_from(logits: Tensor, safe_max: Tensor) -> Tensor:
    """`exp(logits - safe_max)`. A logit of +inf is the safe_max itself, and their difference would be NaN."""
    return torch.exp((logits - safe_max).masked_fill(logits == math.inf, 0))


def infinite_part(logits: Tensor) -> Tensor:
    """Added to a log-sum-exp, it passes on the gradient that `exp_from` cannot give a logit of +inf."""
    return logits.masked_fill(logits != math.inf, 0)


def with_sinks(out: Tensor, lse: Any, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """A sink is one more key, whose value is 0. `sinks` broadcasts to the log-sum-exp."""
    sinks = sinks.to(lse.dtype)
    row_max = torch.maximum(lse, sinks).detach()
    is_empty = row_max == -math.inf
    safe_max = row_max.masked_fill(is_empty, 0)
    keys_weight = torch.exp(lse - safe_max)
    row_sum = (keys_weight + exp_from(sinks, safe_max)).masked_fill(is_empty, 1)
    return (out * (keys_weight / row_sum)[..., None]).to(out.dtype), row_max + row_sum.log() + infinite_part(
        sinks
    )
