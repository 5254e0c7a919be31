"""Masks and bands as the numbers that are added to scores."""

import math

import torch
from torch import Tensor

from .band import Band
from .blocks import ALL, Block

# The integer type of the same width, and the bits of -inf read as that type.
_MINUS_INFINITY_BITS = {
    torch.float16: (torch.int16, -(2**10)),
    torch.bfloat16: (torch.int16, -(2**7)),
    torch.float32: (torch.int32, -(2**23)),
    torch.float64: (torch.int64, -(2**52)),
}
_ENDS = {
    dtype: torch.tensor([0, -math.inf], dtype=dtype, device="cpu").unbind() for dtype in _MINUS_INFINITY_BITS
}
_FEW_ENTRIES = 8192  # below this, one slow operator beats four fast ones


def compact(tensor: Tensor, dims: int = 4) -> Tensor:
    """Undoes `expand` in the first dimensions, so that no entry is read or converted twice."""
    strides = tensor.stride()[:dims]
    if 0 not in strides:
        return tensor
    return tensor[tuple(ALL if stride else slice(1) for stride in strides)]


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The mask as a bias for scores of this dtype. Beside half precision, a float32 mask keeps its own."""
    if mask.dtype is not torch.bool:
        return mask if mask.dtype is dtype else mask.to(torch.promote_types(dtype, torch.float32))
    if mask.numel() < _FEW_ENTRIES:
        zero, minus_infinity = _ENDS[dtype]
        return torch.where(mask, zero, minus_infinity)
    # torch.where branches on each entry. Integer arithmetic on the bits is vectorised.
    integer, bits = _MINUS_INFINITY_BITS[dtype]
    return mask.view(torch.uint8).bitwise_xor(1).to(integer).mul_(bits).view(dtype)


def operator_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """As torch's fused operator needs it: with each row's entries side by side."""
    bias = additive(mask, dtype)
    return bias if bias.stride(3) == 1 else bias.contiguous()


def block_bias(mask: Tensor | None, band: Band, block: Block, dtype: torch.dtype) -> Tensor | None:
    """The mask and the band in one tensor, or None where neither excludes anything."""
    bias = None if mask is None else operator_bias(block.scores_of(mask), dtype)
    if block.is_inside(band):
        return bias
    if bias is None:
        bias = torch.zeros((1, 1, *block.shape[2:]), dtype=dtype, device="cpu")
    else:
        bias = bias.expand(-1, -1, *block.shape[2:]).clone(memory_format=torch.contiguous_format)
    exclude_outside_band_(bias, band, block)
    return bias


def exclude_outside_band_(scores: Tensor, band: Band, block: Block) -> None:
    for span, columns in block.columns():
        band.exclude_(scores[..., columns], block.rows.start, span.start)
