"""Sinks, added to a result that was computed without them."""

import math
from typing import Any

import torch
from torch import Tensor


def with_sinks(out: Tensor, lse: Any, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """A sink is one more key, whose value is 0. `sinks` broadcasts to the log-sum-exp."""
    top = torch.maximum(lse, sinks.to(lse.dtype)).detach()
    is_empty = top == -math.inf
    origin = top.masked_fill(is_empty, 0)
    of_keys = torch.exp(lse - origin)
    total = (of_keys + torch.exp(sinks.to(lse.dtype) - origin)).masked_fill(is_empty, 1)
    return (out * (of_keys / total)[..., None]).to(out.dtype), top + total.log()
