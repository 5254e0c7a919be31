"""Operands and masks in the dtype that a tile is computed in."""

import math

import torch
from torch import Tensor

from ...core.shapes import unexpand

# The integer type of the same width, and the bits of -inf read as that type.
_MINUS_INFINITY_BITS = {torch.float32: (torch.int32, -(2**23)), torch.float64: (torch.int64, -(2**52))}


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """That of products, of softmax and of sums."""
    return dtype if dtype is torch.float64 else torch.float32


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """What is expanded is converted once, and stays expanded."""
    if tensor.dtype is dtype:
        return tensor
    return unexpand(tensor, 3).to(dtype).expand(tensor.shape) if 0 in tensor.stride() else tensor.to(dtype)


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The mask as a bias for scores of a wide dtype."""
    if mask.dtype is not torch.bool:
        return mask.to(dtype)
    if not mask.is_cpu:
        return torch.where(mask, mask.new_zeros((), dtype=dtype), -math.inf)
    # On the CPU, torch.where branches on each entry. Integer arithmetic on the bits is vectorised.
    integer, bits = _MINUS_INFINITY_BITS[dtype]
    return mask.view(torch.uint8).bitwise_xor(1).to(integer).mul_(bits).view(dtype)
