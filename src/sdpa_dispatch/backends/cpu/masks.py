"""Masks and bands as the numbers that are added to scores."""

import math

import torch
from torch import Tensor

from sdpa_dispatch.backends.cpu.band import Band
from sdpa_dispatch.backends.cpu.blocks import Block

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


def compact(mask: Tensor) -> Tensor:
    """Undoes `expand`, so that no entry is read or converted twice."""
    strides = mask.stride()
    if 0 not in strides:
        return mask
    return mask.as_strided(
        [size if step else 1 for size, step in zip(mask.shape, strides, strict=True)], strides
    )


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The mask as a bias for scores of this dtype. Beside half precision, a float32 mask keeps its own."""
    if mask.dtype is not torch.bool:
        return mask if mask.dtype is dtype else mask.to(torch.promote_types(dtype, torch.float32))
    if mask.numel() < _FEW_ENTRIES:
        return torch.where(mask, *_ENDS[dtype])
    # torch.where branches on each entry. Integer arithmetic on the bits is vectorised.
    integer, bits = _MINUS_INFINITY_BITS[dtype]
    return mask.view(torch.uint8).bitwise_xor(1).to(integer).mul_(bits).view(dtype)


def block_bias(mask: Tensor | None, band: Band, block: Block, dtype: torch.dtype) -> Tensor | None:
    """The mask and the band in one tensor, or None where neither excludes anything."""
    bias = None if mask is None else additive(block.scores_of(mask), dtype)
    rows, spans = block.rows, block.spans
    if spans[0].start >= rows.stop - 1 + band.low and spans[-1].stop - 1 <= rows.start + band.high:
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
