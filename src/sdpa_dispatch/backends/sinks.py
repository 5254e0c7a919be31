"""Sinks in a softmax of plain tensor operations. One of +inf takes all the weight, as a huge one does."""

import math
from typing import Any

import torch
from torch import Tensor


def exp_from(logits: Tensor, origin: Tensor) -> Tensor:
    """`exp(logits - origin)`. A logit of +inf is the origin itself, and their difference would be NaN."""
    return torch.exp((logits - origin).masked_fill(logits == math.inf, 0))


def infinite_part(logits: Tensor) -> Tensor:
    """Added to a log-sum-exp, it passes on the gradient that `exp_from` cannot give a logit of +inf."""
    return logits.masked_fill(logits != math.inf, 0)


def with_sinks(out: Tensor, lse: Any, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """A sink is one more key, whose value is 0. `sinks` broadcasts to the log-sum-exp."""
    sinks = sinks.to(lse.dtype)
    top = torch.maximum(lse, sinks).detach()
    is_empty = top == -math.inf
    origin = top.masked_fill(is_empty, 0)
    of_keys = torch.exp(lse - origin)
    total = (of_keys + exp_from(sinks, origin)).masked_fill(is_empty, 1)
    return (out * (of_keys / total)[..., None]).to(out.dtype), top + total.log() + infinite_part(sinks)
